"""Winograd's F(2x2, 3x3) for channels-last images: 16 products in the place of 36 (Lavin and Gray, 2016).

A *square* is 2x2 pixels of the result, and reads 4x4 of the source. With B, G and A their small matrices,

    y = A' [(G w G') * (B' x B)] A        dw = G' [sum of (A dy A') * (B' x B)] G

and the sum over channels, or over squares, is a matrix product at each of the 16 *points*. The entries of
those matrices are 0, 1 and 1/2 up to their sign, so it rounds about as well as the plain sum.
"""

from typing import NamedTuple

from maml.kernels.shape import ConvShape, Direction
from maml.kernels.vectorised.direct import ROWS, Strides, column_span, region_ends, shares_of, strides_of

_FEWEST_CHANNELS, _MOST_CHANNELS = 32, 256
# So many squares are transformed at a time.
_BATCH, _BATCH_OF_A_SUM = 12, 36
# In squares: what it costs to transform the filters.
_FILTERS = 16


class Squares(NamedTuple):
    """`direct` explains the words."""

    workers: int
    groups: int
    depth: int
    width: int
    span: int
    shares: int
    images: int
    #: Height and width of the source, and of the result or, for the weight gradient, the output's gradient.
    source: tuple[int, int]
    result: tuple[int, int]
    margins: tuple[int, int]
    #: Where a group's filters start, and the step to the next group's. The input gradient turns them around.
    filters: Strides
    filters_step: int
    flipped: int
    batch: int
    #: In scratch memory, from square to square and from point to point: for the source, and for the lanes.
    source_steps: tuple[int, int]
    lane_steps: tuple[int, int]
    #: Where the source's points start in a worker's scratch memory, after the filters'. Then the lanes', the
    #: plain filters, and the end.
    source_points: int
    lane_points: int
    plain: int
    scratch: int


def pays(shape: ConvShape) -> bool:
    if not shape.channels_last or (shape.kernel, shape.stride, shape.dilation) != ((3, 3), (1, 1), (1, 1)):
        return False
    channels, (images, _, height, width) = (shape.weight[0] // shape.groups, shape.weight[1]), shape.output
    if min(channels) < _FEWEST_CHANNELS or max(channels) > _MOST_CHANNELS or max(shape.padding) > 2:
        return False
    # The plain sum leaves out what meets padding, and the transforms add about a quarter.
    plain = images * (3 * height - 2 * shape.padding[0]) * (3 * width - 2 * shape.padding[1])
    return 20 * (images * -(-height // 2) * -(-width // 2) + _FILTERS) < plain


def plan_squares(
    shape: ConvShape, direction: Direction, filters_last: bool, lanes: int, workers: int
) -> Squares:
    summing, flipped = direction == "weight_gradient", direction == "input_gradient"
    (of_out, of_tap, of_in), outs = strides_of(shape.weight, filters_last), shape.weight[0] // shape.groups
    source, result, margins = shape.input[2:], shape.output[2:], shape.padding
    depth, width, filters = shape.weight[1], outs, (of_tap, of_in, of_out)
    if flipped:
        source, result, margins = result, source, tuple(2 - margin for margin in margins)
        depth, width, filters = width, depth, (of_tap, of_out, of_in)
    # Counted at half their size: a narrower column would transform the source once more.
    span, batch = column_span(shape, width, lanes, 8 * depth), _BATCH_OF_A_SUM if summing else _BATCH
    # Odd numbers of cache lines, which spread over the cache's sets. A last tile may overhang the channels.
    rows = -(-depth // ROWS) * ROWS
    source_step, lane_step = ((-(-count // 16) | 1) * 16 for count in (rows, span))
    source_steps, lane_steps = ((step, batch * step + 16) for step in (source_step, lane_step))
    ends = region_ends(16 * rows * span, 16 * source_steps[1], 16 * lane_steps[1], 9 * depth * span)
    return Squares(
        workers=workers,
        groups=shape.groups,
        depth=depth,
        width=width,
        span=span,
        shares=shares_of(shape.groups * -(-width // span), workers),
        images=shape.input[0],
        source=(source[0], source[1]),
        result=(result[0], result[1]),
        margins=(margins[0], margins[1]),
        filters=filters,
        filters_step=outs * of_out,
        flipped=flipped,
        batch=batch,
        source_steps=source_steps,
        lane_steps=lane_steps,
        source_points=ends[0],
        lane_points=ends[1],
        plain=ends[2],
        scratch=ends[3],
    )
