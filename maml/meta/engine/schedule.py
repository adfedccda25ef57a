"""Decide how the next batch of tasks runs, and what to try when it fails.

A batch that raises is run again with the next `Strategy`. One that runs out of memory is run again with fewer
tasks, and then with fewer inner steps' graphs and states. One whose tasks take different branches is divided.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import ceil

import torch

from maml.batching.branches import TasksDiffer
from maml.errors import first_sentence
from maml.functional.objective import has_side_effects
from maml.kernels.buffers import release_blocks
from maml.kernels.layout import KNOWN_DEVICES
from maml.kernels.refusals import Refusal, classify
from maml.meta.engine.memory import (
    CHANGES_BATCH,
    LONG_LOOP,
    BatchPlan,
    Limits,
    choose_plan,
    footprint_of,
    task_bytes,
)
from maml.meta.engine.problem import Problem
from maml.meta.engine.runners import Strategy, TaskRunner
from maml.meta.engine.unroll import NotRepeatable
from maml.policy.library_call import interrupt_behind
from maml.policy.policy import Policy, note
from maml.randomness import RandomState, foreign_streams, torch_streams
from maml.state.module_state import ModuleState, copy_if_dense
from maml.torch_private import unintercepted

# Memory may have been short only for a while, so the full batch gets another try after this many calls.
_CALLS_WITH_REDUCED_BUDGET = 100
# Below this many bytes of graph, a task on its own gains less from the batched layers than `vmap` costs.
_SMALL_TASK = 2**18
# An input gradient is mostly elementwise work. From this many bytes of a task's `passing` gradients on, a CPU
# is quicker with one task at a time, which stays in its cache.
_LARGE_GRADIENTS = 2**18
# From this many calls with the same shapes on, the report suggests compiling.
_CALLS_BEFORE_SUGGESTION = 10
_HOW_TO_BATCH = "To batch the tasks, change what is named above in the model or the loss."


class BatchSchedule:
    """Splits tasks of equal shapes into batches. It records what it learns in the model's `Footprint`."""

    def __init__(self, problem: Problem, tasks: list[int], limits: Limits) -> None:
        #: The tasks that have yet to run, in groups that must not share a batch.
        self.waiting, self._limits = [tasks], limits
        self._has_side_effects = has_side_effects(problem.loss_fn, problem.query_loss_fn)
        if self._has_side_effects:  # Without a trial, tasks are batched only if the user asks for it.
            limits = replace(limits, tasks_per_batch=limits.tasks_per_batch or 1)
        is_stock = Policy.current().route == "stock"
        single = is_stock or (len(tasks) == 1 and not _has_filters(problem))
        self._footprint = footprint = (
            None if self._has_side_effects else footprint_of(problem, tasks[0], single=single)
        )
        self.problem = replace(problem, copy_data=footprint is None or footprint.writes_to_data)
        if problem.shares_passes and not (footprint and footprint.shares_passes):
            self.problem = replace(self.problem, shares_passes=False)
        if footprint is not None and footprint.reruns_body:
            self.problem = replace(self.problem, head=None)
        plan = choose_plan(footprint, problem.loop, limits, problem.device, len(tasks))
        # Equal batches, so that the kernels meet as few shapes as possible.
        self.plan = replace(plan, tasks=ceil(len(tasks) / ceil(len(tasks) / plan.tasks)))
        if footprint is not None and footprint.reduced_budget is not None:
            budget, calls = footprint.reduced_budget
            footprint.reduced_budget = (budget, calls - 1) if calls > 1 else None
        self._not_repeatable = None if footprint is None else footprint.not_repeatable
        # Why tasks run one at a time, unless the user asked for that.
        self._obstacle = "the stock route batches nothing" if is_stock else None
        if footprint is not None and footprint.changes_batch:
            self._obstacle = CHANGES_BATCH
        elif footprint is None and not self._has_side_effects and self._objects(tasks[0]):
            # No trial has shown that the objects stay as they are.
            self._obstacle = self._not_repeatable = CHANGES_BATCH
        if footprint is not None and footprint.draws_outside_torch and self.plan.tasks > 1:
            self._obstacle = self._obstacle or (
                "they would share each number that a pass draws from Python or NumPy. Draw with torch"
            )
        self._after_failure: tuple[RandomState, ModuleState, bool] | None = None
        self._strategies = list(Strategy)
        if self._obstacle or limits.tasks_per_batch == 1 or self._gains_nothing_from_batching(len(tasks)):
            self._strategies = [Strategy.SINGLE]
        elif footprint is None or not footprint.look_ahead or problem.device.type not in KNOWN_DEVICES:
            self._strategies.remove(Strategy.LOOK_AHEAD)
        self._suggest_compiling()

    def _gains_nothing_from_batching(self, tasks: int) -> bool:
        """A task on its own gains only from the layout and the fused layers around large convolutions."""
        footprint, problem = self._footprint, self.problem
        if footprint is None:
            return False
        if self.plan.tasks > 1:
            is_large = footprint.takes_gradient and footprint.passing >= _LARGE_GRADIENTS
            may_choose = problem.device.type == "cpu" and self._limits.tasks_per_batch is None
            return is_large and may_choose and not _has_filters(problem)
        graph = footprint.step if problem.loop.steps > LONG_LOOP else footprint.query
        if graph < _SMALL_TASK:
            return tasks == 1
        return not _has_filters(problem)

    def runner(self, batch: list[int]) -> TaskRunner:
        return self._strategies[0].runner(self.problem.model, self.problem.parameters, batch)

    @contextmanager
    def attempt(self) -> Iterator[list[int]]:
        """Gives the next batch. If the block raises and there is another way, the batch stays `waiting`."""
        if self._after_failure is not None:
            self._undo_attempt(*self._after_failure)
        batch = self.waiting[0][: 1 if self._strategies[0] is Strategy.SINGLE else self.plan.tasks]
        with unintercepted():
            streams = torch_streams(self.problem.parameters.values())
        # Other threads may draw from Python's and NumPy's, so those are rewound only for a model that does.
        if self._footprint is not None and self._footprint.draws_outside_torch:
            streams += foreign_streams()
        random = RandomState(streams)
        # The tasks of a batch have the same objects.
        held = ModuleState(self.problem.loss_modules(), self._objects(batch[0]), copy=copy_if_dense)
        try:
            yield batch
        except Exception as error:
            ran_out = classify(error, self.problem.device) is Refusal.OUT_OF_MEMORY
            if interrupt_behind(error) or not self._plan_retry(error, batch, ran_out=ran_out):
                raise
            self._after_failure = random, held, ran_out
        else:
            self._replace(batch)
            if self._footprint is not None and self._strategies[0] is Strategy.FOLDED:
                self._footprint.look_ahead = False
            self._note_tasks(len(batch))
            self._note_memory()

    def _objects(self, task: int) -> list[object]:
        sets = self.problem.support, self.problem.query
        return [found for batches in sets for found in batches.objects(task)]

    def _replace(self, batch: list[int], *groups: list[int]) -> None:
        """Take `batch` from the front of what is waiting, and put `groups` there."""
        self.waiting[:1] = filter(None, (*groups, self.waiting[0][len(batch) :]))

    def _undo_attempt(self, random: RandomState, held: ModuleState, ran_out: bool) -> None:
        """Undo a failed attempt. This waits until its error, which holds the failed graph, is gone."""
        self._after_failure = None
        if ran_out:
            _free_failed_graph()
        random.restore()
        held.restore()

    def _plan_retry(self, error: Exception, batch: list[int], *, ran_out: bool) -> bool:
        if self._has_side_effects:
            if self._strategies[0] is not Strategy.SINGLE:
                error.add_note(
                    "The tasks were batched, and an Objective with side effects is not tried a second way. "
                    "If it cannot run under vmap, leave tasks_per_batch out."
                )
            return False
        if isinstance(error, NotRepeatable):
            self.plan, self._not_repeatable = BatchPlan(1, self.problem.loop.steps), str(error)
            if self._footprint is not None:
                self._footprint.not_repeatable = str(error)
            self._note("memory", f"kept every inner step's graph, over budget: {error}", warn=True)
            return True
        if ran_out:
            return self._shrink(error, len(batch))
        if isinstance(error, TasksDiffer) and len(error.answers) == len(batch):
            sides: dict[bool, list[int]] = {}
            for task, answer in zip(batch, error.answers, strict=True):
                sides.setdefault(answer, []).append(task)
            self._replace(batch, *sides.values())
            self._note(
                "branches", "divided a batch of tasks, as they differ in a test of a mask or an integer"
            )
            return True
        if self._strategies.pop(0) is Strategy.FOLDED:
            # If the fault is the user's, one task alone meets it again and raises it undisguised.
            self._obstacle = (first_sentence(error) or type(error).__name__)[:300]
        return bool(self._strategies)

    def _shrink(self, error: Exception, tasks: int) -> bool:
        """Plan for less memory. If there is no such plan, explain that on `error`."""
        loop = self.problem.loop
        smaller = replace(self.plan, tasks=tasks).smaller(loop.steps)
        if smaller is None or (tasks == 1 and (not loop.keeps_graphs or self._not_repeatable)):
            why = self._not_repeatable
            detail = f" Its inner steps cannot be recomputed: {why}." if why else ""
            error.add_note(
                f"Even one task at a time does not fit in memory.{detail} No .grad has changed. "
                "Use fewer or smaller examples per task, or a smaller model."
            )
            return False
        self.plan = smaller
        if self._footprint is not None:
            budget = smaller.tasks * task_bytes(self._footprint, loop, smaller)
            self._footprint.reduced_budget = budget, _CALLS_WITH_REDUCED_BUDGET
        size = f"{smaller.tasks} {'task' if smaller.tasks == 1 else 'tasks'} per kernel call"
        graphs = "" if smaller.kept == loop.steps else f" and the graphs of {smaller.kept} inner steps"
        self._note("memory", f"ran out, so went on with {size}{graphs}", warn=True)
        return True

    def _note(self, topic: str, remark: str, *, warn: bool = False, advice: str | None = None) -> None:
        note(f"{topic} of {type(self.problem.model.model).__name__}", remark, warn=warn, advice=advice)

    def _suggest_compiling(self) -> None:
        footprint, problem = self._footprint, self.problem
        if footprint is None or not problem.is_uncompiled or problem.device.type != "cuda":
            return
        footprint.uncompiled_calls += 1
        would_be_refused = footprint.draws_outside_torch or footprint.changes_batch
        if footprint.uncompiled_calls >= _CALLS_BEFORE_SUGGESTION and not would_be_refused:
            advice = "Wrap the step in maml.compile, which would spare the GPU waiting for Python."
            self._note("meta_backward", "ran eagerly on shapes that keep coming", advice=advice)

    def _note_tasks(self, count: int) -> None:
        if self._obstacle is None:
            self._note("tasks", f"{count} per kernel call")
        else:
            could_batch = self.problem.support.count > 1 and self._limits.tasks_per_batch != 1
            warn = Policy.current().route != "stock" and (could_batch or self._obstacle != CHANGES_BATCH)
            advice = _HOW_TO_BATCH if warn and could_batch else ""
            self._note("tasks", f"one at a time, not batched: {self._obstacle}", warn=warn, advice=advice)

    def _note_memory(self) -> None:
        loop, plan, footprint = self.problem.loop, self.plan, self._footprint
        budget = self._limits.memory_budget
        if plan.kept < loop.steps:
            nested = f", from one state in {span}" if (span := plan.span(loop.steps)) > 1 else ""
            remark = f"recomputed {loop.steps - plan.kept} of {loop.steps} inner steps{nested}"
            self._note("memory", remark, advice="If memory allows, raise memory_budget to recompute less.")
        if footprint is None:
            why = "could not be measured"
            if self._has_side_effects:
                why = "was not measured, as the loss has side effects"
            self._note("memory", f"{why}, so no budget applies", warn=budget is not None)
        elif footprint.not_repeatable is not None:
            self._note("memory", f"cannot be saved by recomputing: {footprint.not_repeatable}")
        elif budget is not None and task_bytes(footprint, loop, plan) > budget:
            # Without the figure, which would make a new warning of every new shape.
            self._note("memory", "one task alone needs more than memory_budget", warn=True)


def _has_filters(problem: Problem) -> bool:
    with unintercepted():
        return any(parameter.ndim > 2 for parameter in problem.model.parameters.values())


def _free_failed_graph() -> None:
    # A backward pass that fails leaves nodes in autograd's queue, until the next one clears them out.
    leaf = torch.zeros((), device="cpu", requires_grad=True)
    torch.autograd.grad(leaf.clone(), leaf)
    # A traceback can hold the graph in a cycle.
    gc.collect()
    release_blocks()
