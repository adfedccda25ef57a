"""Batch norm, max-pooling and a rectifier on channels-last images, and their first two derivatives.

Each direction takes two launches: sums over shares of the pool's windows, and then the results. If there is
only one share, one launch does both. Nothing is added atomically, so results repeat bit for bit.
Whatever has one value for each channel is in float32 when the images are in half precision.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maml.kernels.layout import dense
from maml.kernels.shape import NormShape, Shape, Size, Statistic
from maml.kernels.triton import launch
from maml.kernels.triton.launch import ceil_div

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# A longer window would be unrolled into too much code.
_WIDEST_WINDOW = 4
# Pixels, and the elements of the tables, are counted in 32 bits.
_MOST_PIXELS, _MOST_CHANNELS = 2**30, 2**28
_CHANNELS_PER_TILE = 32
# Every program of the second launch adds up the sums of all shares.
_MOST_SHARES = 256


class Plan(NamedTuple):
    """The grid, and the arguments that all three directions share."""

    blocks: int
    shares: int
    sizes: tuple[int, ...]
    constants: dict[str, Any]


def takes(shape: Shape) -> bool:
    if not isinstance(shape, NormShape) or shape.device.type != "cuda" or shape.dtype not in _DTYPES:
        return False
    images, channels, height, width = shape.size
    # Two values normalise to 1 and -1. Their derivatives are mostly rounding, which cannot be compared.
    fits = 2 < images * height * width <= _MOST_PIXELS and 0 < channels <= _MOST_CHANNELS
    return fits and max(shape.window) <= _WIDEST_WINDOW


def run(shape: NormShape, direction: str, *operands: Any) -> Any:
    return {"forward": forward, "gradient": gradient, "second": second}[direction](shape, *operands)  # type: ignore[operator]


def forward(shape: NormShape, x: Tensor, scale: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    y, table = _images(shape, shape.pooled), _rows(shape, len(Statistic))
    x = dense(x, channels_last=True)
    _run(shape, "forward", x, dense(scale), dense(shift), y, table, EPS=float(shape.eps))
    return y, table


def gradient(
    shape: NormShape, x: Tensor, table: Tensor, g: Tensor, want_dx: bool
) -> tuple[Tensor | None, Tensor, Tensor, Tensor]:
    # An empty tensor and not None, for which Triton would build again.
    dx = _images(shape, shape.size if want_dx else (0, 0, 0, 0))
    dscale, dshift = _rows(shape), _rows(shape)
    sums = dscale.new_empty(2 * len(dscale))
    x, g = _given(shape, x, shape.size), _given(shape, g, shape.pooled)
    _run(shape, "gradient", x, dense(table), g, int(want_dx), dx, dscale, dshift, sums)
    return dx if want_dx else None, dscale, dshift, sums


def second(
    shape: NormShape, x: Tensor, table: Tensor, g: Tensor, sums: Tensor, v: Tensor, u: Tensor, w: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    results = _images(shape, shape.pooled), _images(shape, shape.size), _rows(shape)
    x, g, v = _given(shape, x, shape.size), _given(shape, g, shape.pooled), dense(v, channels_last=True)
    _run(shape, "second", x, dense(table), g, dense(sums), v, dense(u), dense(w), *results)
    return results


def _given(shape: NormShape, images: Tensor, size: Size) -> Tensor:
    """`images`, dense. A kernel sees only addresses, and a saved tensor may have been converted since."""
    if images.shape != size or images.dtype != shape.dtype:
        raise RuntimeError(
            f"{shape} needs a {shape.dtype} tensor of size {size}, but got a {images.dtype} tensor of size "
            f"{tuple(images.shape)}. Was it changed between the forward and backward pass?"
        )
    return dense(images, channels_last=True)


def _images(shape: NormShape, size: Size) -> Tensor:
    return torch.empty(size, dtype=shape.dtype, device=shape.device, memory_format=torch.channels_last)


def _rows(shape: NormShape, *rows: int) -> Tensor:
    dtype = torch.promote_types(shape.dtype, torch.float32)
    return torch.empty((*rows, shape.size[1]), dtype=dtype, device=shape.device)


def _run(shape: NormShape, name: str, *operands: Any, **options: Any) -> None:
    blocks, shares, sizes, constants = plan(shape)
    arguments = (*operands, _rows(shape, 3, shares), *sizes)
    for phases in [(1, 1)] if shares == 1 else [(1, 0), (0, 1)]:
        launch.launch(
            "norm", name, shape.device, (blocks, shares), *arguments, *phases, **constants, **options
        )


@lru_cache(maxsize=256)
def plan(shape: NormShape) -> Plan:
    (images, channels, height, width), (rows, columns) = shape.size, shape.window
    count = images * height * width
    # The windows in a tile, and how many programs keep a large card busy.
    tile, programs = 16, 1056
    if shape.window == (1, 1):
        tile, programs = 32, 528
        images, height, width = count, 1, 1  # So that images of all sizes share one build.
    windows = images * ceil_div(height, rows) * ceil_div(width, columns)
    blocks = ceil_div(channels, _CHANNELS_PER_TILE)
    share = tile * ceil_div(windows, tile * min(ceil_div(programs, blocks), _MOST_SHARES))
    shares = ceil_div(windows, share)
    vector = 1 if channels % 4 else 4
    constants = {"SLOPE": float(shape.slope), "H": height, "W": width, "PH": rows, "PW": columns}
    constants |= {"BP": tile, "BC": _CHANNELS_PER_TILE, "VECTOR": vector, "num_warps": 4}
    return Plan(blocks, shares, (channels // vector, count, windows, share, shares), constants)
