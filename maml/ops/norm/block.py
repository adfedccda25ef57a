"""A batch norm with the pool and the rectifier that follow it: in a fused kernel, or layer by layer.

A fused kernel serves the first two derivatives. A third, or one that something has to follow operator by
operator, comes from the plain forms in `maml.ops.norm.batch_norm`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from maml import torch_private
from maml.kernels.kernel import Kernel
from maml.kernels.layout import lies_channels_last
from maml.kernels.routes import PLAIN
from maml.kernels.shape import NormShape, Statistic
from maml.ops.context import Chooser, requested
from maml.ops.norm.batch_norm import CLOSED_FORM, Running, normalize, plain_gradient, plain_second
from maml.ops.norm.channelwise import along_channels, other_axes, wide_dtype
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
    chooser.note("batch_norm", CLOSED_FORM)
    per_channel = scale, shift, running.mean, running.var
    shape = _shape(x, per_channel, eps, pool, slope) if chooser.may_fuse(x.device) else None
    call = _NormCall(shape, x, scale, shift, eps, running, pool, slope)
    if shape is None or (running.mean is None) != (running.var is None):
        return call.run(PLAIN)
    return chooser.fuse(shape, call)


def _shape(
    x: Tensor, per_channel: tuple[Tensor | None, ...], eps: float, pool: MaxPool | None, slope: float | None
) -> NormShape | None:
    """None if no fused kernel could take the call."""
    if x.ndim != 4 or not lies_channels_last(x):
        return None
    if torch_private.transformed() or torch_private.fx_tracing() or eps <= 0:
        return None
    kinds = {(t.device, t.dtype) for t in per_channel if t is not None}
    if not (kinds <= {(x.device, x.dtype)} or kinds == {(x.device, wide_dtype(x))}):
        return None
    window = (1, 1) if pool is None else pool.tiling()
    if window is None or not all(0 < window[n] <= x.shape[2 + n] for n in (0, 1)):
        return None
    return NormShape(tuple(x.shape), window, 1 if slope is None else slope, eps, x.dtype, x.device)


class _NormCall(NamedTuple):
    """The policy's `Call` for `run_block`."""

    shape: NormShape | None
    x: Tensor
    scale: Tensor | None
    shift: Tensor | None
    eps: float
    running: Running
    pool: MaxPool | None
    slope: float | None

    @property
    def operands(self) -> tuple[Tensor | None, ...]:
        return self.x, self.scale, self.shift

    def obstacle(self, kernel: Kernel) -> str | None:
        # A checkpoint expects the same saved tensors when it recomputes, and each kernel saves others.
        if kernel.run is not None and torch_private.maybe_checkpointing():
            return "a checkpoint or a hook may be watching what it saves"
        return _obstacle(kernel, *self.operands)

    def run(self, kernel: Kernel) -> Tensor:
        x, scale, shift = self.x, self.scale, self.shift
        if kernel.run is None:
            y = normalize(x, scale, shift, self.eps, self.running, self.pool)
            return y if self.slope is None else rectify(y, self.slope, overwrite=not torch_private.is_view(y))
        wide = wide_dtype(x)
        scale = x.new_ones(x.shape[1], dtype=wide) if scale is None else scale.to(wide)
        shift = x.new_zeros(x.shape[1], dtype=wide) if shift is None else shift.to(wide)
        return NormBlock.apply(x, scale, shift, _Fused(kernel, self.shape), self.running)

    def trial(self, kernel: Kernel) -> Tensor:
        """The result, after a forward and a backward pass."""
        with torch.inference_mode(False), torch.enable_grad(), torch_private.unintercepted():
            x, scale, shift = map(_leaf, self.operands)
            y = self._replace(x=x.requires_grad_(), scale=scale, shift=shift, running=Running()).run(kernel)
            torch.autograd.grad(y, x, y.detach())
        return y.detach()

    def results(self, kernel: Kernel) -> list[Tensor]:
        """The result, and its first and second derivatives, on seeded operands of this call's shape.

        The call's own operands would not do. Where rounding settles a tie or a sign in them, two right
        kernels give different derivatives.
        """
        with torch.inference_mode(False), torch.enable_grad(), torch_private.unintercepted():
            generator = torch.Generator(self.x.device).manual_seed(0)

            def noise(like: Tensor) -> Tensor:
                # Drawn in one order, whatever the layout that a kernel gives.
                return like.new_empty(like.shape).normal_(generator=generator)

            x, scale, shift = (t.requires_grad_() for t in _clear_cut(self.x, self.eps, generator))
            y = self._replace(x=x, scale=scale, shift=shift, running=Running()).run(kernel)
            g = noise(y).requires_grad_()
            first = torch.autograd.grad(y, (x, scale, shift), g, create_graph=True)
            second = torch.autograd.grad(first, (g, x, scale), [noise(t) for t in first])
        return [t.detach() for t in (y, *first, *second)]

    def exact(self, index: tuple[int, ...]) -> tuple[float, float]:
        x, scale, shift = (None if t is None else t.double() for t in self.operands)
        return float(self._replace(x=x, scale=scale, shift=shift).trial(PLAIN)[index]), 0.0  # type: ignore[arg-type]


def _clear_cut(like: Tensor, eps: float, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Images, scales and shifts for which no rounding changes a pool's choice or a rectifier's.

    The pixels are small whole numbers, and the norm's zero lies halfway between two of them.
    """
    x = torch.empty_like(like, memory_format=torch.channels_last).random_(-4, 5, generator=generator)
    x[0, :, 0, 0].fill_(5)  # No channel is constant.
    var, mean = torch.var_mean(x.to(wide_dtype(x)), other_axes(x), correction=0)
    scale = torch.empty_like(mean).uniform_(0.5, 1.5, generator=generator)
    scale[1::2].neg_()
    return x, scale, scale * torch.rsqrt(var + eps) * (mean - 0.5)


class _Fused(NamedTuple):
    """A fused kernel with its shape, which the backward passes keep."""

    kernel: Kernel
    shape: Any

    def __call__(self, direction: str, *operands: Any) -> Any:
        assert self.kernel.run is not None
        return torch_private.as_one_step(self.kernel.run, self.shape, direction, *operands)

    def is_unusable(self, *tensors: Tensor | None) -> bool:
        return torch_private.transformed() or _obstacle(self.kernel, *tensors) is not None


def _obstacle(kernel: Kernel, *tensors: Tensor | None) -> str | None:
    with torch_private.untraced():
        return None if kernel.obstacle is None else kernel.obstacle(*tensors)


def _leaf(tensor: Tensor | None) -> Any:
    return tensor if tensor is None else tensor.clone() if tensor.is_inference() else tensor.detach()


class NormBlock(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, shift: Tensor, fused: _Fused, running: Running) -> Tensor:
        y, table = fused("forward", x, scale, shift)
        for statistic, row in ((running.mean, Statistic.MEAN), (running.var, Statistic.VARIANCE)):
            if statistic is not None:  # As ATen's norm writes: unseen by autograd.
                statistic.data.mul_(1 - running.momentum).add_(table[row], alpha=running.momentum)
        ctx.save_for_backward(x, scale, table)
        ctx.fused = fused
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        (x, scale, table), fused = ctx.saved_tensors, ctx.fused
        if fused.is_unusable(g, x):
            indices, slopes = _selection(fused.shape, x, table)
            return *plain_gradient(g * slopes, x, scale, indices, fused.shape.eps), None, None
        if torch.is_grad_enabled():
            return *NormBlockGradient.apply(g, x, scale, table, fused, requested(ctx, 0)), None, None
        return *fused("gradient", x, table, g, requested(ctx, 0))[:3], None, None


class NormBlockGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, g: Tensor, x: Tensor, scale: Tensor, table: Tensor, fused: _Fused, want_dx: bool
    ) -> Any:
        *gradients, sums = fused("gradient", x, table, g, want_dx)
        ctx.save_for_backward(g, x, scale, table, sums)
        ctx.fused = fused
        ctx.set_materialize_grads(False)
        return tuple(gradients)

    @staticmethod
    def backward(ctx: Any, v: Tensor | None, u: Tensor | None, w: Tensor | None) -> tuple[Tensor | None, ...]:
        (g, x, scale, table, sums), fused = ctx.saved_tensors, ctx.fused
        if v is None or torch.is_grad_enabled() or fused.is_unusable(g, x, v, u, w):
            indices, slopes = _selection(fused.shape, x, table)
            wanted = requested(ctx, 0), requested(ctx, 1)
            dg, dx, dscale = plain_second(g * slopes, x, scale, indices, fused.shape.eps, (v, u, w), wanted)
            return None if dg is None else dg * slopes, dx, dscale, None, None, None
        u, w = (torch.zeros_like(scale) if t is None else t for t in (u, w))
        return *fused("second", x, table, g, sums, v, u, w), None, None, None


def _selection(shape: NormShape, x: Tensor, table: Tensor) -> tuple[Tensor | None, Tensor]:
    """The pixels that the pool kept, and the rectifier's slope at each."""
    mean, gain, shift, sign = (
        along_channels(table[row], x)
        for row in (Statistic.MEAN, Statistic.GAIN, Statistic.SHIFT, Statistic.SIGN)
    )
    kept, indices = x.detach(), None
    if shape.window != (1, 1):
        indices = MaxPool(shape.window)(kept * sign)[1]
        kept = select(kept, indices)
    values = torch.addcmul(shift, kept - mean, gain)
    return indices, torch.ones_like(values).masked_fill_(values <= 0, shape.slope)
