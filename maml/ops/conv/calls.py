"""PyTorch's convolution functions, with their signatures, on the operators of `maml.ops.conv.functions`.

A call that is not valid returns `NotImplemented`, so that PyTorch raises its own error for it.
"""

import sys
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
from maml.torch_private import fx_tracing, is_eager, replaying_operators

_PLAIN = (Tensor, torch.nn.Parameter)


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
    output_padding: Any = None,
) -> Any:
    """A convolution. With an `output_padding`, it is a transposed one."""
    x, w, device = input, weight, input.device
    if not (is_eager() and type(x) in _PLAIN and type(w) in _PLAIN) and _stays_stock(chooser, x, w, bias):
        return NotImplemented
    if x.layout is not torch.strided or w.layout is not torch.strided:
        return NotImplemented
    if x.ndim == rank + 1:
        y = conv(rank, chooser, x.unsqueeze(0), w, bias, stride, padding, dilation, groups, output_padding)
        return y if y is NotImplemented else y.squeeze(0)
    if type(padding) is str:
        x, padding = _padded(rank, x, w, stride, padding, dilation)
    if autocast_enabled(device):
        x, w, bias = to_autocast_dtype(x, w, bias)
    dtype = x.dtype
    if padding is None or w.dtype is not dtype or w.device != device:
        return NotImplemented
    given = (
        x.shape,
        x.stride(),
        w.shape,
        w.stride(),
        dtype,
        device,
        rank,
        stride,
        padding,
        dilation,
        output_padding,
        groups,
    )
    try:
        shape = _shape(*given)
    except TypeError:  # A list is no key for the cache.
        shape = _shape(*(tuple(value) if isinstance(value, list) else value for value in given))
    if shape is None:
        return NotImplemented
    if bias is not None and (bias.shape != shape.output[1:2] or bias.dtype != dtype or bias.device != device):
        return NotImplemented
    if dtype.is_floating_point:
        return convolve(chooser.layer(shape), "forward", x, w, bias)
    # Integers have no gradient.
    return _complex(chooser, shape, x, w, bias) if dtype.is_complex else NotImplemented


def _padded(rank: int, x: Tensor, w: Tensor, stride: Any, padding: str, dilation: Any) -> tuple[Tensor, Any]:
    """The input and the padding in numbers for "valid" or "same". The padding is None if it is not valid."""
    stride, dilation = _per_axis(stride, rank), _per_axis(dilation, rank)
    if padding != "same" or stride != (1,) * rank or not len(dilation) == rank == w.ndim - 2:
        return x, 0 if padding == "valid" else None
    totals = [d * (k - 1) for d, k in zip(dilation, w.shape[2:], strict=True)]
    if any(total % 2 for total in totals) and x.ndim > rank:
        x = F.pad(x, [side for total in reversed(totals) for side in (0, total % 2)])
    return x, tuple(total // 2 for total in totals)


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
    return conv(rank, chooser, input, weight, bias, stride, padding, dilation, groups, output_padding)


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


def _per_axis(value: Any, rank: int) -> Size:
    values = tuple(map(index, value)) if isinstance(value, (tuple, list)) else (index(value),)
    return values * rank if len(values) == 1 else values


def _complex(chooser: Chooser, shape: ConvShape, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    real = partial(convolve, chooser.layer(shape._replace(dtype=shape.dtype.to_real())), "forward")
    y = torch.complex(
        real(x.real, w.real) - real(x.imag, w.imag), real(x.real, w.imag) + real(x.imag, w.real)
    )
    return y if bias is None else y + bias.reshape(-1, *(1,) * shape.rank)


@lru_cache(maxsize=4096, typed=True)
def _shape(
    x: Size,
    x_strides: Size,
    w: Size,
    w_strides: Size,
    dtype: torch.dtype,
    device: torch.device,
    rank: int,
    *settings: Any,
) -> ConvShape | None:
    """The call's shape, or None if it is empty or not valid. `settings` are those of `conv`, as given."""
    stride, padding, dilation = (_per_axis(value, rank) for value in settings[:3])
    transposed, groups = settings[3] is not None, index(settings[4])
    output_padding = _per_axis(settings[3] if transposed else 0, rank)
    if len(x) != rank + 2:
        return None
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


def _stays_stock(chooser: Chooser, *operands: Tensor | None) -> bool:
    """Whether the call is sharded, or is being recorded by PyTorch for a replay."""
    sharding = sys.modules.get("torch.distributed.tensor")  # Its import is slow.
    if sharding is not None and any(isinstance(operand, sharding.DTensor) for operand in operands):
        chooser.note("convolution", "left to stock PyTorch, as an operand is a DTensor", advice="")
    elif fx_tracing():  # A kernel is chosen for one shape, and the graph may meet others.
        chooser.note("convolution", "left to stock PyTorch, under make_fx", advice="")
    elif replaying_operators():
        # The checkpoint matches results by their order, which measuring or changing a kernel would upset.
        chooser.note("convolution", "left to stock PyTorch, in a selective checkpoint", advice="")
    else:
        return False
    return True


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    **{getattr(torch, f"conv{rank}d"): partial(conv, rank) for rank in (1, 2, 3)},
    **{getattr(torch, f"conv_transpose{rank}d"): partial(conv_transpose, rank) for rank in (1, 2, 3)},
    torch.convolution: convolution,
}
