"""The meta-gradient of many tasks, and their evaluation."""

from dataclasses import replace
from typing import Any

from torch import nn

from maml.functional.objective import Loss
from maml.meta.algorithm.adapting import Adapt, Start
from maml.meta.algorithm.inner_loop import plan_inner_loop
from maml.meta.algorithm.rates import LearningRate
from maml.meta.algorithm.update_rules import UpdateRule
from maml.meta.engine.data_parallel import within_process
from maml.meta.engine.driver import backward_over_tasks, evaluate_tasks
from maml.meta.engine.memory import Limits
from maml.meta.engine.problem import Problem
from maml.meta.engine.result import MetaResult
from maml.meta.engine.unroll import backward_through_steps
from maml.policy.borrowing import borrowing


def meta_backward(
    model: nn.Module,
    loss_fn: Loss,
    support: Any,
    query: Any,
    *,
    steps: int = 1,
    lr: LearningRate = 0.4,
    first_order: bool = False,
    optimizer: UpdateRule | None = None,
    query_loss_fn: Loss | None = None,
    update_buffers: bool = False,
    tasks_per_batch: int | None = None,
    memory_budget: float | None = None,
    adapt: Adapt = "all",
    start: Start | None = None,
    progress: bool = False,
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
            per task, which may differ in size. A `PerStep` may stand for all, or for one task's.
        query: The same for the query sets.
        steps, lr, first_order, optimizer, adapt, start, progress: As for `adapt`.
        query_loss_fn: The outer loss, if it is not `loss_fn`.
        update_buffers: Move running statistics once, to their mean over the tasks after the first
            forward pass (the support set at the model's own weights).
        tasks_per_batch: The most tasks per kernel call. By default it is chosen for the model. With 1,
            tasks run in a plain loop, with none of the machinery of batching.
        memory_budget: Bytes for the tasks in flight. It sets how many are batched, and how many inner
            steps are recomputed on the way back. By default a third of a GPU, and on a CPU 256 MiB,
            or for a larger task a third more than the least that it needs.

    Example:
        >>> import torch
        >>> model, xs, ys = nn.Linear(3, 1), torch.randn(4, 10, 3), torch.randn(4, 10, 1)
        >>> support, query = (xs[:, :5], ys[:, :5]), (xs[:, 5:], ys[:, 5:])
        >>> meta_backward(model, nn.MSELoss(), support, query, steps=2, lr=0.1).outputs.shape
        torch.Size([4, 5, 1])
    """
    with borrowing(model):
        rebindable = within_process(model)
        loop = plan_inner_loop(rebindable, steps, lr, 1 if first_order else 2, optimizer, adapt, start)
        problem = Problem.of(rebindable, loop, loss_fn, support, query_loss_fn, query)
        problem = replace(problem, update_buffers=update_buffers, progress=progress)
        return backward_over_tasks(problem, Limits(memory_budget, tasks_per_batch), backward_through_steps)


def meta_evaluate(
    model: nn.Module,
    loss_fn: Loss,
    support: Any,
    query: Any,
    *,
    steps: int = 1,
    lr: LearningRate = 0.4,
    optimizer: UpdateRule | None = None,
    query_loss_fn: Loss | None = None,
    tasks_per_batch: int | None = None,
    memory_budget: float | None = None,
    adapt: Adapt = "all",
    start: Start | None = None,
    progress: bool = False,
) -> MetaResult:
    """Adapt to each task, and score its query set before adapting and after every step.

    It builds no second-order graph and touches no `.grad`. The arguments are those of `meta_backward`.
    """
    with borrowing(model):
        rebindable = within_process(model)
        loop = plan_inner_loop(rebindable, steps, lr, 0, optimizer, adapt, start)
        problem = Problem.of(rebindable, loop, loss_fn, support, query_loss_fn, query)
        return evaluate_tasks(replace(problem, progress=progress), Limits(memory_budget, tasks_per_batch))
