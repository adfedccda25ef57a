"""The inner loop: gradient steps that stay differentiable."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Literal

import torch
from torch import Tensor

from maml.counts import check_count
from maml.errors import UserError
from maml.functional.arguments import nearest_name
from maml.functional.grad_mode import recordable, recording
from maml.functional.weights import Rebindable, Tensors
from maml.meta.inner_optimizer import InnerOptimizer
from maml.meta.preconditioning import precondition

Rate = float | Tensor
LearningRate = Rate | Mapping[str, Rate]
# How far the adapted weights can be differentiated: not at all, with the inner gradients as
# constants, or through them.
Order = Literal[0, 1, 2]
_PLAIN = InnerOptimizer()


@dataclass(frozen=True)
class InnerLoop:
    """Steps on the parameters that `rates` names.

    A state holds those, and under names that end in a space and a word, all else that a step passes on.
    """

    steps: int
    rates: dict[str, Rate]
    order: Order
    #: Each parameter's own number of axes. A weight with one more has tasks along the first.
    ranks: dict[str, int] = field(default_factory=dict)
    optimizer: InnerOptimizer = field(default_factory=InnerOptimizer)
    #: Whether each rate is a vector with an entry per step. Later steps repeat the last.
    rates_per_step: bool = False
    curvature: dict[str, list[Tensor]] = field(default_factory=dict)
    #: The loss gains half of this times the squared distance from the initial weights.
    proximal: float = 0.0
    #: The outer loss's share of the query loss after each step but the last, which takes the rest.
    earlier_weights: tuple[float, ...] = ()

    def begin(self, weights: Tensors) -> Tensors:
        return weights | {f"{name} anchor": weight for name, weight in weights.items() if self.proximal}

    def weights(self, state: Tensors) -> Tensors:
        return {name: state[name] for name in self.rates}

    def task_axes(self, state: Tensors) -> int:
        name = next(iter(self.rates))
        return state[name].ndim - self.ranks[name]

    def step(
        self, loss_at: Callable[[Tensors], Tensor], state: Tensors, index: int
    ) -> tuple[Tensors, Tensor]:
        """The next state, and the loss at this one. With one loss per task, each descends its own."""
        weights = self.weights(state)
        loss = loss_at(weights)
        if not loss.requires_grad:
            raise UserError(
                "The support loss does not depend on any trainable parameter. "
                "Look for detach(), no_grad() or argmax in the model and the loss."
            )
        gradients = torch.autograd.grad(
            loss.sum(),
            list(weights.values()),
            create_graph=self.order == 2,
            # Parts of the graph may be the caller's, and be needed again.
            retain_graph=self.order > 0,
            allow_unused=True,
        )
        with torch.set_grad_enabled(self.order > 0):
            used = {name: g for name, g in zip(weights, gradients, strict=True) if g is not None}
            return self._update(dict(state), used, index), loss.detach()

    def _update(self, state: Tensors, gradients: Tensors, index: int) -> Tensors:
        axes = self.task_axes(state)
        if self.proximal or self.curvature or self.optimizer != _PLAIN:
            gradients = {name: g.to_dense() for name, g in gradients.items()}
        if self.proximal:
            # Also on a weight that this step's loss did not use.
            pulls = {name: state[name] - state[f"{name} anchor"] for name in self.rates}
            gradients = {
                name: gradients[name].add(pull, alpha=self.proximal)
                if name in gradients
                else pull * self.proximal
                for name, pull in pulls.items()
            }
        for name in self.rates:
            if name not in gradients:
                self.optimizer.skip(name, state, index)
        for name, gradient in self.optimizer.clip(gradients, axes).items():
            if name in self.curvature:
                gradient = precondition(gradient, self.curvature[name], axes)
            direction = self.optimizer.direction(name, gradient, state, index)
            state[name] = _descend(state[name], direction, self._rate(name, index)).requires_grad_()
        return state

    def _rate(self, name: str, index: int) -> Rate:
        rate = self.rates[name]
        return rate[min(index, len(rate) - 1)] if self.rates_per_step and isinstance(rate, Tensor) else rate


def _descend(weight: Tensor, direction: Tensor, rate: Rate) -> Tensor:
    if isinstance(rate, Tensor):
        return weight - direction * rate.to(weight)
    return torch.add(weight, direction, alpha=-rate)


def plan_inner_loop(
    model: Rebindable, steps: int, lr: LearningRate, order: Order, optimizer: InnerOptimizer | None
) -> InnerLoop:
    """Check the user's arguments against the model."""
    steps = check_count("steps", steps, 0)
    if not isinstance(optimizer, InnerOptimizer | None):
        raise UserError(
            f'optimizer must be such as maml.InnerOptimizer("adam"), not a {type(optimizer).__name__}.'
        )
    if not model.trainable:
        raise UserError("The model has no parameter that requires grad, so there is nothing to adapt.")
    given = _by_name(model, dict(lr.items())) if hasattr(lr, "items") else dict.fromkeys(model.trainable, lr)
    with recording():
        rates = recordable({name: _checked(given[name], name, p) for name, p in model.trainable.items()})
    # A rate of 0 keeps a parameter out of the loop, so that tasks share it.
    moving = {name: rate for name, rate in rates.items() if isinstance(rate, Tensor) or rate != 0}
    ranks = {name: parameter.ndim for name, parameter in model.trainable.items()}
    return InnerLoop(steps, moving or rates, order, ranks, optimizer or _PLAIN)


def _by_name(model: Rebindable, lr: dict[str, Rate]) -> dict[str, Rate]:
    known = [name for name, _ in model.model.named_parameters(remove_duplicate=False)]
    for name in lr:
        if name not in known:
            nearest = nearest_name(name, known)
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
