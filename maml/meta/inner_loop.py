"""The inner loop: gradient steps that stay differentiable."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Literal

import torch
from torch import Tensor

from maml.errors import UserError
from maml.functional.grad_mode import recordable
from maml.functional.weights import Rebindable, Tensors

Rate = float | Tensor
LearningRate = Rate | Mapping[str, Rate]
# How far the adapted weights can be differentiated: not at all, with the inner gradients as
# constants, or through them.
Order = Literal[0, 1, 2]


@dataclass(frozen=True)
class InnerLoop:
    """Plain SGD on the parameters that `rates` names."""

    steps: int
    rates: dict[str, Rate]
    order: Order

    def step(self, loss_at: Callable[[Tensors], Tensor], weights: Tensors) -> tuple[Tensors, Tensor]:
        """The next weights, and the loss at these. With one loss per task, each descends its own."""
        loss = loss_at(weights)
        if not loss.requires_grad:
            raise UserError(
                "The support loss does not depend on any trainable parameter. "
                "Look for detach(), no_grad() or argmax in the model and the loss."
            )
        gradients = torch.autograd.grad(
            loss.sum(),
            [weights[name] for name in self.rates],
            create_graph=self.order == 2,
            # Parts of the graph may be the caller's, and be needed again.
            retain_graph=self.order > 0,
            allow_unused=True,
        )
        updated = dict(weights)
        for (name, rate), gradient in zip(self.rates.items(), gradients, strict=True):
            if gradient is not None:
                with torch.set_grad_enabled(self.order > 0):
                    updated[name] = _descend(weights[name], gradient, rate).requires_grad_()
        return updated, loss.detach()


def _descend(weight: Tensor, gradient: Tensor, rate: Rate) -> Tensor:
    if isinstance(rate, Tensor):
        return weight - rate.to(weight) * gradient
    return torch.add(weight, gradient, alpha=-rate)


def plan_inner_loop(model: Rebindable, steps: int, lr: LearningRate, order: Order) -> InnerLoop:
    """Check the user's arguments against the model."""
    if isinstance(steps, bool) or not isinstance(steps, Integral) or steps < 0:
        raise UserError(f"steps must be a whole number, 0 or more, not {steps!r}.")
    if not model.trainable:
        raise UserError("The model has no parameter that requires grad, so there is nothing to adapt.")
    given = _by_name(model, dict(lr.items())) if hasattr(lr, "items") else dict.fromkeys(model.trainable, lr)
    rates = recordable({name: _checked(given[name], name, p) for name, p in model.trainable.items()})
    # A rate of 0 keeps a parameter out of the loop, so that tasks share it.
    moving = {name: rate for name, rate in rates.items() if isinstance(rate, Tensor) or rate != 0}
    return InnerLoop(int(steps), moving or rates, order)


def _by_name(model: Rebindable, lr: dict[str, Rate]) -> dict[str, Rate]:
    known = [name for name, _ in model.model.named_parameters(remove_duplicate=False)]
    for name in lr:
        if name not in known:
            nearest = get_close_matches(str(name), known, n=1, cutoff=0)[0]
            raise UserError(
                f"lr names {name!r}, which is not a parameter of the model. Did you mean {nearest!r}?"
            )
    if missing := [name for name in model.trainable if name not in lr]:
        raise UserError(
            f"lr has no rate for {', '.join(missing)}. Give 0 for a parameter that should not adapt."
        )
    return lr


def _checked(rate: object, name: str, parameter: Tensor) -> Rate:
    if isinstance(rate, Tensor):
        sizes = zip(reversed(rate.shape), reversed(parameter.shape), strict=False)
        if rate.numel() == 1:
            return rate.reshape(())
        if rate.ndim > parameter.ndim or any(ours not in (1, theirs) for ours, theirs in sizes):
            raise UserError(
                f"lr has shape {tuple(rate.shape)}, which does not fit {name} "
                f"of shape {tuple(parameter.shape)}. Pass a dict of rates by parameter name."
            )
        return rate
    if isinstance(rate, bool) or not isinstance(rate, Real) or not math.isfinite(rate):
        raise UserError(
            f"lr must be a finite number, a tensor, or a dict of them by parameter name, not {rate!r}."
        )
    return float(rate)
