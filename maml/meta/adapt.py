"""Adapt a model to one task."""

from typing import Any

import torch
from torch import Tensor, nn

from maml.functional.grad_mode import recordable, recording
from maml.functional.objective import Loss, evaluate
from maml.functional.weights import Rebindable, Tensors
from maml.meta.inner_loop import LearningRate, Order, plan_inner_loop
from maml.policy.policy import Policy


class Adapted:
    """A model with fast weights. Call it like the model; it follows the model's train or eval mode.

    Attributes:
        params: Every parameter by name. Frozen and unused ones are the model's own.
        buffers: This task's copy of the buffers.
    """

    def __init__(self, model: Rebindable, params: Tensors, buffers: Tensors) -> None:
        self.params = params
        self.buffers = buffers
        self._model = model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with Policy.current():
            return self._model.run(self.params, self.buffers, lambda: self._model.model(*args, **kwargs))


def adapt(
    model: nn.Module,
    loss_fn: Loss,
    batch: Any,
    *,
    steps: int = 1,
    lr: LearningRate = 0.4,
    first_order: bool = False,
) -> Adapted:
    """Take SGD steps on one batch, differentiably, and leave `model` as it was.

    Under `torch.no_grad()` it still adapts, but keeps no graph: use that to evaluate.

    Args:
        model: Any module. Frozen parameters are skipped, and tied ones stay tied.
        loss_fn: `loss_fn(output, targets)` giving the batch's mean, or an `Objective`.
        batch: `(inputs, targets)`. A tuple of inputs is passed positionally, a dict as keywords.
        steps: The number of gradient steps.
        lr: A number, a tensor (learnt, if it requires grad), or a dict of either by parameter name.
        first_order: Treat the inner gradients as constants.

    Example:
        >>> model, x, y = nn.Linear(3, 1), torch.randn(8, 3), torch.randn(8, 1)
        >>> fast = adapt(model, nn.MSELoss(), (x, y), steps=5, lr=0.1)
        >>> fast(x).square().mean().backward()
        >>> model.weight.grad.shape
        torch.Size([1, 3])
    """
    order: Order = 0 if not torch.is_grad_enabled() else 1 if first_order else 2
    with recording(), Policy.current():
        rebindable = Rebindable(model)
        loop = plan_inner_loop(rebindable, steps, lr, order)
        batch, buffers = recordable(batch), rebindable.copy_buffers()

        def loss_at(weights: Tensors) -> Tensor:
            return rebindable.run(weights, buffers, lambda: evaluate(model, loss_fn, batch))[0]

        # Copies, so that the inner gradient is of these weights alone, not also of the parameters
        # behind the batch or in a closure of the loss.
        start = {name: rebindable.parameters[name].clone() for name in loop.rates}
        weights = start
        for _ in range(loop.steps):
            weights, _ = loop.step(loss_at, weights)
    params = rebindable.parameters | {name: fast for name, fast in weights.items() if fast is not start[name]}
    return Adapted(rebindable, params if order else {n: p.detach() for n, p in params.items()}, buffers)
