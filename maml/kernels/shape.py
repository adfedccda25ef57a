"""The keys under which an operator's kernel is chosen, remembered and reported.

A convolution is a trilinear form in an input `x`, a weight `w` and an output `y`. Each direction
takes two of the three and gives the third:

    forward          (x, w) -> y
    input_gradient   (y, w) -> x
    weight_gradient  (x, y) -> w
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

Direction = Literal["forward", "input_gradient", "weight_gradient"]
DIRECTIONS: tuple[Direction, ...] = get_args(Direction)
Size = tuple[int, ...]


class ConvShape(NamedTuple):
    """Everything about a convolution but its values."""

    input: Size
    weight: Size
    output: Size
    stride: Size
    padding: Size
    dilation: Size
    groups: int
    transposed: bool
    # The layout of every result. It is the one stock PyTorch gives, so that users' `.view` calls work.
    channels_last: bool
    dtype: torch.dtype
    device: torch.device

    @property
    def rank(self) -> int:
        return len(self.stride)

    @property
    def kernel(self) -> Size:
        return self.weight[2:]

    @property
    def may_round(self) -> bool:
        """Whether TF32 can apply."""
        return self.dtype == torch.float32 and self.device.type == "cuda"

    @property
    def reach(self) -> Size:
        """The width of the window that one application of the dilated kernel covers."""
        return tuple(d * (k - 1) + 1 for d, k in zip(self.dilation, self.kernel, strict=True))

    @property
    def output_padding(self) -> Size:
        if not self.transposed:
            return (0,) * self.rank
        axes = zip(self.input[2:], self.output[2:], self.stride, self.padding, self.reach, strict=True)
        return tuple(out - ((size - 1) * s - 2 * p + reach) for size, out, s, p, reach in axes)

    @property
    def memory_format(self) -> torch.memory_format:
        if not self.channels_last:
            return torch.contiguous_format
        return torch.channels_last if self.rank == 2 else torch.channels_last_3d

    def result_size(self, direction: Direction) -> Size:
        if direction == "forward":
            return self.output
        return self.input if direction == "input_gradient" else self.weight

    def empty(self, size: Size) -> Tensor:
        return torch.empty(size, dtype=self.dtype, device=self.device, memory_format=self.memory_format)

    def __str__(self) -> str:
        name = f"conv{'_transpose' if self.transposed else ''}{self.rank}d"
        parts = [name, _times(self.input), "*", _times(self.weight)]
        settings = (
            ("stride", self.stride, 1),
            ("padding", self.padding, 0),
            ("output_padding", self.output_padding, 0),
            ("dilation", self.dilation, 1),
            ("groups", (self.groups,), 1),
        )
        for label, values, default in settings:
            if set(values) != {default}:
                parts.append(f"{label}={values[0] if len(set(values)) == 1 else _times(values)}")
        parts += [str(self.dtype).removeprefix("torch."), str(self.device)]
        return " ".join([*parts, "channels_last"] if self.channels_last else parts)


class NormShape(NamedTuple):
    """Everything about a batch norm, with the max-pool and the rectifier after it, but their values.

    Its images are channels-last. One kernel serves all three directions, since they share a `table`:

        forward   (x, scale, shift) -> y, table
        gradient  (x, table, g, want_dx) -> dx, dscale, dshift, sums
        second    (x, table, g, sums, v, u, w) -> dg, dx, dscale

    `g` is the gradient of `y`, and `sums` is `dscale` followed by `dshift`. The last direction gives the
    gradients of  sum(v dx) + u dscale + w dshift.  `maml.ops.norm.batch_norm` has the formulas.
    Beside images in half precision, all that has one value for each channel is in float32.
    """

    size: Size
    #: Windows lie side by side. (1, 1) is no pooling.
    window: tuple[int, int]
    #: The rectifier's slope below zero. 1 is no rectifier.
    slope: float
    eps: float
    dtype: torch.dtype
    device: torch.device

    @property
    def may_round(self) -> bool:
        return False

    @property
    def pooled(self) -> Size:
        return (*self.size[:2], self.size[2] // self.window[0], self.size[3] // self.window[1])

    def __str__(self) -> str:
        pool = [f"pool={_times(self.window)}"] * (self.window != (1, 1))
        slope = [f"slope={self.slope:g}"] * (self.slope != 1)
        dtype = str(self.dtype).removeprefix("torch.")
        return " ".join(["batch_norm", _times(self.size), *pool, *slope, dtype, str(self.device)])


class Statistic(IntEnum):
    """The rows of a norm's `table`, which has a column for each channel."""

    MEAN = 0
    #: The unbiased one, for the running statistics.
    VARIANCE = 1
    #: 1 / sqrt(var + eps), and that times the scale.
    R = 2
    GAIN = 3
    SHIFT = 4
    #: The scale's sign. Where it is negative, the pool keeps the smallest input.
    SIGN = 5


Shape = ConvShape | NormShape
#: By the names that kernel plans use.
OPERATORS: dict[str, Any] = {"convolution": ConvShape, "batch_norm": NormShape}


def _times(size: Size) -> str:
    return "x".join(map(str, size))


def is_channels_last(size: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether PyTorch treats a tensor as channels-last. Strides decide, also for axes of size one."""
    if len(size) not in (4, 5) or strides[1] == 0:
        return False
    extent = 0
    for axis in (1, *range(len(size) - 1, 1, -1), 0):
        if strides[axis] < extent or (axis == 0 and extent == strides[1]):
            return False
        extent = strides[axis] * size[axis]
    return True


def mirrored(shape: ConvShape, direction: Direction) -> tuple[ConvShape, Direction]:
    """A call's work as an ordinary convolution: a transposed one has input and output exchanged."""
    if not shape.transposed:
        return shape, direction
    mirror = shape._replace(input=shape.output, output=shape.input, transposed=False)
    if direction == "weight_gradient":
        return mirror, direction
    return mirror, "input_gradient" if direction == "forward" else "forward"


def untransposed(
    shape: ConvShape, direction: Direction, a: Tensor, b: Tensor
) -> tuple[ConvShape, Direction, Tensor, Tensor]:
    """`mirrored`, with the operands in their new order."""
    exchanged = shape.transposed and direction == "weight_gradient"
    return *mirrored(shape, direction), *((b, a) if exchanged else (a, b))
