"""Convolution as three autograd Functions that are closed under differentiation.

The three directions are views of one trilinear form (see `maml.kernels.shape`), so the derivative of
each is made of the other two. At any order, only kernels of the layer's own shape run.

`torch.func` needs a kind of Function that costs ten times as much per call, so each exists twice.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from maml import torch_private
from maml.kernels.layout import extent_of
from maml.kernels.shape import ConvShape, Direction
from maml.kernels.vendor import bias_gradient
from maml.ops.context import Layer, Pair, requested, requested_of
from maml.ops.conv.mapping import fold_mapped
from maml.torch_private import transformed


def convolve(layer: Layer, direction: Direction, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """One direction of a convolution, differentiable to any order. Only `forward` takes a bias."""
    if transformed():
        result = _transformed(layer, direction, a, b)
        return result if bias is None else result + bias.reshape(-1, *(1,) * layer.shape.rank)
    if not torch.is_grad_enabled():
        return layer.run(direction, a, b, bias)
    return _FUNCTIONS[direction].apply(a, b, bias, layer, direction)


class _Bilinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, layer: Layer, direction: Direction
    ) -> Tensor:
        ctx.layer, needs = layer, ctx.needs_input_grad
        # Each operand is needed only for the other's gradient.
        ctx.save_for_backward(a if needs[1] else None, b if needs[0] else None)
        ctx.set_materialize_grads(False)
        return layer.run(direction, a, b, bias)


_NOTHING = (None,) * 5


class Convolution(_Bilinear):
    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return _NOTHING
        if dy.is_cpu and is_all_zero(dy):
            return *_zero_gradients(ctx), None, None
        x, w = ctx.saved_tensors
        dx, dw, dbias = _gradients(ctx.layer, dy, x, w, *requested_of(ctx, 3))
        if torch.is_grad_enabled() and not dy.requires_grad and any(ctx.needs_input_grad[:2]):
            return _in_graph(dx), _in_graph(dw), _in_graph(dbias), None, None
        return dx, dw, dbias, None, None


def _gradients(
    layer: Layer, y: Tensor, x: Tensor, w: Tensor, want_dx: bool, want_dw: bool, want_dbias: bool = False
) -> tuple[Tensor | None, ...]:
    """The input gradient from `y` and `w`, the weight gradient from `x` and `y`, and the bias's."""
    if want_dx and want_dw and not transformed():
        if not torch.is_grad_enabled():
            return layer.gradients(y, x, w, want_dbias)
        dx, dw = ConvolutionGradients.apply(y, x, w, layer)
    else:
        dx = convolve(layer, "input_gradient", y, w) if want_dx else None
        dw = convolve(layer, "weight_gradient", x, y) if want_dw else None
    return dx, dw, bias_gradient(y) if want_dbias else None


class ConvolutionGradients(torch.autograd.Function):
    """The input gradient and the weight gradient in one node, which costs the host half as much."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, w: Tensor, layer: Layer) -> Any:
        ctx.layer = layer
        ctx.save_for_backward(y, x, w)
        ctx.set_materialize_grads(False)
        return layer.gradients(y, x, w)[:2]

    @staticmethod
    def backward(ctx: Any, of_x: Any, of_w: Any) -> tuple[Tensor | None, ...]:
        (y, x, w), (want_y, want_x, want_w) = ctx.saved_tensors, requested_of(ctx, 3)
        pairs = [(a, b) for a, b in ((of_x, w), (x, of_w)) if a is not None and b is not None]
        dy = _summed(ctx.layer, *pairs) if want_y and pairs else None
        wanted = want_x and of_w is not None, want_w and of_x is not None
        return dy, *_gradients(ctx.layer, y, of_x, of_w, *wanted)


def _summed(layer: Layer, first: tuple[Tensor, Tensor], second: Pair = None) -> Tensor:
    """The sum of the convolutions of one or two pairs. Without a graph to record, one call gives it."""
    if not (transformed() or torch.is_grad_enabled()):
        return layer.run("forward", *first, None, second)
    total = convolve(layer, "forward", *first)
    if second is None:
        return total
    term = convolve(layer, "forward", *second)
    return total + term if transformed() else total.add_(term)


def _zero_gradients(ctx: Any) -> list[Tensor | None]:
    """Real zeros: with None in their place, `autograd.grad` would call a tensor unused."""
    shape = ctx.layer.shape
    ctx.layer.chooser.note("convolution", "skipped the backward pass of a gradient of zeros")
    dx, dw = (
        shape.empty(size).zero_() if requested(ctx, i) else None
        for i, size in enumerate((shape.input, shape.weight))
    )
    dbias = torch.zeros(shape.output[1], dtype=shape.dtype, device="cpu") if requested(ctx, 2) else None
    return [dx, dw, dbias]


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
        dy = convolve(ctx.layer, "forward", dx, w) if requested(ctx, 0) else None
        dw = convolve(ctx.layer, "weight_gradient", dx, y) if requested(ctx, 1) else None
        return dy, dw, None, None, None


class ConvolutionWeightGradient(_Bilinear):
    @staticmethod
    def backward(ctx: Any, dw: Tensor | None) -> tuple[Tensor | None, ...]:
        if dw is None:
            return _NOTHING
        x, y = ctx.saved_tensors
        dx = convolve(ctx.layer, "input_gradient", y, dw) if requested(ctx, 0) else None
        dy = convolve(ctx.layer, "forward", x, dw) if requested(ctx, 1) else None
        return dx, dy, None, None, None


_FUNCTIONS: dict[Direction, type[_Bilinear]] = {
    "forward": Convolution,
    "input_gradient": ConvolutionInputGradient,
    "weight_gradient": ConvolutionWeightGradient,
}


def _transformed(layer: Layer, direction: Direction, a: Tensor, b: Tensor) -> Tensor:
    levels = torch_private.old_vmap_level(a), torch_private.old_vmap_level(b)
    level = max(levels)
    if not level:
        return _Transformable.apply(a, b, None, layer, direction)
    # Autograd's older `vmap` asks a Function for no rule, and would lose its graph.
    a_axis, b_axis = (0 if own == level else None for own in levels)
    a = a if a_axis is None else torch_private.unwrap_old_batched(a, level)
    b = b if b_axis is None else torch_private.unwrap_old_batched(b, level)
    return torch_private.wrap_old_batched(*_mapped(layer, direction, a, a_axis, b, b_axis), level)


def _mapped(
    layer: Layer, direction: Direction, a: Tensor, a_axis: int | None, b: Tensor, b_axis: int | None
) -> tuple[Tensor, int]:
    def run(shape: ConvShape, direction: Direction, a: Tensor, b: Tensor) -> Tensor:
        return convolve(layer.chooser.layer(shape), direction, a, b)

    return fold_mapped(run, layer.shape, direction, (a, b), (a_axis, b_axis))


class _Transformable(torch.autograd.Function):
    """Any direction under `torch.func` or in forward mode. The bias is always None here."""

    @staticmethod
    def forward(a: Tensor, b: Tensor, bias: None, layer: Layer, direction: Direction) -> Tensor:
        return layer.run(direction, a, b)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        a, b, _, ctx.layer, ctx.direction = inputs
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
                convolve(ctx.layer, ctx.direction, first, second)
                for first, second in ((da, b), (a, db))
                if first is not None and second is not None
            ]
            return sum(terms[1:], terms[0])

    @staticmethod
    def vmap(
        info: Any, axes: Any, a: Tensor, b: Tensor, bias: None, layer: Layer, direction: Direction
    ) -> tuple[Tensor, int]:
        return _mapped(layer, direction, a, axes[0], b, axes[1])


_GLANCE = 1024
# Below this many elements, looking costs as much as the kernels.
_SMALLEST = 2048


def is_all_zero(gradient: Tensor) -> bool:
    """Whether a backward pass can be skipped. A ReLU's second derivative sends zeros through a network.

    It reads values only on a CPU, where that stalls nothing. See `maml.gan.flat_slopes` for a GPU.
    """
    if not gradient.is_cpu or gradient.numel() < _SMALLEST or torch.is_grad_enabled():
        return False
    if type(gradient) is not Tensor or transformed() or torch_private.fx_tracing():
        return False
    looks = (lambda: _glance(gradient).any(), gradient.amax, gradient.amin)
    return all(torch_private.guard_value(look(), False) for look in looks)


def _glance(tensor: Tensor) -> Tensor:
    """Elements spread over the tensor's memory, which nearly always settle the question."""
    extent = extent_of(tensor)
    step = extent // _GLANCE | 1  # Odd, so that it meets every channel.
    return tensor.as_strided(((extent - 1) // step + 1,), (step,))
