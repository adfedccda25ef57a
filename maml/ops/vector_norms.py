"""Vector norms whose derivatives at a zero vector are all zero. In stock PyTorch only the first is."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maml.ops.chooser import Chooser
from maml.ops.substitution import by_formula, gradient_possible, is_dense_float

_GUARDED = "zero vectors kept out of the derivatives"


def _has_a_pole(x: Any, order: Any) -> bool:
    smooth = order in (None, "fro") or (isinstance(order, (int, float)) and 1 < order < math.inf)
    return smooth and is_dense_float(x) and x.numel() > 0 and gradient_possible(x)


def _guarded(norm: Callable[[Tensor], Tensor], x: Tensor, dim: Any) -> Tensor:
    everything = dim is None or (isinstance(dim, (tuple, list)) and not dim)
    zero = (x == 0).all() if everything else (x == 0).all(dim, keepdim=True)
    length = norm(x + zero)
    return length * ~zero.reshape(length.shape)


def norm(stock: Callable[..., Tensor], order_name: str, chooser: Chooser, *args: Any, **kwargs: Any) -> Any:
    """Any of PyTorch's norms that take the tensor, the order and the axes, in that order."""
    settings = dict(zip((order_name, "dim"), args[1:], strict=False)) | kwargs
    order, dim = settings.get(order_name), settings.get("dim")
    if not args or settings.get("out") is not None or not _has_a_pole(args[0], order):
        return NotImplemented
    x = args[0]
    axes = list(range(x.ndim)) if dim is None else dim if isinstance(dim, (tuple, list)) else [dim]
    if not all(isinstance(axis, int) and -x.ndim <= axis < x.ndim for axis in axes):
        return NotImplemented
    if stock is torch.linalg.norm and len(axes) == 2 and order not in (None, "fro"):
        return NotImplemented  # A matrix norm.
    chooser.note("norm", _GUARDED)
    return _guarded(lambda safe: stock(safe, *args[1:], **kwargs), x, dim)


def normalize(
    chooser: Chooser, input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: Any = None
) -> Any:
    if out is not None:
        return NotImplemented
    length = norm(torch.norm, "p", chooser, input, p, dim, keepdim=True)
    return NotImplemented if length is NotImplemented else input / length.clamp_min(eps).expand_as(input)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Any:
    if eps < 0 or x1.dtype != x2.dtype or 0 in (x1.ndim, x2.ndim, x2.numel()):
        return NotImplemented
    length = partial(torch.linalg.vector_norm, dim=dim, keepdim=True)
    a, b = (x / _guarded(length, x, dim).clamp_min(eps) for x in torch.broadcast_tensors(x1, x2))
    return (a * b).sum(dim)


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    **{stock: partial(norm, stock, "p") for stock in (torch.norm, Tensor.norm)},
    **{stock: partial(norm, stock, "ord") for stock in (torch.linalg.norm, torch.linalg.vector_norm)},
    F.normalize: normalize,
    F.cosine_similarity: by_formula(F.cosine_similarity, cosine_similarity),
}
