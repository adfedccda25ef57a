"""Adapt a model to one task."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from maml.functional.objective import Loss, evaluate
from maml.functional.per_step import check_covers, value_at
from maml.functional.profiling import progress_bar
from maml.functional.trees import map_tensors, recordable, recording
from maml.functional.weights import Rebindable, Tensors
from maml.meta.algorithm.adapting import Adapt, Start, starting_weights
from maml.meta.algorithm.baking import bake_support, with_values
from maml.meta.algorithm.batch_norm import Passes
from maml.meta.algorithm.inner_loop import InnerLoop, Order, plan_inner_loop
from maml.meta.algorithm.rates import LearningRate
from maml.meta.algorithm.update_rules import UpdateRule
from maml.meta.batching.task_data import check_not_empty
from maml.policy.borrowing import borrowing
from maml.policy.policy import Policy


class Adapted:
    """A model with fast weights. Call it like the model; it follows the model's train or eval mode.

    Attributes:
        params: Every parameter by name. Frozen and unused ones are the model's own.
        buffers: This task's copy of the buffers.
    """

    def __init__(
        self,
        params: Tensors,
        buffers: Tensors,
        model: nn.Module,
        call: Callable[..., Any],
        bake: Callable[[Tensors], nn.Module],
    ) -> None:
        self.params = params
        self.buffers = buffers
        self._model, self._call, self._bake = model, call, bake

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with borrowing(self._model), Policy.current():
            return self._call(*args, **kwargs)

    def to_module(self) -> nn.Module:
        """An ordinary, independent copy of the model with these weights, to save, export or train on.

        Where batch norm used a batch's statistics, the support set's become the running ones, so that in eval
        mode one example at a time works. The copy has the model's mode, or from a `MetaLearner` eval mode.

        Example:
            >>> x, y = torch.randn(8, 3), torch.randn(8, 1)
            >>> adapt(nn.Linear(3, 1), nn.MSELoss(), (x, y)).to_module()
            Linear(in_features=3, out_features=1, bias=True)
        """
        with borrowing(self._model), torch.inference_mode(False):
            return self._bake(self.params | self.buffers)


def adapt(
    model: nn.Module,
    loss_fn: Loss,
    batch: Any,
    *,
    steps: int = 1,
    lr: LearningRate = 0.4,
    first_order: bool = False,
    optimizer: UpdateRule | None = None,
    adapt: Adapt = "all",
    start: Start | None = None,
    progress: bool = False,
) -> Adapted:
    """Take gradient steps on one task, differentiably, and leave `model` as it was.

    Under `torch.no_grad()` it still adapts, but keeps no graph: use that to evaluate.

    Args:
        model: Any module. Frozen parameters are skipped, and tied ones stay tied.
        loss_fn: `loss_fn(output, targets)` giving the batch's mean, or an `Objective`.
        batch: `(inputs, targets)`. A tuple of inputs is passed positionally, a dict as keywords.
            A `PerStep` gives each step a batch of its own.
        steps: The number of gradient steps.
        lr: A number, a tensor (learnt, if it requires grad), or a dict of either by parameter name.
            A `PerStep` gives each step a rate of its own.
        first_order: Treat the inner gradients as constants.
        optimizer: An `InnerOptimizer`, for momentum, Adam or clipping, or any object with `init(params)` and
            `update(grads, state, params)`. By default plain SGD.
        adapt: The parameters that the steps move: patterns of their names, or "all", "head" or "body".
        start: `start(model, batch)` gives a dict of weights that take the place of the model's own.
        progress: Show a progress bar.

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
        loop = plan_inner_loop(rebindable, steps, lr, order, optimizer, adapt, start)
        params, buffers = take_steps(rebindable, loop, Passes(), loss_fn, batch, progress)

    def call(*args: Any, **kwargs: Any) -> Any:
        return rebindable.run(params, buffers, lambda: model(*args, **kwargs))

    def bake(values: Tensors) -> nn.Module:
        module = with_values(model, values)
        bake_support(module, partial(run_support, loss_fn, batch, steps), every_layer=False)
        return module

    return Adapted(params, buffers, model, call, bake)


def run_support(loss_fn: Loss, batches: Any, steps: int, model: nn.Module) -> None:
    """One more pass over the last step's batch. It gets a copy, as the model may write to its inputs."""
    evaluate(model, loss_fn, map_tensors(Tensor.clone, value_at(batches, max(steps - 1, 0))))


def take_steps(
    model: Rebindable, loop: InnerLoop, passes: Passes, loss_fn: Loss, batches: Any, progress: bool
) -> tuple[Tensors, Tensors]:
    """Every parameter after the loop, and the task's copy of the buffers."""

    def run(weights: Tensors, buffers: Tensors, loss: Loss, index: int) -> tuple[Tensor, Any]:
        batch = value_at(batches, index)
        if not index or batch is not batches:
            check_not_empty(batch, "The support set")
        return model.run(weights, buffers, partial(evaluate, model.model, passes.support(loss, index), batch))

    check_covers(batches, loop.steps, "The support set")
    with recording(), Policy.current(), progress_bar(max(loop.steps, 1), progress) as show:
        batches, buffers = recordable(batches), model.copy_buffers()
        # Copies, so that the inner gradient is of these weights alone, not also of the parameters
        # behind the batch or in a closure of the loss.
        own = {name: model.parameters[name].clone() for name in loop.rates}
        given = (
            {} if loop.start is None else run({}, model.copy_buffers(), starting_weights(loop.start), 0)[1]
        )
        state = loop.begin(own, given)
        for index in range(loop.steps):
            state = loop.step(state, run(state.weights, buffers, loss_fn, index)[0])
            show(index + 1)
    params = model.parameters | {name: w for name, w in state.weights.items() if w is not own.get(name)}
    return params if loop.order else {name: p.detach() for name, p in params.items()}, buffers
