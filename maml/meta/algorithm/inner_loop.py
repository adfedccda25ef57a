"""The inner loop: gradient steps that stay differentiable."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from maml import torch_private
from maml.errors import UserError
from maml.functional.per_step import PerStep, is_stored, map_stored
from maml.functional.weights import Rebindable, Tensors, widened
from maml.meta.algorithm import update_rules
from maml.meta.algorithm.adapting import Adapt, Start, check_start, choose_adapting
from maml.meta.algorithm.own_rule import UserRule, check_rule
from maml.meta.algorithm.rates import LearningRate, Rate, Rates, rates_at, read_rates
from maml.meta.algorithm.update_rules import InnerOptimizer, UpdateRule
from maml.policy.recomputation import for_second_order
from maml.trees import map_tensors, split_tensors
from maml.validation import check_count

# How far the adapted weights can be differentiated: not at all, with the inner gradients as
# constants, or through them.
Order = Literal[0, 1, 2]

_PLAIN_SGD = InnerOptimizer()
# A weight of this many elements is updated on its own, as the graph of `add_many` keeps both operands.
_LARGE = 2**18


@dataclass(frozen=True)
class InnerState:
    """All that one inner step hands to the next."""

    #: The weights that adapt, in at least float32, and any others that the loop's `start` has set.
    weights: Tensors
    #: The initial weights if there is a proximal term, and the optimiser's state if it has any.
    rule: tuple[Tensors, Any]
    #: The number of steps so far.
    taken: int
    #: 1 if every tensor has tasks along its first axis, and 0 for a single task.
    task_axes: int

    def tensors(self) -> Tensors:
        """The weights by name, and the rule's tensors by their place."""
        return self.weights | {f"rule {place}": t for place, t in enumerate(split_tensors(self.rule)[0])}

    def as_leaves(self) -> "InnerState":
        """This state, detached, so that a new graph starts at its tensors."""
        weights, rule = map_tensors(
            lambda t: t.detach().requires_grad_(t.is_floating_point() or t.is_complex()),
            (self.weights, self.rule),
        )
        return replace(self, weights=weights, rule=rule)


@dataclass(frozen=True)
class InnerLoop:
    """Gradient steps on the parameters that `rates` names."""

    steps: int
    rates: Rates
    order: Order
    optimizer: UpdateRule = field(default_factory=InnerOptimizer)
    start: Start | None = None
    curvature: dict[str, list[Tensor]] = field(default_factory=dict)
    #: The loss gains half of this times the squared distance from the initial weights.
    proximal: float = 0.0
    #: The outer loss's share of the query loss after each step but the last, which takes the rest.
    earlier_weights: tuple[float | Tensor, ...] = ()
    #: The prefix of the weights' names, such as "model.", which `start` and a user's rule do not see.
    prefix: str = ""

    @property
    def built_in(self) -> InnerOptimizer | None:
        """The optimiser if it is an `InnerOptimizer`, and None if a user's code makes the updates."""
        ours = getattr(type(self.optimizer), "update", None) is InnerOptimizer.update
        return self.optimizer if ours and isinstance(self.optimizer, InnerOptimizer) else None

    @property
    def keeps_graphs(self) -> bool:
        """Whether every step leaves a graph, its own or its query's, for the outer backward pass."""
        return self.order == 2 or (self.order == 1 and bool(self.earlier_weights))

    def support_pass(self, forward: Callable[[], Any]) -> Any:
        """Call `forward`, whose loss `step` will descend. A recurrent layer may skip its fused kernel."""
        # Unless it adapts, as below ANIL's head, such a layer may need only a first derivative.
        if self.order == 2 and any("weight_hh" in name for name in self.rates):
            return for_second_order(forward)
        return forward()

    def begin(self, weights: Tensors, given: Tensors, task_axes: int = 0) -> InnerState:
        """The first state, from the tasks' copies of the adapting `weights` and those `given` by `start`."""
        # Copies, so that an inner gradient stops at each and does not go on to another that it came from.
        weights = weights | {
            self.prefix + name: (weight if self.order else weight.detach()).clone().requires_grad_()
            for name, weight in given.items()
        }
        with torch_private.unintercepted():
            weights |= {name: widened(weights[name]) for name in self.rates}
        moving, moments = {name: weights[name] for name in self.rates}, None
        if self.built_in is None:
            moments = UserRule(self.optimizer, task_axes, self.prefix).init(moving)
        elif not update_rules.is_plain_sgd(self.built_in):
            moments = InnerOptimizer.init(self.built_in, moving)
        return InnerState(weights, (moving if self.proximal else {}, moments), 0, task_axes)

    def step(self, state: InnerState, losses: Tensor) -> InnerState:
        """The next state, given the losses at this one's weights. Each task descends its own loss."""
        with torch_private.unintercepted():
            if not losses.requires_grad:
                raise UserError(
                    "The support loss does not depend on any trainable parameter. "
                    "Look for detach(), no_grad() or argmax in the model and the loss."
                )
            if losses.is_complex():
                raise UserError(f"The support loss must be a real number, but it is {losses.dtype}.")
            seed = torch.ones_like(losses)
        weights, moving = dict(state.weights), {name: state.weights[name] for name in self.rates}
        has_graph = self.order > 0  # It is then retained, as parts may be the caller's, and be needed again.
        gradients = torch_private.gradients_of(
            [losses], [*moving.values()], [seed], has_graph, self.order == 2
        )
        used = {name: g for name, g in zip(moving, gradients, strict=True) if g is not None}
        with nullcontext() if has_graph == torch.is_grad_enabled() else torch.set_grad_enabled(has_graph):
            rates = rates_at(self.rates, state.taken, weights, state.task_axes)
            # The built-in rules make many small calls, none of which a policy needs to see.
            with torch_private.unintercepted() if self.built_in else nullcontext():
                directions, moments = self._directions(used, state, moving)
                for name, weight in _descend(weights, directions, rates, state.task_axes).items():
                    weights[name] = weight.requires_grad_()
        return InnerState(weights, (state.rule[0], moments), state.taken + 1, state.task_axes)

    def mapped(self, fn: Callable[[Tensor], Tensor]) -> "InnerLoop":
        """A copy with `fn` applied to each of the loop's tensors, but for those in functions or modules."""
        rates, curvature = map_tensors(fn, (self.rates, self.curvature))
        schedules = {rate: None for rate in rates.values() if isinstance(rate, PerStep)}
        if schedules:
            schedules = {schedule: map_stored(fn, schedule) for schedule in schedules}
            rates = {name: schedules[r] if isinstance(r, PerStep) else r for name, r in rates.items()}
        held = {key: fn(v) for key, v in vars(self.built_in or _PLAIN_SGD).items() if isinstance(v, Tensor)}
        optimizer = replace(self.built_in, **held) if held and self.built_in else self.optimizer  # type: ignore[arg-type]
        return replace(self, rates=rates, curvature=curvature, optimizer=optimizer)

    def learnt(self) -> list[Tensor]:
        """The loop's own tensors that get a meta-gradient, such as rates. Those in closures are missed."""
        found: list[Tensor] = []
        self.mapped(lambda tensor: (found.append(tensor), tensor)[1])  # type: ignore[func-returns-value]
        found += [parameter for module in self.modules() for parameter in module.parameters()]
        return [tensor for tensor in found if tensor.requires_grad]

    def modules(self) -> list[nn.Module]:
        return [part for part in (self.optimizer, self.start) if isinstance(part, nn.Module)]

    def has_own_steps(self) -> bool:
        """Whether a user's code decides how far a gradient moves the weights."""
        return self.built_in is None or not all(map(is_stored, self.rates.values()))

    def _directions(self, grads: Tensors, state: InnerState, params: Tensors) -> tuple[Tensors, Any]:
        """The step's directions, and the optimiser's next state. `grads` lacks the unused weights."""
        settings, (initial, moments), axes = self.built_in, state.rule, state.task_axes
        only_sgd = settings and moments is None and not (settings.clip_norm or settings.clip_value)
        if only_sgd and not (self.proximal or self.curvature):
            return grads, None
        grads = {name: g.to_dense() for name, g in grads.items()}
        if self.proximal:
            grads = update_rules.add_proximal(grads, params, initial, self.proximal)
        if settings:
            grads = update_rules.clip(settings, grads, axes)
        if self.curvature:
            grads = {
                name: update_rules.precondition(g, self.curvature[name], axes) for name, g in grads.items()
            }
        if settings is None:
            return UserRule(self.optimizer, axes, self.prefix).update(grads, moments, params)
        return (
            (grads, None) if moments is None else update_rules.apply_moments(settings, grads, moments, params)
        )


def _descend(weights: Tensors, directions: Tensors, rates: dict[str, Rate], task_axes: int) -> Tensors:
    """The weights that have a direction, after the step. On a GPU, small ones of one rate share a launch."""
    moved: Tensors = {}
    groups: dict[tuple[float, torch.dtype, torch.device], list[str]] = {}
    for name, direction in directions.items():
        weight, rate = weights[name], rates[name]
        if isinstance(rate, Tensor):
            moved[name] = weight - direction * rate.to(weight)
        elif weight.is_cuda and weight.shape[task_axes:].numel() < _LARGE and _lie_alike(weight, direction):
            groups.setdefault((rate, weight.dtype, weight.device), []).append(name)
        else:
            moved[name] = torch.add(weight, direction, alpha=-rate)
    for (rate, _, _), names in groups.items():
        before, steps = ([side[name] for name in names] for side in (weights, directions))
        moved.update(zip(names, torch_private.add_many(before, steps, -rate), strict=True))
    return moved


def _lie_alike(a: Tensor, b: Tensor) -> bool:
    """Whether `add_many` can take the pair. With one that it cannot, it launches for every pair."""
    if torch_private.transformed() or not torch_private.have_plain_memory(a, b):
        return False
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    return all(
        n == 1 or ours == theirs for n, ours, theirs in zip(a.shape, a.stride(), b.stride(), strict=True)
    )


def plan_inner_loop(
    model: Rebindable,
    steps: int,
    lr: LearningRate,
    order: Order,
    optimizer: UpdateRule | None = None,
    adapt: Adapt = "all",
    start: Start | None = None,
    head: Callable[[], str] = str,
) -> InnerLoop:
    """Check the user's arguments against the model. `head` is asked for its name if `adapt` needs it."""
    steps = check_count("steps", steps, 0)
    check_rule(optimizer)
    check_start(start)
    if not model.trainable:
        raise UserError("The model has no parameter that requires grad, so there is nothing to adapt.")
    adapting = model.trainable if adapt == "all" else choose_adapting(model.model, adapt, head)
    if not adapting:
        raise UserError(f"With adapt={adapt}, the model has no trainable parameter to adapt.")
    rates = read_rates(model, adapting, lr, steps)
    return InnerLoop(steps, rates, order, _PLAIN_SGD if optimizer is None else optimizer, start)
