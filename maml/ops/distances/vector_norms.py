"""Vector norms whose derivatives at a zero vector are all zero. In stock PyTorch only the first is.

`squares` then makes their squares right there, and `non_smooth` warns of any other use.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maml.ops.context import Chooser
from maml.ops.distances.non_smooth import NormCall, uneven, watched
from maml.ops.distances.squares import all_false, differentiating, lost_square, rooted
from maml.ops.substitution import by_formula, gradient_possible, is_dense, is_dense_float, spellings

_GUARDED = "zero vectors kept out of the derivatives"


def _differentiable(*tensors: Any) -> bool:
    inexact = all(is_dense_float(x) or (is_dense(x) and x.is_complex()) for x in tensors)
    return inexact and all(x.numel() for x in tensors) and gradient_possible(*tensors) and differentiating()


def _is_norm(order: Any) -> bool:
    return order in (None, "fro") or (isinstance(order, (int, float)) and order >= 1)


def _zero_vectors(x: Tensor, dim: Any) -> Tensor:
    everything = dim is None or (isinstance(dim, (tuple, list)) and not dim)
    return (x == 0).all() if everything else (x == 0).all(dim, keepdim=True)


def _guarded(norm: Callable[[Tensor], Tensor], x: Tensor, zero: Tensor) -> Tensor:
    length = norm(x + zero)
    return length * ~zero.reshape(length.shape)


def _squared(x: Tensor) -> Tensor:
    return x.real.square() + x.imag.square() if x.is_complex() else x.square()


def _length(
    chooser: Chooser, name: str, norm: Callable[[Tensor], Tensor], x: Tensor, dim: Any, order: Any
) -> Tensor:
    chooser.note(name, _GUARDED)
    euclidean = order in (None, "fro", 2)
    zero = _zero_vectors(x, dim)
    inner = lost_square(x) if euclidean else None
    if inner is None and all_false(zero):
        return norm(x).clone()  # The caller may square it in place, which the stock result does not allow.
    entries, lost, origins = inner or (x, None, frozenset())
    length = _guarded(norm, entries, zero)
    shape, at_zero = length.shape, torch.where(zero, entries, 0)

    def total(terms: Tensor) -> Tensor:
        return terms.sum_to_size(zero.shape).reshape(shape)

    def square() -> Tensor:
        return total(_squared(at_zero) if lost is None else _squared(at_zero) + lost)

    probe = at_zero.real + 3**0.5 * at_zero.imag if x.is_complex() else at_zero
    origin = NormCall(chooser, name)
    length = watched(length, zero.reshape(shape), total(probe * uneven(probe)), origin)
    if lost is not None:
        # A norm of norms is smooth in those that are zero. If all are, it is as non-smooth as they are.
        safe = length.masked_fill(length == 0, 1)
        length = length * (1 + total(lost).nan_to_num().to(safe.dtype) / safe / safe).sqrt()
        length = length + total(torch.where(zero, x - entries, 0)).to(safe.dtype)
    origins = frozenset() if all_false(zero) else origins | {origin}
    return rooted(length, lambda: zero.reshape(shape), square if euclidean else None, origins)


def norm(stock: Callable[..., Tensor], order_name: str, chooser: Chooser, *args: Any, **kwargs: Any) -> Any:
    """Any of PyTorch's norms that take the tensor, the order and the axes, in that order."""
    if not args:
        key = next((key for key in ("input", "x", "A") if key in kwargs), None)
        if key is None:
            return NotImplemented
        args = (kwargs.pop(key),)
    settings = dict(zip((order_name, "dim"), args[1:], strict=False)) | kwargs
    matrix = stock is torch.linalg.matrix_norm
    x, order = args[0], settings.get(order_name)
    dim = settings.get("dim", settings.get("axis", (-2, -1) if matrix else None))
    if settings.get("out") is not None or not _is_norm(order) or not _differentiable(x):
        return NotImplemented
    axes = list(range(x.ndim)) if dim is None else dim if isinstance(dim, (tuple, list)) else [dim]
    if not all(isinstance(axis, int) and -max(x.ndim, 1) <= axis < max(x.ndim, 1) for axis in axes):
        return NotImplemented
    if (matrix or (stock is torch.linalg.norm and len(axes) == 2)) and order not in (None, "fro"):
        return NotImplemented  # An operator norm.
    return _length(chooser, "norm", lambda safe: stock(safe, *args[1:], **kwargs), x, dim, order)


def dist(chooser: Chooser, input: Tensor, other: Tensor, p: Any = 2) -> Any:
    if isinstance(p, str) or not _is_norm(p) or not _differentiable(input, other):
        return NotImplemented
    return _length(chooser, "dist", partial(torch.linalg.vector_norm, ord=p), input - other, None, p)


def pairwise_distance(
    chooser: Chooser, x1: Tensor, x2: Tensor, p: Any = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Any:
    if eps or isinstance(p, str) or not _is_norm(p) or not _differentiable(x1, x2):
        return NotImplemented  # With `eps`, equal points are at a smooth point.
    length = partial(torch.linalg.vector_norm, ord=p, dim=-1, keepdim=keepdim)
    return _length(chooser, "pairwise_distance", length, x1 - x2, -1, p)


def hypot(chooser: Chooser, input: Tensor, other: Tensor, *, out: Any = None) -> Any:
    if out is not None or not _differentiable(input, other) or input.device != other.device:
        return NotImplemented
    dtype = torch.result_type(input, other)
    pairs = torch.stack(torch.broadcast_tensors(input.to(dtype), other.to(dtype)))
    return _length(chooser, "hypot", lambda safe: torch.hypot(*safe), pairs, 0, 2)


def absolute(chooser: Chooser, input: Tensor, *, out: Any = None) -> Any:
    if out is not None or not _differentiable(input):
        return NotImplemented
    if input.is_complex():
        return _length(chooser, "abs", lambda safe: safe[0].abs(), input[None], 0, 2)
    # The corner of a real number's `abs` is like ReLU's, and needs no warning.
    return rooted(input.abs(), lambda: input == 0, input.square, frozenset())


def normalize(
    chooser: Chooser, input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: Any = None
) -> Any:
    """Near a zero vector this divides by `eps`, so it is smooth there."""
    if out is not None or not _is_norm(p) or not _differentiable(input):
        return NotImplemented
    length = partial(torch.norm, p=p, dim=dim, keepdim=True)
    axes = dim if isinstance(dim, (tuple, list)) else [dim]
    if not all(axis is None or (isinstance(axis, int) and -input.ndim <= axis < input.ndim) for axis in axes):
        return NotImplemented
    chooser.note("norm", _GUARDED)
    return input / _guarded(length, input, _zero_vectors(input, dim)).clamp_min(eps).expand_as(input)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Any:
    if eps < 0 or x1.dtype != x2.dtype or 0 in (x1.ndim, x2.ndim, x2.numel()):
        return NotImplemented
    length = partial(torch.linalg.vector_norm, dim=dim, keepdim=True)
    pair = torch.broadcast_tensors(x1, x2)
    a, b = (x / _guarded(length, x, _zero_vectors(x, dim)).clamp_min(eps) for x in pair)
    return (a * b).sum(dim)


_LINALG = (
    torch.linalg.norm,
    torch.linalg.vector_norm,
    torch.linalg.matrix_norm,
    *spellings("linalg_vector_norm"),
)
SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    **{stock: partial(norm, stock, "p") for stock in (torch.norm, Tensor.norm)},
    **{stock: partial(norm, stock, "ord") for stock in _LINALG},
    **dict.fromkeys((*spellings("dist"), Tensor.dist), dist),
    **dict.fromkeys((*spellings("hypot"), Tensor.hypot), hypot),
    **dict.fromkeys((torch.abs, Tensor.abs, Tensor.__abs__, torch.absolute, Tensor.absolute), absolute),
    **dict.fromkeys(spellings("pairwise_distance"), pairwise_distance),
    F.normalize: normalize,
    F.cosine_similarity: by_formula(F.cosine_similarity, cosine_similarity),
}
