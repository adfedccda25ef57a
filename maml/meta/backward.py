"""The meta-gradient of many tasks, and their evaluation."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from maml.functional.objective import Loss
from maml.meta.algorithm.adapting import Adapt, Start
from maml.meta.algorithm.head import find_head
from maml.meta.algorithm.inner_loop import plan_inner_loop
from maml.meta.algorithm.rates import LearningRate
from maml.meta.algorithm.update_rules import UpdateRule
from maml.meta.engine.data_parallel import without_ddp
from maml.meta.engine.driver import backward_over_tasks, evaluate_tasks
from maml.meta.engine.memory import Limits
from maml.meta.engine.problem import Problem
from maml.meta.engine.result import MetaResult
from maml.meta.engine.task_data import first_batches
from maml.meta.engine.unroll import backward_through_steps
from maml.policy.library_call import current_call, library_call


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
    parameters and the inputs. Unused parameters get zeros. If it raises, no `.grad` has changed.

    Tasks of equal shapes share each kernel call. A model that cannot be batched (it branches on a tensor's
    value, say) runs one task at a time, with a warning, and `Policy.current().report()` says why.

    Args:
        model: Any module. Its layers behave as its train or eval mode says.
        loss_fn: A function `loss_fn(outputs, targets)` that gives a batch's mean loss, or an `Objective`.
        support: The examples to adapt on. Either `(inputs, targets)` with a leading task axis on every
            tensor, or a list with one such pair per task, which may differ in size. A tuple of inputs is
            passed to the model positionally, and a dict as keywords. A `PerStep` may stand for the whole
            argument, or for one task's entry in the list.
        query: The examples on which each adapted model is scored, in the same forms. Batch n of a
            `PerStep` is scored after step n, and the task's loss is the mean of those scores.
        steps, lr, first_order, optimizer, adapt, start, progress: As for `maml.adapt`.
        query_loss_fn: The loss on the query sets, if it is not `loss_fn`.
        update_buffers: Whether running statistics move. They then move once, to their mean over the tasks
            after the first forward pass (the support set at the model's own weights). Otherwise each task
            works on a copy that is thrown away.
        tasks_per_batch: The most tasks per kernel call. It overrides the default memory budget, but not
            one that you give. With 1, tasks run in a plain loop, with none of the machinery of batching.
        memory_budget: Bytes for the weights, graphs and gradients of the tasks that are running. It sets
            how many tasks are batched, and how many inner steps are recomputed on the way back. The default
            is a third of a GPU. On a CPU it is 256 MiB, or for a larger task a third more than the least
            that it needs. Up to three inner steps are not recomputed there if they fit in 4 GiB.

    Returns:
        A `MetaResult`, with the detached losses and query outputs of every task.

    Example:
        >>> import torch, maml
        >>> from torch.nn.functional import mse_loss
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> _ = torch.nn.init.zeros_(model.weight)
        >>> xs, ys = torch.ones(2, 1, 1), torch.tensor([[[1.0]], [[3.0]]])  # Two tasks: y = x and y = 3x.
        >>> support, query = (xs, ys), (2 * xs, 2 * ys)
        >>> maml.meta_backward(model, mse_loss, support, query, steps=1, lr=0.25).losses
        tensor([1., 9.])
        >>> model.weight.grad
        tensor([[-4.]])
    """
    # A compiled function is a library call too, also where it runs eagerly.
    is_uncompiled = current_call() is None
    with library_call(model):
        rebindable = without_ddp(model)
        head = partial(find_head, rebindable, loss_fn, first_batches(support, loss_fn, query, query_loss_fn))
        loop = plan_inner_loop(rebindable, steps, lr, 1 if first_order else 2, optimizer, adapt, start, head)
        problem = Problem.of(rebindable, loop, loss_fn, support, query_loss_fn, query)
        problem = replace(
            problem, update_buffers=update_buffers, progress=progress, is_uncompiled=is_uncompiled
        )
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

    It builds no second-order graph, and changes neither `.grad` nor running statistics.

    Args:
        model, loss_fn, support, query, query_loss_fn: As for `maml.meta_backward`.
        steps, lr, optimizer, adapt, start, progress: As for `maml.adapt`.
        tasks_per_batch, memory_budget: As for `maml.meta_backward`.

    Returns:
        A `MetaResult`, whose `step_losses` and `step_outputs` have `steps + 1` entries.

    Example:
        >>> import torch, maml
        >>> from torch.nn.functional import mse_loss
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> _ = torch.nn.init.zeros_(model.weight)
        >>> xs, ys = torch.ones(2, 1, 1), torch.tensor([[[1.0]], [[3.0]]])  # Two tasks: y = x and y = 3x.
        >>> support, query = (xs, ys), (2 * xs, 2 * ys)
        >>> scores = maml.meta_evaluate(model, mse_loss, support, query, steps=2, lr=0.25)
        >>> scores.step_losses.mean(dim=1).tolist()
        [20.0, 5.0, 1.25]
    """
    with library_call(model):
        rebindable = without_ddp(model)
        head = partial(find_head, rebindable, loss_fn, first_batches(support, loss_fn, query, query_loss_fn))
        loop = plan_inner_loop(rebindable, steps, lr, 0, optimizer, adapt, start, head)
        problem = Problem.of(rebindable, loop, loss_fn, support, query_loss_fn, query)
        return evaluate_tasks(replace(problem, progress=progress), Limits(memory_budget, tasks_per_batch))
