"""PyTorch's batch, layer, instance and weight norm, right at any order and in forward mode.

Stock PyTorch's derivatives treat the saved statistics as constants beyond some order. Layer and
instance norm are batch norm over a batch of one, with each normalised slice as a channel.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from maml import torch_private
from maml.kernels.layout import KNOWN_DEVICES, dense, dense_like, dense_strides, lies_channels_last
from maml.kernels.shape import Size
from maml.ops.context import Chooser, autocast_enabled
from maml.ops.fused.formula import is_large
from maml.ops.fused.norms import LAYER_NORM, normalize_large
from maml.ops.norm.batch_norm import CLOSED_FORM, BatchNorm, Running, normalize, normalize_by
from maml.ops.norm.block import run_block
from maml.ops.substitution import (
    WRITTEN_OUT,
    call_on,
    detached,
    entry_points,
    gradient_possible,
    is_dense,
    is_dense_float,
    spellings,
    widened,
)


def normalize_layer(x: Tensor, axes: int, scale: Tensor | None, shift: Tensor | None, eps: float) -> Tensor:
    """Normalise over the last `axes` axes, then scale and shift element by element."""
    slices = widened(x).contiguous().view(1, -1, math.prod(x.shape[-axes:]))
    y = normalize(slices, None, None, eps, Running()).view(x.shape)
    if scale is not None:
        y = y * scale if shift is None else torch.addcmul(shift, y, scale)
    elif shift is not None:
        y = y + shift
    return y.to(x.dtype).contiguous()


def normalize_instances(x: Tensor, scale: Tensor | None, shift: Tensor | None, eps: float) -> Tensor:
    """Normalise each channel of each sample over the remaining axes."""
    scale, shift = (None if t is None else widened(t).repeat(x.shape[0]) for t in (scale, shift))
    slices = x.contiguous().view(1, x.shape[0] * x.shape[1], -1)
    return normalize(slices, scale, shift, eps, Running()).view(x.shape)


def normalize_weight(direction: Tensor, length: Tensor, dim: int) -> Tensor:
    """`length direction / |direction|`, with one norm per index of `dim`, or one in all if that is -1."""
    wide = widened(direction)
    if dim == -1:
        squares = wide.square().sum()
    else:
        others = [axis for axis in range(wide.ndim) if axis != dim % wide.ndim]
        squares = wide.square().sum(others, keepdim=True) if others else wide.square()
    if length.numel() == squares.numel():
        length = length.reshape(squares.shape)
    return (wide * (length * squares.rsqrt())).to(direction.dtype)


class BatchNormCall(NamedTuple):
    """The arguments of a batch norm, in the order of `torch.nn.functional.batch_norm`."""

    input: Tensor
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5

    @staticmethod
    def parse(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> "BatchNormCall":
        """Of a function in `BATCH_NORMS`."""
        names = BatchNormCall._fields if func is F.batch_norm else _ATEN_ORDER
        return BatchNormCall(
            **dict(zip(names, args, strict=False)), **{n: kwargs[n] for n in names if n in kwargs}
        )


BATCH_NORMS = (F.batch_norm, torch.batch_norm)
_ATEN_ORDER = ("input", "weight", "bias", "running_mean", "running_var", "training", "momentum", "eps")
# What an exported model calls, once it is decomposed.
_WITH_STATISTICS = (
    "native_batch_norm",
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_functional",
    "_batch_norm_with_update",
    "_batch_norm_with_update_functional",
)
_NOT_TRAINING = ("_native_batch_norm_legit_no_training", "_batch_norm_no_update")


def _fit(x: Tensor, size: Sequence[int], *operands: Tensor | None) -> bool:
    """Whether the operands have this size, and one dtype that the kernels accept beside `x`."""
    given = [t for t in operands if t is not None]
    allowed = (x.dtype, torch.promote_types(x.dtype, torch.float32))
    return all(t.shape == tuple(size) and t.dtype == given[0].dtype and t.dtype in allowed for t in given)


def batch_norm(
    chooser: Chooser,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if eps <= 0:  # Only this entry point refuses that.
        return NotImplemented
    if training and _is_ready(chooser, input, (weight, bias, running_mean, running_var)):
        chooser.note("batch_norm", CLOSED_FORM)
        return BatchNorm.apply(input, weight, bias, eps, Running(running_mean, running_var, momentum), None)
    return _aten_batch_norm(chooser, input, weight, bias, running_mean, running_var, training, momentum, eps)


def _is_ready(chooser: Chooser, x: Tensor, per_channel: tuple[Tensor | None, ...]) -> bool:
    """Whether `run_block` would hand these operands to `BatchNorm` as they are, which most calls' are."""
    if per_channel[0] is None or not torch_private.is_eager() or x.layout is not torch.strided or x.is_nested:
        return False
    found = _dense_layout(x.shape, x.stride(), x.dtype, x.device)
    if found is None or (found[1] and chooser.may_fuse(x.device)):
        return False
    for operand in per_channel:
        if operand is not None and (operand.shape != found[0] or operand.stride() != (1,)):
            return False
    return True


@lru_cache(maxsize=4096)
def _dense_layout(
    size: Size, strides: Size, dtype: torch.dtype, device: torch.device
) -> tuple[Size, bool] | None:
    """The size of a value for each channel, and whether channels are last. None for an unusual input."""
    if len(size) < 2 or not 0 < size[1] < math.prod(size):
        return None
    last = strides != dense_strides(size)
    usual = not last or (
        len(size) in (4, 5) and size[1] > 1 < math.prod(size[2:]) and strides == dense_strides(size, True)
    )
    return ((size[1],), last) if usual and dtype.is_floating_point and device.type in KNOWN_DEVICES else None


def _aten_batch_norm(
    chooser: Chooser,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = True,
) -> Any:
    if not is_dense_float(input) or input.ndim < 2 or input.numel() == 0 or torch.jit.is_tracing():
        return NotImplemented
    channels = input.shape[1]
    for operand in (running_mean, running_var, weight, bias):
        if operand is not None and operand.shape != (channels,):
            return NotImplemented
    if training and input.numel() > channels:
        return run_block(chooser, input, weight, bias, eps, Running(running_mean, running_var, momentum))
    if training or running_mean is None or running_var is None or not gradient_possible(input, weight, bias):
        return NotImplemented
    if torch_private.transforms_active():  # `vmap` would fold the operands out of our sight.
        return normalize_by(input, running_mean, running_var, weight, bias, eps)
    operands = (input, weight, bias, running_mean, running_var)
    return _on_dense_operands(torch.batch_norm, *operands, False, momentum, eps, cudnn_enabled)


def _on_dense_operands(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """A batch norm by running statistics. Stock PyTorch is right at any order, given the usual strides."""
    result = call_on(lambda v: dense_like(v, v) if is_dense(v) else v, stock, *args, **kwargs)
    y = result if isinstance(result, Tensor) else result[0]
    if y.grad_fn is not None:
        y.grad_fn.register_prehook(partial(_dense_gradient, lies_channels_last(y)))
    return result


def _dense_gradient(channels_last: bool, gradients: tuple[Tensor | None, ...]) -> Any:
    first, *rest = gradients
    return None if first is None else (dense(first, channels_last), *rest)


def _by_running_statistics(stock: Any, chooser: Chooser, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if "out" in kwargs else _on_dense_operands(stock, *args, **kwargs)


def _with_statistics(stock: Any, chooser: Chooser, *args: Any, **kwargs: Any) -> Any:
    """ATen's batch norms that also return statistics. All take (input, weight, bias, ..., momentum, eps)."""
    values = (*args, *(kwargs[name] for name in _ATEN_ORDER if name in kwargs))
    if "out" in kwargs or len(values) < 6:
        return NotImplemented
    if any(value is False for value in values):  # Not training.
        return _on_dense_operands(stock, *args, **kwargs)
    input, weight, bias, *_, momentum, eps = values
    if not gradient_possible(input, weight, bias):
        return NotImplemented
    y = _aten_batch_norm(chooser, input, weight, bias, None, None, True, momentum, eps)
    return NotImplemented if y is NotImplemented else (y, *call_on(detached, stock, *args, **kwargs)[1:])


def instance_norm(
    chooser: Chooser,
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if not is_dense_float(input) or not gradient_possible(input, weight, bias) or input.ndim < 3:
        return NotImplemented
    if not use_input_stats:
        statistics = (running_mean, running_var)
        return _aten_batch_norm(chooser, input.contiguous(), weight, bias, *statistics, False, momentum, eps)
    if input.numel() <= input.shape[0] * input.shape[1]:
        return NotImplemented
    if not _fit(input, input.shape[1:2], weight, bias):
        return NotImplemented
    if running_mean is not None or running_var is not None:
        F.instance_norm(input.detach(), running_mean, running_var, momentum=momentum, eps=eps)
    chooser.note("instance_norm", CLOSED_FORM)
    return normalize_instances(input, weight, bias, eps)


def _aten_instance_norm(
    chooser: Chooser,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    return instance_norm(
        chooser, input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps
    )


def layer_norm(
    chooser: Chooser,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    if not is_dense_float(input) or not gradient_possible(input, weight, bias) or input.numel() == 0:
        return NotImplemented
    if not isinstance(normalized_shape, Sequence) or not normalized_shape:
        return NotImplemented
    given = input
    if input.device.type != "cpu" and autocast_enabled(input.device):  # Only there does autocast widen it.
        input, weight, bias = widened(input), widened(weight), widened(bias)
    axes = len(normalized_shape)
    if input.shape[-axes:] != tuple(normalized_shape) or not _fit(input, normalized_shape, weight, bias):
        return NotImplemented
    if is_large(given, weight, bias):
        return normalize_large(chooser, LAYER_NORM, (given, weight, bias), axes, eps, input.dtype)
    chooser.note("layer_norm", CLOSED_FORM)
    return normalize_layer(input, axes, weight, bias, eps)


def _native_layer_norm(chooser: Chooser, *args: Any, **kwargs: Any) -> Any:
    y = layer_norm(chooser, *args, **kwargs)
    if y is NotImplemented:
        return NotImplemented
    return y, *call_on(detached, torch.native_layer_norm, *args, **kwargs)[1:]


def weight_norm(chooser: Chooser, v: Tensor, g: Tensor, dim: int = 0) -> Any:
    if not (is_dense_float(v) and is_dense_float(g) and gradient_possible(v, g)):
        return NotImplemented
    if dim != -1 and not -v.ndim <= dim < v.ndim:
        return NotImplemented
    chooser.note("weight_norm", WRITTEN_OUT)
    weight = normalize_weight(v, g, dim)
    # For these axes stock PyTorch has a fused kernel, which returns a contiguous tensor.
    return weight.contiguous() if dim in (0, v.ndim - 1) else weight


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    F.batch_norm: batch_norm,
    F.instance_norm: instance_norm,
    F.layer_norm: layer_norm,
    **entry_points("batch_norm", _aten_batch_norm),
    **{stock: partial(_with_statistics, stock) for name in _WITH_STATISTICS for stock in spellings(name)},
    **{stock: partial(_by_running_statistics, stock) for name in _NOT_TRAINING for stock in spellings(name)},
    **entry_points("instance_norm", _aten_instance_norm),
    **entry_points("layer_norm", layer_norm),
    **entry_points("native_layer_norm", _native_layer_norm),
    # What both module APIs call. It is only recognised here, never called.
    **entry_points("_weight_norm", weight_norm),
}
