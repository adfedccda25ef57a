"""Measure what one task needs, once per model and shape.

The trial runs apart from the real work and its result depends on shapes alone, so a resumed run
batches its tasks just as the first one did.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from maml.functional.random_state import RandomState
from maml.functional.saved_bytes import saved_bytes
from maml.functional.trees import signature, split_tensors
from maml.meta.learners import Learner, ManyTasks, OneTask
from maml.meta.problem import Problem
from maml.meta.result import Outcome
from maml.policy.policy import Policy, scratch_copy

_SHAPES_PER_MODEL = 64


@dataclass
class Footprint:
    """Bytes for one task."""

    weights: int
    step: int
    query: int
    # Gradients on their way through a backward pass.
    passing: int
    # Whether the model runs on the placeholders of `maml.meta.lookahead`.
    look_ahead: bool
    # After an out-of-memory error: the budget that did fit, and for how many more calls it holds.
    squeezed: tuple[int, int] | None = None

    def bytes(self, steps: int, kept: int) -> int:
        """With the graphs of `kept` steps. One that is recomputed takes the query's place."""
        graphs = max(kept * self.step + self.query, self.step)
        return (steps + 3) * self.weights + graphs + self.passing


_known: WeakKeyDictionary[nn.Module, dict[Any, Footprint]] = WeakKeyDictionary()


def footprint_of(problem: Problem, task: int) -> Footprint | None:
    """None if the trial fails. The real work then meets the same fault, or runs without a budget."""
    try:
        known = _known.setdefault(problem.model.model, {})
    except TypeError:  # A module that defines equality has no hash.
        known = {}
    key = _key(problem, task)
    if key not in known:
        footprint = _first_that_runs(problem, task)
        if footprint is None:
            return None
        if len(known) >= _SHAPES_PER_MODEL:
            del known[next(iter(known))]
        known[key] = footprint
    return known[key]


def _key(problem: Problem, task: int) -> Any:
    device = next(iter(problem.parameters.values())).device.type
    return (
        signature((problem.support.one(task), problem.query.one(task), problem.parameters)),
        tuple(problem.loop.rates),
        problem.loop.order,
        problem.loop.steps > 0,
        *(_kind(loss) for loss in (problem.loss_fn, problem.query_loss_fn)),
        problem.model.model.training,
        Policy.current().route == "stock",
        torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device),
    )


def _kind(loss: Any) -> Any:
    """Equal for the lambdas that a training loop makes anew in each step."""
    function = getattr(loss, "fn", loss)
    return getattr(function, "__code__", type(function))


def _first_that_runs(problem: Problem, task: int) -> Footprint | None:
    model, shared, policy = problem.model, problem.parameters, Policy.current()
    learners: list[tuple[Callable[[], Learner], bool]] = [
        (partial(ManyTasks, model, shared, [task], look_ahead=True), True),
        (partial(ManyTasks, model, shared, [task], look_ahead=False), False),
        (partial(OneTask, model, shared, task), False),
    ]
    for learner, look_ahead in learners[-1:] if policy.route == "stock" else learners:
        try:
            with RandomState.of(shared.values()).replayed(), scratch_copy(policy):
                return _measure(problem, learner(), task, look_ahead)
        except Exception:
            continue
    return None


def _measure(problem: Problem, learner: Learner, task: int, look_ahead: bool) -> Footprint:
    weights = problem.start(learner)
    data = (problem.support.one(task), problem.query.one(task))
    existing, _ = split_tensors((weights, problem.model.parameters, problem.model.buffers, data))
    with saved_bytes(existing) as step:
        if problem.loop.steps:
            problem.step(learner, weights, Outcome())
    # Without a graph a pass needs less, but this is what can be counted.
    with_graph = replace(problem, loop=replace(problem.loop, order=max(problem.loop.order, 1)))
    with saved_bytes(existing) as query:
        with_graph.score(learner, weights, Outcome())
    size = sum(weight.nbytes for weight in weights.values())
    return Footprint(size, step.total, query.total, 2 * max(step.largest, query.largest), look_ahead)
