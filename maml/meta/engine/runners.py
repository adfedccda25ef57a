"""Evaluate a model with per-task weights: for one task, or for many in each kernel call."""

from copy import copy
from enum import Enum, auto
from typing import Any, Self

import torch
from torch import Tensor, nn

from maml.batching.folding import TaskAxis
from maml.batching.lookahead import Lookahead
from maml.errors import NotBatchable
from maml.functional.objective import Loss, evaluate
from maml.functional.weights import Rebindable, Tensors
from maml.kernels.layout import KNOWN_DEVICES
from maml.meta.engine.task_data import PerStepData, TaskData, for_one_pass
from maml.policy.policy import note
from maml.torch_private import copies, node_number, nodes_behind, unintercepted, vmap_list
from maml.trees import is_constant, map_tensors, split_tensors, tree_flatten


class Strategy(Enum):
    """The ways to run a batch of tasks, from the fastest to the one that every model can take."""

    LOOK_AHEAD = auto()
    FOLDED = auto()
    SINGLE = auto()

    def runner(self, model: Rebindable, shared: Tensors, tasks: list[int]) -> "TaskRunner":
        if self is Strategy.SINGLE:
            return TaskRunner(model, shared, tasks)
        return BatchedTasks(model, shared, tasks, look_ahead=self is Strategy.LOOK_AHEAD)


class TaskRunner:
    """Runs the model for one task as the user would call it, with the task's own copy of the buffers."""

    #: 1 if weights, data and outputs have tasks along their first axis, and 0 for a single task.
    task_axes = 0
    #: Whether a batched pass has called `autograd.grad`.
    took_gradient = False

    def __init__(self, model: Rebindable, shared: Tensors, tasks: list[int]) -> None:
        #: The model, with the Python state that these tasks' passes have left.
        self.model = model.for_task()
        #: Whether a loss has depended on an earlier pass's graph through that state.
        self.read_earlier_graph = False
        self._shared, self._tasks = shared, tasks
        # The buffers without a task axis, and those with one.
        self._common, self._own = model.copy_buffers(), Tensors()

    def select(self, batches: TaskData) -> Any:
        """The data of this runner's tasks."""
        data = batches.one(*self._tasks)
        may_be_listed = batches.listed is not None or isinstance(batches, PerStepData)
        return for_one_pass(data) if may_be_listed else data  # Indexing a stack gives new tensors already.

    def replicate(self, parameters: Tensors) -> Tensors:
        """The tasks' copies of the parameters that adapt. A layer may write to one, as `max_norm` does."""
        return {name: parameter.clone() for name, parameter in parameters.items()}

    def run(self, weights: Tensors, loss_fn: Loss, data: Any) -> tuple[Tensor, Any]:
        """A vector of losses, and the outputs. `weights` holds what `replicate` gave, or updates of it."""
        model = self.model
        loss, outputs = model.run(self._shared | weights, self._common, evaluate, model.model, loss_fn, data)
        self.read_earlier_graph |= _reaches(loss, model.state.entrances)
        return loss.unsqueeze(0), outputs

    def task_buffers(self) -> Tensors:
        """A detached copy of each buffer as it stands, with a leading task axis."""
        common = {name: b.expand(len(self._tasks), *b.shape) for name, b in copies(self._common).items()}
        return map_tensors(Tensor.detach, common | copies(self._own))

    def buffers_have_graph(self) -> bool:
        """Whether the model has stored a differentiable value for its next call."""
        return any(buffer.requires_grad for buffer in (self._common | self._own).values())

    def fork(self) -> Self:
        """A copy of this runner with buffers and state of its own, for a pass that must not change them."""
        fork = copy(self)
        fork.model = self.model.for_task()
        fork._common, fork._own = copies(self._common), copies(self._own)
        return fork


class BatchedTasks(TaskRunner):
    """Runs several tasks under `vmap` and `TaskAxis`. Weights and data have a leading task axis."""

    task_axes = 1

    def __init__(self, model: Rebindable, shared: Tensors, tasks: list[int], *, look_ahead: bool) -> None:
        super().__init__(model, shared, tasks)
        self._mode = Lookahead if look_ahead else TaskAxis
        # Layers in training mode may write each task's statistics; counters and constants stay common.
        own = [
            name for name, b in model.buffers.items() if b.is_floating_point() and model.owner(name).training
        ]
        self._own = {name: torch.stack([self._common.pop(name)] * len(tasks)) for name in own}

    def select(self, batches: TaskData) -> Any:
        return batches.several(self._tasks)

    def replicate(self, parameters: Tensors) -> Tensors:
        # On a GPU, vectors of one size are stacked, so that one launch sums their gradients over the tasks.
        groups: dict[tuple[torch.Size, torch.dtype, torch.device], list[str]] = {}
        for name, parameter in parameters.items():
            if parameter.is_cuda and parameter.ndim == 1:
                groups.setdefault((parameter.shape, parameter.dtype, parameter.device), []).append(name)
        made: Tensors = {}
        for names in (names for names in groups.values() if len(names) > 2):
            stacked = torch.stack([parameters[name] for name in names]).unsqueeze(1)
            rows = stacked.expand(-1, len(self._tasks), -1).contiguous().unbind()
            made.update(zip(names, map(Tensor.clone, rows), strict=True))
        return {
            name: made[name] if name in made else self._replica(name, p) for name, p in parameters.items()
        }

    def _replica(self, name: str, parameter: Tensor) -> Tensor:
        count = len(self._tasks)
        owner = self.model.owner(name)
        is_filter = parameter.ndim == 4 and isinstance(owner, (nn.Conv2d, nn.ConvTranspose2d))
        if is_filter and parameter.device.type in KNOWN_DEVICES:
            # oneDNN, and cuDNN for its tensor cores, reorder a channels-first activation on every call.
            # Channels-last filters make the whole network channels-last.
            outs, ins, height, width = parameter.shape
            if parameter.is_cuda:  # One launch reorders and repeats. A CPU is quicker if it reorders once.
                strides = parameter.numel(), height * width * ins, 1, width * ins, ins
                return parameter.new_empty_strided((count, *parameter.shape), strides).copy_(parameter)
            last = parameter.permute(0, 2, 3, 1).reshape(-1)
            return last.expand(count, -1).clone().view(count, outs, height, width, ins).permute(0, 1, 4, 2, 3)
        return parameter.expand(count, *parameter.shape).clone(memory_format=torch.contiguous_format)

    def run(self, weights: Tensors, loss_fn: Loss, data: Any) -> tuple[Tensor, Any]:
        model, count = self.model, len(self._tasks)
        tensors, rebuild_data = split_tensors(data)
        with unintercepted():
            if any(tensor.ndim > 2 and tensor.shape[1] == 1 for tensor in tensors):
                weights = _for_one_image(weights)
        rebuild_outputs: Any = None

        def one_task(slices: list[Tensor]) -> list[Tensor]:
            nonlocal rebuild_outputs
            supply = iter(slices)
            given = self._shared | dict(zip(weights, supply, strict=False))
            buffers = self._common | dict(zip(self._own, supply, strict=False))
            with self._mode(count) as axis:
                batch = rebuild_data(list(supply))
                loss, outputs = model.run(given, buffers, evaluate, model.model, loss_fn, batch)
            loss, outputs, buffers = axis.finish((loss, outputs, buffers))
            self.took_gradient |= axis.took_gradient
            self._common = {name: buffers[name] for name in self._common}
            if any(map(axis.is_mapped, self._common.values())):
                raise NotBatchable("the model stores a task's values in a buffer that tasks share")
            for leaf in tree_flatten(outputs)[0]:
                if not (isinstance(leaf, Tensor) or is_constant(leaf)):
                    raise NotBatchable(
                        f"the model returns a {type(leaf).__name__}, not tensors in tuples or dicts"
                    )
            output_tensors, rebuild_outputs = split_tensors(outputs)
            own = [buffers[name] for name in self._own]
            if not all(isinstance(buffer, Tensor) for buffer in own):
                raise NotBatchable("the model sets a buffer to None")
            return [loss, *own, *output_tensors]

        losses, *results = vmap_list(one_task, [*weights.values(), *self._own.values(), *tensors], count)
        self._own, outputs = dict(zip(self._own, results, strict=False)), results[len(self._own) :]
        self.read_earlier_graph |= _reaches(losses, model.state.entrances)
        if self._mode is TaskAxis and losses.device.type in KNOWN_DEVICES:
            remark = "ran layer by layer, as the trial of looking ahead failed"
            note(f"layers of {type(model.model).__name__}", remark, advice="")
        return losses, rebuild_outputs(outputs)


def _reaches(loss: Tensor, numbers: range) -> bool:
    """Whether the graph of `loss` has a node with one of these numbers."""
    nodes = nodes_behind([loss], is_last=lambda node: node_number(node) < numbers.start) if numbers else ()
    return any(node_number(node) in numbers for node in nodes)


def _for_one_image(weights: Tensors) -> Tensors:
    """Channels-first filters, for tasks of one example.

    Scripted code and `torch.ops.aten` bypass folding for `vmap`'s own rules. Those give a channels-last
    batch of one image strides that stock kernels misread, so the model must never hold such a batch.
    """
    return {name: w.contiguous() if w.ndim == 5 else w for name, w in weights.items()}
