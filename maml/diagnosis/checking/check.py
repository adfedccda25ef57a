"""Check a model's second derivatives, with the policy and without it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from maml.curvature.hvp import hvp
from maml.diagnosis.checking.batching import compare_batching
from maml.diagnosis.checking.differences import Subject, Verdict, compare, raised
from maml.diagnosis.checking.float64 import hold_spectral_norms, run_repeatably, run_wide, wide_copy, widely
from maml.diagnosis.checking.layers import MODEL, at_fault, named_layers, tracing
from maml.errors import UserError
from maml.functional.objective import Loss, Objective, evaluate, has_side_effects, score
from maml.functional.python_state import without_trace
from maml.functional.weights import Rebindable
from maml.meta.algorithm.inner_loop import plan_inner_loop
from maml.meta.engine.data_parallel import without_ddp
from maml.meta.engine.driver import Estimator
from maml.meta.engine.memory import Limits
from maml.meta.engine.problem import Problem
from maml.meta.engine.unroll import backward_through_steps
from maml.policy.library_call import library_call
from maml.policy.policy import Policy
from maml.trees import map_tensors, recording

_LOSS = "the loss"
_NOT_COMPARED = Verdict("inconclusive", message="not compared, as a single task fails already")
# As many tasks as it takes for every way of batching to come in, of which so many differ.
_TASKS, _DISTINCT_TASKS = 8, 2
_INNER_RATE = 0.01


@dataclass(frozen=True, repr=False)
class Check:
    """What `check` found. It prints as a summary, and its truth value is `ok`.

    Each of its three verdicts has a `status` ("ok", "wrong", "raises" or "inconclusive"), the largest
    relative `error`, a `message` with the reason, and the names of the `layers` at fault.

    Attributes:
        policy: The verdict on second derivatives under the policy, as this library's functions compute them.
        stock: The verdict on second derivatives in stock PyTorch.
        batched: The verdict on the meta-gradient of batched tasks, against a plain loop over them.
        kinds: The name and the class name of each layer that `policy` or `stock` blames.
    """

    policy: Verdict
    stock: Verdict
    kinds: tuple[tuple[str, str], ...] = ()
    batched: Verdict = _NOT_COMPARED

    @property
    def ok(self) -> bool:
        """Whether second derivatives are right under the policy, and batching was not found wrong."""
        return self.policy.ok and self.batched.status != "wrong"

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines, kinds = ["Second derivatives against finite differences, in float64"], dict(self.kinds)
        for side, verdict in (("with the policy", self.policy), ("stock PyTorch", self.stock)):
            lines.append(_line(side, verdict))
            blamed = [f"{name} ({kinds[name]})" if name in kinds else name for name in verdict.layers]
            lines += [f"  {'':<17}at fault: {name}" for name in blamed]
        lines += ["The meta-gradient against a plain loop over tasks", _line("batched tasks", self.batched)]
        if self.batched.status == "wrong":
            lines.append(f"  {'':<17}pass tasks_per_batch=1 for the plain loop")
        return "\n".join(lines)


def _line(side: str, verdict: Verdict) -> str:
    return f"  {side:<17}{verdict.status}{'' if verdict.ok else ': ' + verdict.message}"


def check(model: nn.Module, loss_fn: Loss, batch: Any) -> Check:
    """Test a model's second derivatives against finite differences, and name the layers at fault.

    The test runs in stock PyTorch and under the active policy, or under an "auto" policy if the active one is
    "stock". It also compares the meta-gradient of batched tasks with that of a plain loop. It works on
    float64 copies with dropout held fixed, and leaves the model, the batch and the random state as they were.

    Args:
        model: Any module, in the mode (train or eval) that you will use.
        loss_fn: A function `loss_fn(output, targets)` that returns the batch's mean loss, or an `Objective`.
        batch: A pair `(inputs, targets)`, or whatever the `Objective` takes. A few samples are enough.

    Returns:
        A `Check`. An error in the model or the loss is reported there, and is not raised.

    Raises:
        UserError: The model has nothing to train, the batch is not a pair, or the loss is not one number
            that depends on the parameters.

    Example:
        >>> import torch, torch.nn as nn, maml
        >>> model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)))
        >>> result = maml.check(model, nn.MSELoss(), (torch.randn(4, 3), torch.randn(4, 2)))
        >>> result.ok, result.stock.status, result.stock.layers
        (True, 'wrong', ('0',))
    """
    active = Policy.current()
    policy, verdicts = Policy() if active.route == "stock" else active, []
    with library_call(model), recording():
        original = Rebindable(model)
        if not original.trainable:
            raise UserError("The model has no parameter that requires grad, so there is nothing to check.")
        for side in (policy, Policy("stock")):
            with side:
                verdict = run_wide(original, lambda: _verdict(Rebindable(model), loss_fn, batch))
                of_dtype = verdict.status == "raises" and re.search("(?i)double|float|dtype", verdict.message)
                if of_dtype and _runs_as_it_is(original, loss_fn, batch):
                    verdict = Verdict("inconclusive", message=f"it fails only in float64: {verdict.message}")
                verdicts.append(verdict)
        with policy:
            batched = _NOT_COMPARED if verdicts[0].status == "raises" else _batched(model, loss_fn, batch)
    blamed = {name for verdict in verdicts for name in verdict.layers}
    kinds = [(name, type(layer).__name__) for name, layer in named_layers(model).items() if name in blamed]
    return Check(verdicts[0], verdicts[1], tuple(kinds), batched)


def _evaluated(loss_fn: Loss, model: nn.Module, batch: Any) -> tuple[Tensor, Any]:
    """Every pass of the check finds the batch as it was given."""
    return without_trace(batch, partial(evaluate, model, loss_fn, batch))


def _runs_as_it_is(model: Rebindable, loss_fn: Loss, batch: Any) -> bool:
    """Whether a second derivative can be taken in the model's own precision."""
    try:
        run_repeatably(model, {}, partial(hvp, model.model, loss_fn, batch, model.trainable))
    except Exception:
        return False
    return True


def _batched(model: nn.Module, loss_fn: Loss, batch: Any) -> Verdict:
    generator = torch.Generator().manual_seed(0)

    def varied(tensor: Tensor) -> Tensor:
        """Each entry shrinks a little, so that a probability stays one. Whole numbers may be indices."""
        if (
            not tensor.is_floating_point()
            or tensor.layout != torch.strided
            or torch.equal(tensor, tensor.round())
        ):
            return tensor
        noise = torch.rand(tensor.shape, generator=generator, dtype=torch.float32, device="cpu")
        return tensor.detach() * (1 - noise.to(tensor) / 10)

    def plan(support: Any, query: Any) -> tuple[Problem, Estimator]:
        rebindable = without_ddp(model)
        loop = plan_inner_loop(rebindable, 1, _INNER_RATE, 2, None)
        loss = Objective(partial(_evaluated, loss_fn), side_effects=has_side_effects(loss_fn))
        return Problem.of(rebindable, loop, loss, support, None, query), backward_through_steps

    tasks = [map_tensors(varied, (batch, batch)) for _ in range(_DISTINCT_TASKS)]
    return compare_batching(model, plan, tasks, _TASKS, Limits(), always_wide=True)


class _LossLayer(nn.Module):
    """Lets the loss be traced and checked like a layer."""

    def __init__(self, loss_fn: Callable[[Any, Any], Tensor]) -> None:
        super().__init__()
        self.loss_fn = loss_fn

    def forward(self, output: Any, targets: Any) -> Tensor:
        return score(self.loss_fn, output, targets)


def _verdict(model: Rebindable, loss_fn: Loss, batch: Any) -> Verdict:
    layers = named_layers(model.model)
    if callable(loss_fn) and not isinstance(loss_fn, type):
        layers[_LOSS] = loss_fn = _LossLayer(loss_fn)

    def loss() -> Tensor:
        return _evaluated(loss_fn, model.model, map_tensors(wide_copy, batch))[0]

    forward = partial(widely, loss)
    with tracing(layers) as (calls, raisers):
        try:
            depends = run_repeatably(model, {}, forward).requires_grad
        except Exception as error:
            if isinstance(error, UserError) and error not in raisers:
                raise
            return replace(raised(error), layers=(raisers.get(error, _LOSS),))
    if not depends:
        raise UserError(
            "The loss does not depend on any trainable parameter. "
            "Look for detach(), no_grad() or argmax in the model and the loss."
        )
    hold_spectral_norms(model, forward)
    verdict = compare(Subject(model, [], lambda _: loss()))
    if verdict.ok:
        return verdict
    blamed = at_fault(calls, verdict)
    # An objective cannot be checked apart from the model, so it is blamed when nothing else is.
    if not blamed and verdict.status != "inconclusive":
        blamed = [_LOSS if isinstance(loss_fn, Objective) else MODEL]
    return replace(verdict, layers=tuple(blamed))
