"""Measure what one task needs, once per model and shape, and plan how many tasks and graphs fit the budget.

The trial runs apart from the real work and its result depends on shapes alone, so a resumed run
batches its tasks just as the first one did. It tries each of the three strategies until one runs. If none
does, as when the model calls `torch.func.grad`, every call tries again and no budget applies.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, inf, isqrt
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from maml.errors import UserError
from maml.functional.profiling import saved_bytes
from maml.functional.python_state import Pass, PythonState, objects_in
from maml.kernels.refusals import Refusal, classify
from maml.meta.algorithm.inner_loop import InnerLoop
from maml.meta.engine.problem import Problem
from maml.meta.engine.result import Outcome
from maml.meta.engine.runners import Strategy
from maml.meta.engine.task_data import TaskData
from maml.ops.context import autocast_enabled
from maml.policy.library_call import interrupt_behind
from maml.policy.policy import Policy, scratch_copy
from maml.randomness import RandomState, foreign_streams, torch_streams
from maml.state.module_state import ModuleState, copy_if_dense
from maml.torch_private import unintercepted, untraced, version
from maml.trees import map_tensors, signature, tensors_of
from maml.validation import Range, check_count

_SHAPES_PER_MODEL = 64
CHANGES_BATCH = "a pass may change an object in the batch"


@dataclass
class Footprint:
    """What a trial has measured: one task's bytes by part, and how the model behaves."""

    weights: int
    step: int
    query: int
    # Gradients on their way through a backward pass.
    passing: int
    # Whether the model runs on the placeholders of `maml.batching.lookahead`.
    look_ahead: bool
    writes_to_data: bool
    # Whether it draws from Python's or NumPy's global stream.
    draws_outside_torch: bool = False
    # Whether a pass changes an object in the batch, such as a key/value cache.
    changes_batch: bool = False
    # Whether the layers before an adapting head set Python state, so that they must run in every step.
    reruns_body: bool = False
    # Whether one pass can stand for two on the same batch, as it draws nothing and no loss keeps state.
    shares_passes: bool = False
    # Whether a pass calls `autograd.grad`, as far as a batched trial has shown.
    takes_gradient: bool = False
    # Why its inner steps cannot be recomputed, once that has been tried.
    not_repeatable: str | None = None
    # After an out-of-memory error: the budget that did fit, and for how many more calls it holds.
    reduced_budget: tuple[int, int] | None = None
    # How many calls outside a compiled function have had these shapes.
    uncompiled_calls: int = 0

    def bytes(self, steps: int, plan: "BatchPlan") -> int:
        """One task's peak memory. A step that is recomputed takes the place of the query's graph."""
        graphs = max(plan.kept * self.step + self.query, self.step)
        span = plan.span(steps)
        states = plan.kept + ceil((steps - plan.kept) / span) + span - 1
        return (states + 3) * self.weights + graphs + self.passing


_known: WeakKeyDictionary[nn.Module, dict[Any, Footprint]] = WeakKeyDictionary()


def footprint_of(problem: Problem, task: int, *, single: bool) -> Footprint | None:
    """The task's cached or newly measured footprint. None if the trial fails, and no budget applies.

    `single` says that the task will not be batched, so that the trial need not try that.
    """
    try:
        known = _known.setdefault(problem.model.model, {})
    except TypeError:  # A module that defines equality has no hash.
        known = {}
    batches = tuple(sets.peek(task, problem.parameters.values()) for sets in (problem.support, problem.query))
    with unintercepted():
        key = _key(problem, batches), single
    footprint = known.get(key)
    if footprint is None:
        with untraced():
            footprint = _first_that_runs(problem, task, [Strategy.SINGLE] if single else list(Strategy))
        if footprint is None:
            return None
        if len(known) >= _SHAPES_PER_MODEL:
            del known[next(iter(known))]
        known[key] = footprint
    return footprint


@contextmanager
def separate_footprints(model: nn.Module) -> Iterator[None]:
    """Give the block a cache of footprints of its own, for passes that `_key` cannot tell from real ones."""
    real = _known.pop(model, {}) if isinstance(model, Hashable) else None
    try:
        yield
    finally:
        if real is not None:
            _known[model] = real


def _key(problem: Problem, batches: Any) -> Any:
    built_in = problem.loop.built_in
    return (
        signature((*batches, problem.parameters)),
        tuple(problem.loop.rates),
        problem.loop.order,
        problem.loop.steps > 0,
        (signature(vars(built_in)) if built_in else type(problem.loop.optimizer), _kind(problem.loop.start)),
        (bool(problem.loop.earlier_weights), problem.shares_passes, problem.passes, problem.head is None),
        *(_kind(loss) for loss in (problem.loss_fn, problem.query_loss_fn)),
        problem.model.model.training,
        Policy.current().route == "stock",
        autocast_enabled(problem.device),
    )


def _kind(loss: Any) -> Any:
    """A cache key for a function, which is equal for the lambdas that a loop makes anew in each step."""
    function = getattr(loss, "fn", loss)
    return getattr(function, "__code__", type(function))


def _first_that_runs(problem: Problem, task: int, strategies: list[Strategy]) -> Footprint | None:
    policy = Policy.current()
    for strategy in strategies:
        random = RandomState(torch_streams(problem.parameters.values()))
        losses = problem.loss_modules()
        foreign, held = RandomState(foreign_streams()), ModuleState(losses, copy=copy_if_dense)
        try:
            with random, random.watching(), scratch_copy(policy):
                trial, in_batch = _copy_of_task(problem, task), PythonState()
                objects = objects_in((trial.support.stacked, trial.query.stacked))
                measure = partial(Pass(in_batch, (), objects).run, partial(_measure, trial, strategy))
                footprint = Pass(in_losses := PythonState(), losses).run(measure)
                varies = random.has_moved() or in_losses.changed or any([*m.buffers()] for m in losses)
        except Exception as error:
            if interrupt_behind(error):
                raise
            # Lack of memory says nothing about this strategy, and a slower one would be cached for good.
            if classify(error, problem.device) is Refusal.OUT_OF_MEMORY:
                return None
            continue
        finally:
            held.restore()
            if drew := foreign.has_moved():
                foreign.restore()
        if problem.shares_passes and (varies or drew or in_batch.changed):
            return _first_that_runs(replace(problem, shares_passes=False), task, strategies)
        if in_batch.changed:
            footprint = replace(footprint, changes_batch=True, not_repeatable=CHANGES_BATCH)
        return replace(footprint, draws_outside_torch=drew, shares_passes=problem.shares_passes)
    return None


def _copy_of_task(problem: Problem, task: int) -> Problem:
    support, query = (
        TaskData(1, stacked=map_tensors(lambda tensor: tensor.unsqueeze(0).clone(), batches.one(task)))
        for batches in (problem.support, problem.query)
    )
    return replace(problem, support=support, query=query)


def _measure(problem: Problem, strategy: Strategy) -> Footprint:
    runner, loop, head = strategy.runner(problem.model, problem.parameters, [0]), problem.loop, problem.head
    data = tensors_of((problem.support.stacked, problem.query.stacked))
    versions = list(map(version, data))
    existing = tensors_of((problem.model.parameters, problem.model.buffers, data))
    with saved_bytes(existing) as starting:
        start = problem.start(runner)
    existing += start.weights.values()
    with saved_bytes(existing) as body:
        # A pass without a graph needs less memory, but only saved tensors can be counted.
        with_graph = problem.of_order(loop.order or 1).on_features(runner, start, Outcome())
    if head is not None and runner.model.state.changed:
        return replace(_measure(replace(problem, head=None), strategy), reruns_body=True)
    with saved_bytes(existing) as step:
        state = with_graph.of_order(loop.order).step(runner, start, Outcome()) if loop.steps else start
    with saved_bytes(existing) as query:
        with_graph.score(runner, start, Outcome())
    return Footprint(
        weights=sum(tensor.nbytes for tensor in state.tensors().values() if not tensor.is_sparse),
        step=step.total + query.total * (bool(loop.earlier_weights) and not problem.shares_passes),
        query=query.total + body.total + starting.total,
        passing=2 * max(step.largest, query.largest, body.largest),
        look_ahead=strategy is Strategy.LOOK_AHEAD,
        takes_gradient=runner.took_gradient,
        writes_to_data=versions != list(map(version, data)),
        not_repeatable=None if head is None else "only the head adapts, on features that are kept",
    )


# A CPU gains nothing from more tasks than its caches and its allocator's free lists hold.
CPU_BUDGET = 256 * 2**20
# A large task's budget is this factor above its minimum, as saving the rest is not worth recomputing.
_SLACK = 4 / 3
# Recomputing so few steps saves little, so a CPU keeps their graphs unless they take more than these bytes.
_SHORT_LOOP, _SHORT_LOOP_BYTES = 3, 4 * 2**30
# Without a budget from the user, a loop of more steps keeps no graph and few states. Its many small tensors
# take far more than their bytes, and its memory then grows with the root of its length from the start.
LONG_LOOP = 128
# The tasks per batch for a model that could not be measured.
_UNMEASURED_TASKS = 8
# The jobs of a sweep that run side by side on one card share its default budget.
JOBS_ON_A_GPU = ContextVar("jobs_on_a_gpu", default=1)


@dataclass(frozen=True)
class Limits:
    """The limits on a batch of tasks that the user asked for."""

    memory_budget: float | None = None
    tasks_per_batch: int | None = None

    def __post_init__(self) -> None:
        if self.tasks_per_batch is not None:
            check_count("tasks_per_batch", self.tasks_per_batch)
        budget = self.memory_budget
        if budget not in (None, inf) and not Range(above=0).holds(budget):
            raise UserError(f"memory_budget must be a number of bytes above 0, such as 2e9, not {budget!r}.")


@dataclass(frozen=True)
class BatchPlan:
    tasks: int
    # How many of the last inner steps keep their graph. The others are recomputed.
    kept: int
    #: Whether only one in √n of the n recomputed steps keeps its state. The others run a third time.
    nested: bool = False

    def span(self, steps: int) -> int:
        """The number of recomputed steps from one kept state to the next."""
        return max(1, isqrt(steps - self.kept)) if self.nested else 1

    def runs(self, steps: int) -> int:
        """The number of inner steps that are run in all, counting recomputations."""
        return steps + (steps - self.kept) * (1 + (self.span(steps) > 1))

    def smaller(self, steps: int) -> "BatchPlan | None":
        if self.tasks > 1:
            return replace(self, tasks=(self.tasks + 1) // 2)
        if self.kept:
            return replace(self, kept=self.kept // 2)
        return _SMALLEST_PLAN if _SMALLEST_PLAN.span(steps) > self.span(steps) else None


_SMALLEST_PLAN = BatchPlan(1, 0, nested=True)


def choose_plan(
    footprint: Footprint | None, loop: InnerLoop, limits: Limits, device: torch.device, tasks: int
) -> BatchPlan:
    if footprint is None:
        return BatchPlan(min(tasks, limits.tasks_per_batch or _UNMEASURED_TASKS), loop.steps)
    ceiling = inf if footprint.reduced_budget is None else footprint.reduced_budget[0]
    plan = BatchPlan(1, loop.steps)
    wanted = _SLACK * task_bytes(footprint, loop, _SMALLEST_PLAN)
    if loop.steps <= _SHORT_LOOP and (whole := task_bytes(footprint, loop, plan)) <= _SHORT_LOOP_BYTES:
        wanted = max(wanted, whole)
    budget = min(limits.memory_budget or _default_budget(device, wanted), ceiling)
    # A smaller batch costs less time than recomputing, so recompute only if one task does not fit.
    if loop.keeps_graphs and footprint.not_repeatable is None:
        is_long = limits.memory_budget is None and loop.steps > LONG_LOOP
        plans = (BatchPlan(1, kept) for kept in ([] if is_long else range(loop.steps, -1, -1)))
        plan = next((plan for plan in plans if footprint.bytes(loop.steps, plan) <= budget), _SMALLEST_PLAN)
    if limits.tasks_per_batch and limits.memory_budget is None:  # That overrides the default budget.
        budget = ceiling
    fit = min(tasks, budget / task_bytes(footprint, loop, plan))
    return replace(plan, tasks=max(1, min(int(fit), int(limits.tasks_per_batch or tasks))))


def task_bytes(footprint: Footprint, loop: InnerLoop, plan: BatchPlan) -> int:
    if loop.keeps_graphs:
        return max(1, footprint.bytes(loop.steps, plan))
    return max(1, footprint.bytes(1, _SMALLEST_PLAN))


def _default_budget(device: torch.device, wanted: float) -> float:
    if device.type == "cuda":
        # Of the total and not of what is free, so that the same call always makes the same batches.
        return int(torch.cuda.get_device_properties(device).total_memory) // (3 * JOBS_ON_A_GPU.get())
    return max(CPU_BUDGET, wanted)
