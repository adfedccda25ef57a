"""Differentiate through the inner loop, keeping the graphs of only its last steps.

This is gradient checkpointing over inner steps. An earlier step saves its weights, buffers and random state,
and the backward pass recomputes it from those, so memory holds one such graph at a time. In a long loop only
the first step of each span is saved, and the backward pass reruns the span to get the others.
"""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from maml.errors import UserError
from maml.functional.profiling import phase
from maml.functional.weights import Tensors
from maml.meta.algorithm.inner_loop import InnerState
from maml.meta.engine.gradient_sum import GradientSum
from maml.meta.engine.memory import BatchPlan
from maml.meta.engine.problem import Problem
from maml.meta.engine.result import Outcome
from maml.meta.engine.runners import TaskRunner
from maml.ops.context import autocast_enabled
from maml.policy.audit import collecting_inputs
from maml.policy.policy import Policy, scratch_copy
from maml.randomness import RandomState, torch_streams
from maml.torch_private import next_node_number, node_number, untraced


class NotRepeatable(Exception):
    """A step cannot be run again with the same result."""


@dataclass(frozen=True)
class _SavedSteps:
    """All that it takes to run some inner steps again."""

    state: InnerState
    runner: TaskRunner
    random: RandomState
    count: int


def backward_through_steps(
    problem: Problem, runner: TaskRunner, plan: BatchPlan, total: GradientSum
) -> Outcome:
    """Add the runner's tasks' share of the meta-gradient to `total`."""
    outcome, loop, first_node = Outcome(), problem.loop, next_node_number()
    state, kept = problem.start(runner), plan.kept if problem.head is None else loop.steps
    problem = problem.on_features(runner, state, outcome)

    start, early = state.tensors() if kept < loop.steps else {}, loop.steps - kept
    with collecting_inputs() if early else nullcontext(()) as user_inputs:
        saved, state = _without_graph(problem, runner, state, outcome, early, plan.span(loop.steps))

        # The last steps and the query set, with a graph.
        inputs, earlier = state.tensors() if saved else {}, []
        reached = state.weights if saved and loop.has_own_steps() else {}
        for _ in range(kept):
            state, scores = _scored_step(problem, runner, state, outcome)
            earlier += scores
            del scores  # It would keep this graph alive during the recomputation.
        losses = problem.score(runner, state, outcome)
    if saved and runner.read_earlier_graph:
        raise NotRepeatable("the model carries a graph from one call to the next in an attribute")
    if loop.earlier_weights:
        losses = sum(earlier, losses * (1 - sum(loop.earlier_weights)))
    del state  # Under autocast the graph holds only casts of these weights.
    gradients = backward_from_losses(problem, losses, total, inputs)

    if saved:
        del inputs, earlier, losses  # They hold the last steps' weights and graph.
        before = {tensor: total.sums.get(tensor) for tensor in user_inputs if tensor.is_leaf}
        gradients = _back_through_saved(problem, saved, reached, gradients, outcome, total)
        # In a plain loop, a gradient at such a tensor also runs through the steps that have read it.
        if any(total.sums.get(leaf) is not old for leaf, old in before.items()) or any(
            not tensor.is_leaf and node_number(tensor.grad_fn) < first_node for tensor in user_inputs
        ):
            raise NotRepeatable(
                "autograd.grad is taken in a tensor that outlives a step; use x.detach().requires_grad_()"
            )
        total.add(start, gradients, {})
    if not problem.has_step_queries:
        del outcome.query_losses[:-1]
    return outcome


def _without_graph(
    problem: Problem, runner: TaskRunner, state: InnerState, outcome: Outcome, steps: int, span: int
) -> tuple[list[_SavedSteps], InnerState]:
    """Take `steps` inner steps without a graph, and save the starting state of one in every `span`."""
    saved = []
    for done in range(0, steps, span):
        state, random = state.as_leaves(), RandomState(torch_streams(state.weights.values()))
        saved.append(_SavedSteps(state, runner.fork(), random, min(span, steps - done)))
        with random.watching():
            for _ in range(saved[-1].count):
                # Scored now as well, so that random numbers are drawn as in a loop that keeps its graphs.
                state = _scored_step(problem.of_order(0), runner, state, outcome)[0].as_leaves()
        if runner.buffers_have_graph():
            raise NotRepeatable("the model carries a graph from one call to the next in a buffer")
    return saved, state


def _back_through_saved(
    problem: Problem,
    saved: list[_SavedSteps],
    reached: Tensors,
    gradients: Tensors,
    outcome: Outcome,
    total: GradientSum,
) -> Tensors:
    """Backpropagate `gradients` through the `saved` steps, by recomputing them from last to first.

    `reached` is empty, or the weights after those steps. Each step must then give the weights it gave before.
    """
    again, first, mismatch = Outcome(), saved[0], None
    while saved:
        step = saved.pop()
        if step.count > 1:
            with phase("recomputation"), step.random.replayed():
                saved += _without_graph(problem, step.runner.fork(), step.state, Outcome(), step.count, 1)[0]
            continue
        state, earlier = _repeat(problem, step, again)
        if reached:
            with untraced(), torch.no_grad():
                missed = _step_mismatch(problem, step.state.weights, state.weights, reached)
                mismatch = missed if mismatch is None else mismatch + missed
            reached = step.state.weights
        outputs = state.tensors()
        for losses in earlier:
            outputs, gradients = outputs | {" loss": losses}, gradients | {" loss": _share(problem, losses)}
        gradients = total.add(outputs, gradients, step.state.tensors())
    with untraced():
        if not _repeated(problem, first, outcome, again):
            raise NotRepeatable("an inner step gave another loss when it was run again")
        if mismatch is not None and not mismatch.is_meta and mismatch > 0:
            raise NotRepeatable("the update rule or the rate took another step when it was run again")
    return gradients


def _step_mismatch(problem: Problem, before: Tensors, after: Tensors, expected: Tensors) -> Tensor:
    """By how much `after` misses `expected`, beyond what another kernel's rounding explains."""
    start, end, goal = (
        torch.cat([side[name].flatten() for name in before]) for side in (before, after, expected)
    )
    coarse = _is_low_precision(problem, goal)
    share = 1e-6 if goal.dtype == torch.float64 else 0.2 if coarse else 0.02
    return (end - goal).norm() - share * (goal - start).norm() - torch.finfo(goal.dtype).eps * goal.norm()


def _scored_step(
    problem: Problem, runner: TaskRunner, state: InnerState, outcome: Outcome
) -> tuple[InnerState, list[Tensor]]:
    """Take a step. Also returns its weighted query losses, if the outer loss has terms before the last."""
    state, losses = problem.step_and_losses(runner, state, outcome)
    scored = state.taken - problem.shares_passes  # A shared pass scores the step before.
    if not 0 < scored <= len(problem.loop.earlier_weights):
        return state, []
    if problem.shares_passes:
        outcome.query_losses.append(outcome.support_losses[-1])
    else:  # Only the losses are kept, as every step's outputs would make memory grow with the steps.
        scores = Outcome(query_losses=outcome.query_losses)
        # Always in grad mode, as the model may take another path without it.
        losses = problem.of_order(problem.loop.order or 1).score(runner.fork(), state, scores)
    return state, [problem.loop.earlier_weights[scored - 1] * losses]


def backward_from_losses(problem: Problem, losses: Tensor, total: GradientSum, inputs: Tensors) -> Tensors:
    if not losses.requires_grad:
        raise UserError(
            "The query loss does not depend on anything that requires grad. "
            "Look for detach(), no_grad() or argmax in the model and the loss."
        )
    return total.add({"loss": losses}, {"loss": _share(problem, losses)}, inputs)


def _share(problem: Problem, losses: Tensor) -> Tensor:
    return torch.full_like(losses, 1 / problem.support.count)


def _repeat(problem: Problem, step: _SavedSteps, outcome: Outcome) -> tuple[InnerState, list[Tensor]]:
    # Only the step and its score are replayed: a backward pass that draws numbers must get fresh ones.
    with phase("recomputation"), step.random.replayed():
        return _scored_step(problem, step.runner.fork(), step.state, outcome)


def _repeated(problem: Problem, step: _SavedSteps, first: Outcome, again: Outcome) -> bool:
    """Whether the losses show that the steps which were differentiated are those which were taken."""
    steps, scores = len(again.support_losses), len(again.query_losses)
    before = torch.stack(first.support_losses[:steps] + first.query_losses[:scores])
    after = torch.stack(again.support_losses[::-1] + again.query_losses[::-1])
    if before.is_meta or _close(before, after, 0):
        return True
    # The policy may have moved to another kernel in between, which rounds differently.
    coarse = _is_low_precision(problem, before)
    if not _close(before, after, 1e-9 if before.dtype == torch.float64 else 5e-2 if coarse else 1e-3):
        return False
    # Faint noise looks the same, but it stays when the kernels are held fixed.
    probe = Outcome()
    with scratch_copy(Policy.current()):
        for _ in range(2):
            _repeat(problem.of_order(0), step, probe)
    # On a GPU, even one kernel may add up in another order each time.
    rounding = 0 if before.is_cpu else 4 * torch.finfo(before.dtype).eps
    return _close(probe.support_losses[0], probe.support_losses[1], rounding)


def _is_low_precision(problem: Problem, result: Tensor) -> bool:
    """Whether half precision had a part in `result`."""
    return result.dtype.itemsize < 4 or bool(problem.model.narrow) or autocast_enabled(result.device)


def _close(before: Tensor, after: Tensor, tolerance: float) -> bool:
    return torch.allclose(after, before, rtol=tolerance, atol=tolerance * 1e-3, equal_nan=True)
