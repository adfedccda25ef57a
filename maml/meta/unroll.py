"""Differentiate through the inner loop, keeping the graphs of only its last steps.

An earlier step leaves behind its weights, buffers and random state. On the way back it runs again
from those, with a graph, so memory holds one such graph at a time.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from maml.errors import UserError
from maml.functional.random_state import RandomState
from maml.functional.weights import Tensors
from maml.meta.gradient_sum import GradientSum
from maml.meta.learners import Learner
from maml.meta.problem import Problem
from maml.meta.result import Outcome


class NotRepeatable(Exception):
    """A step cannot be run again with the same result."""


@dataclass(frozen=True)
class _Mark:
    weights: Tensors
    learner: Learner
    random: RandomState


def backward_through_steps(problem: Problem, learner: Learner, kept: int, total: GradientSum) -> Outcome:
    """Add the learner's tasks' share of the meta-gradient to `total`."""
    outcome, marks = Outcome(), []
    weights = problem.start(learner)
    without_graph = replace(problem, loop=replace(problem.loop, order=0))
    for _ in range(problem.loop.steps - kept):
        marks.append(_Mark(_as_leaves(weights), learner.fork(), RandomState.of(weights.values())))
        weights = _as_leaves(without_graph.step(learner, _as_leaves(weights), outcome))
        if learner.buffers_have_graph():
            raise NotRepeatable("the model carries a graph from one call to the next in a buffer")

    gradients = _last_steps(problem, learner, weights, kept, outcome, total, weights if marks else {})
    if not marks:
        return outcome
    again = Outcome()
    while marks:
        mark = marks.pop()
        with mark.random.replayed():
            gradients = total.add(problem.step(mark.learner, mark.weights, again), gradients, mark.weights)
    _check_repeated(outcome.support_losses, again.support_losses[::-1])
    total.add(problem.start(learner), gradients, {})
    return outcome


def _last_steps(
    problem: Problem,
    learner: Learner,
    weights: Tensors,
    steps: int,
    outcome: Outcome,
    total: GradientSum,
    inputs: Tensors,
) -> Tensors:
    for _ in range(steps):
        weights = problem.step(learner, weights, outcome)
    losses = problem.score(learner, weights, outcome)
    if not losses.requires_grad:
        raise UserError(
            "The query loss does not depend on anything that requires grad. "
            "Look for detach(), no_grad() or argmax in the model and the loss."
        )
    share = torch.full_like(losses, 1 / problem.support.count)
    return total.add({"loss": losses}, {"loss": share}, inputs)


def _as_leaves(weights: Tensors) -> Tensors:
    return {name: weight.detach().requires_grad_() for name, weight in weights.items()}


def _check_repeated(first: list[Tensor], second: list[Tensor]) -> None:
    before, after = torch.stack(first[: len(second)]), torch.stack(second)
    if before.device.type == "meta":
        return
    # The policy may have moved to another kernel in between, which rounds differently.
    coarse = before.dtype.itemsize < 4 or torch.is_autocast_enabled(before.device.type)
    tolerance = 1e-9 if before.dtype == torch.float64 else 5e-2 if coarse else 1e-3
    if not torch.allclose(after, before, rtol=tolerance, atol=tolerance * 1e-3, equal_nan=True):
        raise NotRepeatable("an inner step gave another loss when it was run again")
