"""A native CPU kernel for small channels-last images: gather patches row by row, then one batched product.

In channels-last memory a pixel's channels are one dense row, so cutting patches and adding them back
are both sums over bags of rows, for which `embedding_bag` has a vectorised kernel. Unlike oneDNN, a
matrix product reads the filters as they lie, and with a filter per task those outweigh the images.

Axes: N samples, P pixels, G groups, K kernel taps, C and O channels in and out per group.
"""

from functools import lru_cache
from math import prod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from maml.kernels import patches
from maml.kernels.pieces import count_positions
from maml.kernels.shape import ConvShape, Direction, untransposed

# Shorter rows cost more to look up than to copy.
_SHORTEST_ROW = 16


def suits(shape: ConvShape) -> bool:
    scratch = count_positions(shape) * shape.groups * prod(shape.weight[1:]) * shape.dtype.itemsize
    return (
        shape.channels_last
        and shape.device.type == "cpu"
        and shape.dtype in (torch.float32, torch.float64)
        and shape.weight[1] >= _SHORTEST_ROW
        and scratch <= patches.SCRATCH_BYTES
    )


def convolve(shape: ConvShape, direction: Direction, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    if type(a) is not Tensor:  # Tables made for a fake tensor must not stay in the cache.
        return patches.convolve(shape, direction, a, b, bias)
    shape, direction, a, b = untransposed(shape, direction, a, b)
    groups, outs = shape.groups, shape.weight[0] // shape.groups
    if direction == "weight_gradient":
        rows = torch.bmm(_by_group(shape, b).mT, _patches(shape, a))
    else:
        filters = b.movedim(1, -1).reshape(groups, outs, -1)
        if direction == "forward":
            rows = torch.bmm(_patches(shape, a), filters.mT).transpose(0, 1).contiguous()
        else:
            spread = torch.bmm(_by_group(shape, a), filters)
            rows = _sum_bags(spread.view(-1, shape.weight[1]), _tables(shape).back)
    size = shape.result_size(direction)
    # Autograd forbids in-place writes to a view made out of its sight.
    result = rows.view(size[0], *size[2:], size[1]).movedim(-1, 1).detach()
    return result if bias is None else result.add_(bias.reshape(-1, *(1,) * shape.rank))


def _by_group(shape: ConvShape, y: Tensor) -> Tensor:
    """(G, N*P, O)."""
    return y.movedim(1, -1).reshape(-1, shape.groups, shape.weight[0] // shape.groups).transpose(0, 1)


def _patches(shape: ConvShape, x: Tensor) -> Tensor:
    """(G, N*P, K*C)."""
    rows = x.movedim(1, -1).contiguous().view(-1, shape.weight[1])
    return _sum_bags(rows, _tables(shape).cut).view(shape.groups, -1, prod(shape.weight[1:]))


class _Bags(NamedTuple):
    members: Tensor
    bounds: Tensor


class _Tables(NamedTuple):
    # For each row of the patches, the row of the input that it copies. In the padding, none.
    cut: _Bags
    # For each row of the input, the rows of the patches that copy it.
    back: _Bags


def _sum_bags(rows: Tensor, bags: _Bags) -> Tensor:
    return F.embedding_bag(bags.members, rows.detach(), bags.bounds, mode="sum", include_last_offset=True)


@lru_cache(maxsize=64)
def _tables(shape: ConvShape) -> _Tables:
    samples, _, *pixels = shape.input
    count = samples * prod(pixels) * shape.groups
    source = torch.arange(count, device="cpu").view(samples, *pixels, shape.groups).movedim(-1, 0)
    source = F.pad(source, [side for width in reversed(shape.padding) for side in (width, width)], value=-1)
    for axis, (reach, stride, step) in enumerate(zip(shape.reach, shape.stride, shape.dilation, strict=True)):
        source = source.unfold(2 + axis, reach, stride)[..., ::step]
        # A transposed convolution's output padding may leave room for windows that it does not have.
        source = source.narrow(2 + axis, 0, shape.output[2 + axis])
    inside = source.flatten() >= 0
    members = source.flatten()[inside]
    readers = inside.nonzero().flatten()[members.argsort(stable=True)]
    return _Tables(_bags(members, inside), _bags(readers, members.bincount(minlength=count)))


def _bags(members: Tensor, sizes: Tensor) -> _Bags:
    return _Bags(members.int(), F.pad(sizes.cumsum(0), (1, 0)).int())
