"""Layer, instance and weight normalisation, right at any order and in forward mode.

Stock PyTorch's derivatives treat the saved statistics as constants beyond some order. Layer and
instance norm are batch norm over a batch of one, with each normalised slice as a channel.
"""

import math

import torch
from torch import Tensor

from maml.ops.batch_norm import Running, normalize
from maml.ops.substitution import widened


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
