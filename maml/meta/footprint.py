"""Measure what one task needs, once per model and shape.

The trial runs apart from the real work and its result depends on shapes alone, so a resumed run
batches its tasks just as the first one did.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from maml.functional.random_state import ForeignRandomState
from maml.functional.saved_bytes import saved_bytes
from maml.functional.trees import map_tensors, signature, split_tensors
from maml.kernels.refusals import Refusal, classify
from maml.meta.learners import Learner, ManyTasks, OneTask
from maml.meta.problem import Problem
from maml.meta.result import Outcome
from maml.meta.side_effects import SideEffects
from maml.meta.task_list import Batches
from maml.ops.autocast import autocast_enabled
from maml.policy.borrowing import interrupt_behind
from maml.policy.policy import Policy, scratch_copy
from maml.torch_private import version

_SHAPES_PER_MODEL = 64


@dataclass
class Footprint:
    """Bytes for one task, and what else is known of the model."""

    weights: int
    step: int
    query: int
    # Gradients on their way through a backward pass.
    passing: int
    # Whether the model runs on the placeholders of `maml.meta.lookahead`.
    look_ahead: bool
    writes_to_data: bool
    # Whether it draws from Python's or NumPy's global stream.
    draws_outside_torch: bool = False
    # Why its inner steps cannot be recomputed, once that has been tried.
    not_repeatable: str | None = None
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


@contextmanager
def measuring_apart(model: nn.Module) -> Iterator[None]:
    """For passes that differ from the real ones in ways that no key tells. Each keeps its own results."""
    real = _known.pop(model, {}) if isinstance(model, Hashable) else None
    try:
        yield
    finally:
        if real is not None:
            _known[model] = real


def _key(problem: Problem, task: int) -> Any:
    return (
        signature((problem.support.one(task), problem.query.one(task), problem.parameters)),
        tuple(problem.loop.rates),
        problem.loop.order,
        problem.loop.steps > 0,
        (problem.loop.optimizer, bool(problem.loop.earlier_weights), problem.passes, problem.head is None),
        *(_kind(loss) for loss in (problem.loss_fn, problem.query_loss_fn)),
        problem.model.model.training,
        Policy.current().route == "stock",
        autocast_enabled(problem.device),
    )


def _kind(loss: Any) -> Any:
    """Equal for the lambdas that a training loop makes anew in each step."""
    function = getattr(loss, "fn", loss)
    return getattr(function, "__code__", type(function))


def _first_that_runs(problem: Problem, task: int) -> Footprint | None:
    model, shared, policy = problem.model, problem.parameters, Policy.current()
    learners: list[tuple[Callable[[], Learner], bool]] = [
        (partial(ManyTasks, model, shared, [0], look_ahead=True), True),
        (partial(ManyTasks, model, shared, [0], look_ahead=False), False),
        (partial(OneTask, model, shared, 0), False),
    ]
    for learner, look_ahead in learners[-1:] if policy.route == "stock" else learners:
        effects, foreign = SideEffects(problem), ForeignRandomState()
        try:
            with effects.random.watching(), scratch_copy(policy):
                footprint = _measure(_copy_of_task(problem, task), learner(), look_ahead)
        except Exception as error:
            if interrupt_behind(error):
                raise
            # That says nothing about this learner, and a slower one would be kept for good.
            if classify(error, problem.device) is Refusal.OUT_OF_MEMORY:
                return None
            continue
        finally:
            effects.undo()
            drew = foreign.restore()
        return replace(footprint, draws_outside_torch=drew)
    return None


def _copy_of_task(problem: Problem, task: int) -> Problem:
    support, query = (
        Batches(1, stacked=map_tensors(lambda tensor: tensor.unsqueeze(0).clone(), batches.one(task)))
        for batches in (problem.support, problem.query)
    )
    return replace(problem, support=support, query=query)


def _measure(problem: Problem, learner: Learner, look_ahead: bool) -> Footprint:
    weights = problem.start(learner)
    data, _ = split_tensors((problem.support.stacked, problem.query.stacked))
    versions = list(map(version, data))
    existing, _ = split_tensors((weights, problem.model.parameters, problem.model.buffers, data))
    # Without a graph a pass needs less, but this is what can be counted.
    order, loop, head = max(problem.loop.order, 1), problem.loop, problem.head
    with saved_bytes(existing) as body:
        with_graph = replace(problem, loop=replace(loop, order=order)).past_body(learner, weights, Outcome())
    with saved_bytes(existing) as step:
        state = replace(with_graph, loop=loop).step(learner, weights, Outcome(), 0) if loop.steps else weights
    with saved_bytes(existing) as query:
        with_graph.score(learner, weights, Outcome(), 0)
    return Footprint(
        weights=sum(tensor.nbytes for tensor in state.values() if not tensor.is_sparse),
        step=step.total + query.total * bool(loop.earlier_weights),
        query=query.total + body.total,
        passing=2 * max(step.largest, query.largest, body.largest),
        look_ahead=look_ahead,
        writes_to_data=versions != list(map(version, data)),
        not_repeatable=None if head is None else "only the head adapts, on features that are kept",
    )
