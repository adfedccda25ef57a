"""The tables that turn a convolution into tiles of matrix products. They depend on shapes alone.

A tile is a few *rows* of a vector each, whose *lanes* are output channels. It adds up *segments*: runs of
products, each of one element per row and one vector of a packed *panel*. Rows share a tile only if the same
taps miss the padding for them, so that padding is neither stored nor multiplied.

| Direction | Rows | A segment runs over | The panel |
|---|---|---|---|
| forward, input gradient | pixels | the channels of a tap | the filters |
| weight gradient | a tap's channels | pixels | the output's gradient |

In a depthwise convolution the lanes are groups, and a row has a vector in the place of each element.
"""

from collections.abc import Iterator
from itertools import product
from math import log, prod
from typing import Literal, NamedTuple

import numpy as np

from maml.kernels.shape import ConvShape, Size

# Of an activation: image, pixel, channel. Of filters: tap, the channel that is summed over, the lane's.
Strides = tuple[int, int, int]

ROWS = 6
# So many pixels are packed at a time. The weight gradient's panel must fit the first-level cache.
_PIXELS, _PIXELS_OF_A_PANEL = 640, 80
# A column's filters must fit the second-level cache.
_COLUMN_BYTES, _WIDEST_COLUMN = 2**18, 64
# With fewer channels, copying a pixel costs more than reading it where it lies.
_FEWEST_TO_PACK = 16


class Work(NamedTuple):
    """A column is a few vectors' lanes of one group, which share what is packed. A chunk is some images."""

    workers: int
    groups: int
    #: A group's channels: those that are summed over or are rows, and those that are lanes.
    depth: int
    width: int
    taps: int
    #: The lanes of a column.
    span: int
    chunks: int
    chunk: int
    #: Into how many shares the workers cut a column's work.
    shares: int
    #: Where things start in a worker's scratch memory, after the panel, and where that ends.
    packed: int
    sums: int
    scratch: int


class Spreading(NamedTuple):
    """For the forward direction and the input gradient."""

    work: Work
    source: Strides
    #: Of the source where it is packed.
    read: Strides
    filters: Strides
    result: Strides
    #: From one group's filters to the next.
    filters_step: int
    source_pixels: int
    result_pixels: int
    #: Each has its first and last segment, and its rows' offsets in the source and in the result.
    tiles: np.ndarray
    #: Each has its offset in the source and in the panel, and its length.
    segments: np.ndarray


class Summing(NamedTuple):
    """For the weight gradient."""

    work: Work
    source: Strides
    #: Of the source where it is packed.
    read: Strides
    gradient: Strides
    result: Strides
    result_step: int
    #: From one pixel to the next in the panel, and from one row to the next among the sums.
    pitch: int
    #: From one product of a segment to the next, in the source and in the panel.
    steps: tuple[int, int]
    #: A large image is cut into bands. Each has its first pixel and count, in the gradient and the source.
    bands: np.ndarray
    #: Each has its kind, and its rows' offsets in the source and among the sums.
    tiles: np.ndarray
    kinds: int
    #: The first segment of each band and kind.
    bounds: np.ndarray
    segments: np.ndarray


def is_depthwise(shape: ConvShape) -> bool:
    return shape.groups > 1 and shape.weight[:2] == (shape.groups, 1)


def strides_of(size: Size, channels_last: bool) -> Strides:
    channels, pixels = size[1], prod(size[2:])
    return (channels * pixels, channels, 1) if channels_last else (channels * pixels, 1, pixels)


def plan_spreading(
    shape: ConvShape, forward: bool, source_last: bool, filters_last: bool, lanes: int, workers: int
) -> Spreading:
    source_size, result_size = (shape.input, shape.output) if forward else (shape.output, shape.input)
    source_pixels, result_pixels = prod(source_size[2:]), prod(result_size[2:])
    groups, ins, outs, taps = _channels(shape)
    of_out, of_tap, of_in = strides_of(shape.weight, filters_last)
    depth, width, filters = ins, outs, (of_tap, of_in, of_out)
    if not (forward or is_depthwise(shape)):
        depth, width, filters = outs, ins, (of_tap, of_out, of_in)
    span = column_span(shape, width, lanes, taps * depth)
    chunk = _divisor(shape.input[0], _PIXELS / min(source_pixels, result_pixels), source_pixels)
    source, result = strides_of(source_size, source_last), strides_of(result_size, shape.channels_last)
    read, packed = _packing(shape, source, source_pixels, depth, lanes)
    staged = 0 if result[2] == 1 else chunk * result_pixels * span
    written = (result_pixels * span, span, 1) if staged else result

    tiles, segments, images = [], list[list[int]](), np.arange(chunk)[:, None]
    for pixels, origins, live in _kinds_of_pixels(shape, forward):
        first = len(segments)
        for tap, offset in live:
            segment = [offset * read[1], tap * depth * lanes, depth]
            if len(segments) > first and _continues(segments[-1], segment, read[2], lanes):
                segments[-1][2] += depth
            else:
                segments.append(segment)
        rows = images * read[0] + origins * read[1], images * written[0] + pixels * written[1]
        tiles.append(_tiles((first, len(segments)), *rows, ROWS))
    table = np.concatenate(tiles)

    chunks, panel = shape.input[0] // chunk, taps * depth * span
    shares = 1 if staged else shares_of(groups * -(-width // span) * chunks, workers)
    ends = region_ends(panel, chunk * packed, staged)
    return Spreading(
        Work(workers, groups, depth, width, taps, span, chunks, chunk, shares, *ends),
        source=source,
        read=read,
        filters=filters,
        result=result,
        filters_step=outs * of_out,
        source_pixels=source_pixels,
        result_pixels=result_pixels,
        tiles=table[table[:, 2 + ROWS].argsort()],
        segments=np.array(segments, dtype=np.int64).reshape(-1, 3),
    )


def plan_summing(
    shape: ConvShape, source_last: bool, gradient_last: bool, lanes: int, workers: int
) -> Summing:
    groups, depth, width, taps = _channels(shape)
    pixels, lines = prod(shape.output[2:]), shape.output[2]
    chunk = _divisor(shape.input[0], _PIXELS_OF_A_PANEL / pixels, prod(shape.input[2:]))
    band = (
        pixels
        if chunk > 1
        else pixels // lines * -(-lines // max(1, min(lines, pixels // _PIXELS_OF_A_PANEL)))
    )
    kinds = list(_kinds_of_taps(shape))
    bands = [_band(kinds, first, min(band, pixels - first)) for first in range(0, pixels, band)]
    source = strides_of(shape.input, source_last)
    read, packed = _packing(shape, source, max(band[3] for band in bands), depth, lanes)
    along_images = chunk > shape.output[-1]
    span = column_span(shape, width, lanes, taps * depth)
    # An odd number of vectors, so that one vector's pixels spread over all sets of the cache.
    pitch = (span // lanes | 1) * lanes
    steps = (read[0], band * pitch) if along_images else (shape.stride[-1] * read[1], pitch)

    order: Literal["F", "C"] = "F" if along_images else "C"
    segments, images = [], np.arange(chunk)[:, None]
    for (first, count, first_source, _), (outputs, origins, _) in product(bands, kinds):
        inside = (outputs >= first) & (outputs < first + count)
        in_source = images * read[0] + (origins[inside] - first_source) * read[1]
        in_panel = (images * band + outputs[inside] - first) * pitch
        segments.append(_runs(in_source.ravel(order), in_panel.ravel(order), steps))
    tiles, channels = [], np.arange(depth)
    for kind, (_, _, live) in enumerate(kinds):
        tap, offset = np.array(live).T[:, :, None]
        rows = offset * read[1] + channels * read[2], (tap * depth + channels) * pitch
        tiles.append(_tiles((kind,), *rows, 1 if is_depthwise(shape) else ROWS))

    chunks, (of_out, of_tap, of_in) = shape.input[0] // chunk, strides_of(shape.weight, shape.channels_last)
    shares = min(shares_of(groups * -(-width // span), workers), chunks * len(bands))
    ends = region_ends(chunk * band * pitch, chunk * packed, taps * depth * pitch)
    return Summing(
        Work(workers, groups, depth, width, taps, span, chunks, chunk, shares, *ends),
        source=source,
        read=read,
        gradient=strides_of(shape.output, gradient_last),
        result=(of_tap, of_in, of_out),
        result_step=width * of_out,
        pitch=pitch,
        steps=steps,
        bands=np.array(bands, dtype=np.int64),
        tiles=np.concatenate(tiles),
        kinds=len(kinds),
        bounds=np.cumsum([0, *map(len, segments)], dtype=np.int64),
        segments=np.concatenate(segments),
    )


def _channels(shape: ConvShape) -> tuple[int, int, int, int]:
    """Groups, a group's channels in and out, and taps. A depthwise filter counts as one group."""
    groups = 1 if is_depthwise(shape) else shape.groups
    return groups, shape.weight[1], shape.weight[0] // groups, prod(shape.kernel)


def column_span(shape: ConvShape, width: int, lanes: int, per_lane: int) -> int:
    """Equal columns that are as wide as the cache allows. A depthwise column has its own source."""
    vectors, most = (
        -(-width // lanes),
        min(_COLUMN_BYTES // (per_lane * shape.dtype.itemsize), _WIDEST_COLUMN),
    )
    columns = vectors if is_depthwise(shape) else -(-vectors // max(1, most // lanes))
    return -(-vectors // columns) * lanes


def _packing(shape: ConvShape, source: Strides, pixels: int, depth: int, lanes: int) -> tuple[Strides, int]:
    """The strides by which rows read the source, and the size of a packed image, or 0 if none is packed.

    A group's pixels, or a pixel's channels, lie far apart, and would compete for a few sets of the cache.
    """
    if is_depthwise(shape):
        depth = lanes
    elif (shape.groups == 1 and source[2] == 1) or depth < _FEWEST_TO_PACK:
        return source, 0
    return (pixels * depth, depth, 1), pixels * depth


def region_ends(*sizes: int) -> list[int]:
    """Of regions that follow one another, and each start on a cache line."""
    return np.cumsum([-(-size // 16) * 16 for size in sizes]).tolist()  # type: ignore[no-any-return]


def _divisor(images: int, wanted: float, pixels: int) -> int:
    divisors = [n for n in range(1, min(images, max(1, 6 * _PIXELS // pixels)) + 1) if images % n == 0]
    return min(divisors, key=lambda n: abs(log(n / wanted)))


def shares_of(columns: int, workers: int) -> int:
    return 1 if columns >= 8 * workers else workers // int(np.gcd(columns, workers))


def _continues(before: list[int], after: list[int], source_step: int, panel_step: int) -> bool:
    return [before[0] + before[2] * source_step, before[1] + before[2] * panel_step] == after[:2]


def _tiles(head: tuple[int, ...], sources: np.ndarray, results: np.ndarray, rows: int) -> np.ndarray:
    """The last tile repeats its last row, and so computes and stores it again."""
    order = np.minimum(np.arange(-(-sources.size // rows) * rows), sources.size - 1).reshape(-1, rows)
    heads = np.broadcast_to(head, (len(order), len(head)))
    return np.hstack([heads, sources.ravel()[order], results.ravel()[order]], dtype=np.int64)


def _runs(in_source: np.ndarray, in_panel: np.ndarray, steps: tuple[int, int]) -> np.ndarray:
    starts = np.ones(len(in_source), dtype=bool)
    starts[1:] = (np.diff(in_source) != steps[0]) | (np.diff(in_panel) != steps[1])
    (places,) = starts.nonzero()
    return np.stack(
        [in_source[places], in_panel[places], np.diff(places, append=len(starts))], 1, dtype=np.int64
    )


# Some pixels, a source pixel for each, and the taps that they all meet, each with its offset from that pixel.
Kind = tuple[np.ndarray, np.ndarray, list[tuple[int, int]]]


def _band(kinds: list[Kind], first: int, count: int) -> list[int]:
    ends = [
        int(origin + offset)
        for outputs, origins, live in kinds
        if len(inside := origins[(outputs >= first) & (outputs < first + count)])
        for origin, (_, offset) in ((inside[0], live[0]), (inside[-1], live[-1]))
    ]
    return [first, count, min(ends), max(ends) + 1 - min(ends)] if ends else [first, count, 0, 0]


def _sources(shape: ConvShape, forward: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each axis, by the result's pixel and the tap: the source's pixel, and whether there is one."""
    axes = shape.input[2:], shape.output[2:], shape.kernel, shape.stride, shape.padding, shape.dilation
    for size, out, kernel, stride, padding, dilation in zip(*axes, strict=True):
        reach = np.arange(kernel) * dilation - padding
        if forward:
            source = np.arange(out)[:, None] * stride + reach
            yield source, (source >= 0) & (source < size)
        else:
            source, rest = np.divmod(np.arange(size)[:, None] - reach, stride)
            yield source, (source >= 0) & (source < out) & (rest == 0)


def _kinds_of_pixels(shape: ConvShape, forward: bool) -> Iterator[Kind]:
    axes = [
        [(source, pixels, live[pixels[0]].nonzero()[0]) for pixels in _alike(live)]
        for source, live in _sources(shape, forward)
    ]
    sizes = (shape.output, shape.input) if forward else (shape.input, shape.output)
    return (_across_axes(shape, *sizes, choice) for choice in product(*axes))


def _kinds_of_taps(shape: ConvShape) -> Iterator[Kind]:
    axes = [
        [(source, live[:, taps[0]].nonzero()[0], taps) for taps in _alike(live.T)]
        for source, live in _sources(shape, forward=True)
    ]
    return (_across_axes(shape, shape.output, shape.input, choice) for choice in product(*axes))


def _alike(rows: np.ndarray) -> list[np.ndarray]:
    """The places of each set of equal rows."""
    kinds = np.unique(rows, axis=0, return_inverse=True)[1].ravel()
    return [(kinds == kind).nonzero()[0] for kind in range(kinds.max() + 1)]


def _across_axes(
    shape: ConvShape, result: Size, source: Size, axes: tuple[tuple[np.ndarray, ...], ...]
) -> Kind:
    """From each axis's table of sources, pixels and taps."""
    pixels = origins = taps = offsets = np.zeros(1, dtype=np.int64)
    for axis, (sources, own_pixels, own_taps) in enumerate(axes):
        first = sources[:, own_taps[0] if len(own_taps) else 0]
        pixel = own_pixels[0] if len(own_pixels) else 0
        pixels = np.add.outer(pixels * result[2 + axis], own_pixels).ravel()
        origins = np.add.outer(origins * source[2 + axis], first[own_pixels]).ravel()
        taps = np.add.outer(taps * shape.kernel[axis], own_taps).ravel()
        offsets = np.add.outer(offsets * source[2 + axis], sources[pixel, own_taps] - first[pixel]).ravel()
    return pixels, origins, list(zip(taps.tolist(), offsets.tolist(), strict=True))
