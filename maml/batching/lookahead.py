"""Fuse neighbouring layers of an unmodified model by running them lazily, and skip work without effect.

A convolution, a batch norm or a ReLU returns a placeholder, and runs when the next call shows
what its result is for:

- Batch norm in training mode cancels the bias of the convolution before it, so that bias is not added.
- Max-pooling commutes with a ReLU and with the norm, which cost a quarter as much after it.

The bias then gets a gradient of zeros, and the running mean still includes it. Under a negative scale the
pool keeps the smallest input. Reading that sign would stall a GPU, so there only a fused kernel pools
before the norm.

Any other call first runs the pending layers, so all effects keep their order. An output that the model uses a
second time is computed in full then.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from maml import torch_private
from maml.batching.folding import TaskAxis, convolve_tasks, fuses_on_gpu
from maml.errors import NotBatchable
from maml.kernels.layout import KNOWN_DEVICES
from maml.ops.norm.batch_norm import Running, pools_first
from maml.ops.norm.block import run_block
from maml.ops.norm.calls import BatchNormCall
from maml.ops.norm.selections import MaxPool, rectify
from maml.policy.policy import Policy, chooser_of, note
from maml.trees import map_tensors

_META = torch.device("meta")
# Grad mode, inference mode, and for each known device its autocast's dtype, or None if that is off.
_Modes = tuple[bool, bool, list[torch.dtype | None]]


class _Convolution(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor
    settings: dict[str, Any]


class _Folded(NamedTuple):
    """A convolution's result with the tasks as channels, which the model has not seen."""

    images: Tensor


class _Norm(NamedTuple):
    scale: Tensor | None
    shift: Tensor | None
    eps: float
    running: Running
    # The convolution's bias, which was not added to the input but belongs in the running mean.
    bias: Tensor | None


class _Layers(NamedTuple):
    """Pending layers: an input or a convolution, then a norm, then a ReLU with this negative `slope`."""

    source: Tensor | _Convolution | _Folded
    norm: _Norm | None = None
    slope: float | None = None


class Placeholder(Tensor):
    """Stands for the result of `layers`. It holds no data, so code that bypasses the mode fails loudly."""

    lookahead: "Lookahead"
    layers: _Layers
    # The tensors that `layers` reads, with their versions, and the modes that it was called in.
    reads: list[tuple[Tensor, int]]
    modes: _Modes
    value: Tensor | None

    @classmethod
    @torch_private.skipped_by_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*resolve(args), **resolve(kwargs or {}))


def resolve(tree: Any) -> Any:
    """`tree` with real tensors for its placeholders."""
    return map_tensors(lambda t: t.lookahead.value_of(t) if isinstance(t, Placeholder) else t, tree)


class Lookahead(TaskAxis):
    """A `TaskAxis` that defers convolutions, batch norms and ReLUs until it has seen the next call."""

    def __init__(self, tasks: int) -> None:
        super().__init__(tasks)
        self._pending: Placeholder | None = None
        # Norms that ran once already, and so have moved their running statistics.
        self._moved: dict[int, _Norm] = {}
        self._has_deferred = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.dim and isinstance(args[0], Placeholder) and args[0].value is None:
            return 4
        if func in _COUNTING and _is_counting(*args, **kwargs):
            return func(*args, **kwargs)
        rule = _RULES.get(func) if args else None
        if rule is not None and torch_private.vmap_level() == self.level:
            result = rule(self, *args, **kwargs)
            if result is not NotImplemented:
                return result
        self._run_pending()
        if Placeholder in types:
            args, kwargs = resolve((args, kwargs))
        return super().__torch_function__(func, types, args, kwargs)

    def finish(self, tree: Any) -> Any:
        self._run_pending()
        return super().finish(resolve(tree))

    def check_differentiable(self, inputs: Sequence[Tensor]) -> None:
        if self._has_deferred:  # Fused layers skip the outputs between them, and leave zeros out.
            raise NotBatchable("autograd.grad follows layers that were fused")
        super().check_differentiable(inputs)

    def value_of(self, placeholder: Placeholder) -> Tensor:
        if placeholder is self._pending:
            self._pending = None
        if placeholder.value is None:
            if torch_private.vmap_level() != self.level:
                raise NotBatchable("the model uses a layer's output inside a transform, or after its call")
            with torch_private.unintercepted():
                for tensor, version in placeholder.reads:
                    if torch_private.version(tensor) != version:
                        raise NotBatchable(
                            "the model writes in place to a layer's input before using its output"
                        )
            if placeholder.modes == _modes():
                placeholder.value = self._run(placeholder.layers)
            else:
                with ExitStack() as stack:
                    _enter_modes(stack, placeholder.modes)
                    placeholder.value = self._run(placeholder.layers)
        return placeholder.value

    def _run_pending(self) -> None:
        if self._pending is not None:
            self.value_of(self._pending)

    def _continues(self, x: Any) -> bool:
        return x is self._pending and x is not None and x.modes == _modes()

    def _real(self, *values: Any) -> list[Any]:
        self._run_pending()
        return [self.value_of(value) if isinstance(value, Placeholder) else value for value in values]

    def _is_images(self, x: Any) -> bool:
        return self.is_mapped(x) and x.ndim == 4 and x.device.type in KNOWN_DEVICES and x.is_floating_point()

    def _defer(self, layers: _Layers, *reads: Any, before: Placeholder | None = None) -> Placeholder:
        """Call this while `_checking`."""
        with torch_private.untraced():
            placeholder: Any = torch.empty(0, device=_META)
        placeholder.__class__ = Placeholder
        placeholder.reads = [] if before is None else before.reads.copy()
        for tensor in reads:
            if isinstance(tensor, Tensor):
                whole = torch_private.unwrap_batched(tensor, self.level)[0]
                placeholder.reads.append((whole, torch_private.version(whole)))
        placeholder.lookahead, placeholder.layers, placeholder.value = self, layers, None
        placeholder.modes = _modes() if before is None else before.modes
        self._pending, self._has_deferred = placeholder, True
        return placeholder  # type: ignore[no-any-return]

    def _convolve(self, layer: _Convolution, bias: Tensor | None, keep_folded: bool) -> Tensor | _Folded:
        with torch_private.outside_transform():
            y, along = convolve_tasks(2, self, torch.conv2d, layer.x, layer.weight, bias, layer.settings)
            assert along is not None
            with torch_private.unintercepted():
                # For single images, see `unfold`.
                return _Folded(y) if keep_folded and along == 1 and y.shape[0] > 1 else self.unfold(y, along)

    def _run(self, layers: _Layers, pool: MaxPool | None = None) -> Tensor:
        source, norm, slope = layers
        goes_on = norm is not None or slope is not None
        x: Any = self._convolve(source, source.bias, goes_on) if isinstance(source, _Convolution) else source
        if not goes_on:
            return x  # type: ignore[no-any-return]
        # The policy is bypassed, as it would replace none of these many small calls.
        with torch_private.outside_transform(), torch_private.unintercepted():
            if isinstance(x, _Folded):
                x = x.images
            else:
                x = self.fold(x, 1, channels_last=norm is not None and fuses_on_gpu(x))
            if norm is not None:
                y = self._normalize(x, norm, pool, slope)
            else:
                x = x if pool is None else pool(x)[0]
                fresh = isinstance(source, _Convolution) or pool is not None
                y = rectify(x, slope or 0, overwrite=fresh and not torch_private.is_view(x))
            if slope is not None and y.requires_grad and torch.is_grad_enabled():
                return self.unfold_read_only(y, "the output of a rectifier, or of the pool after one")
            return self.unfold(y, 1)

    def _normalize(self, x: Tensor, norm: _Norm, pool: MaxPool | None, slope: float | None) -> Tensor:
        given = Running() if id(norm) in self._moved else norm.running
        self._moved[id(norm)] = norm
        running = Running(self.fold(given.mean, 0), self.fold(given.var, 0), given.momentum)
        scale, shift, bias = self.fold(norm.scale, 0), self.fold(norm.shift, 0), self.fold(norm.bias, 0)
        if norm.bias is not None:
            bias = bias.to(next(t for t in (shift, scale, running.mean, bias) if t is not None).dtype)
            if torch_private.transformed():
                shift = _cancel(shift, bias)
            else:
                shift = _CancelledBias.apply(shift, self.unwrap(norm.bias)[0], bias.detach())
        y = run_block(chooser_of(Policy.current()), x, scale, shift, norm.eps, running, pool, slope)
        if running.mean is not None and bias is not None:
            # Through `.data`, so that autograd does not see it, like batch norm's own write.
            running.mean.data.add_(bias.detach(), alpha=running.momentum)
        self.store(given.mean, running.mean)
        self.store(given.var, running.var)
        return y

    def _convolution(self, x: Any, weight: Any = None, bias: Any = None, *rest: Any, **settings: Any) -> Any:
        x, weight, bias = self._real(x, weight, bias)
        with _checking():
            if not (self._is_images(x) and isinstance(weight, Tensor) and isinstance(bias, Tensor)):
                return NotImplemented
            if bias.shape != weight.shape[:1] or bias.dtype != weight.dtype:
                return NotImplemented
            settings |= zip(("stride", "padding", "dilation", "groups"), rest, strict=False)
            return self._defer(_Layers(_Convolution(x, weight, bias, settings)), x, weight, bias)

    def _batch_norm(self, *args: Any, **kwargs: Any) -> Any:
        x: Any
        x, mean, var, weight, bias, training, momentum, eps = BatchNormCall.parse(F.batch_norm, args, kwargs)
        if not training or eps <= 0 or Placeholder in map(type, (mean, var, weight, bias)):
            return NotImplemented
        if (mean is not None or var is not None) and not (self.is_mapped(mean) and self.is_mapped(var)):
            return NotImplemented
        source, cancelled = x.layers.source if self._continues(x) else None, None
        if isinstance(source, _Convolution) and x.layers.slope is None:
            self._pending, cancelled = None, source.bias
            x = self._convolve(source, None, True)
        else:
            (x,) = self._real(x)
        with _checking():
            if isinstance(x, _Folded):  # It has several images, and so several values for each channel.
                size, fits = x.images.shape[1] // self.tasks, x.images.numel() > 0
            else:
                size, fits = (x.shape[1], x.numel() > x.shape[1]) if self._is_images(x) else (0, False)
            if not fits or any(t is not None and t.shape != (size,) for t in (mean, var, weight, bias)):
                return NotImplemented
            if cancelled is not None:
                note("convolution before batch_norm", "left out the bias, which the norm subtracts")
            norm = _Norm(weight, bias, eps, Running(mean, var, momentum), cancelled)
            return self._defer(_Layers(x, norm), x, weight, bias)

    def _leaky_relu(self, x: Any, negative_slope: Any = 0.01, inplace: bool = False) -> Any:
        if not isinstance(negative_slope, (int, float)) or negative_slope < 0:
            return NotImplemented
        if self._continues(x) and x.layers.slope is None:
            layers = _Layers(x.layers.source, x.layers.norm, negative_slope)
            if inplace:
                x.layers = layers
                return x
            with _checking():
                return self._defer(layers, before=x)
        (x,) = self._real(x)
        with _checking():
            if inplace or not self._is_images(x):
                return NotImplemented
            return self._defer(_Layers(x, slope=negative_slope), x)

    def _relu(self, x: Any, inplace: bool = False) -> Any:
        return self._leaky_relu(x, 0, inplace)

    def _max_pool(self, x: Any, *args: Any, return_indices: bool = False, **settings: Any) -> Any:
        if return_indices or len(args) > 5 or not self._continues(x):
            return NotImplemented
        layers = x.layers
        if layers.norm is None and layers.slope is None:
            return NotImplemented
        self._pending = None
        images = layers.source.images if isinstance(layers.source, _Folded) else layers.source
        if layers.norm is None or pools_first(images):
            note("max_pool2d", "ran before the norm and the rectifier that lead to it")
        else:
            note("max_pool2d", "ran with the norm that leads to it, and before the rectifier")
        return self._run(layers, MaxPool(*args, **settings))


def _cancel(shift: Tensor | None, bias: Tensor) -> Tensor:
    """The shift plus the bias times zero, so that a bias that is not a number still shows."""
    return bias * 0 if shift is None else torch.add(shift, bias, alpha=0)


class _CancelledBias(torch.autograd.Function):
    """`_cancel`, with constant zeros as the bias's gradient, so that no higher derivative goes through them.

    With None in their place, a learnt rate would get no gradient, and weight decay would skip the bias.
    """

    @staticmethod
    def forward(ctx: Any, shift: Tensor | None, bias: Tensor, folded: Tensor) -> Tensor:
        """`folded` has the values of `bias`, in the shape of `shift`."""
        ctx.size, ctx.dtype = bias.shape, bias.dtype
        return _cancel(shift, folded)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        of_shift, of_bias, _ = ctx.needs_input_grad
        zeros = torch.zeros(ctx.size, dtype=ctx.dtype, device=g.device) if of_bias else None
        return g if of_shift else None, zeros, None


def _checking() -> AbstractContextManager[Any]:
    """A context for a rule's checks. The policy need see them only if it may have a checkpoint to find."""
    return nullcontext() if torch_private.maybe_checkpointing() else torch_private.unintercepted()


def _modes() -> _Modes:
    autocast = [torch.get_autocast_dtype(d) if torch.is_autocast_enabled(d) else None for d in KNOWN_DEVICES]
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast


def _enter_modes(stack: ExitStack, modes: _Modes) -> None:
    grad, inference, autocast = modes
    if inference != torch.is_inference_mode_enabled():
        raise NotBatchable("the model hands a layer's output into or out of inference mode")
    stack.enter_context(torch.set_grad_enabled(grad))
    for device, dtype, now in zip(KNOWN_DEVICES, autocast, _modes()[2], strict=True):
        if dtype != now:
            stack.enter_context(torch.autocast(device, dtype, dtype is not None))


def _is_counting(counter: Tensor, step: Any = 1, *rest: Any, **settings: Any) -> bool:
    """Whether this call is BatchNorm's use of `num_batches_tracked`, which no pending layer reads."""
    plain = type(counter) is Tensor and type(step) is int and not (rest or settings)
    return plain and counter.dtype == torch.int64


_COUNTING = (Tensor.add_, Tensor.__float__)

_RULES: dict[Any, Callable[..., Any]] = {
    torch.conv2d: Lookahead._convolution,
    F.batch_norm: Lookahead._batch_norm,
    **dict.fromkeys((F.relu, torch.relu, Tensor.relu), Lookahead._relu),
    **dict.fromkeys((torch.relu_, Tensor.relu_), partial(Lookahead._relu, inplace=True)),
    F.leaky_relu: Lookahead._leaky_relu,
    F.max_pool2d: Lookahead._max_pool,
}
