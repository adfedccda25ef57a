"""Work through the tasks in batches: smaller ones if memory runs out, single tasks if need be."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import ceil

from maml.kernels.refusals import Refusal, classify
from maml.meta.budget import Limits, Plan, choose_plan, task_bytes
from maml.meta.footprint import Footprint, footprint_of
from maml.meta.learners import Learner, ManyTasks, OneTask
from maml.meta.problem import Problem
from maml.meta.result import Outcome
from maml.meta.task_list import group_equal_shapes
from maml.meta.unroll import NotRepeatable
from maml.policy.policy import Policy, chooser_of

# Takes the tasks, and how many inner steps keep their graph. If it fails, it must leave no trace.
Work = Callable[[Learner, int], Outcome]

# Memory may have been short only for a while, so the full batch gets another try after this many calls.
_CALLS_SQUEEZED = 100


def run_tasks(problem: Problem, limits: Limits, work: Work) -> list[tuple[list[int], Outcome]]:
    groups = group_equal_shapes(problem.support, problem.query)
    return [done for tasks in groups for done in _run_group(problem, tasks, limits, work)]


def _run_group(
    problem: Problem, tasks: list[int], limits: Limits, work: Work
) -> Iterator[tuple[list[int], Outcome]]:
    model, shared, loop, policy = problem.model, problem.parameters, problem.loop, Policy.current()
    note, name = chooser_of(policy).note, type(model.model).__name__
    device = next(iter(shared.values())).device
    footprint = footprint_of(problem, tasks[0])
    plan = choose_plan(footprint, loop, limits, device, len(tasks))
    _count_down(footprint)
    obstacle = "the stock route batches nothing" if policy.route == "stock" else None
    may_recompute = loop.order == 2
    look_ahead = footprint is not None and footprint.look_ahead and device.type == "cpu"
    # Equal batches, so that the kernels meet as few shapes as possible.
    plan = replace(plan, tasks=ceil(len(tasks) / ceil(len(tasks) / plan.tasks)))

    while tasks:
        batch = tasks[: plan.tasks if obstacle is None else 1]
        try:
            if obstacle is None:
                outcome = work(ManyTasks(model, shared, batch, look_ahead=look_ahead), plan.kept)
            else:
                outcome = work(OneTask(model, shared, batch[0]), plan.kept)
        except NotRepeatable as reason:
            plan, may_recompute = Plan(1, loop.steps), False
            note(f"memory of {name}", f"kept every inner step's graph, over budget: {reason}", warn=True)
            continue
        except Exception as error:
            if classify(error, device) is Refusal.OUT_OF_MEMORY:
                smaller = replace(plan, tasks=len(batch)).smaller()
                if smaller is None or (smaller.kept < plan.kept and not may_recompute):
                    raise
                plan = smaller
                if footprint is not None:
                    footprint.squeezed = plan.tasks * task_bytes(footprint, loop, plan.kept), _CALLS_SQUEEZED
                note(
                    f"memory of {name}", f"ran out, so went on with {_describe(plan, loop.steps)}", warn=True
                )
            elif obstacle is None:
                # If the fault is the user's, one task alone meets it again and raises it undisguised.
                obstacle = _first_sentence(error)
            else:
                raise
            continue
        if obstacle is None:
            note(f"tasks of {name}", f"{len(batch)} per kernel call")
        else:
            note(f"tasks of {name}", f"one at a time, not batched: {obstacle}", warn=policy.route != "stock")
        if plan.kept < loop.steps:
            note(f"memory of {name}", f"recomputed {loop.steps - plan.kept} of {loop.steps} inner steps")
        tasks = tasks[len(batch) :]
        yield batch, outcome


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
