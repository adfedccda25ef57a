"""Work through the tasks in batches: smaller ones if memory runs out, single tasks if need be."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import replace
from math import ceil

import torch

from maml.functional.random_state import ForeignRandomState
from maml.kernels.layout import KNOWN_DEVICES
from maml.kernels.refusals import Refusal, classify
from maml.meta.budget import Limits, Plan, choose_plan, task_bytes
from maml.meta.data_parallel import DataParallel
from maml.meta.footprint import Footprint, footprint_of
from maml.meta.learners import Learner, ManyTasks, OneTask
from maml.meta.problem import Problem
from maml.meta.result import Outcome
from maml.meta.side_effects import SideEffects
from maml.meta.task_list import group_equal_shapes
from maml.meta.unroll import NotRepeatable
from maml.policy.borrowing import interrupt_behind
from maml.policy.policy import Policy, chooser_of

# Takes the tasks, and how many inner steps keep their graph. If it fails, it must leave no trace.
Work = Callable[[Problem, Learner, int], Outcome]

# Memory may have been short only for a while, so the full batch gets another try after this many calls.
_CALLS_SQUEEZED = 100


def run_tasks(problem: Problem, limits: Limits, work: Work) -> list[tuple[list[int], Outcome]]:
    groups = group_equal_shapes(problem.support, problem.query)
    return DataParallel(problem.model.model).bypassed(
        lambda: [done for tasks in groups for done in _run_group(problem, tasks, limits, work)]
    )


def _run_group(
    problem: Problem, tasks: list[int], limits: Limits, work: Work
) -> Iterator[tuple[list[int], Outcome]]:
    model, shared, loop, device = problem.model, problem.parameters, problem.loop, problem.device
    footprint = footprint_of(problem, tasks[0])
    plan = choose_plan(footprint, loop, limits, device, len(tasks))
    _count_down(footprint)
    obstacle = "the stock route batches nothing" if Policy.current().route == "stock" else None
    plain_loop = limits.tasks_per_batch == 1
    not_repeatable = None if footprint is None else footprint.not_repeatable
    look_ahead = (
        footprint is not None and footprint.look_ahead and device.type in KNOWN_DEVICES and not plain_loop
    )
    problem = replace(problem, copy_data=footprint is None or footprint.writes_to_data)
    # Equal batches, so that the kernels meet as few shapes as possible.
    plan = replace(plan, tasks=ceil(len(tasks) / ceil(len(tasks) / plan.tasks)))

    while tasks:
        batch = tasks[: plan.tasks if obstacle is None else 1]
        effects, ran_out = SideEffects(problem), False
        # Other threads may draw from those streams too, so they are rewound only for a model that does.
        foreign = ForeignRandomState() if footprint is not None and footprint.draws_outside_torch else None
        try:
            if obstacle is None and not plain_loop:
                outcome = work(problem, ManyTasks(model, shared, batch, look_ahead=look_ahead), plan.kept)
            else:
                outcome = work(problem, OneTask(model, shared, batch[0]), plan.kept)
        except NotRepeatable as reason:
            plan, not_repeatable = Plan(1, loop.steps), str(reason)
            if footprint is not None:
                footprint.not_repeatable = not_repeatable
            _note(problem, "memory", f"kept every inner step's graph, over budget: {reason}", warn=True)
        except Exception as error:
            if interrupt_behind(error):
                raise
            if ran_out := classify(error, device) is Refusal.OUT_OF_MEMORY:
                plan = _shrink(problem, replace(plan, tasks=len(batch)), not_repeatable, error)
                if footprint is not None:
                    footprint.squeezed = plan.tasks * task_bytes(footprint, loop, plan.kept), _CALLS_SQUEEZED
            elif look_ahead:
                look_ahead = False
            elif obstacle is None and not plain_loop:
                # If the fault is the user's, one task alone meets it again and raises it undisguised.
                obstacle = _first_sentence(error)
            else:
                raise
        else:
            if footprint is not None and obstacle is None and not (look_ahead or plain_loop):
                footprint.look_ahead = False
            _note_tasks(problem, footprint, len(batch), obstacle)
            _note_memory(problem, footprint, limits, plan.kept)
            tasks = tasks[len(batch) :]
            yield batch, outcome
            continue
        if ran_out:
            _free_failed_graph()
        effects.undo()
        if foreign is not None:
            foreign.restore()


def _shrink(problem: Problem, plan: Plan, not_repeatable: str | None, error: Exception) -> Plan:
    """The next plan to try after running out of memory. If there is none, `error` goes on, explained."""
    smaller, loop = plan.smaller(), problem.loop
    if smaller is None or (smaller.kept < plan.kept and (loop.order < 2 or not_repeatable)):
        detail = f" Its inner steps cannot be recomputed: {not_repeatable}." if not_repeatable else ""
        error.add_note(
            f"Even one task at a time does not fit in memory.{detail} No .grad has changed. "
            "Use fewer or smaller examples per task, or a smaller model."
        )
        raise error
    _note(problem, "memory", f"ran out, so went on with {_describe(smaller, loop.steps)}", warn=True)
    return smaller


def _free_failed_graph() -> None:
    # A backward pass that fails leaves nodes in autograd's queue, until the next one clears them out.
    leaf = torch.zeros((), device="cpu", requires_grad=True)
    torch.autograd.grad(leaf.clone(), leaf)
    # A traceback can hold the graph in a cycle.
    gc.collect()


def _note(problem: Problem, topic: str, remark: str, *, warn: bool = False) -> None:
    chooser_of(Policy.current()).note(f"{topic} of {type(problem.model.model).__name__}", remark, warn=warn)


def _note_tasks(problem: Problem, footprint: Footprint | None, count: int, obstacle: str | None) -> None:
    if obstacle is None:
        _note(problem, "tasks", f"{count} per kernel call")
    else:
        warn = Policy.current().route != "stock"
        _note(problem, "tasks", f"one at a time, not batched: {obstacle}", warn=warn)
    if count > 1 and footprint is not None and footprint.draws_outside_torch:
        remark = (
            "the tasks of a batch share each number that a pass draws from Python or NumPy. "
            "Draw with torch, or pass tasks_per_batch=1"
        )
        _note(problem, "randomness", remark, warn=True)


def _note_memory(problem: Problem, footprint: Footprint | None, limits: Limits, kept: int) -> None:
    steps, budget = problem.loop.steps, limits.memory_budget
    if kept < steps:
        _note(problem, "memory", f"recomputed {steps - kept} of {steps} inner steps")
    if footprint is None:
        _note(problem, "memory", "could not be measured, so no budget applies", warn=budget is not None)
    elif footprint.not_repeatable is not None:
        _note(problem, "memory", f"cannot be saved by recomputing: {footprint.not_repeatable}")
    elif budget is not None and task_bytes(footprint, problem.loop, kept) > budget:
        # Without the figure, which would make a new warning of every new shape.
        _note(problem, "memory", "one task alone needs more than memory_budget", warn=True)


def _count_down(footprint: Footprint | None) -> None:
    if footprint is not None and footprint.squeezed is not None:
        budget, calls = footprint.squeezed
        footprint.squeezed = (budget, calls - 1) if calls > 1 else None


def _describe(plan: Plan, steps: int) -> str:
    tasks = f"{plan.tasks} {'task' if plan.tasks == 1 else 'tasks'} per kernel call"
    return tasks if plan.kept == steps else f"{tasks} and the graphs of {plan.kept} inner steps"


def _first_sentence(error: Exception) -> str:
    text = " ".join(str(error).split())
    return (text.split(". ")[0] or type(error).__name__)[:300]
