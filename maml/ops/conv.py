"""Convolution as three autograd Functions that are closed under differentiation.

The three directions are views of one trilinear form (see `maml.kernels.shape`), so the derivative of
each is made of the other two. At any order, only kernels of the layer's own shape run.
"""

from typing import Any

import torch
from torch import Tensor

from maml.kernels.shape import ConvShape, Direction
from maml.ops.autocast import autocast_enabled
from maml.ops.chooser import Chooser
from maml.ops.requested import requested


def convolve(
    chooser: Chooser, shape: ConvShape, direction: Direction, a: Tensor, b: Tensor, bias: Tensor | None = None
) -> Tensor:
    """One direction of a convolution, differentiable to any order. Only `forward` takes a bias."""
    if not torch.is_grad_enabled():
        return _run(a, b, bias, (chooser, shape, direction))
    return _FUNCTIONS[direction].apply(a, b, bias, (chooser, shape, direction))


Call = tuple[Chooser, ConvShape, Direction]


def _run(a: Tensor, b: Tensor, bias: Tensor | None, call: Call) -> Tensor:
    chooser, shape, direction = call
    if autocast_enabled(shape.device):
        # The operands were cast on the way in; a kernel must not be cast again.
        with torch.autocast(shape.device.type, enabled=False):
            return chooser.convolve(shape, direction, a, b, bias)
    return chooser.convolve(shape, direction, a, b, bias)


class _Bilinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, call: Call) -> Tensor:
        ctx.chooser, ctx.shape, _ = call
        # Each operand is needed only for the other's gradient.
        ctx.save_for_backward(a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None)
        return _run(a, b, bias, call)


class Convolution(_Bilinear):
    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, w = ctx.saved_tensors
        dx = convolve(ctx.chooser, ctx.shape, "input_gradient", dy, w) if requested(ctx, 0) else None
        dw = convolve(ctx.chooser, ctx.shape, "weight_gradient", x, dy) if requested(ctx, 1) else None
        dbias = dy.sum((0, *range(2, dy.ndim))) if requested(ctx, 2) else None
        if not dy.requires_grad and torch.is_grad_enabled() and any(ctx.needs_input_grad[:2]):
            return _in_graph(dx), _in_graph(dw), _in_graph(dbias), None
        return dx, dw, dbias, None


def _in_graph(gradient: Tensor | None) -> Tensor | None:
    """Stock PyTorch lets users differentiate even a constant gradient again."""
    if gradient is None or gradient.requires_grad:
        return gradient
    return gradient.requires_grad_().clone()


class ConvolutionInputGradient(_Bilinear):
    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> tuple[Tensor | None, ...]:
        y, w = ctx.saved_tensors
        dy = convolve(ctx.chooser, ctx.shape, "forward", dx, w) if requested(ctx, 0) else None
        dw = convolve(ctx.chooser, ctx.shape, "weight_gradient", dx, y) if requested(ctx, 1) else None
        return dy, dw, None, None


class ConvolutionWeightGradient(_Bilinear):
    @staticmethod
    def backward(ctx: Any, dw: Tensor) -> tuple[Tensor | None, ...]:
        x, y = ctx.saved_tensors
        dx = convolve(ctx.chooser, ctx.shape, "input_gradient", y, dw) if requested(ctx, 0) else None
        dy = convolve(ctx.chooser, ctx.shape, "forward", x, dw) if requested(ctx, 1) else None
        return dx, dy, None, None


_FUNCTIONS: dict[Direction, type[_Bilinear]] = {
    "forward": Convolution,
    "input_gradient": ConvolutionInputGradient,
    "weight_gradient": ConvolutionWeightGradient,
}
