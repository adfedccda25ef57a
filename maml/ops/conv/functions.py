"""Convolution as three autograd Functions that are closed under differentiation.

The three directions are views of one trilinear form (see `maml.kernels.shape`), so the derivative of
each is made of the other two. At any order, only kernels of the layer's own shape run.

`torch.func` needs a kind of Function that costs ten times as much per call, so each exists twice.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from maml import torch_private
from maml.kernels.layout import extent_of
from maml.kernels.shape import ConvShape, Direction
from maml.ops.context import Chooser, Pair, autocast_enabled, requested, requested_of
from maml.ops.conv.mapping import fold_mapped


def convolve(
    chooser: Chooser, shape: ConvShape, direction: Direction, a: Tensor, b: Tensor, bias: Tensor | None = None
) -> Tensor:
    """One direction of a convolution, differentiable to any order. Only `forward` takes a bias."""
    call = _Call(chooser, shape, direction)
    if torch_private.transformed():
        result = _transformed(call, a, b)
        return result if bias is None else result + bias.reshape(-1, *(1,) * shape.rank)
    if not torch.is_grad_enabled():
        return _run(a, b, bias, call)
    return _FUNCTIONS[direction].apply(a, b, bias, call)


@dataclass(slots=True)
class _Call:
    """What a convolution takes besides tensors. It is no tuple, which `torch.func` would take apart."""

    chooser: Chooser
    shape: ConvShape
    direction: Direction


def _run(a: Tensor, b: Tensor, bias: Tensor | None, call: _Call, pair: Pair = None) -> Tensor:
    if autocast_enabled(call.shape.device):
        # The operands were cast on the way in; a kernel must not be cast again.
        with torch.autocast(call.shape.device.type, enabled=False):
            return call.chooser.convolve(call.shape, call.direction, a, b, bias, pair)
    return call.chooser.convolve(call.shape, call.direction, a, b, bias, pair)


class _Bilinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, call: _Call) -> Tensor:
        ctx.chooser, ctx.shape = call.chooser, call.shape
        needs = ctx.needs_input_grad
        # Each operand is needed only for the other's gradient.
        ctx.save_for_backward(a if needs[1] else None, b if needs[0] else None)
        ctx.set_materialize_grads(False)
        return _run(a, b, bias, call)


_NOTHING = (None,) * 4


class Convolution(_Bilinear):
    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return _NOTHING
        if is_all_zero(dy):
            return *_zero_gradients(ctx), None
        wanted = requested_of(ctx, 3)
        dx, dw = _gradients(ctx, dy, *ctx.saved_tensors, *wanted[:2])
        dbias = dy.sum((0, *range(2, dy.ndim))) if wanted[2] else None
        if torch.is_grad_enabled() and not dy.requires_grad and any(ctx.needs_input_grad[:2]):
            return _in_graph(dx), _in_graph(dw), _in_graph(dbias), None
        return dx, dw, dbias, None


def _gradients(
    ctx: Any, y: Tensor, x: Tensor, w: Tensor, want_dx: bool, want_dw: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The input gradient from `y` and `w`, and the weight gradient from `x` and `y`."""
    chooser, shape = ctx.chooser, ctx.shape
    if want_dx and want_dw and not torch_private.transformed() and not autocast_enabled(shape.device):
        if torch.is_grad_enabled():
            return ConvolutionGradients.apply(y, x, w, chooser, shape)  # type: ignore[no-any-return]
        return chooser.gradients(shape, y, x, w)  # type: ignore[no-any-return]
    dx = convolve(chooser, shape, "input_gradient", y, w) if want_dx else None
    return dx, convolve(chooser, shape, "weight_gradient", x, y) if want_dw else None


class ConvolutionGradients(torch.autograd.Function):
    """The input gradient and the weight gradient in one node, which costs the host half as much."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, w: Tensor, chooser: Chooser, shape: ConvShape) -> Any:
        ctx.chooser, ctx.shape = chooser, shape
        ctx.save_for_backward(y, x, w)
        ctx.set_materialize_grads(False)
        return chooser.gradients(shape, y, x, w)

    @staticmethod
    def backward(ctx: Any, of_x: Any, of_w: Any) -> tuple[Tensor | None, ...]:
        (y, x, w), (want_y, want_x, want_w) = ctx.saved_tensors, requested_of(ctx, 3)
        pairs = [(a, b) for a, b in ((of_x, w), (x, of_w)) if a is not None and b is not None]
        dy = _summed(_Call(ctx.chooser, ctx.shape, "forward"), *pairs) if want_y and pairs else None
        wanted = want_x and of_w is not None, want_w and of_x is not None
        return dy, *_gradients(ctx, y, of_x, of_w, *wanted), None, None


def _summed(call: _Call, first: tuple[Tensor, Tensor], second: Pair = None) -> Tensor:
    """The sum of the convolutions of one or two pairs. Without a graph to record, one call gives it."""
    transformed = torch_private.transformed()
    if not (transformed or torch.is_grad_enabled()):
        return _run(*first, None, call, second)
    total = convolve(call.chooser, call.shape, call.direction, *first)
    if second is None:
        return total
    term = convolve(call.chooser, call.shape, call.direction, *second)
    return total + term if transformed else total.add_(term)


def _zero_gradients(ctx: Any) -> list[Tensor | None]:
    """Real zeros: with None in their place, `autograd.grad` would call a tensor unused."""
    shape = ctx.shape
    ctx.chooser.note("convolution", "skipped the backward pass of a gradient of zeros")
    dx, dw = (
        shape.empty(size).zero_() if requested(ctx, i) else None
        for i, size in enumerate((shape.input, shape.weight))
    )
    return [
        dx,
        dw,
        torch.zeros(shape.output[1], dtype=shape.dtype, device="cpu") if requested(ctx, 2) else None,
    ]


def _in_graph(gradient: Tensor | None) -> Tensor | None:
    """Stock PyTorch lets users differentiate even a constant gradient again."""
    if gradient is None or gradient.requires_grad or torch_private.transforms_active():
        return gradient
    return gradient.requires_grad_().clone()


class ConvolutionInputGradient(_Bilinear):
    @staticmethod
    def backward(ctx: Any, dx: Tensor | None) -> tuple[Tensor | None, ...]:
        if dx is None:
            return _NOTHING
        y, w = ctx.saved_tensors
        dy = convolve(ctx.chooser, ctx.shape, "forward", dx, w) if requested(ctx, 0) else None
        dw = convolve(ctx.chooser, ctx.shape, "weight_gradient", dx, y) if requested(ctx, 1) else None
        return dy, dw, None, None


class ConvolutionWeightGradient(_Bilinear):
    @staticmethod
    def backward(ctx: Any, dw: Tensor | None) -> tuple[Tensor | None, ...]:
        if dw is None:
            return _NOTHING
        x, y = ctx.saved_tensors
        dx = convolve(ctx.chooser, ctx.shape, "input_gradient", y, dw) if requested(ctx, 0) else None
        dy = convolve(ctx.chooser, ctx.shape, "forward", x, dw) if requested(ctx, 1) else None
        return dx, dy, None, None


_FUNCTIONS: dict[Direction, type[_Bilinear]] = {
    "forward": Convolution,
    "input_gradient": ConvolutionInputGradient,
    "weight_gradient": ConvolutionWeightGradient,
}


def _transformed(call: _Call, a: Tensor, b: Tensor) -> Tensor:
    levels = torch_private.old_vmap_level(a), torch_private.old_vmap_level(b)
    level = max(levels)
    if not level:
        return _Transformable.apply(a, b, None, call)
    # Autograd's older `vmap` asks a Function for no rule, and would lose its graph.
    a_axis, b_axis = (0 if own == level else None for own in levels)
    a = a if a_axis is None else torch_private.unwrap_old_batched(a, level)
    b = b if b_axis is None else torch_private.unwrap_old_batched(b, level)
    return torch_private.wrap_old_batched(*_mapped(call, a, a_axis, b, b_axis), level)


def _mapped(call: _Call, a: Tensor, a_axis: int | None, b: Tensor, b_axis: int | None) -> tuple[Tensor, int]:
    return fold_mapped(partial(convolve, call.chooser), call.shape, call.direction, (a, b), (a_axis, b_axis))


class _Transformable(torch.autograd.Function):
    """Any direction under `torch.func` or in forward mode. The bias is always None here."""

    @staticmethod
    def forward(a: Tensor, b: Tensor, bias: None, call: _Call) -> Tensor:
        return _run(a, b, None, call)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        a, b, _, call = inputs
        ctx.chooser, ctx.shape, ctx.direction = call.chooser, call.shape, call.direction
        ctx.save_for_backward(a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None)
        ctx.save_for_forward(a, b)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        return _FUNCTIONS[ctx.direction].backward(ctx, gradient)

    @staticmethod
    def jvp(ctx: Any, da: Tensor | None, db: Tensor | None, *_: None) -> Tensor:
        # PyTorch turns tangents off in here, also those of an enclosing `jvp`, which would lose a term.
        with torch_private.forward_mode_on():
            a, b = (unpack_dual(operand).primal for operand in ctx.saved_tensors)
            terms = [
                convolve(ctx.chooser, ctx.shape, ctx.direction, first, second)
                for first, second in ((da, b), (a, db))
                if first is not None and second is not None
            ]
            return sum(terms[1:], terms[0])

    @staticmethod
    def vmap(info: Any, axes: Any, a: Tensor, b: Tensor, bias: None, call: _Call) -> tuple[Tensor, int]:
        return _mapped(call, a, axes[0], b, axes[1])


_GLANCE = 1024
# Below this many elements, looking costs as much as the kernels.
_SMALLEST = 2048


def is_all_zero(gradient: Tensor) -> bool:
    """Whether a backward pass can be skipped. A ReLU's second derivative sends zeros through a network.

    It reads values only on a CPU, where that stalls nothing. See `maml.gan.flat_slopes` for a GPU.
    """
    if not gradient.is_cpu or gradient.numel() < _SMALLEST or torch.is_grad_enabled():
        return False
    if type(gradient) is not Tensor or torch_private.transformed() or torch_private.fx_tracing():
        return False
    looks = (lambda: _glance(gradient).any(), gradient.amax, gradient.amin)
    return all(torch_private.guard_value(look(), False) for look in looks)


def _glance(tensor: Tensor) -> Tensor:
    """Elements spread over the tensor's memory, which nearly always settle the question."""
    extent = extent_of(tensor)
    step = extent // _GLANCE | 1  # Odd, so that it meets every channel.
    return tensor.as_strided(((extent - 1) // step + 1,), (step,))
