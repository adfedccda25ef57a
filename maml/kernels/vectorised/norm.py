"""Batch norm, max-pooling and a rectifier on channels-last images, and their first two derivatives.

`maml.ops.norm.batch_norm` has the formulas. Each order takes three phases: sums over shares of the pixels,
coefficients for each channel, and one pass that writes the results. Which pixel a window keeps, and on which
side of zero it falls, is worked out again in each pass, as that costs less than reading it from memory.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maml.kernels import buffers
from maml.kernels.shape import NormShape, Shape, Statistic
from maml.kernels.vectorised import launch

SUMS, COEFFICIENTS, RESULTS = PHASES = range(3)
# As plain numbers, which Numba takes for constants.
MEAN, VARIANCE, R, GAIN, SHIFT, SIGN = map(int, Statistic)
# Each share is summed on its own, which bounds the rounding.
_PIXELS_PER_SHARE = 512
# A longer window would be unrolled into too much code.
_WIDEST_WINDOW = 4


class Pass(NamedTuple):
    phase: int
    workers: int
    shares: int
    images: int
    height: int
    width: int
    channels: int
    slope: float
    eps: float


def takes(shape: Shape) -> bool:
    return (
        isinstance(shape, NormShape)
        and shape.device.type == "cpu"
        and shape.dtype in launch.DTYPES
        and max(shape.window) <= _WIDEST_WINDOW
    )


def run(shape: NormShape, direction: str, *operands: Any) -> Any:
    return {"forward": forward, "gradient": gradient, "second": second}[direction](shape, *operands)  # type: ignore[operator]


def forward(shape: NormShape, x: Tensor, scale: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    x, (scale, shift) = _given(shape, x, shape.size), _per_channel(shape, scale, shift)
    y, table = _images(shape, shape.pooled), x.new_empty((len(Statistic), shape.size[1]))
    _run(shape, 0, True, x, scale, shift, table, y)
    return y, table


def gradient(
    shape: NormShape, x: Tensor, table: Tensor, g: Tensor, want_dx: bool
) -> tuple[Tensor | None, Tensor, Tensor, Tensor]:
    x, table, g = _saved(shape, x, table, g)
    dx, channels = _images(shape, shape.size) if want_dx else None, shape.size[1]
    dscale, dshift, sums = x.new_empty(channels), x.new_empty(channels), x.new_empty(2 * channels)
    _run(shape, 1, want_dx, x, table, g, sums, dx, dscale, dshift, None, None, None, None)
    return dx, dscale, dshift, sums


def second(
    shape: NormShape, x: Tensor, table: Tensor, g: Tensor, sums: Tensor, v: Tensor, u: Tensor, w: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    (x, table, g), (u, w) = _saved(shape, x, table, g), _per_channel(shape, u, w)
    sums, v = _given(shape, sums, (2 * shape.size[1],)), _given(shape, v, shape.size)
    dg, dx, dscale = _images(shape, shape.pooled), _images(shape, shape.size), x.new_empty(shape.size[1])
    _run(shape, 2, True, x, table, g, sums, dx, dscale, None, v, u, w, dg)
    return dg, dx, dscale


def _given(shape: NormShape, tensor: Tensor, size: tuple[int, ...]) -> Tensor:
    return launch.operand(tensor, size, shape.dtype, channels_last=len(size) == 4)


def _per_channel(shape: NormShape, *tensors: Tensor) -> list[Tensor]:
    return [_given(shape, tensor, shape.size[1:2]) for tensor in tensors]


def _saved(shape: NormShape, x: Tensor, table: Tensor, g: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    table = _given(shape, table, (len(Statistic), shape.size[1]))
    return _given(shape, x, shape.size), table, _given(shape, g, shape.pooled)


def _images(shape: NormShape, size: tuple[int, ...]) -> Tensor:
    return buffers.empty(size, shape.dtype, torch.channels_last)


def _run(shape: NormShape, order: int, with_results: bool, *tensors: Tensor | None) -> None:
    loop, phases, elements = _prepared(shape, order, torch.get_num_threads())
    memories = launch.memories(*tensors, buffers.scratch(elements, shape.dtype))
    for workers, plan in phases if with_results else phases[:RESULTS]:
        loop(workers, memories + plan)


@lru_cache(maxsize=256)
def _prepared(
    shape: NormShape, order: int, threads: int
) -> tuple[Callable[[int, bytes], None], list[tuple[int, bytes]], int]:
    images, channels, height, width = shape.size
    pixels, lanes = images * height * width, launch.processor().lanes(shape.dtype)
    if shape.window == (1, 1):
        images, height, width = 1, 1, pixels
    workers = min(launch.workers_for(4 * pixels * -(-channels // lanes)), pixels)
    shares = workers * -(-pixels // (workers * _PIXELS_PER_SHARE))
    passes = [
        Pass(phase, count, shares, images, height, width, channels, float(shape.slope), float(shape.eps))
        for phase, count in zip(PHASES, (workers, 1, workers), strict=True)
    ]
    lanes = max(lanes, 64 // shape.dtype.itemsize)  # A cache line.
    name, constants = ("backward", [order == 2]) if order else ("forward", [])
    loop = launch.compiled("norm", name, shape.dtype, lanes, channels % lanes == 0, *shape.window, *constants)
    return loop, [(plan.workers, launch.packed(plan)) for plan in passes], (5 + 3 * shares) * channels
