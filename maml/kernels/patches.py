"""The native kernel for any shape: patches of the input times a matrix, one product per group.

Axes in comments: N samples, G groups, C and O channels in and out per group, P pixels, K kernel taps.
"""

from functools import lru_cache
from itertools import product
from math import prod
from types import EllipsisType

import torch
import torch.nn.functional as F
from torch import Tensor

from maml.kernels.pieces import Index, in_pieces
from maml.kernels.shape import ConvShape, Direction, untransposed

# The most that a native kernel holds besides its operands and result (or one patch, if that is more).
SCRATCH_BYTES = 32 * 2**20
# A GPU has no cache to stay in, and each tile costs launches. So it may use this share of its memory.
_SHARE_OF_A_GPU = 64


def convolve(shape: ConvShape, direction: Direction, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    shape, direction, a, b = untransposed(shape, direction, a, b)
    live, taps = without_dead_taps(shape)
    b = b if live == shape or direction == "weight_gradient" else b[taps]
    result = in_pieces(convolve_piece, positions_that_fit(live), live, direction, a, b, bias)
    if live == shape or direction != "weight_gradient":
        return result
    whole = shape.empty(shape.weight).zero_()
    whole[taps] = result
    return whole


@lru_cache(maxsize=4096)
def without_dead_taps(shape: ConvShape) -> tuple[ConvShape, Index]:
    """Leave out taps that only ever meet padding, as eight of nine do on a 1x1 image. Not for transposed."""
    taps, padding = [], []
    axes = zip(shape.input[2:], shape.output[2:], shape.kernel, shape.padding, strict=True)
    for (size, out, kernel, before), stride, dilation in zip(axes, shape.stride, shape.dilation, strict=True):
        last = min(kernel - 1, (size - 1 + before) // dilation)
        first = min(last, max(0, before - (out - 1) * stride) // dilation)
        taps.append(slice(first, last + 1))
        padding.append(before - first * dilation)
    weight = (*shape.weight[:2], *(span.stop - span.start for span in taps))
    live = shape if weight == shape.weight else shape._replace(weight=weight, padding=tuple(padding))
    return live, (slice(None), slice(None), *taps)


def positions_that_fit(shape: ConvShape) -> int:
    # Per position: a patch, a padded copy of the input under it, and two copies of the output.
    channels_in, channels_out = shape.weight[1] * shape.groups, shape.weight[0]
    window = prod(max(pair) for pair in zip(shape.reach, shape.stride, strict=True))
    elements = channels_in * (prod(shape.kernel) + window) + 2 * channels_out
    return max(1, _scratch_bytes(shape.device) // (elements * shape.dtype.itemsize))


def _scratch_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return SCRATCH_BYTES
    return max(SCRATCH_BYTES, int(torch.cuda.get_device_properties(device).total_memory) // _SHARE_OF_A_GPU)


def matrix_products(a: Tensor, b: Tensor) -> Tensor:
    """`torch.bmm`. On a GPU PyTorch 2.14 hands outer products to Triton, which needs a C compiler."""
    return (a * b).contiguous() if a.shape[2] == 1 and not a.is_cpu else torch.bmm(a, b)


def convolve_piece(shape: ConvShape, direction: Direction, a: Tensor, b: Tensor) -> Tensor:
    if direction == "forward":
        patches, filters = _patches(shape, a), _filters(shape, b)
        result = shape.empty(shape.output)
        target = _by_group(shape, result)
        target.copy_(_times(shape, patches, filters.mT).view(target.shape))
        return result
    if direction == "input_gradient":
        return _overlap_add(shape, _times(shape, _rows(shape, a), _filters(shape, b)))
    filters = matrix_products(_rows(shape, b).mT, _patches(shape, a))
    if shape.channels_last:
        return filters.view(shape.weight[0], *shape.kernel, shape.weight[1]).movedim(-1, 1)
    return filters.view(shape.weight)


def _times(shape: ConvShape, rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows @ matrix`, with pixels innermost in memory unless the layout is channels-last."""
    return matrix_products(rows, matrix) if shape.channels_last else matrix_products(matrix.mT, rows.mT).mT


def _by_group(shape: ConvShape, activation: Tensor) -> Tensor:
    """A (G, N, *P, C) view."""
    return activation.unflatten(1, (shape.groups, -1)).movedim((1, 2), (0, -1))


def _as_matrix(shape: ConvShape, blocks: Tensor) -> Tensor:
    """(G, N, *P, ...) to (G, N*P, rest), copying along whichever axis is innermost in memory."""
    split = 2 + shape.rank
    count = prod(blocks.shape[1:split])
    if shape.channels_last:
        return blocks.reshape(shape.groups, count, -1)
    return blocks.permute(0, *range(split, blocks.ndim), *range(1, split)).reshape(shape.groups, -1, count).mT


def _rows(shape: ConvShape, y: Tensor) -> Tensor:
    return _as_matrix(shape, _by_group(shape, y))


def _filters(shape: ConvShape, w: Tensor) -> Tensor:
    """(G, O, K*C) if channels-last, else (G, O, C*K)."""
    ordered = w.movedim(1, -1) if shape.channels_last else w
    return ordered.reshape(shape.groups, shape.weight[0] // shape.groups, -1)


def _windows(shape: ConvShape, x: Tensor) -> Tensor:
    """A (G, N, *P, C, *K) view of overlapping windows."""
    windows = _by_group(shape, x)
    for axis, (reach, stride, dilation) in enumerate(
        zip(shape.reach, shape.stride, shape.dilation, strict=True)
    ):
        windows = windows.unfold(2 + axis, reach, stride)[..., ::dilation]
    return windows


def _patches(shape: ConvShape, x: Tensor) -> Tensor:
    windows = _windows(shape, x)
    return _as_matrix(shape, windows.movedim(2 + shape.rank, -1) if shape.channels_last else windows)


def _overlap_add(shape: ConvShape, patches: Tensor) -> Tensor:
    """The adjoint of `_patches`."""
    size = (shape.groups, shape.output[0], *shape.output[2:])
    if shape.channels_last:
        patches = patches.view(*size, *shape.kernel, shape.weight[1]).movedim(-1, 2 + shape.rank)
    else:
        patches = patches.view(*size, shape.weight[1], *shape.kernel)
    if shape.rank == 2 and not patches.is_cpu:  # Two launches, whatever the number of taps.
        columns = patches.permute(1, 0, 4, 5, 6, 2, 3).reshape(shape.input[0], -1, prod(shape.output[2:]))
        return F.fold(columns, shape.input[2:], shape.kernel, shape.dilation, 0, shape.stride)
    # One tap at a time, because the windows overlap.
    result = shape.empty(shape.input).zero_()
    windows = _windows(shape, result)
    for tap in product(*map(range, shape.kernel)):
        at: tuple[EllipsisType | int, ...] = (..., *tap)
        windows[at].add_(patches[at])
    return result
