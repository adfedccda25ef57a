"""PyTorch's convolution functions, with their signatures, on the operators of `maml.ops.conv.functions`.

A call that is not valid returns `NotImplemented`, so that PyTorch raises its own error for it.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache, partial
from operator import index
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maml.kernels.shape import ConvShape, Size, is_channels_last
from maml.kernels.vendor import keeps_channels_last
from maml.ops.context import Chooser, autocast_enabled, to_autocast_dtype
from maml.ops.conv.functions import convolve
from maml.torch_private import fx_tracing, replaying_operators


def conv(
    rank: int,
    chooser: Chooser,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if _is_recorded(chooser):
        return NotImplemented
    if isinstance(padding, str):
        stride, dilation = _per_axis(stride, rank), _per_axis(dilation, rank)
        if padding == "valid":
            padding = 0
        elif padding == "same" and stride == (1,) * rank and len(dilation) == rank == weight.ndim - 2:
            totals = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
            padding = [total // 2 for total in totals]
            if any(total % 2 for total in totals) and input.ndim > rank:
                input = F.pad(input, [side for total in reversed(totals) for side in (0, total % 2)])
        else:
            return NotImplemented
    geometry = _geometry(rank, stride, padding, dilation, None, groups)
    return _apply(chooser, rank, input, weight, bias, geometry)


def conv_transpose(
    rank: int,
    chooser: Chooser,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    if _is_recorded(chooser):
        return NotImplemented
    geometry = _geometry(rank, stride, padding, dilation, output_padding, groups)
    return _apply(chooser, rank, input, weight, bias, geometry)


def convolution(
    chooser: Chooser,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Any:
    rank = weight.ndim - 2
    if rank not in (1, 2, 3) or input.ndim != weight.ndim:
        return NotImplemented
    # Unlike the named functions, this one is left alone by the CPU's autocast.
    uncast = input.device.type == "cpu" and autocast_enabled(input.device)
    with torch.autocast("cpu", enabled=False) if uncast else nullcontext():
        if transposed:
            return conv_transpose(
                rank, chooser, input, weight, bias, stride, padding, output_padding, groups, dilation
            )
        return conv(rank, chooser, input, weight, bias, stride, padding, dilation, groups)


def _geometry(*given: Any) -> tuple[Any, ...]:
    try:
        return _parse_geometry(*given)
    except TypeError:  # A list is no key for the cache.
        return _parse_geometry.__wrapped__(*given)


@lru_cache(maxsize=256, typed=True)
def _parse_geometry(rank: int, stride: Any, padding: Any, dilation: Any, extra: Any, groups: int) -> Any:
    """ATen's arguments. Only a transposed convolution has `extra`, its output padding."""
    per_axis = (_per_axis(value, rank) for value in (stride, padding, dilation))
    return *per_axis, extra is not None, _per_axis(0 if extra is None else extra, rank), index(groups)


def _per_axis(value: Any, rank: int) -> Size:
    values = tuple(map(index, value)) if isinstance(value, (tuple, list)) else (index(value),)
    return values * rank if len(values) == 1 else values


def _apply(chooser: Chooser, rank: int, x: Tensor, w: Tensor, bias: Tensor | None, geometry: Any) -> Any:
    if x.layout != torch.strided or w.layout != torch.strided:
        return NotImplemented
    if x.ndim == rank + 1:
        result = _apply(chooser, rank, x.unsqueeze(0), w, bias, geometry)
        return result if result is NotImplemented else result.squeeze(0)
    if autocast_enabled(device := x.device):
        x, w, bias = to_autocast_dtype(x, w, bias)
    dtype = x.dtype
    if w.dtype != dtype or w.device != device or x.ndim != rank + 2:
        return NotImplemented
    shape = _shape(x.shape, x.stride(), w.shape, w.stride(), dtype, device, *geometry)
    if shape is None:
        return NotImplemented
    if bias is not None and (bias.shape != shape.output[1:2] or bias.dtype != dtype or bias.device != device):
        return NotImplemented
    if dtype.is_complex:
        return _complex(chooser, shape, x, w, bias)
    if not dtype.is_floating_point:
        return NotImplemented  # Integers have no gradient.
    return convolve(chooser, shape, "forward", x, w, bias)


def _complex(chooser: Chooser, shape: ConvShape, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    real = partial(convolve, chooser, shape._replace(dtype=shape.dtype.to_real()), "forward")
    y = torch.complex(
        real(x.real, w.real) - real(x.imag, w.imag), real(x.real, w.imag) + real(x.imag, w.real)
    )
    return y if bias is None else y + bias.reshape(-1, *(1,) * shape.rank)


@lru_cache(maxsize=4096)
def _shape(
    x: Size,
    x_strides: Size,
    w: Size,
    w_strides: Size,
    dtype: torch.dtype,
    device: torch.device,
    stride: Size,
    padding: Size,
    dilation: Size,
    transposed: bool,
    output_padding: Size,
    groups: int,
) -> ConvShape | None:
    """The call's shape, or None if it is empty or not valid."""
    rank = len(x) - 2
    if len(w) != len(x) or {len(stride), len(padding), len(dilation), len(output_padding)} != {rank}:
        return None
    if min(*x, *w, *stride, *dilation, groups) < 1 or min(*padding, *output_padding) < 0 or w[0] % groups:
        return None
    channels_in, channels_out = (w[0], w[1] * groups) if transposed else (w[1] * groups, w[0])
    pixels = []
    for size, k, s, p, d, extra in zip(x[2:], w[2:], stride, padding, dilation, output_padding, strict=True):
        if extra >= max(s, d):
            return None
        reach = d * (k - 1) + 1
        pixels.append(
            (size - 1) * s - 2 * p + reach + extra if transposed else (size + 2 * p - reach) // s + 1
        )
    if x[1] != channels_in or min(pixels) < 1:
        return None
    last = is_channels_last(x, x_strides) or is_channels_last(w, w_strides)
    output = (x[0], channels_out, *pixels)
    shape = ConvShape(
        tuple(x), tuple(w), output, stride, padding, dilation, groups, transposed, last, dtype, device
    )
    return shape._replace(channels_last=False) if last and not keeps_channels_last(shape) else shape


def _is_recorded(chooser: Chooser) -> bool:
    """Whether the call is being recorded for a replay, and so must stay stock PyTorch's."""
    if fx_tracing():  # A kernel is chosen for one shape, and the graph may meet others.
        chooser.note("convolution", "left to stock PyTorch, under make_fx")
    elif replaying_operators():
        # The checkpoint matches results by their order, which measuring or changing a kernel would upset.
        chooser.note("convolution", "left to stock PyTorch, in a selective checkpoint")
    else:
        return False
    return True


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    **{getattr(torch, f"conv{rank}d"): partial(conv, rank) for rank in (1, 2, 3)},
    **{getattr(torch, f"conv_transpose{rank}d"): partial(conv_transpose, rank) for rank in (1, 2, 3)},
    torch.convolution: convolution,
}
