"""What every algorithm shares: read the tasks, work through them in batches, and hand over the result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from maml.functional.grad_mode import recordable, recording
from maml.functional.objective import Loss
from maml.functional.trees import map_tensors
from maml.functional.weights import Rebindable, Tensors
from maml.meta.budget import Limits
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


def backward_over_tasks(
    request: Request, limits: Limits, estimator: Estimator, *, update_buffers: bool
) -> MetaResult:
    with recording(), _without_cast_cache(), Policy.current():
        total = GradientSum()
        problem = _problem(request, total.detach(request.model.trainable), total.detach)
        problem = replace(problem, keep_buffers=update_buffers)

        def work(problem: Problem, learner: Learner, kept: int) -> Outcome:
            with total.all_or_nothing():
                return estimator(problem, learner, kept, total)

        outcomes = run_tasks(problem, limits, work)
        # These allocate, so they come before the first change to anything of the caller's.
        result = gather(outcomes, listed=problem.query.listed is not None)
        buffers = _mean_buffers([outcome.buffers for _, outcome in outcomes])
        total.deliver(list(problem.parameters.values()))
    with torch.no_grad():
        for name, value in buffers.items():
            request.model.buffers[name].copy_(value)
    return result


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
