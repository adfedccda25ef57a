"""Batch normalisation by batch statistics, right at any order, and with max-pooling after it if asked.

Stock PyTorch takes dozens of passes over memory for the second derivative and has no third. Here the
second is a closed form of two reductions and four passes, which autograd can differentiate further.

Per channel, with means over the other axes written <.>:  r = 1 / sqrt(var(x) + eps),  n = (x - <x>) r,
y = scale n + shift,  and for g = dL/dy,  dL/dx = scale r (g - <g> - n <g n>).

Pooling keeps a few elements of y, so g is zero at the rest. Then only `x` and its gradient exist at
full size.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from maml import torch_private
from maml.kernels.layout import dense, dense_like
from maml.ops.context import requested
from maml.ops.norm.channelwise import (
    Differentiable,
    Fused,
    along_channels,
    fused_gradient,
    has_fused_kernels,
    other_axes,
    wide_dtype,
)
from maml.ops.norm.selections import MaxPool, add_selected, select, unselect

CLOSED_FORM = "closed-form derivatives"


@dataclass(slots=True)
class Running:
    """Running statistics to move towards this batch's."""

    mean: Tensor | None = None
    var: Tensor | None = None
    momentum: float = 0.0


def normalize(
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    eps: float,
    running: Running,
    pool: MaxPool | None = None,
) -> Tensor:
    """Normalise each channel (axis 1) of `x` over all other axes."""
    if torch_private.transformed() or torch_private.fx_tracing() or not has_fused_kernels(x.device):
        y = _written_out(x, scale, shift, eps, running)
        return y if pool is None else pool(y)[0]
    if scale is None:
        dtype = next((t.dtype for t in (shift, running.mean) if t is not None), wide_dtype(x))
        scale = x.new_ones(x.shape[1], dtype=dtype)
    shift = None if shift is None else dense(shift)
    operands = (dense_like(x, x), dense(scale), shift, eps, running)
    if pool is None or pools_first(x):
        return BatchNorm.apply(*operands, pool)
    return pool(BatchNorm.apply(*operands, None))[0]


def pools_first(x: Tensor) -> bool:
    """Whether `normalize` pools before it scales. That reads the scale's sign, which would stall a GPU."""
    return x.is_cpu and x.dtype == wide_dtype(x)


def _written_out(
    x: Tensor, scale: Tensor | None, shift: Tensor | None, eps: float, running: Running
) -> Tensor:
    var, mean = torch.var_mean(x.to(wide_dtype(x)), other_axes(x), correction=0)
    if running.mean is not None and running.var is not None:
        # `torch.func.grad` lets this kernel write to captured statistics, and no in-place operator.
        torch.native_batch_norm(
            x.detach(), None, None, running.mean, running.var, True, running.momentum, eps
        )
    return normalize_by(x, mean, var, scale, shift, eps)


def normalize_by(
    x: Tensor, mean: Tensor, var: Tensor, scale: Tensor | None, shift: Tensor | None, eps: float
) -> Tensor:
    """Normalise by the given statistics, in ordinary operators."""
    dtype = wide_dtype(x)
    r = torch.rsqrt(var.to(dtype) + eps)
    y = (x.to(dtype) - along_channels(mean, x)) * along_channels(r if scale is None else scale * r, x)
    return (y if shift is None else y + along_channels(shift, x)).to(x.dtype)


class BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        scale: Tensor,
        shift: Tensor | None,
        eps: float,
        running: Running,
        pool: MaxPool | None,
    ) -> Tensor:
        kept = indices = None
        if pool is None:
            y, mean, r = torch.native_batch_norm(
                x, scale, shift, running.mean, running.var, True, running.momentum, eps
            )
        else:
            mean, var = torch.batch_norm_update_stats(x, running.mean, running.var, running.momentum)
            r = torch.rsqrt(var + eps)
            # The largest y is at the largest x, or under a negative scale at the smallest.
            if torch_private.guard_value(scale.amin() > 0):
                kept, indices = pool(x)
            else:
                indices = pool(x * along_channels(scale.sign(), x))[1]
                kept = select(x, indices)
            y = torch.native_batch_norm(kept, scale, shift, mean, var, False, 0.0, eps)[0]
        ctx.save_for_backward(x, scale, mean, r, kept, indices)
        ctx.eps = eps
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        x, scale, mean, r, kept, indices = ctx.saved_tensors
        dx: Tensor | None
        if torch_private.transformed():
            dx, dscale, dshift = plain_gradient(g, x, scale, indices, ctx.eps)
        elif torch.is_grad_enabled():
            operands = (g, x, scale, mean, r, kept, indices)
            dx, dscale, dshift = BatchNormGradient.apply(*operands, ctx.eps, requested(ctx, 0))
        else:
            dx, dscale, dshift = _gradient(g, x, scale, mean, r, kept, indices, ctx.eps, requested(ctx, 0))
        return dx, dscale, dshift if ctx.needs_input_grad[2] else None, None, None, None


def _gradient(
    g: Tensor,
    x: Tensor,
    scale: Tensor,
    mean: Tensor,
    r: Tensor,
    kept: Tensor | None,
    indices: Tensor | None,
    eps: float,
    want_dx: bool,
) -> tuple[Tensor | None, Tensor, Tensor]:
    if kept is None or indices is None:
        return fused_gradient(g, x, scale, mean, r, eps, want_dx)
    g = dense_like(g, kept)
    dscale, dshift = Fused(kept, scale, mean, r).sums(g)
    if not want_dx:
        return None, dscale, dshift
    gain = scale * r
    share = gain / -(x.numel() // x.shape[1])
    dx = Fused(x, scale, mean, r).combine(share * dshift, share * dscale)
    return add_selected(dx, indices, g * along_channels(gain, g)), dscale, dshift


class BatchNormGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor | None, Tensor, Tensor]:
        """The arguments are those of `_gradient`."""
        dx, dscale, dshift = _gradient(*arguments)
        *tensors, ctx.eps, _ = arguments
        # Copies: the caller may well change a gradient in place.
        ctx.save_for_backward(*tensors, torch.stack((dscale, dshift)))
        ctx.set_materialize_grads(False)
        return dx, dscale, dshift

    @staticmethod
    def backward(ctx: Any, v: Tensor | None, u: Tensor | None, w: Tensor | None) -> tuple[Tensor | None, ...]:
        """Differentiate  sum(v dx) + u dscale + w dshift  with respect to g, x and scale."""
        g, x, scale, mean, r, kept, indices, sums_of_g = ctx.saved_tensors
        wanted = requested(ctx, 0), requested(ctx, 1)
        if torch.is_grad_enabled() or torch_private.transformed():
            dg, dx, dscale = plain_second(g, x, scale, indices, ctx.eps, (v, u, w), wanted)
        else:
            fused = Fused(x, scale, mean, r)
            part = fused if kept is None else Fused(kept, scale, mean, r)
            g, v = dense_like(g, part.x), None if v is None else dense_like(v, x)
            dg, dx, dscale = _second(fused, part, indices, scale, g, sums_of_g, v, u, w, wanted)
        return dg, dx, dscale, *(None,) * 6


def plain_gradient(
    g: Tensor, x: Tensor, scale: Tensor, indices: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The first derivative in ordinary operators, which anything can follow."""
    g = g if indices is None else unselect(g, indices, x)
    ops, count = Differentiable(x, eps), x.numel() // x.shape[1]
    dscale, dshift = ops.sums(g)
    gain = scale * ops.r
    return ops.combine(-gain * dshift / count, -gain * dscale / count, (gain, g)), dscale, dshift


def plain_second(
    g: Tensor,
    x: Tensor,
    scale: Tensor,
    indices: Tensor | None,
    eps: float,
    cotangents: tuple[Tensor | None, Tensor | None, Tensor | None],
    wanted: tuple[bool, bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    g, whole = g if indices is None else unselect(g, indices, x), Differentiable(x, eps)
    dg, dx, dscale = _second(whole, whole, None, scale, g, torch.stack(whole.sums(g)), *cotangents, wanted)
    return dg if dg is None or indices is None else select(dg, indices), dx, dscale


def _second(
    whole: Fused | Differentiable,
    part: Fused | Differentiable,
    indices: Tensor | None,
    scale: Tensor,
    g: Tensor,
    sums_of_g: Tensor,
    v: Tensor | None,
    u: Tensor | None,
    w: Tensor | None,
    wanted: tuple[bool, bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """`part` works on the elements at `indices`, where `g` lives, and `whole` on all, where `v` does."""
    r, count = whole.r, whole.x.numel() // whole.x.shape[1]
    gn_mean, g_mean = (sums_of_g / count).unbind()
    u = torch.zeros_like(r) if u is None else u
    w = torch.zeros_like(r) if w is None else w

    def with_g(constant: Tensor, of_n: Tensor, of_g: Tensor, *terms: tuple[Tensor, Tensor]) -> Tensor:
        if indices is None:
            return whole.combine(constant, of_n, *terms, (of_g, g))
        return add_selected(whole.combine(constant, of_n, *terms), indices, g * along_channels(of_g, g))

    if v is None:
        of_g = r * u
        dx = with_g(-of_g * g_mean, -of_g * gn_mean, of_g) if wanted[1] else None
        return part.combine(w, u) if wanted[0] else None, dx, None

    (vn_sum, v_sum), v_part = whole.sums(v), v if indices is None else select(v, indices)
    gain, r_gn, per_element = scale * r, r * gn_mean, -1 / count
    of_n = torch.addcmul(u, gain, vn_sum, value=per_element)
    dg = dx = None
    if wanted[0]:
        dg = part.combine(torch.addcmul(w, gain, v_sum, value=per_element), of_n, (gain, v_part))
    # The scale's gradient is r times the sum of v g that is left once the mean and n are projected out.
    dscale, part_sum = part.centred_sums(v_part, g, g_mean)
    if indices is not None:
        dscale = torch.addcmul(dscale, r * g_mean, part_sum - v_sum)
    dscale = torch.addcmul(dscale, r_gn, vn_sum, value=-1)
    if wanted[1]:
        of_g, of_v = r * of_n, -(gain * r_gn)
        constant = torch.addcmul(-(of_g * g_mean), of_v, v_sum, value=per_element)
        slope = torch.addcmul(-(of_n * r_gn), of_v, vn_sum, value=per_element)
        dx = with_g(constant, torch.addcmul(slope, gain, dscale, value=per_element), of_g, (of_v, v))
    return dg, dx, dscale
