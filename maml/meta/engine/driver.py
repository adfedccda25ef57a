"""What every algorithm shares: work through the tasks in batches, and hand over the result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count

import torch
from torch import Tensor

from maml.functional.profiling import progress_bar
from maml.functional.weights import Tensors
from maml.meta.engine.data_parallel import DataParallel
from maml.meta.engine.gradient_sum import GradientSum
from maml.meta.engine.memory import BatchPlan, Limits
from maml.meta.engine.problem import Problem
from maml.meta.engine.result import MetaResult, Outcome
from maml.meta.engine.runners import TaskRunner
from maml.meta.engine.schedule import BatchSchedule
from maml.meta.engine.task_data import group_equal_shapes
from maml.policy.policy import Policy
from maml.torch_private import unintercepted
from maml.trees import recording

# Adds the meta-gradient of one batch of tasks to the sum. The plan says which steps keep their graph.
Estimator = Callable[[Problem, TaskRunner, BatchPlan, GradientSum], Outcome]


def backward_over_tasks(
    problem: Problem, limits: Limits, estimator: Estimator, *, as_loss: bool = False
) -> MetaResult:
    """Add the meta-gradient to `.grad`. Nothing of the caller's changes until every task is done.

    With `as_loss`, `.grad` changes only in a backward pass from the result's loss.
    """
    model, total = problem.model, GradientSum()
    processes = DataParallel(model.model)
    with _differentiating():
        with unintercepted():
            problem = problem.detached(total.leaf_for)
        outcomes = _run_batches(problem, limits, estimator, total)
        # These two may run out of memory, so they come before any change to `.grad` or the buffers.
        with unintercepted():
            result = problem.result(outcomes)
            buffers = _mean_buffers([outcome.buffers for _, outcome in outcomes])
        if processes:
            own = [problem.parameters[name] for name in problem.learnt if name in problem.parameters]
            total.average(own + problem.loop.learnt(), processes)
            buffers = _averaged_buffers(buffers, model.buffers, processes)
        parameters = list(problem.parameters.values())
        if as_loss:
            result = replace(result, loss=total.attach_to(result.loss, parameters, processes))
        else:
            total.backward(parameters, processes)
    with torch.no_grad():
        for name, value in buffers.items():
            model.buffers[name].copy_(value)
    return result


def _run_batches(
    problem: Problem, limits: Limits, estimator: Estimator, total: GradientSum
) -> list[tuple[list[int], Outcome]]:
    """Run all batches, and return each one's tasks and outcome. One that fails is undone and retried."""
    outcomes: list[tuple[list[int], Outcome]] = []
    done, sums = 0, total.sums
    with progress_bar(problem.support.count, problem.progress) as show:
        for tasks in group_equal_shapes(problem.support, problem.query):
            schedule = BatchSchedule(problem, tasks, limits)
            while schedule.waiting:
                total.sums = sums.copy()  # Without what a failed attempt has added.
                with schedule.attempt() as batch:
                    own, plan = schedule.problem, schedule.plan
                    if problem.progress:
                        own = replace(
                            own, on_step=_counting(show, done, len(batch), plan.runs(own.loop.steps))
                        )
                    outcomes.append((batch, estimator(own, schedule.runner(batch), plan, total)))
                    done, sums = done + len(batch), total.sums
                show(done)
    return outcomes


def _counting(show: Callable[[float], object], done: int, tasks: int, steps: int) -> Callable[[], object]:
    taken = count(1)
    return lambda: show(done + tasks * min(1, next(taken) / steps))


def gradient_over_tasks(problem: Problem, limits: Limits, estimator: Estimator) -> tuple[Tensor, Tensors]:
    """Return each task's query loss and this process's meta-gradient by name, and leave `.grad` alone."""
    total = GradientSum()
    with _differentiating():
        outcomes = _run_batches(problem.detached(total.leaf_for), limits, estimator, total)
    losses = problem.result(outcomes).losses
    return losses, {name: total.of(parameter) for name, parameter in problem.parameters.items()}


def evaluate_tasks(problem: Problem, limits: Limits, *, every_step: bool = True) -> MetaResult:
    """Score each task's query set after adapting, and with `every_step` also before each step."""
    with _differentiating():
        problem = problem.detached(Tensor.detach)
        for parameter in problem.parameters.values():
            parameter.requires_grad_()
        outcomes = _run_batches(problem, limits, partial(_score, every_step=every_step), GradientSum())
    return problem.result(outcomes)


def _score(
    problem: Problem, runner: TaskRunner, plan: BatchPlan, total: GradientSum, *, every_step: bool
) -> Outcome:
    outcome, state = Outcome(), problem.start(runner)
    problem = problem.on_features(runner, state, outcome)
    for _ in range(problem.loop.steps):
        if every_step or (problem.has_step_queries and state.taken):
            problem.score(runner.fork(), state, outcome)
        state = problem.step(runner, state, outcome)
    problem.score(runner, state, outcome)
    return outcome


@contextmanager
def _differentiating() -> Iterator[None]:
    """Record graphs under the policy, whatever the caller's mode."""
    # Autocast's cache would keep its copy of every step's weights until the caller's block ends.
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with recording(), Policy.current():
            yield
    finally:
        torch.set_autocast_cache_enabled(before)


def _mean_buffers(parts: list[Tensors]) -> Tensors:
    means = {}
    for name in parts[0]:
        values = torch.cat([part[name] for part in parts])
        means[name] = values[0]
        if values.is_floating_point():
            # A mean of equal values may round, and a constant must stay as it is.
            means[name] = torch.where((values == values[0]).all(0), values[0], values.mean(0))
    return means


def _averaged_buffers(buffers: Tensors, before: Tensors, processes: DataParallel) -> Tensors:
    # Changes are averaged, not values, so that a constant stays as it is, even an infinite one.
    names = [name for name, value in buffers.items() if value.is_floating_point()]
    changes = processes.averaged([(buffers[name] - before[name]).nan_to_num(0) for name in names])
    return buffers | {name: before[name] + change for name, change in zip(names, changes, strict=True)}
