"""Tiles and launches for a 1-D or 2-D convolution of any groups, stride, padding, dilation and strides.

Nothing that is compiled in depends on the number of images or of groups, so per-task filters need no new
build for another number of tasks. The exception is a call so large that it needs 64-bit offsets.
"""

from functools import lru_cache
from math import gcd, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maml.kernels.shape import DIRECTIONS, ConvShape, Direction, Shape, Size, mirrored, untransposed
from maml.kernels.triton import launch
from maml.kernels.triton.launch import ceil_div

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# The input's gradient looks for each phase's first tap in an unrolled loop, which this keeps short.
_MOST_TAPS_TRIED = 64
# A weight gradient's pixels are shared out until each of an H100's multiprocessors has four programs.
_PROGRAMS, _SMALLEST_SHARE = 4 * 132, 256
_FEW_CHANNELS = 16


def takes(shape: Shape) -> bool:
    return isinstance(shape, ConvShape) and shape.device.type == "cuda" and _fits(shape)


@lru_cache(maxsize=1024)
def _fits(shape: ConvShape) -> bool:
    if shape.rank > 2 or shape.dtype not in _DTYPES or 0 in (*shape.input, *shape.weight, *shape.output):
        return False
    plain = _as_2d(mirrored(shape, "forward")[0])
    padded = [size + 2 * padding for size, padding in zip(plain.input[2:], plain.padding, strict=True)]
    return (
        # What is compiled in has 32 bits, and so has the sum of two coordinates.
        max(prod(padded), prod(plain.weight) // plain.groups, prod(plain.stride)) < launch.INT32_LIMIT
        and 2 * max(*padded, *plain.stride, *plain.dilation) < launch.INT32_LIMIT
        and max(map(min, plain.kernel, plain.stride)) <= _MOST_TAPS_TRIED
        and all(_divide(plain, direction).programs <= launch.MOST_PROGRAMS for direction in DIRECTIONS)
    )


def rule(shape: ConvShape, direction: str) -> str | None:
    """From 14 layers on an H100. Half precision follows TF32, unmeasured, and float64 stays with cuDNN."""
    if launch.precision(shape) == "tf32x3":
        return "float32, for which cuDNN has no tensor cores"
    is_narrow = mirrored(shape, "forward")[0].weight[1] < _FEW_CHANNELS
    return "few input channels" if is_narrow and shape.dtype != torch.float64 else None


def convolve(
    shape: ConvShape,
    direction: Direction,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    a2: Tensor | None = None,
    b2: Tensor | None = None,
) -> Tensor:
    """One direction's result for `a` and `b`, plus that for `a2` and `b2` if they are given."""
    _check(shape, direction, a, b, bias, a2, b2)
    if a2 is not None and b2 is not None:
        a2, b2 = untransposed(shape, direction, a2, b2)[2:]
    shape, direction, a, b = untransposed(shape, direction, a, b)
    out = shape.empty(shape.sizes(direction)[2])
    tensors = a, b, a2, b2, out
    work, arguments = _plan(shape, direction, *(None if t is None else t.stride() for t in tensors))
    if direction != "weight_gradient":
        name, extra = "gather_product", None if bias is None else bias.contiguous()
    else:
        size = (work.shares, out.numel()) if work.shares > 1 else (1,)
        summed_in = torch.promote_types(out.dtype, torch.float32)
        name, extra = "weight_product", shape._replace(dtype=summed_in, channels_last=False).empty(size)
    options = {"PRECISION": launch.precision(shape), "num_warps": 4, "num_stages": 3}
    launch.launch("convolution", name, shape.device, (work.programs,), *tensors, extra, *arguments, **options)
    if extra is not None and work.shares > 1:
        flat = out.as_strided((out.numel(),), (1,))
        if extra.dtype == out.dtype:
            torch.sum(extra, 0, out=flat)
        else:
            flat.copy_(extra.sum(0))
    return out


def _check(shape: ConvShape, direction: Direction, *operands: Tensor | None) -> None:
    """A kernel sees only addresses, and would read past the end of a tensor that is not as `shape` says."""
    a, b, result = shape.sizes(direction)
    for tensor, size in zip(operands, (a, b, result[1:2], a, b), strict=True):
        if tensor is not None and (tensor.shape != size or tensor.dtype != shape.dtype):
            raise ValueError(
                f"The {direction} of {shape} needs a {shape.dtype} tensor of size {size}, "
                f"but got a {tensor.dtype} tensor of size {tuple(tensor.shape)}."
            )


def _as_2d(shape: ConvShape) -> ConvShape:
    """A 1-D convolution as that of images with one row."""
    if shape.rank == 2:
        return shape
    x, w, y = ((*size[:2], 1, size[2]) for size in (shape.input, shape.weight, shape.output))
    stride, padding, dilation = (1, *shape.stride), (0, *shape.padding), (1, *shape.dilation)
    return shape._replace(input=x, weight=w, output=y, stride=stride, padding=padding, dilation=dilation)


def _tile(shape: ConvShape, direction: Direction) -> tuple[int, int, int]:
    """A tile's rows, its columns and the terms of a step, by the channels and the size of one image."""
    ins, outs, taps = shape.weight[1], shape.weight[0] // shape.groups, prod(shape.kernel)
    pixels = prod(shape.output[2:])
    if min(ins, outs) >= 128 and pixels >= 256:
        rows, columns, terms = 128, 64, 32
    elif direction == "forward":
        rows, columns, terms = (64, 32, 64) if ins >= 64 and pixels < 256 else (64, 64, 32)
    elif direction == "input_gradient":
        rows, columns, terms = 32 if ins >= 64 else 64, 64, 32
    else:
        rows, columns, terms = 32 if ins < 16 or pixels < 64 else 64, 64, 32
    if shape.dtype == torch.float64:  # The same bytes as in float32, which fit any card's shared memory.
        terms //= 2
    if direction == "weight_gradient":
        return _shrunk(rows, taps * ins), _shrunk(columns, outs), terms
    summed, made = (ins, outs) if direction == "forward" else (outs, ins)
    return rows, _shrunk(columns, made), _shrunk(terms, summed * taps if summed < 16 else summed)


def _shrunk(side: int, needed: int) -> int:
    return min(side, launch.tile_side(needed))


class _Work(NamedTuple):
    """How a result is divided among programs. They lie on the grid's first axis, which is the long one."""

    tile: tuple[int, int, int]
    programs: int
    #: Of all images. For the input's gradient, those of one phase.
    pixels: int
    #: Of the pixels, for a weight gradient.
    shares: int = 1
    share: int = 0


def _divide(shape: ConvShape, direction: Direction) -> _Work:
    tile = rows, columns, terms = _tile(shape, direction)
    ins, outs = shape.weight[1], shape.weight[0] // shape.groups
    if direction == "input_gradient":
        pixels = shape.input[0] * prod(map(ceil_div, shape.input[2:], shape.stride))
        planes = shape.groups * prod(shape.stride)
        return _Work(tile, ceil_div(pixels, rows) * ceil_div(ins, columns) * planes, pixels)
    pixels = shape.output[0] * prod(shape.output[2:])
    if direction == "forward":
        return _Work(tile, ceil_div(pixels, rows) * ceil_div(outs, columns) * shape.groups, pixels)
    tiles = ceil_div(prod(shape.weight[1:]), rows) * ceil_div(outs, columns) * shape.groups
    wanted = max(1, min(_PROGRAMS // tiles, pixels // _SMALLEST_SHARE))
    share = ceil_div(pixels, wanted * terms) * terms
    shares = ceil_div(pixels, share)
    return _Work(tile, tiles * shares, pixels, shares, share)


@lru_cache(maxsize=1024)
def _plan(shape: ConvShape, direction: Direction, *strides: Size | None) -> tuple[_Work, tuple[Any, ...]]:
    """A launch's arguments after its tensors, from the strides of `a`, `b`, `a2`, `b2` and the result."""
    shape = _as_2d(shape)
    work, groups, back = _divide(shape, direction), shape.groups, direction == "input_gradient"
    a_size, b_size, size = shape.sizes(direction)
    a, b, a2, b2, out = operands = list(map(_Operand.of, (a_size, b_size, a_size, b_size, size), strides))
    extents = (operand.extent for operand in operands)
    wide = max(work.pixels, work.shares * out.extent, *extents) >= launch.INT32_LIMIT
    common = shape.kernel, shape.stride, shape.padding, shape.dilation, *work.tile, wide
    if direction == "weight_gradient":
        counts = groups, work.pixels, work.share, work.shares
        images = (value for operand in (a, b, a2, b2) for value in operand.as_images(groups))
        return work, (*counts, *images, *out.strides, a.in_one(groups), b.in_one(groups), *common)
    images = (value for operand in (a, a2, out) for value in operand.as_images(groups))
    filters = (value for operand in (b, b2) for value in operand.as_filters(groups, back))
    phases = shape.stride if back else (1, 1)
    tap_step = tuple(s // gcd(s, d) for s, d in zip(phases, shape.dilation, strict=True))
    geometry = a.in_one(groups), out.in_one(groups), back, phases, tap_step
    return work, (a_size[0], ceil_div(work.pixels, work.tile[0]), *images, *filters, *geometry, *common)


class _Operand(NamedTuple):
    size: Size
    strides: Size

    @classmethod
    def of(cls, size: Size, strides: Size | None) -> "_Operand":
        """The stride of an axis of size one may be anything, so it is set to zero and causes no build."""
        if strides is None:
            return cls(size, (0, 0, 0, 0))
        first, *others = strides if len(strides) == 4 else (*strides[:2], 0, strides[2])
        return cls(size, (first, *(s * (n > 1) for s, n in zip(others, size[1:], strict=True))))

    @property
    def extent(self) -> int:
        return 1 + sum((n - 1) * s for n, s in zip(self.size, self.strides, strict=True))

    def in_one(self, groups: int) -> Size:
        return self.size[1] // groups, *self.size[2:]

    def as_images(self, groups: int) -> tuple[Any, ...]:
        """The strides, then which of them is 1 and what divides the others, which lets loads be vectors.

        Only what would also hold for another number of groups is told.
        """
        (n, c, h, w), channels = self.strides, self.size[1] // groups
        n *= self.size[0] > 1
        if channels > 1 and c == 1:
            return n, c, h, w, (1, gcd(16, channels, n, h, w))
        return n, c, h, w, (3, gcd(16, n, c, h)) if channels > 1 and w == 1 else (0, 1)

    def as_filters(self, groups: int, back: bool) -> Size:
        """The strides of a group, of the result's channels, of the summed channels, and of the taps."""
        outs, ins, *taps = self.strides
        return self.size[0] // groups * outs, *((ins, outs) if back else (outs, ins)), *taps
