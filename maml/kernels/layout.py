"""The boundary between tensors of any strides and the kernels that assume the usual ones.

PyTorch calls a tensor contiguous whatever the strides of its axes of size one, and folding tasks, `x[None]`
and `expand` all leave odd ones there. Its convolution and batch norm kernels then read those strides, or
guess the layout from them, and give wrong numbers. So every operand of such a kernel passes `dense`.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from maml.kernels.shape import is_channels_last

# Whose kernels' layouts and conventions are known here. Any other device gets no shortcut.
KNOWN_DEVICES = ("cpu", "cuda")


def dense(tensor: Tensor, channels_last: bool = False) -> Tensor:
    """`tensor` with exactly the strides of a fresh one: itself, a view or a copy. It is differentiable."""
    size = tensor.shape
    try:
        usual = dense_strides(size, channels_last)
    except TypeError:  # A symbolic size is no key for the cache.
        usual = dense_strides.__wrapped__(size, channels_last)
    if tensor.stride() == usual or 0 in size:
        return tensor
    ordered = tensor.movedim(1, -1) if channels_last else tensor
    if tensor.numel() == 1:  # A view would keep its stride.
        ordered = ordered.clone(memory_format=torch.contiguous_format)
    else:
        ordered = ordered.contiguous().view(-1).view(ordered.shape)
    return ordered.movedim(-1, 1) if channels_last else ordered


def dense_result(result: Tensor, channels_last: bool) -> Tensor:
    """`dense`, for what a kernel returns. A recorded call is replayed with whichever kernel is then chosen.

    So all must give the very same strides. Autograd forbids in-place writes to a view made out of its
    sight, so this makes none.
    """
    usual = dense(result, channels_last)
    return result if usual is result else usual.detach()


def dense_like(tensor: Tensor, other: Tensor) -> Tensor:
    """`dense`, in the layout that the elements of `other` lie in, or lie nearest to."""
    return dense(tensor, lies_channels_last(other))


def lies_channels_last(tensor: Tensor) -> bool:
    """Whether channels are innermost in memory. If both layouts fit, as with one channel, they are not."""
    if tensor.ndim not in (4, 5) or tensor.is_contiguous():
        return False
    return is_channels_last(tensor.shape, tensor.stride()) or tensor.movedim(1, -1).is_contiguous()


@lru_cache(maxsize=4096)
def dense_strides(size: Sequence[int], channels_last: bool = False) -> tuple[int, ...]:
    """The strides of a fresh tensor."""
    axes, extent, strides = range(len(size) - 1, -1, -1), 1, [0] * len(size)
    for axis in (1, *axes[:-2], 0) if channels_last else axes:
        strides[axis], extent = extent, extent * size[axis]
    return tuple(strides)


def extent_of(tensor: Tensor) -> int:
    """The number of elements in memory from a non-empty tensor's first to its last, both included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
