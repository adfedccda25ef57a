"""Check a model's second derivatives, with the policy and without it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from maml.diagnosis.check_differences import Subject, Verdict, compare, raised
from maml.diagnosis.check_float64 import Widening, hold_spectral_norms, run_repeatably, run_wide, wide_copy
from maml.diagnosis.check_layers import Trace, at_fault, named_layers, tracing
from maml.errors import UserError
from maml.functional.grad_mode import recording
from maml.functional.objective import Loss, Objective, evaluate
from maml.functional.trees import map_tensors
from maml.functional.weights import Rebindable
from maml.policy.policy import Policy

_MODEL, _LOSS = "the model", "the loss"


@dataclass(frozen=True, repr=False)
class Check:
    """What `check` found. Print it.

    Attributes:
        policy: The verdict under the policy, which is what this library's functions compute.
        stock: The verdict in stock PyTorch.
        kinds: The name and the class of each layer that either verdict blames.
    """

    policy: Verdict
    stock: Verdict
    kinds: tuple[tuple[str, str], ...] = ()

    @property
    def ok(self) -> bool:
        """Whether the second derivatives are right under the policy."""
        return self.policy.ok

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines, kinds = ["Second derivatives against finite differences, in float64"], dict(self.kinds)
        for side, verdict in (("with the policy", self.policy), ("stock PyTorch", self.stock)):
            lines.append(f"  {side:<17}{verdict.status}{'' if verdict.ok else ': ' + verdict.message}")
            blamed = [f"{name} ({kinds[name]})" if name in kinds else name for name in verdict.layers]
            lines += [f"  {'':<17}at fault: {name}" for name in blamed]
        return "\n".join(lines)


def check(model: nn.Module, loss_fn: Loss, batch: Any) -> Check:
    """Compare second derivatives with finite differences, with the policy and without, and name the
    layers at fault.

    It works on float64 copies, with dropout held fixed, and leaves the model and the random state
    as they were. An error in the model or the loss is reported in the result, not raised.

    Args:
        model: Any module, in the mode (train or eval) that you will use.
        loss_fn: `loss_fn(output, targets)` giving the batch's mean, or an `Objective`.
        batch: `(inputs, targets)`. A few samples are enough.

    Example:
        >>> import torch
        >>> model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)))
        >>> result = check(model, nn.MSELoss(), (torch.randn(4, 3), torch.randn(4, 2)))
        >>> result.ok, result.stock.status, result.stock.layers
        (True, 'wrong', ('0',))
    """
    original = Rebindable(model)
    if not original.trainable:
        raise UserError("The model has no parameter that requires grad, so there is nothing to check.")
    active = Policy.current()
    verdicts = []
    for policy in (Policy() if active.route == "stock" else active, Policy("stock")):
        with recording(), policy:
            verdicts.append(run_wide(original, lambda: _verdict(Rebindable(model), loss_fn, batch)))
    blamed = {name for verdict in verdicts for name in verdict.layers}
    kinds = [(name, type(layer).__name__) for name, layer in _layers(model).items() if name in blamed]
    return Check(verdicts[0], verdicts[1], tuple(kinds))


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    return {name or _MODEL: layer for name, layer in named_layers(model).items()}


class _LossLayer(nn.Module):
    """Lets the loss be traced and checked like a layer."""

    def __init__(self, loss_fn: Callable[[Any, Any], Tensor]) -> None:
        super().__init__()
        self.loss_fn = loss_fn

    def forward(self, output: Any, targets: Any) -> Tensor:
        return self.loss_fn(output, targets)


def _verdict(model: Rebindable, loss_fn: Loss, batch: Any) -> Verdict:
    layers = _layers(model.model)
    if callable(loss_fn) and not isinstance(loss_fn, type):
        layers[_LOSS] = loss_fn = _LossLayer(loss_fn)

    def loss() -> Tensor:
        return evaluate(model.model, loss_fn, map_tensors(wide_copy, batch))[0]

    def forward() -> Tensor:
        with Widening():
            return loss()

    trace = Trace()
    try:
        with tracing(layers, trace):
            depends = run_repeatably(model, {}, forward).requires_grad
    except Exception as error:
        if isinstance(error, UserError) and error not in trace.raisers:
            raise
        return replace(raised(error), layers=(trace.raisers.get(error, _LOSS),))
    if not depends:
        raise UserError(
            "The loss does not depend on any trainable parameter. "
            "Look for detach(), no_grad() or argmax in the model and the loss."
        )
    hold_spectral_norms(model, forward)
    verdict = compare(Subject(model, [], lambda _: loss()))
    if verdict.ok:
        return verdict
    blamed = at_fault(trace.calls, verdict)
    # An objective cannot be checked apart from the model, so it is blamed when nothing else is.
    if not blamed and verdict.status != "inconclusive":
        blamed = [_LOSS if isinstance(loss_fn, Objective) else _MODEL]
    return replace(verdict, layers=tuple(blamed))
