"""Batch norm, max-pooling and a rectifier on channels-last images, and their first two derivatives.

`maml.ops.norm.batch_norm` has the formulas. Each order takes three phases: sums over shares of the pixels,
coefficients for each channel, and one pass that writes the results. Which pixel a window keeps, and on which
side of zero it falls, is worked out again in each pass, as that costs less than reading it from memory.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from maml.kernels.vectorised import buffers, launch

SUMS, COEFFICIENTS, RESULTS = PHASES = range(3)
# The rows of the table that the forward pass leaves for the others. The variance is the unbiased one.
MEAN, VARIANCE, R, GAIN, SHIFT, SIGN = range(6)
# Each share is summed on its own, which bounds the rounding.
_PIXELS_PER_SHARE = 512
# A longer window would be unrolled into too much code.
WIDEST_WINDOW = 4


class Block(NamedTuple):
    """Everything about the three layers but their values."""

    size: tuple[int, ...]
    dtype: torch.dtype
    #: Windows lie side by side. (1, 1) is no pooling.
    window: tuple[int, int]
    #: Of the rectifier, below zero. 1 is no rectifier.
    slope: float
    eps: float

    @property
    def pooled(self) -> tuple[int, ...]:
        return (*self.size[:2], self.size[2] // self.window[0], self.size[3] // self.window[1])

    def __str__(self) -> str:
        pool = f" with a {self.window[0]}x{self.window[1]} pool" * (self.window != (1, 1))
        return f"batch_norm of {'x'.join(map(str, self.size))}{pool}"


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


def forward(block: Block, x: Tensor, scale: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """The result, and the table."""
    x, (scale, shift) = _given(block, x, block.size), _per_channel(block, scale, shift)
    y, table = _images(block, block.pooled), x.new_empty((SIGN + 1, block.size[1]))
    _run(block, 0, True, x, scale, shift, table, y)
    return y, table


def gradient(
    block: Block, x: Tensor, table: Tensor, g: Tensor, want_dx: bool
) -> tuple[Tensor | None, Tensor, Tensor, Tensor]:
    """The gradients in `x`, the scale and the shift, and the last two again as the `sums` for `second`."""
    x, table, g = _saved(block, x, table, g)
    dx, channels = _images(block, block.size) if want_dx else None, block.size[1]
    dscale, dshift, sums = x.new_empty(channels), x.new_empty(channels), x.new_empty(2 * channels)
    _run(block, 1, want_dx, x, table, g, sums, dx, dscale, dshift, None, None, None, None)
    return dx, dscale, dshift, sums


def second(
    block: Block, x: Tensor, table: Tensor, g: Tensor, sums: Tensor, v: Tensor, u: Tensor, w: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of  sum(v dx) + u dscale + w dshift  in `g`, `x` and the scale."""
    (x, table, g), (u, w) = _saved(block, x, table, g), _per_channel(block, u, w)
    sums, v = _given(block, sums, (2 * block.size[1],)), _given(block, v, block.size)
    dg, dx, dscale = _images(block, block.pooled), _images(block, block.size), x.new_empty(block.size[1])
    _run(block, 2, True, x, table, g, sums, dx, dscale, None, v, u, w, dg)
    return dg, dx, dscale


def _given(block: Block, tensor: Tensor, size: tuple[int, ...]) -> Tensor:
    return launch.operand(tensor, size, block.dtype, channels_last=len(size) == 4)


def _per_channel(block: Block, *tensors: Tensor) -> list[Tensor]:
    return [_given(block, tensor, block.size[1:2]) for tensor in tensors]


def _saved(block: Block, x: Tensor, table: Tensor, g: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    table = _given(block, table, (SIGN + 1, block.size[1]))
    return _given(block, x, block.size), table, _given(block, g, block.pooled)


def _images(block: Block, size: tuple[int, ...]) -> Tensor:
    return buffers.empty(size, block.dtype, torch.channels_last)


def _run(block: Block, order: int, with_results: bool, *tensors: Tensor | None) -> None:
    loop, phases, elements = _prepared(block, order, torch.get_num_threads())
    memories = launch.memories(*tensors, buffers.scratch(elements, block.dtype))
    for workers, plan in phases if with_results else phases[:RESULTS]:
        loop(workers, memories + plan)


@lru_cache(maxsize=256)
def _prepared(
    block: Block, order: int, threads: int
) -> tuple[Callable[[int, bytes], None], list[tuple[int, bytes]], int]:
    images, channels, height, width = block.size
    pixels, lanes = images * height * width, launch.processor().lanes(block.dtype)
    if block.window == (1, 1):
        images, height, width = 1, 1, pixels
    workers = min(launch.workers_for(4 * pixels * -(-channels // lanes)), pixels)
    shares = workers * -(-pixels // (workers * _PIXELS_PER_SHARE))
    passes = [
        Pass(phase, count, shares, images, height, width, channels, float(block.slope), float(block.eps))
        for phase, count in zip(PHASES, (workers, 1, workers), strict=True)
    ]
    lanes = max(lanes, 64 // block.dtype.itemsize)  # A cache line.
    name, constants = ("backward", [order == 2]) if order else ("forward", [])
    loop = launch.compiled("norm", name, block.dtype, lanes, channels % lanes == 0, *block.window, *constants)
    return loop, [(plan.workers, launch.packed(plan)) for plan in passes], (5 + 3 * shares) * channels
