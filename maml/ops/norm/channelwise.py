"""The two primitives that a norm's derivatives are made of: sums per channel, and linear combinations.

Both speak of n = (x - mean) r, the normalised input, which the fused form never stores.
"""

from functools import cache

import torch
from torch import Tensor

from maml import torch_private
from maml.kernels.layout import KNOWN_DEVICES, dense, dense_like, dense_strides

_native_backward = torch.ops.aten.native_batch_norm_backward.default


def wide_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def other_axes(x: Tensor) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


def along_channels(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *(1,) * (x.ndim - 2))


def has_fused_kernels(device: torch.device) -> bool:
    """Whether ATen's batch norm saves, and its backward expects, r = 1 / sqrt(var + eps).

    That is no part of its contract: on Apple's MPS both take the variance instead.
    """
    if device.type not in (*KNOWN_DEVICES, "meta"):
        return False
    # A dispatch mode can put kernels of its own behind any device.
    modes = torch_private.foreign_dispatch_modes()
    return not modes or device.type == "meta" or _saves_r(device, modes)


@cache
def _saves_r(device: torch.device, modes: tuple[type, ...]) -> bool:
    x = torch.tensor([[-2.0], [2.0]], dtype=torch.float32, device=device)
    r = torch.native_batch_norm(x, None, None, None, None, True, 0.0, 0.0)[2]
    return type(r) is not Tensor or r.tolist() == [0.5]  # A fake tensor has no values to be wrong.


def fused_gradient(
    g: Tensor, x: Tensor, scale: Tensor, mean: Tensor, r: Tensor, eps: float, want_dx: bool
) -> tuple[Tensor | None, Tensor, Tensor]:
    """Batch norm's gradients in `x`, the scale and the shift."""
    # A checkpoint or a hook may hand back the saved tensors with other strides.
    if not g.stride() == x.stride() == dense_strides(x.shape) or scale.stride() != (1,):
        g, x, scale = dense_like(g, x), dense_like(x, x), dense(scale)
    return _native_backward(g, x, scale, None, None, mean, r, True, eps, (want_dx, True, True))


class Fused:
    """On ATen's fused kernels. They build no graph."""

    def __init__(self, x: Tensor, scale: Tensor, mean: Tensor, r: Tensor) -> None:
        self.x, self.scale, self.mean, self.r = dense_like(x, x), scale, mean, r

    def sums(self, v: Tensor) -> tuple[Tensor, Tensor]:
        """Per channel, the sums of `v n` and of `v`."""
        return fused_gradient(v, self.x, self.scale, self.mean, self.r, 0.0, False)[1:]

    def centred_sums(self, v: Tensor, g: Tensor, centre: Tensor) -> tuple[Tensor, Tensor]:
        """Per channel, the sums of `v (g - centre) r` and of `v`."""
        return fused_gradient(v, g, self.scale, centre, self.r, 0.0, False)[1:]

    def combine(self, constant: Tensor, of_n: Tensor, *terms: tuple[Tensor, Tensor]) -> Tensor:
        """`constant + of_n n + sum(factor tensor)`, with one constant and factor per channel."""
        x, of_x = self.x, of_n * self.r
        size = -1, *(1,) * (x.ndim - 2)
        if x.is_cpu and x.dtype == of_x.dtype == wide_dtype(x):
            # A norm in eval mode is the one kernel that scales and shifts in a single vectorised pass.
            ones = torch.ones_like(of_x)
            total = torch.native_batch_norm(x, of_x, constant, self.mean, ones, False, 0.0, 0.0)[0]
        else:
            offset = torch.addcmul(constant, of_x, self.mean, value=-1)
            total = torch.addcmul(offset.view(size), x, of_x.view(size))
        for factor, tensor in terms:
            total.addcmul_(tensor, factor.view(size))
        return total if total.dtype is x.dtype else total.to(x.dtype)


class Differentiable:
    """From ordinary operators, with the statistics as functions of `x`."""

    def __init__(self, x: Tensor, eps: float) -> None:
        self.x, wide = x, x.to(wide_dtype(x))
        var, mean = torch.var_mean(wide, other_axes(x), correction=0)
        self.r = torch.rsqrt(var + eps)
        self.n = (wide - along_channels(mean, x)) * along_channels(self.r, x)

    def sums(self, v: Tensor) -> tuple[Tensor, Tensor]:
        return self._sum(v * self.n), self._sum(v)

    def centred_sums(self, v: Tensor, g: Tensor, centre: Tensor) -> tuple[Tensor, Tensor]:
        return self._sum(v * (g - along_channels(centre, g))) * self.r, self._sum(v)

    def _sum(self, values: Tensor) -> Tensor:
        return values.sum(other_axes(values), dtype=self.n.dtype)

    def combine(self, constant: Tensor, of_n: Tensor, *terms: tuple[Tensor, Tensor]) -> Tensor:
        total = along_channels(constant, self.x) + along_channels(of_n, self.x) * self.n
        for factor, tensor in terms:
            total = total + along_channels(factor, self.x) * tensor
        return total.to(self.x.dtype)
