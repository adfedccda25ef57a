"""The vendor library on a copy of small images whose batch is the innermost axis of a volume.

oneDNN fills its registers along a row of pixels, and multiplies the padding at a row's ends like
anything else. A row of 4 pixels wastes most of that. A row of samples is long, and has no padding.
"""

from functools import lru_cache

import torch
from torch import Tensor

from maml.kernels import vendor
from maml.kernels.shape import ConvShape, Direction, Size

_WIDEST = 16
_FEWEST_SAMPLES = 4


def suits(shape: ConvShape) -> bool:
    return (
        shape.rank == 2
        and shape.device.type == "cpu"
        and shape.dtype != torch.float16
        and min(shape.input[-1], shape.output[-1]) <= _WIDEST
        and shape.input[0] // _volumes(shape) >= _FEWEST_SAMPLES
    )


def convolve(
    shape: ConvShape, direction: Direction, a: Tensor, b: Tensor, bias: Tensor | None, *, channels_last: bool
) -> Tensor:
    folded = as_volumes(shape, channels_last)
    a = _fold(folded, a)
    if direction == "weight_gradient":
        result = vendor.as_given(folded, direction, a, _fold(folded, b), None)
        # Autograd forbids in-place writes to a view made out of its sight.
        return result.squeeze(-1).contiguous(memory_format=shape.memory_format).detach()
    filters = b.unsqueeze(-1).contiguous(memory_format=folded.memory_format)
    result = shape.empty(shape.result_size(direction))
    _batch_last(folded, result).copy_(vendor.as_given(folded, direction, a, filters, bias))
    return result


@lru_cache(maxsize=4096)
def as_volumes(shape: ConvShape, channels_last: bool) -> ConvShape:
    volumes = _volumes(shape)

    def fold(size: Size) -> Size:
        return (volumes, *size[1:], size[0] // volumes)

    return shape._replace(
        input=fold(shape.input),
        weight=(*shape.weight, 1),
        output=fold(shape.output),
        stride=(*shape.stride, 1),
        padding=(*shape.padding, 0),
        dilation=(*shape.dilation, 1),
        channels_last=channels_last,
    )


def _volumes(shape: ConvShape) -> int:
    """ATen keeps a single small volume from oneDNN, unless it has groups."""
    samples = shape.input[0]
    return 1 if shape.groups > 1 else next((count for count in (2, 3, 5) if samples % count == 0), 1)


def _batch_last(folded: ConvShape, images: Tensor) -> Tensor:
    return images.unflatten(0, (folded.input[0], -1)).movedim(1, -1)


def _fold(folded: ConvShape, images: Tensor) -> Tensor:
    view = _batch_last(folded, images)
    return folded.empty(tuple(view.shape)).copy_(view)
