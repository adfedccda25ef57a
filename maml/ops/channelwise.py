"""The two primitives that a norm's derivatives are made of: sums per channel, and linear combinations.

Both speak of n = (x - mean) r, the normalised input, which the fused form never stores.
"""

import torch
from torch import Tensor

from maml.kernels.shape import is_channels_last

_native_backward = torch.ops.aten.native_batch_norm_backward.default


def wide_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def other_axes(x: Tensor) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


def along_channels(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *(1,) * (x.ndim - 2))


def in_layout_of(tensor: Tensor, x: Tensor) -> Tensor:
    """ATen's vectorised kernels need both operands in one layout."""
    if not is_channels_last(x.shape, x.stride()):
        return tensor.contiguous()
    return tensor.contiguous(memory_format=torch.channels_last if x.ndim == 4 else torch.channels_last_3d)


class Fused:
    """On ATen's fused kernels. They build no graph."""

    def __init__(self, x: Tensor, scale: Tensor, mean: Tensor, r: Tensor) -> None:
        self.x, self.scale, self.mean, self.r = x, scale, mean, r

    def sums(self, v: Tensor) -> tuple[Tensor, Tensor]:
        """Per channel, the sums of `v n` and of `v`."""
        return self._sums(v, self.x, self.mean, self.r)

    def dot(self, v: Tensor, g: Tensor) -> Tensor:
        return self._sums(v, g, torch.zeros_like(self.mean), torch.ones_like(self.r))[0]

    def _sums(self, v: Tensor, x: Tensor, mean: Tensor, r: Tensor) -> tuple[Tensor, Tensor]:
        return _native_backward(v, x, self.scale, None, None, mean, r, True, 0.0, (False, True, True))[1:]

    def combine(self, constant: Tensor, of_n: Tensor, *terms: tuple[Tensor, Tensor]) -> Tensor:
        """`constant + of_n n + sum(factor tensor)`, with one constant and factor per channel."""
        x, of_x = self.x, of_n * self.r
        if x.device.type == "cpu" and x.dtype == of_x.dtype == wide_dtype(x):
            # A norm in eval mode is the one kernel that scales and shifts in a single vectorised pass.
            ones = torch.ones_like(of_x)
            total = torch.native_batch_norm(x, of_x, constant, self.mean, ones, False, 0.0, 0.0)[0]
        else:
            offset = torch.addcmul(constant, of_x, self.mean, value=-1)
            total = torch.mul(x, along_channels(of_x, x)).add_(along_channels(offset, x))
        for factor, tensor in terms:
            total.addcmul_(tensor, along_channels(factor, x))
        return total.to(x.dtype)


class Differentiable:
    """From ordinary operators, with the statistics as functions of `x`."""

    def __init__(self, x: Tensor, eps: float) -> None:
        self.x, wide = x, x.to(wide_dtype(x))
        var, mean = torch.var_mean(wide, other_axes(x), correction=0)
        self.r = torch.rsqrt(var + eps)
        self.n = (wide - along_channels(mean, x)) * along_channels(self.r, x)

    def sums(self, v: Tensor) -> tuple[Tensor, Tensor]:
        return self.dot(v, self.n), v.sum(other_axes(v), dtype=self.n.dtype)

    def dot(self, v: Tensor, g: Tensor) -> Tensor:
        return (v * g).sum(other_axes(v), dtype=self.n.dtype)

    def combine(self, constant: Tensor, of_n: Tensor, *terms: tuple[Tensor, Tensor]) -> Tensor:
        total = along_channels(constant, self.x) + along_channels(of_n, self.x) * self.n
        for factor, tensor in terms:
            total = total + along_channels(factor, self.x) * tensor
        return total.to(self.x.dtype)
