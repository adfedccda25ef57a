"""The inner loop: gradient steps that stay differentiable."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from maml import torch_private
from maml.errors import UserError
from maml.functional.trees import map_tensors, recordable, recording, split_tensors
from maml.functional.weights import Rebindable, Tensors
from maml.meta.algorithm.update_rules import (
    Chain,
    Clip,
    Descent,
    InnerOptimizer,
    Precondition,
    Proximal,
    UpdateRule,
)
from maml.validation import Range, check_count, nearest_name

Rate = float | Tensor
LearningRate = Rate | Mapping[str, Rate]
# How far the adapted weights can be differentiated: not at all, with the inner gradients as
# constants, or through them.
Order = Literal[0, 1, 2]

_PLAIN_SGD = InnerOptimizer()


@dataclass(frozen=True)
class InnerState:
    """All that one inner step hands to the next."""

    weights: Tensors
    #: The update rule's own state, such as Adam's moments.
    rule: Any
    #: The number of steps so far.
    taken: int
    #: 1 if every tensor has tasks along its first axis, and 0 for a single task.
    task_axes: int

    def tensors(self) -> Tensors:
        """The weights by name, and the rule's tensors by their place."""
        return self.weights | {f"rule {place}": t for place, t in enumerate(split_tensors(self.rule)[0])}

    def as_leaves(self) -> "InnerState":
        """This state, detached, so that a new graph starts at its tensors."""
        weights, rule = map_tensors(lambda t: t.detach().requires_grad_(), (self.weights, self.rule))
        return replace(self, weights=weights, rule=rule)


@dataclass(frozen=True)
class InnerLoop:
    """Gradient steps on the parameters that `rates` names."""

    steps: int
    rates: dict[str, Rate]
    order: Order
    optimizer: InnerOptimizer = field(default_factory=InnerOptimizer)
    #: Whether each rate is a vector with an entry per step. Later steps repeat the last.
    rates_per_step: bool = False
    curvature: dict[str, list[Tensor]] = field(default_factory=dict)
    #: The loss gains half of this times the squared distance from the initial weights.
    proximal: float = 0.0
    #: The outer loss's share of the query loss after each step but the last, which takes the rest.
    earlier_weights: tuple[float | Tensor, ...] = ()

    def begin(self, weights: Tensors, task_axes: int = 0) -> InnerState:
        return InnerState(weights, self._rule(task_axes).init(weights), 0, task_axes)

    def step(self, state: InnerState, losses: Tensor) -> InnerState:
        """The next state, given the losses at this one's weights. Each task descends its own loss."""
        if not losses.requires_grad:
            raise UserError(
                "The support loss does not depend on any trainable parameter. "
                "Look for detach(), no_grad() or argmax in the model and the loss."
            )
        weights = dict(state.weights)
        gradients = torch.autograd.grad(
            losses.sum(),
            list(weights.values()),
            create_graph=self.order == 2,
            # Parts of the graph may be the caller's, and be needed again.
            retain_graph=self.order > 0,
            allow_unused=True,
        )
        used = {name: g for name, g in zip(weights, gradients, strict=True) if g is not None}
        # Many small calls, none of which a policy needs to see.
        with torch_private.unintercepted(), torch.set_grad_enabled(self.order > 0):
            directions, rule = self._rule(state.task_axes).update(used, state.rule, state.weights)
            for name, direction in directions.items():
                weights[name] = _descend(weights[name], direction, self._rate(name, state.taken))
                weights[name].requires_grad_()
        return InnerState(weights, rule, state.taken + 1, state.task_axes)

    def _rule(self, task_axes: int) -> UpdateRule:
        settings = self.optimizer
        rules: list[UpdateRule] = []
        if self.proximal:
            rules.append(Proximal(self.proximal))
        if settings.clip_norm or settings.clip_value:
            rules.append(Clip(settings.clip_norm, settings.clip_value, task_axes))
        if self.curvature:
            rules.append(Precondition(self.curvature, task_axes))
        if settings.name != "sgd" or settings.momentum or settings.weight_decay:
            rules.append(Descent(settings))
        return Chain(tuple(rules))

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
    if type(lr) is float and Range().holds(lr):  # One check serves every parameter.
        return InnerLoop(steps, dict.fromkeys(model.trainable, lr), order, optimizer or _PLAIN_SGD)
    given = _by_name(model, dict(lr.items())) if hasattr(lr, "items") else dict.fromkeys(model.trainable, lr)
    with recording():
        rates = recordable({name: _checked(given[name], name, p) for name, p in model.trainable.items()})
    # A rate of 0 keeps a parameter out of the loop, so that tasks share it.
    moving = {name: rate for name, rate in rates.items() if isinstance(rate, Tensor) or rate != 0}
    return InnerLoop(steps, moving or rates, order, optimizer or _PLAIN_SGD)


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


def _checked(rate: Any, name: str, parameter: Tensor) -> Rate:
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
    if not Range().holds(rate):
        raise UserError(
            f"lr must be a finite number, a tensor, or a dict of them by parameter name, not {rate!r}."
        )
    return float(rate)
