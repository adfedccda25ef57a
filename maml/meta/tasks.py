"""The meta-gradient of many tasks, and their evaluation."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from maml.functional.grad_mode import recordable, recording
from maml.functional.objective import Loss
from maml.functional.trees import map_tensors
from maml.functional.weights import Rebindable, Tensors
from maml.meta.budget import Limits
from maml.meta.gradient_sum import GradientSum
from maml.meta.inner_loop import InnerLoop, LearningRate, plan_inner_loop
from maml.meta.learners import Learner
from maml.meta.problem import Problem
from maml.meta.result import MetaResult, Outcome, gather
from maml.meta.schedule import run_tasks
from maml.meta.task_list import read_batches
from maml.meta.unroll import backward_through_steps
from maml.policy.policy import Policy

__all__ = ["MetaResult", "meta_backward", "meta_evaluate"]


def meta_backward(
    model: nn.Module,
    loss_fn: Loss,
    support: Any,
    query: Any,
    *,
    steps: int = 1,
    lr: LearningRate = 0.4,
    first_order: bool = False,
    query_loss_fn: Loss | None = None,
    update_buffers: bool = False,
    tasks_per_batch: int | None = None,
    memory_budget: float | None = None,
) -> MetaResult:
    """Adapt to each task's support set, and add the gradient of the mean query loss to `.grad`.

    Like `backward()`, it reaches every leaf involved: the parameters, a learnt `lr`, a loss's own
    parameters, the inputs. Unused parameters get zeros. If it raises, no `.grad` has changed.

    Many tasks share each kernel call. A model that cannot be batched (it branches on a tensor's value,
    say) runs one task at a time, with a warning, and `Policy.current().report()` says why.

    Args:
        model: Any module. Its layers behave as its train or eval mode says.
        loss_fn: `loss_fn(output, targets)` giving a batch's mean, or an `Objective`.
        support: `(inputs, targets)` with a leading task axis on every tensor, or a list with one batch
            per task, which may differ in size.
        query: The same for the query sets.
        steps: Inner SGD steps.
        lr: A number, a tensor, or a dict of either by parameter name.
        first_order: Treat the inner gradients as constants.
        query_loss_fn: The outer loss, if it is not `loss_fn`.
        update_buffers: Move running statistics once, to their mean over the tasks after the first
            forward pass (the support set at the model's own weights).
        tasks_per_batch: The most tasks per kernel call. By default it is chosen for the model.
        memory_budget: Bytes for the tasks in flight. It sets how many are batched, and how many inner
            steps are recomputed on the way back. By default a third of a GPU, and on a CPU 256 MiB,
            or for a larger task a third more than the least that it needs.

    Example:
        >>> model, xs, ys = nn.Linear(3, 1), torch.randn(4, 10, 3), torch.randn(4, 10, 1)
        >>> support, query = (xs[:, :5], ys[:, :5]), (xs[:, 5:], ys[:, 5:])
        >>> meta_backward(model, nn.MSELoss(), support, query, steps=2, lr=0.1).outputs.shape
        torch.Size([4, 5, 1])
    """
    with recording(), _without_cast_cache(), Policy.current():
        rebindable, total = Rebindable(model), GradientSum()
        loop = plan_inner_loop(rebindable, steps, lr, 1 if first_order else 2)
        parameters, rates, support, query = total.detach((rebindable.trainable, loop.rates, support, query))
        loop = replace(loop, rates=rates)
        problem = _problem(rebindable, loop, parameters, loss_fn, support, query_loss_fn, query)
        problem = replace(problem, keep_buffers=update_buffers)

        def work(problem: Problem, learner: Learner, kept: int) -> Outcome:
            with total.all_or_nothing():
                return backward_through_steps(problem, learner, kept, total)

        outcomes = run_tasks(problem, Limits(memory_budget, tasks_per_batch), work)
        # These allocate, so they come before the first change to anything of the caller's.
        result = gather(outcomes, listed=problem.query.listed is not None)
        buffers = _mean_buffers([outcome.buffers for _, outcome in outcomes])
        total.deliver(list(parameters.values()))
    with torch.no_grad():
        for name, value in buffers.items():
            rebindable.buffers[name].copy_(value)
    return result


def meta_evaluate(
    model: nn.Module,
    loss_fn: Loss,
    support: Any,
    query: Any,
    *,
    steps: int = 1,
    lr: LearningRate = 0.4,
    query_loss_fn: Loss | None = None,
    tasks_per_batch: int | None = None,
    memory_budget: float | None = None,
) -> MetaResult:
    """Adapt to each task, and score its query set before adapting and after every step.

    It builds no second-order graph and touches no `.grad`. The arguments are those of `meta_backward`.
    """
    with recording(), _without_cast_cache(), Policy.current():
        rebindable = Rebindable(model)
        loop = plan_inner_loop(rebindable, steps, lr, 0)
        parameters = {name: p.detach().requires_grad_() for name, p in rebindable.trainable.items()}
        support, query = map_tensors(Tensor.detach, (support, query))
        problem = _problem(rebindable, loop, parameters, loss_fn, support, query_loss_fn, query)

        def work(problem: Problem, learner: Learner, kept: int) -> Outcome:
            outcome, weights = Outcome(), problem.start(learner)
            for _ in range(loop.steps):
                problem.score(learner.fork(), weights, outcome)
                weights = problem.step(learner, weights, outcome)
            problem.score(learner, weights, outcome)
            return outcome

        outcomes = run_tasks(problem, Limits(memory_budget, tasks_per_batch), work)
    return gather(outcomes, listed=problem.query.listed is not None)


@contextmanager
def _without_cast_cache() -> Iterator[None]:
    """Autocast would keep its copy of every step's weights until the caller's block ends."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def _problem(
    model: Rebindable,
    loop: InnerLoop,
    parameters: Tensors,
    loss_fn: Loss,
    support: Any,
    query_loss_fn: Loss | None,
    query: Any,
) -> Problem:
    query_loss_fn = loss_fn if query_loss_fn is None else query_loss_fn
    support = read_batches(recordable(support), loss_fn, "support")
    query = read_batches(recordable(query), query_loss_fn, "query")
    return Problem(model, loop, parameters, loss_fn, support, query_loss_fn, query)


def _mean_buffers(parts: list[Tensors]) -> Tensors:
    means = {}
    for name in parts[0]:
        values = torch.cat([part[name] for part in parts])
        means[name] = values[0]
        if values.is_floating_point():
            # A mean of equal values may round, and a constant must stay as it is.
            means[name] = torch.where((values == values[0]).all(0), values[0], values.mean(0))
    return means
