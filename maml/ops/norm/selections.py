"""Rectifiers and max-pooling as fixed selections of elements, whose second derivative is zero.

For a rectifier, stock PyTorch fills a tensor with those zeros and adds it to the input's gradient. Leaving
them out could make `autograd.grad` call a tensor unused, so this serves only where the library is the caller.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from maml.kernels.layout import dense_like, lies_channels_last
from maml.torch_private import is_eager

# Up to this size, a GPU fills and adds those zeros sooner than the host runs a Python Function three times.
_FEW_ELEMENTS = 2**22
_relu_backward = torch.ops.aten.threshold_backward.default
_leaky_backward = torch.ops.aten.leaky_relu_backward.default


def rectify(x: Tensor, slope: float, *, overwrite: bool) -> Tensor:
    """With `overwrite`, `x` must be a fresh result that nothing else will read. `slope` is 0 or more."""
    if x.is_cuda and x.numel() <= _FEW_ELEMENTS and is_eager():
        return _rectified(x, slope, overwrite)
    return Rectifier.apply(x, slope, overwrite)


def _rectified(x: Tensor, slope: float, overwrite: bool) -> Tensor:
    if slope:
        return torch.nn.functional.leaky_relu(x, slope, overwrite)
    return x.relu_() if overwrite else x.relu()


class Rectifier(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slope: float, overwrite: bool) -> Tensor:
        y = _rectified(x, slope, overwrite)
        if overwrite:
            ctx.mark_dirty(x)
        # What stock PyTorch saves, so that the same in-place writes stay allowed.
        ctx.save_for_backward(x if slope else y)
        ctx.slope = slope
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None, None]:
        signs = ctx.saved_tensors[0].detach()
        dx = _leaky_backward(g, signs, ctx.slope, False) if ctx.slope else _relu_backward(g, signs, 0)
        return dx, None, None


class MaxPool(NamedTuple):
    """The arguments of `max_pool2d`."""

    kernel_size: Any
    stride: Any = None
    padding: Any = 0
    dilation: Any = 1
    ceil_mode: bool = False

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The largest value in each window, and its index among the image's pixels."""
        return torch.nn.functional.max_pool2d(x, *self, return_indices=True)  # type: ignore[no-any-return]

    def tiling(self) -> tuple[int, int] | None:
        """The size of the windows, if they are whole and lie side by side."""
        window, stride, padding, dilation = map(_pair, (self[0], self[1] or self[0], self[2], self[3]))
        plain = (stride, padding, dilation, self.ceil_mode) == (window, (0, 0), (1, 1), False)
        return window if plain and len(window) == 2 and all(type(n) is int for n in window) else None


def _pair(value: Any) -> Any:
    return tuple(value) if isinstance(value, tuple | list) else (value, value)


def select(x: Tensor, indices: Tensor) -> Tensor:
    """The elements of `x` that pooling chose."""
    if not lies_channels_last(x):
        return _by_channel(x).gather(2, _by_channel(indices)).view(indices.shape)
    chosen = _by_pixel(x).gather(1, _by_pixel(indices))
    return chosen.view(x.shape[0], *indices.shape[2:], -1).movedim(-1, 1)


def add_selected(total: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    """The adjoint of `select`, added to `total`, which may be overwritten."""
    # In any other layout the reshapes below would be copies.
    total = dense_like(total, total)
    if lies_channels_last(total):
        _by_pixel(total).scatter_add_(1, _by_pixel(indices), _by_pixel(values))
    else:
        _by_channel(total).scatter_add_(2, _by_channel(indices), _by_channel(values))
    return total


def unselect(values: Tensor, indices: Tensor, like: Tensor) -> Tensor:
    """The adjoint of `select`, from operators that autograd and `torch.func` can follow."""
    zeros = _by_channel(torch.zeros_like(like, dtype=values.dtype))
    return zeros.scatter_add(2, _by_channel(indices), _by_channel(values)).view(like.shape)


def _by_channel(tensor: Tensor) -> Tensor:
    # The older `vmap`, behind `is_grads_batched`, has no rule for `flatten`.
    return tensor.reshape(*tensor.shape[:2], -1)


def _by_pixel(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).reshape(tensor.shape[0], -1, tensor.shape[1])
