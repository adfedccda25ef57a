"""What every algorithm shares: read the tasks, work through them in batches, and hand over the result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from maml.functional.grad_mode import recordable, recording
from maml.functional.objective import Loss
from maml.functional.trees import map_tensors, split_tensors
from maml.functional.weights import Rebindable, Tensors
from maml.meta.budget import Limits
from maml.meta.data_parallel import DataParallel
from maml.meta.gradient_sum import GradientSum
from maml.meta.inner_loop import InnerLoop
from maml.meta.learners import Learner
from maml.meta.passes import Passes
from maml.meta.problem import Problem
from maml.meta.result import MetaResult, Outcome, gather
from maml.meta.schedule import run_tasks
from maml.meta.task_list import read_batches
from maml.policy.policy import Policy

# Adds a learner's tasks' share to the sum, given how many inner steps may keep their graph.
Estimator = Callable[[Problem, Learner, int, GradientSum], Outcome]


@dataclass(frozen=True)
class Request:
    """A `Problem` that still holds the caller's own tensors."""

    model: Rebindable
    loop: InnerLoop
    loss_fn: Loss
    support: Any
    query_loss_fn: Loss | None
    query: Any
    passes: Passes = field(default_factory=Passes)
    head: nn.Module | None = None
    # The names of the parameters that belong to the algorithm, and not to the user's model.
    learnt: tuple[str, ...] = ()


def backward_over_tasks(
    request: Request, limits: Limits, estimator: Estimator, *, update_buffers: bool
) -> MetaResult:
    processes = DataParallel(request.model.model)
    with recording(), _without_cast_cache(), Policy.current():
        problem, total, outcomes = _add_up(request, limits, estimator, keep_buffers=update_buffers)
        # These allocate, so they come before the first change to anything of the caller's.
        result = gather(outcomes, listed=problem.query.listed is not None)
        buffers = _mean_buffers([outcome.buffers for _, outcome in outcomes])
        if processes:
            own = [problem.parameters[name] for name in request.learnt if name in problem.parameters]
            learnt, _ = split_tensors((own, problem.loop.rates, problem.loop.curvature))
            total.average([tensor for tensor in learnt if tensor.requires_grad], processes)
            buffers = _averaged_buffers(buffers, request.model.buffers, processes)
        total.deliver(list(problem.parameters.values()), processes)
    with torch.no_grad():
        for name, value in buffers.items():
            request.model.buffers[name].copy_(value)
    return result


def gradient_over_tasks(request: Request, limits: Limits, estimator: Estimator) -> tuple[Tensor, Tensors]:
    """Each task's query loss, and this process's meta-gradient by name. Nothing of the caller's changes."""
    with recording(), _without_cast_cache(), Policy.current():
        _, total, outcomes = _add_up(request, limits, estimator, keep_buffers=False)
    losses = gather(outcomes, listed=True).losses
    return losses, {name: total.of(parameter) for name, parameter in request.model.trainable.items()}


def _add_up(
    request: Request, limits: Limits, estimator: Estimator, *, keep_buffers: bool
) -> tuple[Problem, GradientSum, list[tuple[list[int], Outcome]]]:
    total = GradientSum()
    problem = _problem(request, total.detach(request.model.trainable), total.detach)
    problem = replace(problem, keep_buffers=keep_buffers)

    def work(problem: Problem, learner: Learner, kept: int) -> Outcome:
        with total.all_or_nothing():
            return estimator(problem, learner, kept, total)

    return problem, total, run_tasks(problem, limits, work)


def evaluate_tasks(request: Request, limits: Limits) -> MetaResult:
    with recording(), _without_cast_cache(), Policy.current():
        parameters = {name: p.detach().requires_grad_() for name, p in request.model.trainable.items()}
        problem = _problem(request, parameters, lambda tree: map_tensors(Tensor.detach, tree))
        outcomes = run_tasks(problem, limits, _score_every_step)
    return gather(outcomes, listed=problem.query.listed is not None)


def _score_every_step(problem: Problem, learner: Learner, kept: int) -> Outcome:
    outcome, state = Outcome(), problem.start(learner)
    problem = problem.past_body(learner, state, outcome)
    for index in range(problem.loop.steps):
        problem.score(learner.fork(), state, outcome, index)
        state = problem.step(learner, state, outcome, index)
    problem.score(learner, state, outcome, problem.loop.steps)
    return outcome


def _problem(request: Request, parameters: Tensors, detach: Callable[[Any], Any]) -> Problem:
    loop, loss_fn = request.loop, request.loss_fn
    query_loss_fn = loss_fn if request.query_loss_fn is None else request.query_loss_fn
    rates, curvature, support, query = detach((loop.rates, loop.curvature, request.support, request.query))
    return Problem(
        request.model,
        replace(loop, rates=rates, curvature=curvature),
        parameters,
        loss_fn,
        read_batches(recordable(support), loss_fn, "support"),
        query_loss_fn,
        read_batches(recordable(query), query_loss_fn, "query"),
        passes=request.passes,
        head=request.head,
    )


@contextmanager
def _without_cast_cache() -> Iterator[None]:
    """Autocast would keep its copy of every step's weights until the caller's block ends."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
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
