"""A convolution of any rank, groups, stride, padding and dilation, in tiles that stay in registers."""

from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from maml.kernels import buffers
from maml.kernels.layout import dense
from maml.kernels.shape import ConvShape, Direction, Shape, Size, is_channels_last, mirrored, untransposed
from maml.kernels.vectorised import launch

# The tables have an entry for each pixel of an image, and a worker may hold an image and a group's filters.
_MOST_PIXELS, _MOST_TAPS, _MOST_WEIGHTS = 2**17, 2**8, 2**17
_LONGEST_LINE = 2**14
_FEW_CHANNELS, _MANY_CHANNELS, _FEWEST_LANES = 16, 128, 8


def takes(shape: Shape) -> bool:
    return (
        isinstance(shape, ConvShape)
        and shape.device.type == "cpu"
        and shape.dtype in launch.DTYPES
        and (_is_planes(shape) or max(prod(shape.input[2:]), prod(shape.output[2:])) <= _MOST_PIXELS)
        and prod(shape.kernel) <= _MOST_TAPS
        and prod(shape.kernel) * max(shape.weight[0] // shape.groups, shape.weight[1]) <= _MOST_WEIGHTS
    )


def rule(shape: ConvShape, direction: Any) -> str | None:
    plain, plain_direction = mirrored(shape, direction)
    lanes = plain.weight[1] if plain_direction == "input_gradient" else plain.weight[0] // plain.groups
    depthwise = plain.weight[:2] == (plain.groups, 1)
    return "a training run, and channels that fill a vector" if depthwise or lanes >= _FEWEST_LANES else None


def describe(shape: ConvShape) -> str:
    from maml.kernels.vectorised import winograd

    return launch.description() + ", Winograd" * winograd.pays(mirrored(shape, "forward")[0])


def _is_planes(shape: ConvShape) -> bool:
    """See `planes`."""
    one_each = shape.weight[:2] == (shape.groups, 1) and not (shape.channels_last and shape.groups > 1)
    inside = all(padding < reach for padding, reach in zip(shape.padding, shape.reach, strict=True))
    lines = shape.rank <= 2 and max(shape.stride) == 1 and shape.input[-1] <= _LONGEST_LINE
    return one_each and inside and lines


def convolve(shape: ConvShape, direction: Direction, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    shape, direction, a, b = untransposed(shape, direction, a, b)
    job = _job(shape, direction, a.stride(), b.stride(), torch.get_num_threads())
    summing = direction == "weight_gradient"
    a = launch.operand(a, job.a_size, shape.dtype, job.layouts[0])
    b = launch.operand(b, job.b_size, shape.dtype, job.layouts[1])
    operands: list[Tensor | None] = [dense(F.pad(a, job.margins), job.layouts[0]) if job.margins else a, b]
    if not summing:
        operands.append(None if bias is None else launch.operand(bias, job.size[1:2], shape.dtype))
    result, work = buffers.empty(job.size, shape.dtype, shape.memory_format), job.work
    scratch = buffers.scratch(work.workers * work.scratch, shape.dtype)
    job.loop(work.workers, launch.memories(*operands, result, scratch) + job.packed)
    if not summing or work.shares == 1:
        return result
    first, second, *others = result.chunk(work.shares)
    total = torch.add(first, second, out=buffers.empty(shape.weight, shape.dtype, shape.memory_format))
    for share in others:
        total += share
    return total


def _is_wide(shape: ConvShape) -> bool:
    """Then many columns would each turn a channels-first source over, and once for all is quicker."""
    return shape.groups == 1 and min(shape.weight[:2]) >= _MANY_CHANNELS


def _gains_from_padding(shape: ConvShape) -> bool:
    """With real zeros around the image, the few channels of all taps can share tiles."""
    depthwise = shape.weight[:2] == (shape.groups, 1) and shape.groups > 1
    return shape.weight[1] < _FEW_CHANNELS and any(shape.padding) and not depthwise


class _Job(NamedTuple):
    """All that follows from shapes and strides."""

    loop: Callable[[int, bytes], None]
    a_size: Size
    b_size: Size
    #: Zeros to put around the first operand, and whether each operand is read channels-last.
    margins: list[int]
    layouts: tuple[bool, bool]
    #: Of the result. A weight gradient has one for each share.
    size: Size
    #: It owns the tables that `packed` points to.
    plan: Any
    work: Any
    packed: bytes


@lru_cache(maxsize=256)
def _job(shape: ConvShape, direction: Direction, a_strides: Size, b_strides: Size, threads: int) -> _Job:
    from maml.kernels.vectorised import direct, planes, winograd  # They need NumPy.

    summing, one = direction == "weight_gradient", launch.processor().lanes(shape.dtype)
    name, products = "summing" if summing else "spreading", prod(shape.output) * prod(shape.weight[1:])
    outs, margins = shape.weight[0] // shape.groups, list[int]()
    a_size, b_size, size = shape.sizes(direction)
    plan: Any
    work: Any
    if _is_planes(shape):
        layouts, lanes = (False, False), one if summing else max(one, 64 // shape.dtype.itemsize)
        work = plan = planes.plan_planes(shape, direction, lanes, launch.workers_for(products // one))
        loop = launch.compiled("planes", name, shape.dtype, lanes)
    elif winograd.pays(shape):
        layouts = True, summing or is_channels_last(shape.weight, b_strides)
        lanes = _lanes(shape.weight[1] if direction == "input_gradient" else outs, shape.dtype)
        work = plan = winograd.plan_squares(
            shape, direction, layouts[1], lanes, launch.workers_for(products // one)
        )
        loop = launch.compiled("winograd", name, shape.dtype, lanes)
    else:
        layouts = is_channels_last(a_size, a_strides) or _is_wide(shape), is_channels_last(b_size, b_strides)
        if summing and _gains_from_padding(shape):
            margins = [side for width in reversed(shape.padding) for side in (width, width)]
            pixels = (size + 2 * width for size, width in zip(shape.input[2:], shape.padding, strict=True))
            shape = shape._replace(input=(*shape.input[:2], *pixels), padding=(0,) * shape.rank)
        depthwise = direct.is_depthwise(shape)
        width = shape.groups if depthwise else shape.weight[1] if direction == "input_gradient" else outs
        lanes, workers = _lanes(width, shape.dtype), launch.workers_for(products // min(width, one))
        if summing:
            plan = direct.plan_summing(shape, *layouts, lanes, workers)
        else:
            plan = direct.plan_spreading(shape, direction == "forward", *layouts, lanes, workers)
        work, loop = plan.work, launch.compiled("direct", name, shape.dtype, lanes, int(depthwise))
    size = (work.shares * size[0], *size[1:]) if summing else size
    return _Job(loop, a_size, b_size, margins, layouts, size, plan, work, launch.packed(plan))


def _lanes(width: int, dtype: torch.dtype) -> int:
    """A tile's width. Its six rows, one vector of the panel and one element must fit the registers."""
    processor = launch.processor()
    one = processor.lanes(dtype)
    # A narrower tile makes fewer products for each load.
    by_registers = {4: 4.0, 3: 3.05, 2: 2.1, 1: 1.4}
    costs = {one * count: cost for count, cost in by_registers.items() if 7 * count < processor.registers}
    return min(costs, key=lambda lanes: -(-width // lanes) * costs[lanes])
