"""A convolution of any rank, groups, stride, padding and dilation, in tiles that stay in registers."""

from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from maml.kernels.layout import dense, lies_channels_last
from maml.kernels.shape import ConvShape, Direction, Size, untransposed
from maml.kernels.vectorised import launch
from maml.kernels.vectorised.buffers import POOL

# The tables have an entry for each pixel of an image, and a worker may hold an image and a group's filters.
_MOST_PIXELS, _MOST_TAPS, _MOST_WEIGHTS = 2**17, 2**8, 2**17
_FEW_CHANNELS = 16
WIDE = 64


def suits(shape: ConvShape) -> bool:
    """This does not load Numba."""
    return (
        shape.device.type == "cpu"
        and shape.dtype in launch.DTYPES
        and (_is_planes(shape) or max(prod(shape.input[2:]), prod(shape.output[2:])) <= _MOST_PIXELS)
        and prod(shape.kernel) <= _MOST_TAPS
        and prod(shape.kernel) * max(shape.weight[0] // shape.groups, shape.weight[1]) <= _MOST_WEIGHTS
    )


def _is_planes(shape: ConvShape) -> bool:
    """See `planes`."""
    one_each = shape.weight[:2] == (shape.groups, 1) and not (shape.channels_last and shape.groups > 1)
    inside = all(padding < reach for padding, reach in zip(shape.padding, shape.reach, strict=True))
    return one_each and inside and shape.rank <= 2 and max(shape.stride) == 1


def convolve(shape: ConvShape, direction: Direction, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    shape, direction, a, b = untransposed(shape, direction, a, b)
    planes = _is_planes(shape)
    if direction == "weight_gradient" and not planes and _gains_from_padding(shape):
        a = F.pad(a, [side for width in reversed(shape.padding) for side in (width, width)])
        shape = shape._replace(input=tuple(a.shape), padding=(0,) * shape.rank)
    layouts = (False, False) if planes else (lies_channels_last(a) or _is_wide(shape), lies_channels_last(b))
    a, b = dense(a, layouts[0]), dense(b, layouts[1])
    loop, _, work, packed = _prepared(shape, direction, planes, *layouts, torch.get_num_threads())
    scratch = launch.scratch(work.workers * work.scratch, shape.dtype)
    if direction != "weight_gradient":
        result, bias = _empty(shape, shape.result_size(direction)), None if bias is None else dense(bias)
        loop(work.workers, launch.memories(a, b, bias, result, scratch) + packed)
        return result
    result = _empty(shape, (work.shares * shape.weight[0], *shape.weight[1:]))
    loop(work.workers, launch.memories(a, b, result, scratch) + packed)
    if work.shares == 1:
        return result
    first, second, *others = result.chunk(work.shares)
    total = torch.add(first, second, out=_empty(shape, shape.weight))
    for share in others:
        total += share
    return total


def _empty(shape: ConvShape, size: Size) -> Tensor:
    return POOL.empty(size, shape.dtype, shape.memory_format)


def _is_wide(shape: ConvShape) -> bool:
    """Then many columns would each turn a channels-first source over, and once for all is quicker."""
    return shape.groups == 1 and min(shape.weight[:2]) >= WIDE


def _gains_from_padding(shape: ConvShape) -> bool:
    """With real zeros around the image, the few channels of all taps can share tiles."""
    depthwise = shape.weight[:2] == (shape.groups, 1) and shape.groups > 1
    return shape.weight[1] < _FEW_CHANNELS and any(shape.padding) and not depthwise


class _Prepared(NamedTuple):
    loop: Callable[[int, bytes], None]
    # It owns the tables that `packed` points to.
    plan: Any
    work: Any
    packed: bytes


@lru_cache(maxsize=256)
def _prepared(
    shape: ConvShape, direction: Direction, as_planes: bool, a_last: bool, b_last: bool, threads: int
) -> _Prepared:
    from maml.kernels.vectorised import planes, plans  # They need NumPy.

    products, one = shape.output[0] * prod(shape.output[2:]) * prod(shape.weight), launch.processor().lanes(shape.dtype)
    name = "summing" if direction == "weight_gradient" else "spreading"
    plan: Any
    if as_planes:
        lanes = one if name == "summing" else max(one, 64 // shape.dtype.itemsize)
        plan = planes.plan_planes(shape, direction, lanes, launch.workers_for(products // one))
        return _Prepared(launch.compiled("plane_loops", name, shape.dtype, lanes), plan, plan, launch.packed(plan))
    depthwise, outs = plans.is_depthwise(shape), shape.weight[0] // shape.groups
    width = shape.groups if depthwise else shape.weight[1] if direction == "input_gradient" else outs
    lanes, workers = _lanes(width, shape.dtype), launch.workers_for(products // min(width, one))
    if name == "summing":
        plan = plans.plan_summing(shape, a_last, b_last, lanes, workers)
    else:
        plan = plans.plan_spreading(shape, direction == "forward", a_last, b_last, lanes, workers)
    loop = launch.compiled("conv_loops", name, shape.dtype, lanes, int(depthwise))
    return _Prepared(loop, plan, plan.work, launch.packed(plan))


def _lanes(width: int, dtype: torch.dtype) -> int:
    """A tile's width. Its six rows, one vector of the panel and one element must fit the registers."""
    processor = launch.processor()
    one = processor.lanes(dtype)
    # A narrower tile makes fewer products for each load.
    costs = {one * count: cost for count, cost in ((4, 4.0), (2, 2.1), (1, 1.4)) if 7 * count < processor.registers}
    return min(costs, key=lambda lanes: -(-width // lanes) * costs[lanes])
