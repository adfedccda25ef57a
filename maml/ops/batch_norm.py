"""Batch normalisation by batch statistics, right at any order.

Stock PyTorch takes dozens of passes over memory for the second derivative and has no third. Here the
second is a closed form of two reductions and five passes, which autograd can differentiate further.

Per channel, with means over the other axes written <.>:  r = 1 / sqrt(var(x) + eps),  n = (x - <x>) r,
y = scale n + shift,  and for g = dL/dy,  dL/dx = scale r (g - <g> - n <g n>).
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from maml import torch_private
from maml.kernels.shape import is_channels_last
from maml.ops.requested import requested

_native_backward = torch.ops.aten.native_batch_norm_backward.default


@dataclass(frozen=True)
class Running:
    """Running statistics to move towards this batch's."""

    mean: Tensor | None = None
    var: Tensor | None = None
    momentum: float = 0.0


def normalize(x: Tensor, scale: Tensor | None, shift: Tensor | None, eps: float, running: Running) -> Tensor:
    """Normalise each channel (axis 1) of `x` over all other axes."""
    if _transformed():
        return _written_out(x, scale, shift, eps, running)
    dtype = next((t.dtype for t in (scale, shift, running.mean) if t is not None), _wide(x))
    if scale is None:
        scale = x.new_ones(x.shape[1], dtype=dtype)
    return BatchNorm.apply(x, scale, shift, eps, running)


def _transformed() -> bool:
    return torch_private.transforms_active() or torch_private.forward_mode_active()


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _other_axes(x: Tensor) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


def _along_channels(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *(1,) * (x.ndim - 2))


def _written_out(
    x: Tensor, scale: Tensor | None, shift: Tensor | None, eps: float, running: Running
) -> Tensor:
    wide = x.to(_wide(x))
    var, mean = torch.var_mean(wide, _other_axes(x), correction=0)
    if running.mean is not None and running.var is not None:
        # `torch.func.grad` lets this kernel write to captured statistics, and no in-place operator.
        torch.native_batch_norm(
            x.detach(), None, None, running.mean, running.var, True, running.momentum, eps
        )
    gain = torch.rsqrt(var + eps) if scale is None else scale * torch.rsqrt(var + eps)
    y = (wide - _along_channels(mean, x)) * _along_channels(gain, x)
    return (y if shift is None else y + _along_channels(shift, x)).to(x.dtype)


def _in_layout_of(tensor: Tensor, x: Tensor) -> Tensor:
    """ATen's vectorised kernels need both operands in one layout."""
    if not is_channels_last(x.shape, x.stride()):
        return tensor.contiguous()
    return tensor.contiguous(memory_format=torch.channels_last if x.ndim == 4 else torch.channels_last_3d)


class _Fused:
    """The two primitives of the derivatives, on ATen's fused kernels. They build no graph."""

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
        offset = torch.addcmul(constant, of_x, self.mean, value=-1)
        total = torch.mul(x, _along_channels(of_x, x)).add_(_along_channels(offset, x))
        for factor, tensor in terms:
            total.addcmul_(tensor, _along_channels(factor, x))
        return total.to(x.dtype)


class _Differentiable:
    """The same primitives from ordinary operators, with the statistics as functions of `x`."""

    def __init__(self, x: Tensor, eps: float) -> None:
        self.x, wide = x, x.to(_wide(x))
        var, mean = torch.var_mean(wide, _other_axes(x), correction=0)
        self.r = torch.rsqrt(var + eps)
        self.n = (wide - _along_channels(mean, x)) * _along_channels(self.r, x)

    def sums(self, v: Tensor) -> tuple[Tensor, Tensor]:
        return self.dot(v, self.n), v.sum(_other_axes(v), dtype=self.n.dtype)

    def dot(self, v: Tensor, g: Tensor) -> Tensor:
        return (v * g).sum(_other_axes(v), dtype=self.n.dtype)

    def combine(self, constant: Tensor, of_n: Tensor, *terms: tuple[Tensor, Tensor]) -> Tensor:
        total = _along_channels(constant, self.x) + _along_channels(of_n, self.x) * self.n
        for factor, tensor in terms:
            total = total + _along_channels(factor, self.x) * tensor
        return total.to(self.x.dtype)


class BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, shift: Tensor | None, eps: float, running: Running
    ) -> Tensor:
        y, mean, r = torch.native_batch_norm(
            x, scale, shift, running.mean, running.var, True, running.momentum, eps
        )
        ctx.save_for_backward(x, scale, mean, r)
        ctx.eps = eps
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        x, scale, mean, r = ctx.saved_tensors
        if _transformed():
            ops, count = _Differentiable(x, ctx.eps), x.numel() // x.shape[1]
            dscale, dshift = ops.sums(g)
            gain = scale * ops.r
            dx = ops.combine(-gain * dshift / count, -gain * dscale / count, (gain, g))
        else:
            dx, dscale, dshift = BatchNormGradient.apply(g, x, scale, mean, r, ctx.eps, requested(ctx, 0))
        return dx, dscale, dshift if ctx.needs_input_grad[2] else None, None, None


class BatchNormGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, g: Tensor, x: Tensor, scale: Tensor, mean: Tensor, r: Tensor, eps: float, want_dx: bool
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        mask = (want_dx, True, True)
        dx, dscale, dshift = _native_backward(
            _in_layout_of(g, x), x, scale, None, None, mean, r, True, eps, mask
        )
        # Copies: the caller may well change a gradient in place.
        ctx.save_for_backward(g, x, scale, mean, r, torch.stack((dscale, dshift)))
        ctx.set_materialize_grads(False)
        ctx.eps = eps
        return dx, dscale, dshift

    @staticmethod
    def backward(ctx: Any, v: Tensor | None, u: Tensor | None, w: Tensor | None) -> tuple[Tensor | None, ...]:
        """Differentiate  sum(v dx) + u dscale + w dshift  with respect to g, x and scale."""
        g, x, scale, mean, r, sums_of_g = ctx.saved_tensors
        count = x.numel() // x.shape[1]
        ops: _Fused | _Differentiable
        if torch.is_grad_enabled() or _transformed():
            ops = _Differentiable(x, ctx.eps)
            sums_of_g = torch.stack(ops.sums(g))
        else:
            ops = _Fused(x, scale, mean, r)
            g, v = _in_layout_of(g, x), None if v is None else _in_layout_of(v, x)
        r = ops.r
        gn_mean, g_mean = sums_of_g / count
        u = torch.zeros_like(r) if u is None else u
        w = torch.zeros_like(r) if w is None else w
        if v is None:
            dg = ops.combine(w, u) if requested(ctx, 0) else None
            of_g = r * u
            dx = ops.combine(-of_g * g_mean, -of_g * gn_mean, (of_g, g)) if requested(ctx, 1) else None
            return dg, dx, None, None, None, None, None

        vn_mean, v_mean = torch.stack(ops.sums(v)) / count
        gain = scale * r
        of_n = u - gain * vn_mean
        dg = ops.combine(w - gain * v_mean, of_n, (gain, v)) if requested(ctx, 0) else None
        # The covariance of v and g that is left once the mean and n are projected out, times r.
        residual = r * (ops.dot(v, g) / count - v_mean * g_mean - vn_mean * gn_mean)
        dx = None
        if requested(ctx, 1):
            of_v, of_g = -gain * r * gn_mean, r * of_n
            constant = -(of_v * v_mean + of_g * g_mean)
            dx = ops.combine(
                constant, -(of_v * vn_mean + of_g * gn_mean + gain * residual), (of_v, v), (of_g, g)
            )
        return dg, dx, residual * count, None, None, None, None
