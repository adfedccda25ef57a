"""The keys under which an operator's kernel is chosen, remembered and reported.

A convolution is a trilinear form in an input `x`, a weight `w` and an output `y`. Each direction
takes two of the three and gives the third:

    forward          (x, w) -> y
    input_gradient   (y, w) -> x
    weight_gradient  (x, y) -> w
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

Direction = Literal["forward", "input_gradient", "weight_gradient", "second"]
ALL_DIRECTIONS: tuple[Direction, ...] = get_args(Direction)
#: A convolution's. The last one is attention's.
DIRECTIONS = ALL_DIRECTIONS[:3]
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

    def sizes(self, direction: Direction) -> tuple[Size, Size, Size]:
        """Of a direction's two operands and of its result."""
        x, w, y = self.input, self.weight, self.output
        if direction == "forward":
            return x, w, y
        return (y, w, x) if direction == "input_gradient" else (x, y, w)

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


class AttentionShape(NamedTuple):
    """Everything about scaled dot-product attention but its values. Its kernels serve one direction:

        second  (q, k, v, mask, out, lse, g, dq, of_q, of_k, of_v) -> gradients of q, k, v, g

    They are the gradients of  sum(of_q dq) + sum(of_k dk) + sum(of_v dv),  where `g` is the gradient of
    `out`, and `dq`, `dk` and `dv` are the first derivatives. Any of the three cotangents may be None.
    Tensors are (batch, heads, tokens, size) in `dtype`, with any strides. `mask` is None or has `mask_size`;
    an additive one has any floating dtype. `lse` is float32 (batch, heads, queries), with any strides: the
    natural log-sum of the scaled and masked scores. For a row that sees no key it may have any value, and
    `out` and `dq` must be finite. A result has its heads within its tokens if its operand has.
    """

    batch: int
    heads: int
    #: It divides `heads`. Neighbouring heads share a key head, as with `enable_gqa`.
    key_heads: int
    queries: int
    keys: int
    head_size: int
    value_size: int
    #: Query i sees the keys up to i + causal, so 0 is `is_causal=True`. With None it sees them all.
    causal: int | None
    #: A boolean mask is True where a key is seen. It applies on top of `causal`.
    mask: Literal["none", "bool", "additive"]
    #: Four sizes that broadcast to (batch, heads, queries, keys), or () without a mask.
    mask_size: Size
    scale: float
    dtype: torch.dtype
    device: torch.device

    @property
    def may_round(self) -> bool:
        return self.dtype == torch.float32 and self.device.type == "cuda"

    def __str__(self) -> str:
        parts = ["attention", _times((self.batch, self.heads, self.queries, self.head_size))]
        settings = (
            ("key_heads", self.key_heads, self.heads),
            ("keys", self.keys, self.queries),
            ("value_size", self.value_size, self.head_size),
        )
        parts += [f"{label}={value}" for label, value, default in settings if value != default]
        if self.causal is not None:
            parts.append(f"causal{self.causal:+}" if self.causal else "causal")
        if self.mask != "none":
            parts.append(f"{self.mask}_mask={_times(self.mask_size)}")
        if not math.isclose(self.scale**2 * self.head_size, 1):
            parts.append(f"scale={self.scale:g}")
        return " ".join([*parts, str(self.dtype).removeprefix("torch."), str(self.device)])


def empty_heads(like: Tensor, size: int | None = None) -> Tensor:
    """A result of attention. Its heads lie within its tokens if those of `like` do, so joining is free."""
    batch, heads, tokens, own = like.shape
    size = size or own
    if 0 < like.stride(1) < like.stride(2):
        strides = tokens * heads * size, size, heads * size, 1
        return like.new_empty_strided((batch, heads, tokens, size), strides)
    return like.new_empty((batch, heads, tokens, size))


Shape = ConvShape | NormShape | AttentionShape
#: By the names that kernel plans use.
OPERATORS: dict[str, Any] = {"convolution": ConvShape, "batch_norm": NormShape, "attention": AttentionShape}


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
