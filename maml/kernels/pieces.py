"""Run one convolution as several smaller ones, cut by batch and then by spatial tile."""

from collections.abc import Callable, Iterator
from itertools import product
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from maml.kernels.layout import dense
from maml.kernels.shape import ConvShape, Direction, Size, untransposed

# Computes one piece: an ordinary convolution with no padding, no remainder and no bias.
PieceKernel = Callable[[ConvShape, Direction, Tensor, Tensor], Tensor]
Index = tuple[slice, ...]


def in_pieces(
    kernel: PieceKernel,
    positions: int,
    shape: ConvShape,
    direction: Direction,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
) -> Tensor:
    """Apply `kernel` to at most `positions` kernel positions (samples times pixels) at a time."""
    shape, direction, a, b = untransposed(shape, direction, a, b)
    tiles = list(_tiles(shape.output, positions))
    result: Tensor | None = None
    for tile in tiles:
        piece, region, margins = _cut(shape, tile)
        if direction == "forward":
            part = kernel(piece, direction, _window(a, region, margins, piece), b)
            if len(tiles) == 1:
                result = part
            else:
                result = shape.empty(shape.output) if result is None else result
                result[tile] = part
        elif direction == "input_gradient":
            part = kernel(piece, direction, a[tile], b)
            part = part[:, :, *map(_inside, margins, piece.input[2:])]
            if len(tiles) == 1 and part.shape == shape.input:
                result = part
            else:
                result = shape.empty(shape.input).zero_() if result is None else result
                result[region].add_(part)
        else:
            part = kernel(piece, direction, _window(a, region, margins, piece), b[tile])
            # Many half-precision partial sums would round the small ones away.
            wide = torch.promote_types(part.dtype, torch.float32) if len(tiles) > 1 else part.dtype
            result = part.to(wide) if result is None else result.add_(part)
    assert result is not None
    # Autograd forbids in-place writes to a view made out of its sight, and a piece may be one.
    result = dense(result.to(shape.dtype), shape.channels_last).detach()
    return result if bias is None else result.add_(bias.reshape(-1, *(1,) * shape.rank))


def count_positions(shape: ConvShape) -> int:
    """How many times the kernel is applied: samples times pixels."""
    size = shape.input if shape.transposed else shape.output
    return size[0] * prod(size[2:])


def _tiles(output: Size, positions: int) -> Iterator[Index]:
    """Blocks of the output that keep the innermost axes whole, and so stay dense in memory."""
    extents = (output[0], *output[2:])
    cuts = []
    for axis, extent in enumerate(extents):
        step = max(1, positions // prod(extents[axis + 1 :]))
        cuts.append([slice(start, min(start + step, extent)) for start in range(0, extent, step)])
    for samples, *pixels in product(*cuts):
        yield (samples, slice(None), *pixels)


def _cut(shape: ConvShape, tile: Index) -> tuple[ConvShape, Index, list[tuple[int, int]]]:
    """A tile's own shape, the part of the input that it reads, and the zeros around that part."""
    region, margins, sizes = [], [], []
    axes = zip(tile[2:], shape.input[2:], shape.stride, shape.padding, shape.reach, strict=True)
    for span, size, stride, padding, reach in axes:
        start, stop = span.start * stride - padding, (span.stop - 1) * stride - padding + reach
        inner_start, inner_stop = min(max(start, 0), size), min(max(stop, 0), size)
        before = min(max(-start, 0), stop - start)
        region.append(slice(inner_start, inner_stop))
        margins.append((before, stop - start - before - (inner_stop - inner_start)))
        sizes.append(stop - start)
    samples = tile[0].stop - tile[0].start
    piece = shape._replace(
        input=(samples, shape.input[1], *sizes),
        output=(samples, shape.output[1], *(span.stop - span.start for span in tile[2:])),
        padding=(0,) * shape.rank,
    )
    return piece, (tile[0], slice(None), *region), margins


def _inside(margin: tuple[int, int], size: int) -> slice:
    return slice(margin[0], size - margin[1])


def _window(x: Tensor, region: Index, margins: list[tuple[int, int]], piece: ConvShape) -> Tensor:
    part = x[region]
    if part.shape == piece.input:
        return part
    if part.numel() == 0:
        return piece.empty(piece.input).zero_()
    return F.pad(part, [width for margin in reversed(margins) for width in margin])
