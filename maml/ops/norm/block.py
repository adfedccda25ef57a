"""A batch norm with the pool and the rectifier that follow it: in vectorised loops, or layer by layer.

The loops serve the first two derivatives. A third, or one that something has to follow operator by operator,
comes from the plain forms in `maml.ops.norm.batch_norm`.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from maml import torch_private
from maml.kernels.layout import lies_channels_last
from maml.kernels.vectorised import launch, norm
from maml.kernels.vectorised.norm import Block
from maml.ops.context import Chooser, requested
from maml.ops.norm.batch_norm import Running, normalize, plain_gradient, plain_second
from maml.ops.norm.channelwise import along_channels
from maml.ops.norm.selections import MaxPool, rectify, select


def run_block(
    chooser: Chooser,
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    eps: float,
    running: Running,
    pool: MaxPool | None = None,
    slope: float | None = None,
) -> Tensor:
    """`slope` is the rectifier's below zero, if there is one."""
    chooser.note("batch_norm", "closed-form derivatives")
    block = _block(x, (scale, shift, running.mean, running.var), eps, pool, slope)
    if block is not None and (running.mean is None) == (running.var is None):
        given = [tensor for tensor in (x, scale, shift) if tensor is not None]
        if chooser.vectorises(block, partial(_trial, block, pool, slope, x, scale, shift), *given):
            return _vectorised(block, x, scale, shift, running)
    return _layer_by_layer(x, scale, shift, eps, running, pool, slope)


def _block(
    x: Tensor, per_channel: tuple[Tensor | None, ...], eps: float, pool: MaxPool | None, slope: float | None
) -> Block | None:
    """None if the loops cannot take the call."""
    if not (x.is_cpu and x.ndim == 4 and x.dtype in launch.DTYPES and lies_channels_last(x)):
        return None
    if torch_private.transformed() or torch_private.fx_tracing() or eps <= 0:
        return None
    if not all(t is None or (t.is_cpu and t.dtype == x.dtype) for t in per_channel):
        return None
    window = (1, 1) if pool is None else pool.tiling()
    if window is None or not all(0 < window[n] <= min(norm.WIDEST_WINDOW, x.shape[2 + n]) for n in (0, 1)):
        return None
    return Block(tuple(x.shape), x.dtype, window, 1 if slope is None else slope, eps)


def _layer_by_layer(
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    eps: float,
    running: Running,
    pool: MaxPool | None,
    slope: float | None,
) -> Tensor:
    y = normalize(x, scale, shift, eps, running, pool)
    return y if slope is None else rectify(y, slope, overwrite=not torch_private.is_view(y))


def _vectorised(
    block: Block, x: Tensor, scale: Tensor | None, shift: Tensor | None, running: Running
) -> Tensor:
    scale = x.new_ones(block.size[1]) if scale is None else scale
    shift = x.new_zeros(block.size[1]) if shift is None else shift
    return NormBlock.apply(x, scale, shift, block, running)


def _trial(
    block: Block,
    pool: MaxPool | None,
    slope: float | None,
    x: Tensor,
    scale: Any,
    shift: Any,
    vectorised: bool,
) -> Tensor:
    """The result, after going there and back."""
    with torch.inference_mode(False), torch.enable_grad(), torch_private.unintercepted():
        x, scale, shift = map(_leaf, (x, scale, shift))
        if vectorised:
            y = _vectorised(block, x.requires_grad_(), scale, shift, Running())
        else:
            y = _layer_by_layer(x.requires_grad_(), scale, shift, block.eps, Running(), pool, slope)
        torch.autograd.grad(y, x, y.detach())
    return y.detach()


def _leaf(tensor: Tensor | None) -> Any:
    return tensor if tensor is None else tensor.clone() if tensor.is_inference() else tensor.detach()


class NormBlock(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, shift: Tensor, block: Block, running: Running) -> Tensor:
        y, table = torch_private.as_one_step(norm.forward, block, x, scale, shift)
        for statistic, row in ((running.mean, norm.MEAN), (running.var, norm.VARIANCE)):
            if statistic is not None:  # As ATen's norm writes: unseen by autograd.
                statistic.data.mul_(1 - running.momentum).add_(table[row], alpha=running.momentum)
        ctx.save_for_backward(x, scale, table)
        ctx.block = block
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        (x, scale, table), block = ctx.saved_tensors, ctx.block
        if _is_watched(g, x):
            indices, slopes = _selection(block, x, table)
            return *plain_gradient(g * slopes, x, scale, indices, block.eps), None, None
        if torch.is_grad_enabled():
            return *NormBlockGradient.apply(g, x, scale, table, block, requested(ctx, 0)), None, None
        return (
            *torch_private.as_one_step(norm.gradient, block, x, table, g, requested(ctx, 0))[:3],
            None,
            None,
        )


class NormBlockGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, g: Tensor, x: Tensor, scale: Tensor, table: Tensor, block: Block, want_dx: bool
    ) -> Any:
        *gradients, sums = torch_private.as_one_step(norm.gradient, block, x, table, g, want_dx)
        ctx.save_for_backward(g, x, scale, table, sums)
        ctx.block = block
        ctx.set_materialize_grads(False)
        return tuple(gradients)

    @staticmethod
    def backward(ctx: Any, v: Tensor | None, u: Tensor | None, w: Tensor | None) -> tuple[Tensor | None, ...]:
        (g, x, scale, table, sums), block = ctx.saved_tensors, ctx.block
        if v is None or torch.is_grad_enabled() or _is_watched(g, x, v, u, w):
            (indices, slopes), wanted = _selection(block, x, table), (requested(ctx, 0), requested(ctx, 1))
            dg, dx, dscale = plain_second(g * slopes, x, scale, indices, block.eps, (v, u, w), wanted)
            return None if dg is None else dg * slopes, dx, dscale, None, None, None
        u, w = (torch.zeros_like(scale) if t is None else t for t in (u, w))
        return *torch_private.as_one_step(norm.second, block, x, table, g, sums, v, u, w), None, None, None


def _is_watched(*tensors: Tensor | None) -> bool:
    with torch_private.untraced():
        return torch_private.transformed() or launch.obstacle(*tensors) is not None


def _selection(block: Block, x: Tensor, table: Tensor) -> tuple[Tensor | None, Tensor]:
    """The pixels that the pool kept, and the rectifier's slope at each."""
    mean, gain, shift, sign = (
        along_channels(table[row], x) for row in (norm.MEAN, norm.GAIN, norm.SHIFT, norm.SIGN)
    )
    kept, indices = x.detach(), None
    if block.window != (1, 1):
        indices = MaxPool(block.window)(kept * sign)[1]
        kept = select(kept, indices)
    values = torch.addcmul(shift, kept - mean, gain)
    return indices, torch.ones_like(values).masked_fill_(values <= 0, block.slope)
