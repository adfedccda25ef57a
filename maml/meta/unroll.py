"""Differentiate through the inner loop, keeping the graphs of only its last steps.

An earlier step leaves behind its weights, buffers and random state. On the way back it runs again
from those, with a graph, so memory holds one such graph at a time.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from maml.errors import UserError
from maml.functional.phases import phase
from maml.functional.random_state import RandomState
from maml.functional.weights import Tensors
from maml.meta.gradient_sum import GradientSum
from maml.meta.learners import Learner
from maml.meta.problem import Problem
from maml.meta.result import Outcome
from maml.ops.autocast import autocast_enabled
from maml.policy.policy import Policy, scratch_copy


class NotRepeatable(Exception):
    """A step cannot be run again with the same result."""


@dataclass(frozen=True)
class _Mark:
    index: int
    state: Tensors
    learner: Learner
    random: RandomState


def backward_through_steps(problem: Problem, learner: Learner, kept: int, total: GradientSum) -> Outcome:
    """Add the learner's tasks' share of the meta-gradient to `total`."""
    outcome, marks, steps = Outcome(), [], problem.loop.steps
    state, kept = problem.start(learner), kept if problem.head is None else steps
    problem = problem.past_body(learner, state, outcome)
    for index in range(steps - kept):
        marks.append(_Mark(index, as_leaves(state), learner.fork(), RandomState.of(state.values())))
        with marks[-1].random.watching():
            state = as_leaves(_without_graph(problem).step(learner, as_leaves(state), outcome, index))
        if learner.buffers_have_graph():
            raise NotRepeatable("the model carries a graph from one call to the next in a buffer")

    gradients = _last_steps(problem, learner, state, steps - kept, outcome, total)
    if not marks:
        return outcome
    again, first = Outcome(), marks[0]
    while marks:
        mark = marks.pop()
        fork, outputs = _repeat(problem, mark, again)
        for losses in _earlier_losses(problem, fork, outputs, mark.index + 1):
            outputs, gradients = outputs | {" loss": losses}, gradients | {" loss": _share(problem, losses)}
        gradients = total.add(outputs, gradients, mark.state)
    if not _repeated(problem, first, outcome.support_losses, again.support_losses[::-1]):
        raise NotRepeatable("an inner step gave another loss when it was run again")
    total.add(problem.start(learner), gradients, {})
    return outcome


def _last_steps(
    problem: Problem, learner: Learner, state: Tensors, taken: int, outcome: Outcome, total: GradientSum
) -> Tensors:
    """From the state after `taken` steps. Returns the gradient of that state, unless it is the first."""
    loop, inputs, earlier = problem.loop, state if taken else {}, []
    for index in range(taken, loop.steps):
        state = problem.step(learner, state, outcome, index)
        earlier += _earlier_losses(problem, learner, state, index + 1)
    losses = problem.score(learner, state, outcome, loop.steps)
    if loop.earlier_weights:
        losses = sum(earlier, losses * (1 - sum(loop.earlier_weights)))
    return send_back_losses(problem, losses, total, inputs)


def _earlier_losses(problem: Problem, learner: Learner, state: Tensors, taken: int) -> list[Tensor]:
    """The weighted query losses after `taken` steps, if the outer loss has such a term before the last."""
    weights = problem.loop.earlier_weights[taken - 1 : taken]
    return [weight * problem.score(learner.fork(), state, Outcome(), taken) for weight in weights]


def send_back_losses(problem: Problem, losses: Tensor, total: GradientSum, inputs: Tensors) -> Tensors:
    if not losses.requires_grad:
        raise UserError(
            "The query loss does not depend on anything that requires grad. "
            "Look for detach(), no_grad() or argmax in the model and the loss."
        )
    return total.add({"loss": losses}, {"loss": _share(problem, losses)}, inputs)


def _share(problem: Problem, losses: Tensor) -> Tensor:
    return torch.full_like(losses, 1 / problem.support.count)


def as_leaves(state: Tensors) -> Tensors:
    return {name: tensor.detach().requires_grad_() for name, tensor in state.items()}


def _without_graph(problem: Problem) -> Problem:
    return replace(problem, loop=replace(problem.loop, order=0))


def _repeat(problem: Problem, mark: _Mark, outcome: Outcome) -> tuple[Learner, Tensors]:
    # Only the step is replayed: a backward pass that draws numbers must get fresh ones.
    with phase("recomputation"), mark.random.replayed():
        learner = mark.learner.fork()
        return learner, problem.step(learner, mark.state, outcome, mark.index)


def _repeated(problem: Problem, mark: _Mark, first: list[Tensor], second: list[Tensor]) -> bool:
    """Whether the losses show that the steps which were differentiated are those which were taken."""
    before, after = torch.stack(first[: len(second)]), torch.stack(second)
    if before.is_meta or _close(before, after, 0):
        return True
    # The policy may have moved to another kernel in between, which rounds differently.
    coarse = before.dtype.itemsize < 4 or autocast_enabled(before.device)
    if not _close(before, after, 1e-9 if before.dtype == torch.float64 else 5e-2 if coarse else 1e-3):
        return False
    # Faint noise looks the same, but it stays when the kernels are held fixed.
    probe = Outcome()
    with scratch_copy(Policy.current()):
        for _ in range(2):
            _repeat(_without_graph(problem), mark, probe)
    # On a GPU, even one kernel may add up in another order each time.
    rounding = 0 if before.is_cpu else 4 * torch.finfo(before.dtype).eps
    return _close(probe.support_losses[0], probe.support_losses[1], rounding)


def _close(before: Tensor, after: Tensor, tolerance: float) -> bool:
    return torch.allclose(after, before, rtol=tolerance, atol=tolerance * 1e-3, equal_nan=True)
