"""Cross-entropy with class indices, in blocks of rows, so that no temporary has the logits' size.

A row's loss is  -sum(q log p),  with p the softmax, and q the smoothed one-hot target times the class
weights. With m = sum(q), its gradient is  m p - q.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maml.ops.context import Chooser, autocast_enabled
from maml.ops.fused.formula import Formula, Tensors, apply, is_large, may_overwrite, with_tasks_first
from maml.ops.substitution import widened


class _Target:
    """The rows of q, as `peak` at `index` on top of `floor`. Only the rows in `counts` have a loss."""

    def __init__(
        self, x: Tensor, labels: Tensor, weight: Tensor | None, ignored: int, smoothing: float
    ) -> None:
        self.counts = labels != ignored
        self.index = labels * self.counts
        self.peak: Any = 1 - smoothing
        self.floor: Any = smoothing / x.shape[1] if smoothing else None
        self.mass: Any = 1
        if weight is not None:
            self.mass = self.peak = weight[self.index] * self.peak
            if smoothing:
                self.floor = weight * (smoothing / x.shape[1])
                self.mass = self.peak + self.floor.sum()


def _value(x: Tensor, labels: Tensor, weight: Tensor | None, ignored: int, smoothing: float) -> Tensor:
    settings: Any = {"ignore_index": ignored, "reduction": "none", "label_smoothing": smoothing}
    return F.cross_entropy(widened(x), labels[:, 0], weight, **settings).unsqueeze(1)


def _first(g: Tensor, x: Tensor, *target: Any) -> Tensors:
    q = _Target(x, *target)
    g = torch.where(q.counts, g, 0)
    dx = torch.softmax(x, 1, dtype=g.dtype)
    in_place = may_overwrite()
    dx = dx.mul_(g * q.mass) if in_place else dx * (g * q.mass)
    if q.floor is not None:
        dx = dx.sub_(g * q.floor) if in_place else dx - g * q.floor
    if in_place:
        return [dx.scatter_add_(1, q.index, g * -q.peak)]
    # Inductor fuses this form, and `vmap` follows it.
    return [torch.where(torch.arange(x.shape[1], device=x.device) == q.index, dx - g * q.peak, dx)]


def _second(v: Tensor, g: Tensor, x: Tensor, *target: Any) -> Tensors:
    q, p = _Target(x, *target), torch.softmax(x, 1, dtype=g.dtype)
    expected = (p * v).sum(1, keepdim=True)
    dx = (v - expected).mul_(p).mul_(torch.where(q.counts, g, 0) * q.mass)
    del p
    dg = expected * q.mass - v.gather(1, q.index).to(g.dtype) * q.peak
    if q.floor is not None:
        dg = dg - (widened(v) * q.floor).sum(1, keepdim=True)
    return torch.where(q.counts, dg, 0), dx


CROSS_ENTROPY = Formula("cross_entropy", _value, _first, _second, in_blocks=True)


def is_covered(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> bool:
    """Whether this call of `F.cross_entropy` takes the formula. Stock PyTorch refuses what is wrong."""
    if not isinstance(target, Tensor) or not is_large(input, target, weight):
        return False
    if size_average is not None or reduce is not None or reduction not in ("none", "sum", "mean"):
        return False
    if type(ignore_index) is not int or type(label_smoothing) not in (int, float):
        return False
    if input.ndim < 2 or target.dtype != torch.int64 or target.shape != input.shape[:1] + input.shape[2:]:
        return False
    if weight is not None:
        dtypes = (input.dtype, torch.float32) if _is_autocast(input) else (input.dtype,)
        is_mapped = torch.func.debug_unwrap(weight) is not weight
        if (
            weight.shape != input.shape[1:2]
            or weight.dtype not in dtypes
            or weight.requires_grad
            or is_mapped
        ):
            return False
    # Classes that lie apart in memory, as an image's channels do, would take a copy.
    return 0 <= label_smoothing <= 1 and input.shape[1] > 1 and (input.ndim == 2 or input.stride(1) == 1)


def _is_autocast(x: Tensor) -> bool:
    return x.dtype != torch.float64 and autocast_enabled(x.device)


def cross_entropy(chooser: Chooser, input: Tensor, target: Tensor, **settings: Any) -> Any:
    """`F.cross_entropy` hands a mode all its settings by name."""
    if not is_covered(input, target, **settings):
        return NotImplemented
    weight, ignored = widened(settings["weight"]), settings["ignore_index"]

    def of_rows(x: Tensor, labels: Tensor) -> Tensor:
        operands = x.flatten(0, -2), labels.reshape(-1, 1), weight
        rows = apply(chooser, CROSS_ENTROPY, operands, ignored, settings["label_smoothing"])
        return rows.view(labels.shape)

    losses = with_tasks_first(of_rows, input if input.ndim == 2 else input.movedim(1, -1), target)
    if settings["reduction"] != "none":
        losses = losses.sum()
    if settings["reduction"] == "mean":
        counts = target != ignored
        losses = losses / (counts if weight is None else weight[target * counts] * counts).sum()
    return losses if _is_autocast(input) else losses.to(input.dtype)


SUBSTITUTES: dict[Any, Callable[..., Any]] = {F.cross_entropy: cross_entropy}
