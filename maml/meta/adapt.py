"""Adapt a model to one task."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from maml.functional.objective import Loss, evaluate
from maml.functional.trees import recordable, recording
from maml.functional.weights import Rebindable, Tensors
from maml.meta.algorithm.inner_loop import InnerLoop, LearningRate, Order, plan_inner_loop
from maml.meta.algorithm.update_rules import InnerOptimizer
from maml.meta.batching.task_data import check_not_empty
from maml.policy.borrowing import borrowing
from maml.policy.policy import Policy


class Adapted:
    """A model with fast weights. Call it like the model; it follows the model's train or eval mode.

    Attributes:
        params: Every parameter by name. Frozen and unused ones are the model's own.
        buffers: This task's copy of the buffers.
    """

    def __init__(self, params: Tensors, buffers: Tensors, model: nn.Module, call: Callable[..., Any]) -> None:
        self.params = params
        self.buffers = buffers
        self._model, self._call = model, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with borrowing(self._model), Policy.current():
            return self._call(*args, **kwargs)


def adapt(
    model: nn.Module,
    loss_fn: Loss,
    batch: Any,
    *,
    steps: int = 1,
    lr: LearningRate = 0.4,
    first_order: bool = False,
    optimizer: InnerOptimizer | None = None,
) -> Adapted:
    """Take gradient steps on one batch, differentiably, and leave `model` as it was.

    Under `torch.no_grad()` it still adapts, but keeps no graph: use that to evaluate.

    Args:
        model: Any module. Frozen parameters are skipped, and tied ones stay tied.
        loss_fn: `loss_fn(output, targets)` giving the batch's mean, or an `Objective`.
        batch: `(inputs, targets)`. A tuple of inputs is passed positionally, a dict as keywords.
        steps: The number of gradient steps.
        lr: A number, a tensor (learnt, if it requires grad), or a dict of either by parameter name.
        first_order: Treat the inner gradients as constants.
        optimizer: An `InnerOptimizer`, for momentum, Adam or clipping. By default plain SGD.

    Example:
        >>> model, x, y = nn.Linear(3, 1), torch.randn(8, 3), torch.randn(8, 1)
        >>> fast = adapt(model, nn.MSELoss(), (x, y), steps=5, lr=0.1)
        >>> fast(x).square().mean().backward()
        >>> model.weight.grad.shape
        torch.Size([1, 3])
    """
    order: Order = 0 if not torch.is_grad_enabled() else 1 if first_order else 2
    with borrowing(model):
        rebindable = Rebindable(model)
        loop = plan_inner_loop(rebindable, steps, lr, order, optimizer)
        params, buffers = take_steps(rebindable, loop, lambda index: loss_fn, batch)

    def call(*args: Any, **kwargs: Any) -> Any:
        return rebindable.run(params, buffers, lambda: model(*args, **kwargs))

    return Adapted(params, buffers, model, call)


def take_steps(
    model: Rebindable, loop: InnerLoop, loss_of_step: Callable[[int], Loss], batch: Any
) -> tuple[Tensors, Tensors]:
    """Every parameter after the loop, and the task's copy of the buffers."""
    if loop.steps:
        check_not_empty(batch, "The support set")
    with recording(), Policy.current():
        batch, buffers = recordable(batch), model.copy_buffers()
        # Copies, so that the inner gradient is of these weights alone, not also of the parameters
        # behind the batch or in a closure of the loss.
        start = {name: model.parameters[name].clone() for name in loop.rates}
        state = loop.begin(start)
        for index in range(loop.steps):
            support_pass = partial(evaluate, model.model, loss_of_step(index), batch)
            state = loop.step(state, model.run(state.weights, buffers, support_pass)[0])
    params = model.parameters | {name: w for name, w in state.weights.items() if w is not start[name]}
    return params if loop.order else {name: p.detach() for name, p in params.items()}, buffers
