"""Max-pooling as a fixed selection of elements: linear, and so its own derivative at every order."""

from collections.abc import Callable

import torch
from torch import Tensor

from maml.kernels.shape import is_channels_last

# Gives the largest value in each window of a batch of images, and its index among the image's pixels.
MaxPool = Callable[[Tensor], tuple[Tensor, Tensor]]


def select(x: Tensor, indices: Tensor) -> Tensor:
    """The elements of `x` that pooling chose."""
    if not is_channels_last(x.shape, x.stride()):
        return x.flatten(2).gather(2, indices.flatten(2)).view(indices.shape)
    chosen = _by_pixel(x).gather(1, _by_pixel(indices))
    return chosen.unflatten(1, indices.shape[2:]).movedim(-1, 1)


def add_selected(total: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    """The adjoint of `select`, added in place to `total`, which is dense."""
    if is_channels_last(total.shape, total.stride()):
        _by_pixel(total).scatter_add_(1, _by_pixel(indices), _by_pixel(values))
    else:
        total.flatten(2).scatter_add_(2, indices.flatten(2), values.flatten(2))
    return total


def unselect(values: Tensor, indices: Tensor, like: Tensor) -> Tensor:
    """The adjoint of `select`, from operators that autograd and `torch.func` can follow."""
    zeros = torch.zeros_like(like, dtype=values.dtype).flatten(2)
    return zeros.scatter_add(2, indices.flatten(2), values.flatten(2)).view(like.shape)


def _by_pixel(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).flatten(1, -2)
