"""Tiles and launches for attention's second derivative: one launch over queries, and then one over keys.

Beside the results they need five numbers for each query. No tensor has a value for each score.
"""

from functools import lru_cache
from math import gcd
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maml.kernels.shape import AttentionShape, Shape, Size, empty_heads
from maml.kernels.triton import launch

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_LARGEST_HEAD = 128
# Tokens, and the rows of one head's table, are counted in 32 bits.
_MOST_TOKENS, _TABLE_ROWS = 2**28, 5


class _Plan(NamedTuple):
    query_programs: int
    key_programs: int
    #: The arguments that both kernels take after the mask's strides.
    sizes: tuple[Any, ...]
    constants: dict[str, Any]


class _Rows(NamedTuple):
    """A tensor whose features lie side by side, as the kernels take it."""

    tensor: Tensor
    #: Of the batch, the heads and the tokens: see `_layout`.
    strides: Size
    #: Whether an offset within a head needs 64 bits.
    wide: bool


def takes(shape: Shape) -> bool:
    if not isinstance(shape, AttentionShape) or shape.device.type != "cuda" or shape.dtype not in _DTYPES:
        return False
    return (
        min(shape.batch, shape.heads, shape.key_heads, shape.queries, shape.keys) > 0
        and 0 < shape.head_size <= _LARGEST_HEAD
        and 0 < shape.value_size <= _LARGEST_HEAD
        and max(shape.queries, shape.keys) <= _MOST_TOKENS
        and max(_plan(shape)[:2]) <= launch.MOST_PROGRAMS
    )


def run(
    shape: AttentionShape,
    direction: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    lse: Tensor,
    g: Tensor,
    dq: Tensor,
    of_q: Tensor | None,
    of_k: Tensor | None,
    of_v: Tensor | None,
) -> tuple[Tensor, ...]:
    _check(shape, q, k, v, mask, out, lse, g, dq, of_q, of_k, of_v)
    # A missing cotangent is one row of zeros, so that it runs the build that has been compared.
    cotangents = [
        like.new_zeros(like.shape[3]).expand_as(like) if given is None else given
        for given, like in ((of_q, q), (of_k, k), (of_v, v))
    ]
    results = for_q, for_k, for_v, for_g = tuple(map(empty_heads, (q, k, v, g)))
    # Both kernels take the first seven, `by_queries` the next four, and `by_keys` the last two.
    operands = q, k, v, g, *cotangents, out, dq, for_q, for_g, for_k, for_v
    tensors, strides, wide = zip(*map(_rows, operands), strict=True)
    mask_strides = (0, 0, 0, 0) if mask is None else _broadcast(shape.mask_size, mask.stride())
    mask_reach = (shape.queries - 1) * mask_strides[2] + (shape.keys - 1) * mask_strides[3]

    query_programs, key_programs, sizes, constants = _plan(shape)
    table = lse.new_empty((shape.batch, shape.heads, _TABLE_ROWS, shape.queries))
    rest = table, mask, *mask_strides, *sizes
    is_wide = any(wide) or mask_reach >= launch.INT32_LIMIT
    options = {**constants, "WIDE": is_wide, "PRECISION": launch.precision(shape)}
    arguments = *tensors[:11], *strides[:11], lse, *lse.stride(), *rest
    launch.launch("attention", "by_queries", shape.device, (query_programs,), *arguments, **options)
    arguments = *tensors[:7], *tensors[11:], *strides[:7], *strides[11:], *rest
    launch.launch("attention", "by_keys", shape.device, (key_programs,), *arguments, **options)
    return results


def _check(shape: AttentionShape, *operands: Tensor | None) -> None:
    """A kernel sees only addresses, and would read past the end of a tensor that is not as `shape` says."""
    for tensor, (name, size, dtypes) in zip(operands, _expected(shape), strict=True):
        if tensor is None:
            right = name.startswith("of_") or not dtypes
        else:
            right = tensor.shape == size and tensor.dtype in dtypes
        if not right:
            got = "None" if tensor is None else f"a {tensor.dtype} tensor of size {tuple(tensor.shape)}"
            needed = f"a {dtypes[0]} tensor of size {size}" if dtypes else "None"
            raise ValueError(f"The second derivative of {shape} needs {needed} as {name}, but got {got}.")


@lru_cache(maxsize=256)
def _expected(shape: AttentionShape) -> list[tuple[str, Size, tuple[torch.dtype, ...]]]:
    rows, key_rows = (shape.batch, shape.heads, shape.queries), (shape.batch, shape.key_heads, shape.keys)
    q, k, v, out = (
        ((*tokens, size), (shape.dtype,))
        for tokens, size in (
            (rows, shape.head_size),
            (key_rows, shape.head_size),
            (key_rows, shape.value_size),
            (rows, shape.value_size),
        )
    )
    dtypes = {"none": (), "bool": (torch.bool,), "additive": (*_DTYPES, torch.float64)}[shape.mask]
    operands = {"q": q, "k": k, "v": v, "mask": (shape.mask_size, dtypes), "out": out}
    operands |= {"lse": (rows, (torch.float32,)), "g": out, "dq": q, "of_q": q, "of_k": k, "of_v": v}
    return [(name, *operand) for name, operand in operands.items()]


def _rows(tensor: Tensor) -> _Rows:
    layout = _layout(tensor.shape, tensor.stride())
    return _rows(tensor.contiguous()) if layout is None else _Rows(tensor, *layout)


@lru_cache(maxsize=1024)
def _layout(size: Size, strides: Size) -> tuple[Size, bool] | None:
    """The `strides` and `wide` of a tensor, or None if it must be copied to be loaded as vectors.

    Triton builds anew when a number becomes 1 or stops being a multiple of 16. So strides count sixteenths
    of a vector, and every layout shares one build.
    """
    *outer, feature = _broadcast(size, strides)
    vector = gcd(16, size[3])
    if (size[3] > 1 and feature != 1) or gcd(vector, *outer) != vector:
        return None
    return tuple(stride // vector * 16 for stride in outer), (size[2] - 1) * outer[2] >= launch.INT32_LIMIT


def _broadcast(size: Size, strides: Size) -> Size:
    return tuple(stride if count > 1 else 0 for count, stride in zip(size, strides, strict=True))


@lru_cache(maxsize=256)
def _plan(shape: AttentionShape) -> _Plan:
    width = launch.tile_side(max(shape.head_size, shape.value_size))
    rows, columns, stages = _tile(shape.dtype, width)
    constants = {
        "GROUP": shape.heads // shape.key_heads,
        "SIZE": shape.head_size,
        "VALUE_SIZE": shape.value_size,
        "WIDTH": width,
        "CAUSAL": shape.causal is not None,
        "ADDITIVE": shape.mask == "additive",
        "ONE_ROW": shape.mask != "none" and shape.mask_size[2] == 1,
        "ROWS": rows,
        "COLUMNS": columns,
        "num_warps": 4,
        "num_stages": stages,
        # The most that a thread can have. Left to choose, ptxas gives some builds 32 and spills the rest.
        "maxnreg": 255,
    }
    shift = max(-shape.queries, min(shape.causal or 0, shape.keys))
    return _Plan(
        shape.batch * shape.heads * launch.ceil_div(shape.queries, rows),
        shape.batch * shape.key_heads * launch.ceil_div(shape.keys, rows),
        (shape.heads, shape.queries, shape.keys, shift, float(shape.scale)),
        constants,
    )


def _tile(dtype: torch.dtype, width: int) -> tuple[int, int, int]:
    """A tile's rows and columns, and the stages of its loop's pipeline, from a sweep on an H100.

    The widest heads in float32 were not in it. Their tile is the largest that fits 99 KB of shared memory.
    """
    if dtype == torch.float32:
        return 32 if width <= 64 else 16, 32, 1
    return 64, 64 if width <= 64 else 32, 2
