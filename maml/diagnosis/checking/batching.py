"""Compare the meta-gradient of batched tasks with its plain twin, a loop over the tasks.

Two right computations can differ in float32, where rounding flips a ReLU or a pool's choice. So a small gap
passes at once, and a larger one is settled in float64. A fault that only the narrow kernels have must be
large, and far larger than the plain loop's own rounding.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maml.diagnosis.checking.differences import Verdict, off_the_kinks, raised
from maml.diagnosis.checking.float64 import Widening, run_repeatably, wide_copy
from maml.functional.python_state import without_trace
from maml.functional.weights import Rebindable, Tensors
from maml.meta.engine.driver import Estimator, gradient_over_tasks
from maml.meta.engine.memory import Limits, separate_footprints
from maml.meta.engine.problem import Problem
from maml.policy.library_call import interrupt_behind, library_call
from maml.policy.policy import Policy, scratch_copy
from maml.randomness import RandomState, foreign_streams, torch_streams
from maml.torch_private import Mode
from maml.trees import map_tensors, recording

# From the support and query sets of some tasks to the work. It reads the model's tensors when it is called.
Planner = Callable[[Any, Any], tuple[Problem, Estimator]]
# One task's support set and query set.
Task = tuple[Any, Any]

_CLOSE, _CLOSE_IN_FLOAT64 = 1e-3, 1e-6
_GROSS, _TIMES_ROUNDING = 0.1, 10
# A tensor is held to its own size, down to this share of the whole gradient's.
_SMALLEST_SHARE = 1e-2
_ATTEMPTS = 3
_LOSSES = "the query losses"


def compare_batching(
    model: nn.Module,
    plan: Planner,
    tasks: list[Task],
    count: int,
    limits: Limits,
    *,
    always_wide: bool = False,
) -> Verdict:
    """Judge `count` batched tasks that repeat the few `tasks`, which the plain loop then runs once each.

    The model, the random streams and the active policy's report and choices stay as they were.
    """
    with library_call(model), recording(), separate_footprints(model), scratch_copy(Policy.current()):
        held = Rebindable(model)
        is_wide = all(p.dtype in (torch.float64, torch.complex128) for p in held.trainable.values())
        try:
            for seed in range(_ATTEMPTS):
                # A fault is there at every point, and a tie is not.
                both = partial(_loop_and_batch, held, plan, tasks[:count], count, limits, seed)
                if (verdict := _judge(both, is_wide, always_wide)).status != "wrong":
                    break
        except _Noisy:
            return Verdict("inconclusive", message="the model draws random numbers that cannot be held fixed")
        except Exception as error:
            if interrupt_behind(error):
                raise
            return raised(error)
    return verdict


def _judge(both: Callable[..., tuple[Tensors, Tensors]], is_wide: bool, always_wide: bool) -> Verdict:
    plain, batched = both(wide=False)
    if not all(tensor.isfinite().all() for tensor in plain.values()):
        return Verdict("inconclusive", message="the plain loop's meta-gradient is not finite")
    gap, name = _gap(batched, plain)
    if gap <= (_CLOSE_IN_FLOAT64 if is_wide or always_wide else _CLOSE):
        return Verdict("ok", gap)
    try:
        exact, wide = (plain, batched) if is_wide else both(wide=True)
    except RuntimeError as error:  # The model may not run in float64, or not fit in memory then.
        if interrupt_behind(error):
            raise
        return _wrong(gap, name) if gap > _GROSS else Verdict("ok", gap)
    wide_gap, wide_name = _gap(wide, exact)
    if wide_gap > _CLOSE_IN_FLOAT64:
        return _wrong(wide_gap, wide_name)
    if _gap(batched, exact)[0] > max(_GROSS, _TIMES_ROUNDING * _gap(plain, exact)[0]):
        return _wrong(gap, f"{name}, though not in float64")
    return Verdict("ok", wide_gap)


def _wrong(gap: float, name: str) -> Verdict:
    size = "not finite" if gap == torch.inf else f"off by {100 * gap:.{2 if gap < 0.1 else 3}g} %"
    return Verdict("wrong", gap, f"{size} in {name}")


def _gap(ours: Tensors, theirs: Tensors) -> tuple[float, str]:
    """The largest relative difference, and where it is."""
    sizes = {name: float(tensor.norm()) for name, tensor in theirs.items()}
    floor = _SMALLEST_SHARE * sum(size**2 for name, size in sizes.items() if name != _LOSSES) ** 0.5
    gaps = {
        name: float((ours[name] - theirs[name]).norm().nan_to_num(torch.inf, torch.inf)) / (size + floor or 1)
        for name, size in sizes.items()
    }
    name = max(gaps, key=gaps.__getitem__)
    return gaps[name], name


def _loop_and_batch(
    model: Rebindable, plan: Planner, tasks: list[Task], count: int, limits: Limits, seed: int, *, wide: bool
) -> tuple[Tensors, Tensors]:
    """The losses and the gradient of the loop and of the batch, a little off the model's weights."""
    copy = wide_copy if wide else lambda tensor: tensor.detach().clone()
    generator = torch.Generator().manual_seed(seed)
    parameters = {
        name: _jittered(copy(p), generator).requires_grad_() if p.requires_grad else copy(p)
        for name, p in model.parameters.items()
    }
    buffers = {name: copy(buffer) for name, buffer in model.buffers.items()}
    drew: list[bool] = []

    def run(order: list[int], limits: Limits) -> Tensors:
        def in_model() -> Tensors:
            support, query = zip(*(map_tensors(copy, tasks[task]) for task in order), strict=True)
            problem, estimator = plan(list(support), list(query))
            random, foreign = RandomState(torch_streams(parameters.values())), RandomState(foreign_streams())
            with Widening() if wide else nullcontext(), _WithoutNoise():
                losses, gradient = gradient_over_tasks(problem, limits, estimator)
            if random.has_moved():
                raise _Noisy
            drew.append(foreign.has_moved())
            return {name: wide_copy(t).cpu() for name, t in (gradient | {_LOSSES: losses}).items()}

        return run_repeatably(Rebindable(model.model), {}, partial(without_trace, tasks, in_model))

    def both() -> tuple[Tensors, Tensors]:
        order, one_by_one = [place % len(tasks) for place in range(count)], Limits(limits.memory_budget, 1)
        alone = [run([task], one_by_one) for task in range(len(tasks))]
        if any(drew):  # From Python or NumPy, so each task's numbers depend on its place.
            return run(order, one_by_one), run(order, limits)
        plain = {name: torch.stack([alone[task][name] for task in order]).mean(0) for name in alone[0]}
        return plain | {_LOSSES: torch.cat([alone[task][_LOSSES] for task in order])}, run(order, limits)

    return model.run(parameters, buffers, both)


def _jittered(tensor: Tensor, generator: torch.Generator) -> Tensor:
    noise = torch.rand(tensor.shape, generator=generator, dtype=torch.float32, device="cpu").to(tensor)
    return tensor.copy_(off_the_kinks(tensor, noise))


class _Noisy(Exception):
    """The two sides would see other random numbers."""


class _WithoutNoise(Mode):
    """Turns dropout off, and gives every task the same fixed pattern in place of other common draws."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _QUIET.get(func, func)(*args, **(kwargs or {}))


def _unchanged(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return input


def _fill(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    steps = torch.arange(1, 1 + prod(tensor.shape), dtype=torch.float32, device=tensor.device)
    return tensor.copy_((steps * 0.618 % 1).view(tensor.shape))


def _filled(empty: Callable[..., Tensor], *args: Any, generator: Any = None, **kwargs: Any) -> Tensor:
    return _fill(empty(*args, **kwargs))


_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_QUIET: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.dropout, *(getattr(F, name) for name in _DROPOUTS)), _unchanged),
    **dict.fromkeys((torch.rand, torch.randn), partial(_filled, torch.empty)),
    **dict.fromkeys((torch.rand_like, torch.randn_like), partial(_filled, torch.empty_like)),
    **dict.fromkeys((Tensor.uniform_, Tensor.normal_), _fill),
    Tensor.bernoulli_: lambda tensor, *args, **kwargs: tensor.fill_(1),
}
