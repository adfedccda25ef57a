"""Kernels of the vendor library: cuDNN on CUDA, oneDNN on a CPU. No global flag is touched."""

from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from maml import torch_private
from maml.kernels.layout import dense, dense_result, dense_strides
from maml.kernels.shape import DIRECTIONS, ConvShape, Direction, Size

_convolution_backward = torch.ops.aten.convolution_backward.default
_LIBRARIES = {"Cudnn": "cuDNN", "Mkldnn": "oneDNN", "Miopen": "MIOpen"}


def as_given(shape: ConvShape, direction: Direction, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """The vendor library on the tensors as they are, if they are dense. It would copy any others itself."""
    geometry, strides = _arguments(shape)
    last, force_onednn = shape.channels_last, False
    if a.is_cpu:  # Only there does the call depend on the flags.
        if last and _overruns(shape):
            return on_copies(shape, direction, a, b, bias, channels_last=False)
        force_onednn = _dispatch(shape, _flags())[1]
    of_a, of_b, usual = strides[direction]
    a, b = a if a.stride() == of_a else dense(a, last), b if b.stride() == of_b else dense(b, last)
    if direction == "forward":
        bias = bias if bias is None or bias.stride() == (1,) else dense(bias)
        result = torch.convolution(_to_onednn(a) if force_onednn else a, b, bias, *geometry)
    else:
        # The operand that a gradient replaces is only asked for its size and layout, so it is never filled.
        if direction == "input_gradient":
            y, x, w, index = a, a.new_empty_strided(shape.input, usual), b, 0
        else:
            y, x, w, index = b, a, a.new_empty_strided(shape.weight, usual), 1
        if force_onednn:
            y, x = _to_onednn(y), _to_onednn(x)
        result = _convolution_backward(y, x, w, None, *geometry, (index == 0, index == 1, False))[index]
    result = result.to_dense() if force_onednn else result
    return result if result.stride() == usual else dense_result(result, last)


def _overruns(shape: ConvShape) -> bool:
    """On AVX2, oneDNN's strided 1x1 kernel writes past its buffer for ragged channels-last pixels."""
    ragged = (shape.output if shape.transposed else shape.input)[1] // shape.groups % 8
    return bool(ragged) and max(shape.kernel) == 1 and max(shape.stride) > 1


def all_gradients(shape: ConvShape, y: Tensor, x: Tensor, w: Tensor, bias: bool) -> tuple[Any, ...]:
    """The gradients of the input, the weight and, if asked, the bias, in one call. Not for a CPU."""
    (geometry, strides), last = _arguments(shape), shape.channels_last
    of_x, of_w, of_y = strides["forward"]
    if y.stride() != of_y or x.stride() != of_x or w.stride() != of_w:
        y, x, w = dense(y, last), dense(x, last), dense(w, last)
    dx, dw, dbias = _convolution_backward(
        y, x, w, shape.output[1:2] if bias else None, *geometry, (True, True, bias)
    )
    if dx.stride() != of_x or dw.stride() != of_w:
        dx, dw = dense_result(dx, last), dense_result(dw, last)
    return dx, dw, dbias if bias else None


def bias_gradient(y: Tensor) -> Tensor:
    return y.sum((0, *range(2, y.ndim)))


def on_copies(
    shape: ConvShape, direction: Direction, a: Tensor, b: Tensor, bias: Tensor | None, *, channels_last: bool
) -> Tensor:
    """The vendor library on fresh dense copies, which the allocator aligns."""
    copied = shape._replace(channels_last=channels_last)
    a, b = copied.empty(tuple(a.shape)).copy_(a), copied.empty(tuple(b.shape)).copy_(b)
    return dense_result(as_given(copied, direction, a, b, bias), shape.channels_last)


def library(shape: ConvShape) -> str:
    """What really runs for this shape: ATen declines the vendor library for some dtypes and flags."""
    return _dispatch(shape, _flags())[0]


def keeps_channels_last(shape: ConvShape) -> bool:
    """Whether stock PyTorch answers in channels-last when given it. Many of its backends do not."""
    x, w, geometry = shape.empty(shape.input), shape.empty(shape.weight), _arguments(shape)[0]
    if not torch_private.conv_keeps_channels_last(x, w, *geometry):
        return False
    if not (torch_private.conv_backend(x, w, *geometry) or "").startswith("Slow"):
        return True
    # ATen's own kernels go group by group, and lose the layout wherever it is ambiguous.
    channels = min(shape.input[1], shape.output[1]) // shape.groups
    return channels > 1 and min(prod(size[2:]) for size in (shape.input, shape.output)) > 1


@lru_cache(maxsize=4096)
def _arguments(shape: ConvShape) -> tuple[tuple[Any, ...], dict[Direction, list[Size]]]:
    """ATen's arguments after the bias, and the dense strides of each direction's operands and result."""
    geometry = (
        shape.stride,
        shape.padding,
        shape.dilation,
        shape.transposed,
        shape.output_padding,
        shape.groups,
    )
    last = shape.channels_last
    return geometry, {d: [dense_strides(size, last) for size in shape.sizes(d)] for d in DIRECTIONS}


def _to_onednn(tensor: Tensor) -> Tensor:
    return dense(tensor).to_mkldnn()


def _flags() -> tuple[bool, bool, int]:
    return torch.backends.cudnn.enabled, bool(torch.backends.mkldnn.enabled), torch.get_num_threads()


@lru_cache(maxsize=4096)
def _dispatch(shape: ConvShape, flags: tuple[bool, bool, int]) -> tuple[str, bool]:
    """The library that will run, and whether oneDNN has to be insisted on."""
    geometry = _arguments(shape)[0]
    backend = torch_private.conv_backend(shape.empty(shape.input), shape.empty(shape.weight), *geometry)
    if backend is None:
        return "ATen's choice", False
    for prefix, name in _LIBRARIES.items():
        if backend.startswith(prefix):
            return name, False
    # ATen keeps small shapes from oneDNN, unless the input comes in oneDNN's own layout.
    onednn_enabled = flags[1] and torch.backends.mkldnn.is_available()
    supported = all(extra < stride for extra, stride in zip(shape.output_padding, shape.stride, strict=True))
    if onednn_enabled and supported and shape.device.type == "cpu" and shape.dtype == torch.float32:
        return "oneDNN", True
    return f"ATen {backend}", False
