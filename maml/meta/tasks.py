"""The meta-gradient of many tasks, and their evaluation."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from maml.errors import UserError
from maml.functional.grad_mode import recordable, recording
from maml.functional.objective import Loss, Objective
from maml.functional.trees import map_tensors
from maml.functional.weights import Rebindable, Tensors
from maml.meta.gradient_sum import GradientSum
from maml.meta.inner_loop import InnerLoop, LearningRate, plan_inner_loop
from maml.meta.learners import Learner
from maml.meta.result import MetaResult, Outcome, gather
from maml.meta.schedule import run_tasks
from maml.meta.task_list import Batches, group_equal_shapes, read_batches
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

    Example:
        >>> model, xs, ys = nn.Linear(3, 1), torch.randn(4, 10, 3), torch.randn(4, 10, 1)
        >>> support, query = (xs[:, :5], ys[:, :5]), (xs[:, 5:], ys[:, 5:])
        >>> meta_backward(model, nn.MSELoss(), support, query, steps=2, lr=0.1).outputs.shape
        torch.Size([4, 5, 1])
    """
    with recording(), Policy.current():
        rebindable, total = Rebindable(model), GradientSum()
        loop = plan_inner_loop(rebindable, steps, lr, 1 if first_order else 2)
        parameters, rates, support, query = total.detach((rebindable.trainable, loop.rates, support, query))
        problem = _problem(replace(loop, rates=rates), parameters, loss_fn, support, query_loss_fn, query)

        def work(learner: Learner) -> Outcome:
            losses, outcome = _solve(problem, learner, every_step=False, keep_buffers=update_buffers)
            if not losses.requires_grad:
                raise UserError(
                    "The query loss does not depend on anything that requires grad. "
                    "Look for detach(), no_grad() or argmax in the model and the loss."
                )
            total.add(losses.sum() / problem.support.count)
            return outcome

        outcomes = _run(rebindable, problem, work, tasks_per_batch)
        total.deliver(list(parameters.values()))
    if update_buffers:
        _update_buffers(rebindable, [outcome.buffers for _, outcome in outcomes])
    return gather(outcomes, listed=problem.query.listed is not None)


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
) -> MetaResult:
    """Adapt to each task, and score its query set before adapting and after every step.

    It builds no second-order graph and touches no `.grad`. The arguments are those of `meta_backward`.
    """
    with recording(), Policy.current():
        rebindable = Rebindable(model)
        loop = plan_inner_loop(rebindable, steps, lr, 0)
        parameters = {name: p.detach().requires_grad_() for name, p in rebindable.trainable.items()}
        support, query = map_tensors(Tensor.detach, (support, query))
        problem = _problem(loop, parameters, loss_fn, support, query_loss_fn, query)

        def work(learner: Learner) -> Outcome:
            return _solve(problem, learner, every_step=True, keep_buffers=False)[1]

        outcomes = _run(rebindable, problem, work, tasks_per_batch)
    return gather(outcomes, listed=problem.query.listed is not None)


@dataclass(frozen=True)
class _Problem:
    loop: InnerLoop
    parameters: Tensors
    loss_fn: Loss
    support: Batches
    query_loss_fn: Loss
    query: Batches


def _problem(
    loop: InnerLoop, parameters: Tensors, loss_fn: Loss, support: Any, query_loss_fn: Loss | None, query: Any
) -> _Problem:
    query_loss_fn = loss_fn if query_loss_fn is None else query_loss_fn
    support = read_batches(recordable(support), loss_fn, "support")
    query = read_batches(recordable(query), query_loss_fn, "query")
    return _Problem(loop, parameters, loss_fn, support, query_loss_fn, query)


def _run(
    model: Rebindable, problem: _Problem, work: Any, limit: int | None
) -> list[tuple[list[int], Outcome]]:
    if limit is not None and (isinstance(limit, bool) or not isinstance(limit, int) or limit < 1):
        raise UserError(f"tasks_per_batch must be a whole number, 1 or more, not {limit!r}.")
    return [
        done
        for tasks in group_equal_shapes(problem.support, problem.query)
        for done in run_tasks(model, problem.parameters, tasks, limit or 16, work)
    ]


def _solve(
    problem: _Problem, learner: Learner, *, every_step: bool, keep_buffers: bool
) -> tuple[Tensor, Outcome]:
    """Adapt the learner's tasks. Gives their final query losses, with the graph that the order asks for."""
    loop, outcome = problem.loop, Outcome()
    support, query = learner.select(problem.support), learner.select(problem.query)

    def evaluate(learner: Learner, weights: Tensors, loss_fn: Loss, data: Any) -> tuple[Tensor, Any]:
        result = learner.evaluate(weights, loss_fn, data)
        if keep_buffers and not outcome.buffers:
            outcome.buffers = learner.task_buffers()
        return result

    def score(learner: Learner, weights: Tensors) -> Tensor:
        # An Objective may differentiate the model itself, as a gradient penalty does.
        with torch.set_grad_enabled(loop.order > 0 or isinstance(problem.query_loss_fn, Objective)):
            losses, outputs = evaluate(learner, weights, problem.query_loss_fn, query)
        outcome.query_losses.append(losses.detach())
        outcome.query_outputs.append(outputs)
        return losses

    weights = {name: learner.spread(name, problem.parameters[name]) for name in loop.rates}
    for _ in range(loop.steps):
        if every_step:
            score(learner.fork(), weights)
        weights, losses = loop.step(lambda at: evaluate(learner, at, problem.loss_fn, support)[0], weights)
        outcome.support_losses.append(losses)
    return score(learner, weights), outcome


def _update_buffers(model: Rebindable, parts: list[Tensors]) -> None:
    with torch.no_grad():
        for name, buffer in model.buffers.items():
            values = torch.cat([part[name] for part in parts])
            if buffer.is_floating_point():
                # A mean of equal values may round, and a constant must stay as it is.
                buffer.copy_(torch.where((values == values[0]).all(0), values[0], values.mean(0)))
            else:
                buffer.copy_(values[0])
