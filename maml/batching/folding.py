"""Run a model on many tasks at once by folding the task axis into the channels.

`vmap` maps the forward pass only; autograd then differentiates the ordinary operators that it issued,
so none of `vmap`'s rules for backward passes (that for batch norm is wrong) is involved. For the layers
below we replace its forward rules too. Tasks become convolution groups and extra channels, the result
is an ordinary call that the policy sees, and activations stay in one layout from layer to layer.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maml import torch_private
from maml.batching import input_gradients, vmap_faults
from maml.batching.autocasting import cast_arguments, inner_product
from maml.batching.branches import Branches
from maml.errors import NotBatchable
from maml.kernels.layout import KNOWN_DEVICES, dense
from maml.ops.fused.cross_entropy import is_covered
from maml.ops.fused.formula import is_large
from maml.ops.linear import needs_padding
from maml.ops.norm.calls import BATCH_NORMS, BatchNormCall
from maml.ops.substitution import every_spelling, with_usual_names
from maml.policy.policy import Policy, chooser_of, entered_policies
from maml.state.held_weights import modules_behind
from maml.torch_private import FUNCTION_CALL


class TaskAxis(torch_private.Mode):
    """A torch function mode that applies the rules below. Enter it inside the `vmap` over tasks."""

    def __init__(self, tasks: int) -> None:
        super().__init__()
        level = torch_private.vmap_level()
        assert level is not None
        self.tasks, self.level = tasks, level
        self._read_only: list[tuple[Tensor, int, str]] = []
        # By the id of a whole tensor that nothing may write to: the result that it was unfolded from.
        self._folded: dict[int, Tensor] = {}
        self._branches = Branches(level)
        #: By the id of a shared tensor that the pass has marked as an input.
        self.replicas: dict[int, input_gradients.Replica] = {}
        # Whole tensors that are copies, where a task on its own may get the very tensor that was copied.
        self._copied: list[Tensor] = []
        #: Whether the pass has called `autograd.grad`.
        self.took_gradient = False
        self._policies, self._may_have_seeded = entered_policies(), False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, watched = kwargs or {}, self._branches.watches(func)
        if func in input_gradients.MARKERS and torch_private.vmap_level() == self.level:
            marked = input_gradients.mark(self, *args, **kwargs)
            return marked if func is Tensor.requires_grad_ else None
        if kwargs.get("requires_grad") is True and torch_private.vmap_level() == self.level:
            made = self.__torch_function__(func, types, args, kwargs | {"requires_grad": False})
            return input_gradients.mark(self, made)
        if kwargs.get("generator") is not None and self.tasks > 1:
            self._may_have_seeded |= input_gradients.is_unused(kwargs["generator"])
        if self.replicas:
            args, kwargs = input_gradients.with_replicas(self.replicas, (args, kwargs))
        if watched and (answer := self._branches.answer(func, args, kwargs)) is not None:
            return answer
        rule = _RULES.get(func)
        if rule is not None and func not in _ANY_LEVEL and torch_private.vmap_level() != self.level:
            # A nested transform would bring in `vmap`'s rules for backward passes after all.
            raise NotBatchable("the model or the loss uses a torch.func transform of its own")
        if func is F.cross_entropy and _is_left_to_the_policy(args, kwargs):
            return func(*args, **kwargs)
        args, kwargs, precision = cast_arguments(func, args, kwargs)
        with precision:
            result = NotImplemented if rule is None else rule(self, func, *args, **kwargs)
            if result is NotImplemented:
                result = func(*args, **kwargs)
        if watched:
            with torch_private.unintercepted():
                self._branches.follow(func, (args, kwargs), result)
        return result

    def finish(self, tree: Any) -> Any:
        """Return the model's results, or raise if the pass is not valid. Call it after leaving the mode."""
        self._branches.check()
        with torch_private.unintercepted():
            for tensor, version, description in self._read_only:
                if torch_private.version(tensor) != version:
                    raise NotBatchable(f"the model writes in place to {description}")
        return tree

    def check_differentiable(self, inputs: Sequence[Tensor]) -> None:
        """Raise unless a gradient in these whole tensors is the one that each task would get alone."""
        if entered_policies() != self._policies:  # It sees calls before they are folded, and no graph.
            raise NotBatchable("autograd.grad is called under a Policy that the model or the loss enters")
        if self._may_have_seeded:  # If the pass seeds it, each task alone would draw the same numbers.
            raise NotBatchable("autograd.grad follows a draw from a torch.Generator that was just seeded")
        if any(copy is tensor for copy in self._copied for tensor in inputs):
            raise NotBatchable("autograd.grad is taken in a contiguous copy of a layer's output")

    def forbid_writes(self, tensor: Tensor, description: str) -> None:
        self._read_only.append((tensor, torch_private.version(tensor), description))

    def watch_if_copied(self, source: Tensor, result: Tensor) -> None:
        with torch_private.unintercepted():
            if source.untyped_storage() is not result.untyped_storage():
                for tensor in (source, result):
                    self.forbid_writes(tensor, "a tensor that it also holds a view or a reshape of")
                if source.requires_grad and source.ndim == result.ndim:
                    self._copied.append(result)

    def unwrap(self, tensor: Tensor) -> tuple[Tensor, int | None]:
        return torch_private.unwrap_batched(tensor, self.level)

    def is_mapped(self, tensor: Any) -> bool:
        return isinstance(tensor, Tensor) and self.unwrap(tensor)[1] is not None

    def tasks_first(self, tensor: Tensor) -> Tensor:
        """All tasks' tensors, along a new first axis. Call this outside the transform."""
        whole, mapped = self.unwrap(tensor)
        if mapped is None:
            return whole.expand(self.tasks, *whole.shape)
        return whole.movedim(mapped, 0) if mapped else whole

    def fold(self, tensor: Any, axis: int, channels_last: bool = False) -> Any:
        """All tasks' tensors, joined along `axis`. Call this outside the transform.

        If that takes a copy, `channels_last` asks for it in that layout. It is for batches of images.
        """
        if tensor is None:
            return None
        whole, mapped = torch_private.unwrap_batched(tensor, self.level)
        if mapped == axis == 1 and not channels_last and id(whole) in self._folded:
            return self._folded[id(whole)]  # Two views fewer for each backward pass to go through.
        with torch_private.unintercepted():
            if mapped is None:
                whole, mapped = whole.expand(self.tasks, *whole.shape), 0
            whole = whole if mapped == axis else whole.movedim(mapped, axis)
            if not channels_last:
                return whole.flatten(axis, axis + 1)
            joined = whole.permute(0, 3, 4, 1, 2).flatten(3) if axis else whole.movedim(2, -1).flatten(0, 1)
            return joined.movedim(-1, 1)

    def store(self, statistic: Tensor | None, folded: Tensor | None) -> None:
        """Write an updated running statistic back, if `fold(statistic, 0)` made a copy and not a view."""
        if statistic is None or folded is None:
            return
        whole, mapped = self.unwrap(statistic)
        if mapped is not None and whole.untyped_storage() is not folded.untyped_storage():
            # Through `.data`, like batch norm's own write: autograd may have saved another part.
            whole.data.movedim(mapped, 0).copy_(folded.view(self.tasks, -1))

    def unfold(self, result: Tensor, axis: int) -> Tensor:
        """Split a fresh result along `axis`, and hand it back to `vmap`."""
        with torch_private.unintercepted():
            size = result.shape
            if size[0] == 1 and len(size) == 4:
                result = result.contiguous()  # See `maml.meta.engine.runners._for_one_image`.
            split = (*size[:axis], self.tasks, size[axis] // self.tasks, *size[axis + 1 :])
            return torch_private.wrap_batched(torch_private.untracked_view(result, split), axis, self.level)

    def unfold_read_only(self, result: Tensor, description: str) -> Tensor:
        """`unfold` along the channels, for a result that autograd has saved. It cannot see later writes."""
        unfolded = self.unfold(result, 1)
        whole = self.unwrap(unfolded)[0]
        self.forbid_writes(whole, description)
        if result.shape[0] > 1:
            self._folded[id(whole)] = result
        return unfolded

    def copy_for_view(self, tensor: Tensor) -> Tensor:
        whole, mapped = self.unwrap(tensor)
        with torch_private.outside_transform():
            copy = (whole if mapped is None else whole.movedim(mapped, 0)).contiguous()
        self.watch_if_copied(whole, copy)
        return copy if mapped is None else torch_private.wrap_batched(copy, 0, self.level)


def _is_left_to_the_policy(args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the policy's cross-entropy takes this call, which folds the tasks and needs no float32 copy."""
    with torch_private.unintercepted():
        if not is_large(args[0]) or Policy.current().route == "stock":
            return False
        return all(type(tensor) is Tensor for tensor in args) and is_covered(*args, **kwargs)


def fuses_on_gpu(x: Tensor) -> bool:
    """Whether a fused norm may take `x` on a GPU. If not, a change of layout would only add launches."""
    return x.is_cuda and chooser_of(Policy.current()).may_fuse(x.device)


def fold_convolution(
    rank: int, transposed: bool, axis: TaskAxis, func: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """One convolution for all tasks, which become groups, or samples if they share the weights."""
    names = ("output_padding", "groups", "dilation") if transposed else ("dilation", "groups")
    settings = (
        dict(zip(("input", "weight", "bias", "stride", "padding", *names), args, strict=False)) | kwargs
    )
    x, w, bias = settings.pop("input"), settings.pop("weight"), settings.pop("bias", None)
    if x.ndim == rank + 1:
        result = fold_convolution(rank, transposed, axis, func, x.unsqueeze(0), w, bias, **settings)
        return result if result is NotImplemented else result.squeeze(0)
    with torch_private.outside_transform():
        result, along = convolve_tasks(rank, axis, func, x, w, bias, settings)
        return result if along is None else axis.unfold(result, along)


def convolve_tasks(
    rank: int, axis: TaskAxis, func: Any, x: Tensor, w: Tensor, bias: Tensor | None, settings: dict[str, Any]
) -> tuple[Tensor, int | None]:
    """The folded result, and the axis that holds its tasks, if any does. Call this outside the transform."""
    along = 1 if axis.is_mapped(w) or axis.is_mapped(bias) else 0 if axis.is_mapped(x) else None
    with torch_private.unintercepted():
        if along == 1:
            settings = settings | {"groups": settings.get("groups", 1) * axis.tasks}
            x, w, bias = axis.fold(x, 1), axis.fold(w, 0), axis.fold(bias, 0)
            if rank == 2 and x.device.type in KNOWN_DEVICES:
                # Convert the layout once here, and not in each kernel that reads these tensors.
                x, w = dense(x, channels_last=True), dense(w, channels_last=True)
        elif along == 0:
            for_gpu = rank == 2 and fuses_on_gpu(x)
            x = axis.fold(x, 0, channels_last=for_gpu)
            # The fused norms need channels-last input. For single images, see `unfold`.
            if rank == 2 and (x.is_cpu or for_gpu) and len(x) > axis.tasks:
                x = dense(x, channels_last=True)
    return func(x, w, bias, **settings), along


def _any_convolution(axis: TaskAxis, func: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.convolution`, whose rank and kind are among its arguments."""
    names = ("input", "weight", "bias", "stride", "padding", "dilation", "transposed", "output_padding")
    settings = dict(zip((*names, "groups"), args, strict=False)) | kwargs
    rank = settings["weight"].ndim - 2
    if settings["input"].ndim != rank + 2:
        return NotImplemented
    return fold_convolution(rank, settings["transposed"], axis, func, **settings)


def _norm(axis: TaskAxis, func: Any, *args: Any, **kwargs: Any) -> Any:
    """Batch or instance norm. The latter has the same arguments, with `use_input_stats` for `training`."""
    kwargs = {"training" if name == "use_input_stats" else name: value for name, value in kwargs.items()}
    call = BatchNormCall.parse(_INSTANCE_NORMS.get(func, func), args, kwargs)
    func = F.instance_norm if func in _INSTANCE_NORMS else F.batch_norm
    updates = call.running_mean is not None and call.training
    if updates and not (axis.is_mapped(call.running_mean) and axis.is_mapped(call.running_var)):
        raise NotBatchable("the model updates running statistics that are not a training module's buffers")
    with torch_private.outside_transform():
        mean, var, weight, bias = (axis.fold(tensor, 0) for tensor in call[1:5])
        result = func(axis.fold(call.input, 1), mean, var, weight, bias, *call[5:])
        if updates:
            axis.store(call.running_mean, mean)
            axis.store(call.running_var, var)
        return axis.unfold(result, 1)


def _group_norm(
    axis: TaskAxis,
    func: Any,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    with torch_private.outside_transform():
        x = axis.fold(input, 1).contiguous()
        return axis.unfold(func(x, num_groups * axis.tasks, axis.fold(weight, 0), axis.fold(bias, 0), eps), 1)


def _embedding(
    axis: TaskAxis, func: Any, input: Tensor, weight: Tensor, padding_idx: int | None = None, **settings: Any
) -> Any:
    """An embedding with `padding_idx` and bounds for each task. `vmap` applies them to the joined table."""
    for name in ("max_norm", "scale_grad_by_freq", "sparse"):
        if settings.get(name):
            raise NotBatchable(f"the model has an embedding with {name}")
    if not axis.is_mapped(weight):
        return NotImplemented
    size = weight.shape[0]
    # An index out of bounds must stay negative after `vmap` adds a task's offset, so that it raises.
    rows = func(input.masked_fill((input < 0) | (input >= size), -size * axis.tasks), weight)
    if padding_idx is None:
        return rows
    return torch.where((input == padding_idx % size).unsqueeze(-1), rows.detach(), rows)


def _linear(axis: TaskAxis, func: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """A linear layer as one batched product. `vmap`'s own rule adds a needless multiplication by 1."""
    with torch_private.unintercepted():
        if not axis.is_mapped(weight) or weight.ndim != 2 or input.shape[-1:] != weight.shape[1:]:
            return NotImplemented
        if input.dtype != weight.dtype or needs_padding(input, weight, bias):
            return NotImplemented
        is_outer = input.is_cuda and 1 in (*weight.shape, input.shape[:-1].numel())
        is_usual = input.ndim == 2 and bias is not None and bias.dtype == input.dtype and bias.ndim == 1
    if is_outer:
        # A layer with one input, output or example makes outer products, forward or backward.
        # No `bmm`: see `maml.kernels.patches.matrix_products`. The product is no larger than an operand.
        y = (input.unsqueeze(-2) * weight).sum(-1, dtype=input.dtype)
        return y if bias is None else y + bias
    if bias is None or not is_usual or torch_private.vmap_level() != axis.level:
        return NotImplemented
    # `vmap`'s product has six views around it, each of which every backward pass would go through.
    with torch_private.outside_transform(), torch_private.unintercepted():
        x, w, b = map(axis.tasks_first, (input, weight, bias))
        return torch_private.wrap_batched(torch.bmm(x, w.mT) + b.unsqueeze(1), 0, axis.level)


def _matmul(axis: TaskAxis, func: Any, *args: Any, **kwargs: Any) -> Any:
    """A linear layer written as `x @ weight`."""
    if kwargs or len(args) != 2 or not isinstance(args[1], Tensor) or not args[1].is_cuda:
        return NotImplemented
    ranks_fit = args[1].ndim == 2 and (args[0].ndim == 2 or func not in (torch.mm, Tensor.mm))
    return _linear(axis, func, args[0], args[1].mT) if ranks_fit else NotImplemented


def _cross_entropy(axis: TaskAxis, func: Any, input: Tensor, target: Tensor, **settings: Any) -> Any:
    """The usual classification loss, with tasks as samples. `vmap`'s rule has twice as many launches."""
    ignored = settings.pop("ignore_index", -100)
    is_usual = settings.pop("reduction", "mean") == "mean" and not settings.pop("label_smoothing", 0)
    if not is_usual or any(value is not None for value in settings.values()):
        return NotImplemented
    if torch_private.vmap_level() != axis.level or not axis.is_mapped(input):
        return NotImplemented
    with torch_private.unintercepted():
        if input.ndim != 2 or input.dtype.itemsize < 4:
            return NotImplemented
        if target.shape != input.shape[:1] or target.dtype != torch.int64:
            return NotImplemented
    with torch_private.outside_transform():
        labels = axis.fold(target, 0)
        losses = func(axis.fold(input, 0), labels, ignore_index=ignored, reduction="none")
        with torch_private.unintercepted():
            size = axis.tasks, target.shape[0]
            means = losses.view(size).sum(1) / (labels != ignored).view(size).sum(1)
        return torch_private.wrap_batched(means, 0, axis.level)


def _in_place_activation(axis: TaskAxis, func: Any, *args: Any, **kwargs: Any) -> Any:
    """An in-place activation. `vmap` writes through a view, whose second derivative fails on CUDA."""
    in_place = func.__name__.endswith("_") or kwargs.get("inplace")
    if not (in_place and args and torch_private.vmap_level() == axis.level and axis.is_mapped(args[0])):
        return NotImplemented
    with torch_private.outside_transform():
        func(axis.unwrap(args[0])[0], *args[1:], **kwargs)
    return args[0]


def _per_channel(rank: int, axis: TaskAxis, func: Any, *args: Any, **kwargs: Any) -> Any:
    """Pooling, with the tasks as further channels."""
    if not args or not axis.is_mapped(args[0]) or args[0].ndim != rank + 2:
        return NotImplemented
    with torch_private.outside_transform():
        return axis.unfold(func(axis.fold(args[0], 1), *args[1:], **kwargs), 1)


@with_usual_names
def _grid_sample(axis: TaskAxis, func: Any, input: Tensor, grid: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Tasks become samples. `vmap`'s rule is wrong if the image and the grid have them on different axes."""
    if not (axis.is_mapped(input) or axis.is_mapped(grid)):
        return NotImplemented
    with torch_private.outside_transform():
        input, grid = (axis.fold(tensor, 0).contiguous() for tensor in (input, grid))
        return axis.unfold(func(input, grid, *args, **kwargs), 0)


def _view(axis: TaskAxis, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`view`, of a copy if the folded layout rules out a view. Writes to either are then refused."""
    try:
        return func(tensor, *args, **kwargs)
    except RuntimeError:
        return func(axis.copy_for_view(tensor), *args, **kwargs)


def _reshape(axis: TaskAxis, func: Any, *args: Any, **kwargs: Any) -> Any:
    """`reshape` and its like. If the folded layout forces a copy, writes to either tensor are refused."""
    result = func(*args, **kwargs)
    if args and axis.is_mapped(args[0]):
        axis.watch_if_copied(axis.unwrap(args[0])[0], axis.unwrap(result)[0])
    return result


def _function(axis: TaskAxis, func: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Refuse an autograd Function that may call a module in its backward, when the fast weights are gone."""
    if any(next(m.parameters(False), None) is not None for m in modules_behind([function.backward, *args])):
        raise NotBatchable(f"the autograd Function {function.__name__} has a module for its backward pass")
    return NotImplemented


def _requires_grad(axis: TaskAxis, func: Any, tensor: Tensor) -> bool:
    """The true `requires_grad`. `vmap` says False, so a loss that selects weights by it would skip them."""
    return axis.unwrap(tensor)[0].requires_grad


# Each with the batch norm whose arguments are in the same order.
_INSTANCE_NORMS: dict[Any, Any] = {F.instance_norm: F.batch_norm, torch.instance_norm: torch.batch_norm}
_INNER_PRODUCTS = every_spelling("inner", "tensordot")
_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm)
# The activations whose derivatives read their own result.
_ACTIVATIONS = [
    getattr(home, name + suffix)
    for name in ("relu", "leaky_relu", "elu", "celu", "selu", "tanh", "sigmoid", "exp")
    for home, suffix in ((F, ""), (F, "_"), (torch, "_"), (Tensor, "_"))
    if hasattr(home, name + suffix)
]
# The functions whose rules are right inside a transform of the model's own, too.
_ANY_LEVEL = frozenset(
    (
        FUNCTION_CALL,
        F.linear,
        F.cross_entropy,
        *_PRODUCTS,
        *_INNER_PRODUCTS,
        *_ACTIVATIONS,
        *input_gradients.RULES,
    )
)
_RULES: dict[Any, Callable[..., Any]] = {
    **vmap_faults.RULES,
    **input_gradients.RULES,
    FUNCTION_CALL: _function,
    torch.convolution: _any_convolution,
    **dict.fromkeys((*BATCH_NORMS, *_INSTANCE_NORMS), _norm),
    F.group_norm: _group_norm,
    F.linear: _linear,
    **dict.fromkeys(_ACTIVATIONS, _in_place_activation),
    **dict.fromkeys(_PRODUCTS, _matmul),
    **dict.fromkeys(_INNER_PRODUCTS, inner_product),
    # `vmap`'s forward rule is right. The entry only keeps it from meeting a nested transform.
    F.layer_norm: lambda *args, **kwargs: NotImplemented,
    F.cross_entropy: _cross_entropy,
    F.embedding: _embedding,
    F.grid_sample: _grid_sample,
    **dict.fromkeys(every_spelling("grid_sampler", "grid_sampler_2d", "grid_sampler_3d"), _grid_sample),
    Tensor.view: _view,
    Tensor.view_as: _view,
    **dict.fromkeys((torch.flatten, torch.ravel, torch.reshape, Tensor.contiguous), _reshape),
    **dict.fromkeys((Tensor.flatten, Tensor.ravel, Tensor.reshape, Tensor.reshape_as), _reshape),
    Tensor.requires_grad.__get__: _requires_grad,  # type: ignore[attr-defined]
}
for _rank in (1, 2, 3):
    _RULES[getattr(F, f"conv{_rank}d")] = partial(fold_convolution, _rank, False)
    _RULES[getattr(F, f"conv_transpose{_rank}d")] = partial(fold_convolution, _rank, True)
    for _pool in ("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool"):
        _RULES[getattr(F, f"{_pool}{_rank}d")] = partial(_per_channel, _rank)
