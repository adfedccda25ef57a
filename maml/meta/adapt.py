"""Adapt a model to one task."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from maml.functional.objective import Loss, evaluate
from maml.functional.per_step import PerStep, check_covers, value_at
from maml.functional.profiling import progress_bar
from maml.functional.python_state import PythonState, without_trace
from maml.functional.weights import Rebindable, Tensors, widened
from maml.meta.algorithm.adapting import Adapt, Start, starting_weights
from maml.meta.algorithm.baking import bake_support, with_values
from maml.meta.algorithm.batch_norm import Passes
from maml.meta.algorithm.head import find_head
from maml.meta.algorithm.inner_loop import InnerLoop, Order, plan_inner_loop
from maml.meta.algorithm.rates import LearningRate
from maml.meta.algorithm.update_rules import UpdateRule
from maml.meta.engine.task_data import check_not_empty, for_one_pass
from maml.policy.library_call import library_call
from maml.policy.policy import Policy
from maml.state.edits import with_edits
from maml.torch_private import unintercepted
from maml.trees import map_tensors, recording


class Adapted:
    """A model with weights that are adapted to one task, as `maml.adapt` and `MetaLearner.adapt` return it.

    Call it like the model. From `maml.adapt`, it follows the model's train or eval mode. From a
    `MetaLearner`, it runs in eval mode and normalises as the `batch_norm` setting says. Pass it to
    `maml.adapt` to adapt it further.

    Attributes:
        params: Every parameter by name, after adapting. Those that did not adapt are the model's own.
            Those that adapted are float32 if the model's are bfloat16 or float16.
        buffers: This task's copy of the buffers, by name.
    """

    def __init__(
        self,
        params: Tensors,
        buffers: Tensors,
        model: nn.Module,
        call: Callable[..., Any],
        bake: Callable[[Tensors, bool], nn.Module],
        state: PythonState | None = None,
    ) -> None:
        self.params = params
        self.buffers = buffers
        self._model, self._call, self._bake = model, call, bake
        # What the task's passes have stored on the model. None if the model is a `MetaLearner`.
        self._state = state

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model on these arguments with the adapted weights, and return its output."""
        with library_call(self._model), Policy.current():
            return self._call(*args, **kwargs)

    def to_module(self, *, share_frozen: bool = False) -> nn.Module:
        """Copy the adapted weights into an ordinary module, to save, export or train further.

        The copy's batch norm layers get running statistics, so that in eval mode it takes single examples:

        - From `maml.adapt`, a layer that was in train mode, or keeps no statistics, gets those of the
          support set at the adapted weights. Other layers keep their own.
        - From a learner with `batch_norm="support"` or `"transductive"`, every layer gets those of the
          support set. With "transductive", the adapted model uses those of its input, so the two differ.
        - From a learner with `"running"` or `"frozen"`, every layer gets those that the queries would.

        No stored statistics can match a model that calls one batch norm layer twice, or that calls
        `F.batch_norm` itself. Such a model is refused with a `UserError`.

        Args:
            share_frozen: Whether frozen parameters share their memory with the model's, so that LoRA's base
                is not copied. A write to one, as in merging LoRA's weights, then changes both.

        Returns:
            A new module of the model's class, with no graph. From `maml.adapt` it has the model's
            mode, and from a `MetaLearner` it is in eval mode.

        Example:
            >>> import torch, maml
            >>> x, y = torch.randn(8, 3), torch.randn(8, 1)
            >>> fast = maml.adapt(torch.nn.Linear(3, 1), torch.nn.MSELoss(), (x, y))
            >>> module = fast.to_module()
            >>> module
            Linear(in_features=3, out_features=1, bias=True)
            >>> torch.equal(module.weight, fast.params["weight"])
            True
        """
        with library_call(self._model), torch.inference_mode(False), Policy.current():
            return self._bake(self.params | self.buffers, share_frozen)


def adapt(
    model: nn.Module | Adapted,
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
    """Take differentiable gradient steps on one task, and leave `model` as it was.

    A loss of the result can be backpropagated through the steps to the model's own parameters. Under
    `torch.no_grad()` the function still adapts, but keeps no graph. Use that to evaluate.

    Args:
        model: Any module. Its layers behave as its train or eval mode says. Frozen parameters are skipped,
            and tied ones stay tied. An `Adapted` goes on from its weights, buffers and Python state, and
            stays as it was. The update rule's state starts anew. One from a `MetaLearner` has no graph, and
            goes on as its `to_module()`.
        loss_fn: A function `loss_fn(outputs, targets)` that gives the batch's mean loss, or an `Objective`.
        batch: The support set, as `(inputs, targets)`. A tuple of inputs is passed to the model
            positionally, and a dict as keywords. A `PerStep` gives each step a batch of its own.
        steps: The number of gradient steps.
        lr: The rate of the steps. It is a number, a tensor, or a dict with one of these for every parameter
            that adapts. A tensor that requires grad gets a gradient, and a rate of 0 keeps a parameter from
            adapting. A `PerStep`, alone or in the dict, gives each step a rate of its own.
        first_order: Whether to treat the steps' gradients as constants.
        optimizer: The update rule, by default plain SGD. An `InnerOptimizer` gives momentum, Adam or
            clipping. A rule of your own has `init(params)`, which returns a state, and
            `update(grads, state, params)`, which returns the directions and the next state. Both work on
            one task's dicts by parameter name, and a step is `params - lr * directions`. `grads` holds
            zeros for a parameter that the loss did not use, and a parameter that gets no direction stays
            as it is. The state may hold tensors and numbers in dicts, lists and tuples.
        adapt: The parameters that the steps move. `"head"` is the layer that produces the output, which a
            trial call finds, and `"body"` is the rest. A list holds shell-style patterns of names, such as
            `["*lora*", "head"]`, where a layer's name stands for all that it holds.
        start: A function `start(model, batch)` that returns some of the task's starting weights by name,
            whether they adapt or not. It gets the model at its own weights and the support set, or the
            first batch of a `PerStep`. Gradients flow through it.
        progress: Whether to show a progress bar.

    Returns:
        An `Adapted`, which is called like the model and holds the new weights in `params`.

    Example:
        >>> import torch, maml
        >>> from torch.nn.functional import mse_loss
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> _ = torch.nn.init.zeros_(model.weight)
        >>> x, y = torch.tensor([[1.0]]), torch.tensor([[1.0]])
        >>> fast = maml.adapt(model, mse_loss, (x, y), steps=1, lr=0.25)
        >>> fast.params["weight"].item(), model.weight.item()
        (0.5, 0.0)
        >>> mse_loss(fast(x), y).backward()
        >>> model.weight.grad
        tensor([[-0.5000]])
    """
    order: Order = 0 if not torch.is_grad_enabled() else 1 if first_order else 2
    earlier = None
    if isinstance(model, Adapted):
        earlier, model = (model, model._model) if model._state else (None, model.to_module(share_frozen=True))
    with library_call(model):
        rebindable = Rebindable(model).for_task()
        if earlier and earlier._state:
            rebindable.buffers, rebindable.state = earlier.buffers, earlier._state.fork()
        head = partial(find_head, rebindable, loss_fn, map(value_at, [batch], [0]))
        loop = plan_inner_loop(rebindable, steps, lr, order, optimizer, adapt, start, head)
        reached = earlier.params if earlier else None
        params, buffers, support = take_steps(rebindable, loop, Passes(), loss_fn, batch, progress, reached)

    def call(*args: Any, **kwargs: Any) -> Any:
        return rebindable.run(params, buffers, lambda: model(*args, **kwargs))

    def bake(values: Tensors, share_frozen: bool) -> nn.Module:
        module = with_edits(rebindable.state.edits(), partial(with_values, model, values, share_frozen))
        bake_support(module, partial(run_support, loss_fn, support), every_layer=False)
        return module

    return Adapted(params, buffers, model, call, bake, rebindable.state)


def run_support(loss_fn: Loss, batch: Any, model: nn.Module) -> None:
    """Run the model on a copy of the last support batch, for batch norm to take its statistics."""
    without_trace(batch, partial(evaluate, model, loss_fn, map_tensors(Tensor.clone, batch)))


def take_steps(
    model: Rebindable,
    loop: InnerLoop,
    passes: Passes,
    loss_fn: Loss,
    batches: Any,
    progress: bool,
    reached: Tensors | None = None,
) -> tuple[Tensors, Tensors, Any]:
    """Run the inner loop. Returns all parameters, the task's buffers, and a copy of the last batch.

    The weights that earlier steps have `reached` take the place of the model's.
    """
    reached = reached or {}
    initial = model.parameters | reached

    def fetch(index: int) -> Any:
        # A copy, as the graph and the result outlast this call, and the caller may refill its tensors.
        copies: dict[int, Tensor] = {}  # A tensor that occurs twice stays one tensor.
        return map_tensors(lambda t: copies.setdefault(id(t), t.clone()), value_at(batches, index))

    def run(task: Rebindable, weights: Tensors, buffers: Tensors, loss: Loss, index: int) -> Any:
        if not index or isinstance(batches, PerStep):
            with unintercepted():
                check_not_empty(batch, "The support set")
        loss = passes.support(loss, index)
        return task.run(reached | weights, buffers, evaluate, model.model, loss, for_one_pass(batch))

    check_covers(batches, loop.steps, "The support set")
    with recording():
        # Copies, so that the inner gradient is of these weights alone, not also of the parameters
        # behind the batch or in a closure of the loss.
        own = {name: widened(initial[name].clone()).requires_grad_() for name in loop.rates}
        # A `PerStep` runs the user's code, and so needs the policy.
        batch, buffers = None if isinstance(batches, PerStep) else fetch(0), model.copy_buffers()
        with Policy.current(), progress_bar(max(loop.steps, 1), progress) as show:
            batch = fetch(0) if isinstance(batches, PerStep) else batch
            given: Tensors = {}
            if loop.start is not None:
                _, given = run(model.for_task(), {}, model.copy_buffers(), starting_weights(loop.start), 0)
            state = loop.begin(own, given)
            for index in range(loop.steps):
                if index and isinstance(batches, PerStep):
                    batch = fetch(index)
                forward = partial(run, model, state.weights, buffers, loss_fn, index)
                state = loop.step(state, loop.support_pass(forward)[0])
                show(index + 1)
    params = initial | {name: w for name, w in state.weights.items() if w is not own.get(name)}
    return params if loop.order else {name: p.detach() for name, p in params.items()}, buffers, batch
