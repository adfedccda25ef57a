"""A depthwise convolution of channels-first images, whose lanes are pixels that lie side by side.

Lanes of channels would need every image turned over, on the way in and on the way out. Here a band of one
channel's lines is copied between margins of zeros, where each tap is a fixed offset.
"""

from math import prod
from typing import NamedTuple

import numpy as np

from maml.kernels.shape import ConvShape, Direction

# A tile has so many lines, or in the weight gradient so many taps.
LINES, TAPS = 4, 9
_BAND_ELEMENTS = 4096


class Planes(NamedTuple):
    workers: int
    images: int
    channels: int
    #: Height and width of the source, and of the result or, for the weight gradient, the output's gradient.
    source: tuple[int, int]
    result: tuple[int, int]
    #: Above and to the left of the source.
    margins: tuple[int, int]
    #: The lines of a band, how many more the taps reach, and the length of a line with its margins.
    band: int
    reach: int
    pitch: int
    #: Into how many shares the workers cut a channel's weight gradient.
    shares: int
    #: Where the sums start in a worker's scratch memory, and where that ends.
    sums: int
    scratch: int
    taps: int
    #: Of each tap, and then of the last again up to a whole tile.
    offsets: np.ndarray


def plan_planes(shape: ConvShape, direction: Direction, lanes: int, workers: int) -> Planes:
    source, result, reach, dilation, kernel = (
        (1, *size)[-2:]
        for size in (shape.input[2:], shape.output[2:], shape.reach, shape.dilation, shape.kernel)
    )
    margins = (0, *shape.padding)[-2:]
    if direction == "input_gradient":
        source, result = result, source
        margins = tuple(span - 1 - margin for span, margin in zip(reach, margins, strict=True))
    pitch = -(-result[1] // lanes) * lanes + reach[1] - 1
    band = min(result[0], max(_BAND_ELEMENTS // pitch // LINES, reach[0]) * LINES)
    offsets = np.add.outer(
        np.arange(kernel[0]) * dilation[0] * pitch, np.arange(kernel[1]) * dilation[1]
    ).ravel()
    offsets = np.pad(
        offsets[::-1] if direction == "input_gradient" else offsets, (0, -len(offsets) % TAPS), "edge"
    )
    shares = 1 if direction != "weight_gradient" or shape.groups >= 8 * workers else workers
    sums = -(-(band + reach[0] - 1) * pitch // 16) * 16
    return Planes(
        workers=workers,
        images=shape.input[0],
        channels=shape.groups,
        source=(source[0], source[1]),
        result=(result[0], result[1]),
        margins=(margins[0], margins[1]),
        band=band,
        reach=reach[0] - 1,
        pitch=pitch,
        shares=shares,
        sums=sums,
        scratch=sums + len(offsets) * lanes,
        taps=prod(kernel),
        offsets=np.ascontiguousarray(offsets, dtype=np.int64),
    )
