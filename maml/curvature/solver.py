"""Damped conjugate gradients on dicts of tensors, for one system or for one per task."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from maml.functional.weights import Tensors


@dataclass(frozen=True)
class Solved:
    """Apart from the solution, each field is a tensor with one entry per task, or with no axis."""

    solution: Tensors
    # ‖b - Ax‖ / ‖b‖, as the recurrence has it.
    residual: Tensor
    negative_curvature: Tensor
    iterations: Tensor


def conjugate_gradients(
    multiply: Callable[[Tensors], Tensors],
    right_side: Tensors,
    *,
    iterations: int,
    damping: float = 0.0,
    tolerance: float | None = None,
    per_task: bool = False,
) -> Solved:
    """Solve (A + damping I) x = b from x = 0, where `multiply` applies the symmetric A.

    A system stops at its last iterate on meeting a direction whose curvature is not positive, which may
    leave x at zero. It also stops once solved to rounding, or where a product is not finite. The others
    go on, and `multiply` gets zeros for it. Nothing here is differentiated.

    Args:
        iterations: The most calls of `multiply`.
        damping: A number, or a tensor with one per task.
        tolerance: Stop each system at this relative residual, and return when all have stopped. With
            None there are exactly `iterations` calls, and the host never waits for the device.
        per_task: Every tensor has a leading axis of independent systems, each with its own step sizes.
    """
    axes = int(per_task)
    dtype = reduce(torch.promote_types, (b.dtype for b in right_side.values()), torch.float32)
    device = next(iter(right_side.values())).device

    def rows(tensor: Tensor) -> Tensor:
        return tensor.unsqueeze(-1).flatten(axes)

    def dot(a: Tensors, b: Tensors) -> Tensor:
        return torch.stack([rows(a[name] * b[name]).sum(-1).to(device) for name in a]).sum(0)

    def spread(factor: Tensor, like: Tensor) -> Tensor:
        return factor.to(like.device).reshape(factor.shape + (1,) * (like.ndim - factor.ndim))

    r = {name: b.detach().to(dtype) for name, b in right_side.items()}
    # Scale the right side to 1, so that the squares of a tiny gradient do not vanish.
    scale = torch.stack([rows(b).abs().amax(-1).to(device) for b in r.values() if b.numel()]).amax(0)
    scale = torch.where(scale > 0, scale, 1)
    r = {name: b / spread(scale, b) for name, b in r.items()}
    x, p = {name: torch.zeros_like(b) for name, b in r.items()}, r
    shift = torch.full_like(scale, damping)
    first = squares = dot(r, r)
    goal = max(tolerance or 0.0, torch.finfo(dtype).eps) ** 2 * first
    active = squares > goal
    negative, taken = torch.zeros_like(active), torch.zeros_like(active, dtype=torch.int64)
    for _ in range(iterations):
        if tolerance is not None and not active.any():
            break
        p = {name: torch.where(spread(active, d), d, 0) for name, d in p.items()}
        product = multiply({name: d.to(right_side[name].dtype) for name, d in p.items()})
        q = {name: product[name].detach().to(dtype).addcmul(spread(shift, d), d) for name, d in p.items()}
        curvature = dot(p, q)
        negative = negative | (active & (curvature <= 0))
        active = active & (curvature > 0) & curvature.isfinite()
        step = torch.where(active, squares / curvature, 0)
        for name, d in p.items():
            x[name].addcmul_(spread(step, d), d)
        r = {name: b.addcmul(spread(step, b), q[name], value=-1) for name, b in r.items()}
        latest = torch.where(active, dot(r, r), squares)
        p = {name: b.addcmul(spread(latest / squares, b), p[name]) for name, b in r.items()}
        squares, taken = latest, taken + active
        active = active & (squares > goal)
    solution = {name: (v * spread(scale, v)).to(right_side[name].dtype) for name, v in x.items()}
    return Solved(solution, torch.where(first == 0, 0, squares / first).sqrt(), negative, taken)
