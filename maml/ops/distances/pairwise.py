"""Pairwise distances. Where two points coincide, they are treated as `vector_norms` treats a zero vector."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from maml.ops.context import Chooser, without_autocast
from maml.ops.distances.non_smooth import NormCall, uneven, watched
from maml.ops.distances.squares import all_false, differentiating, rooted
from maml.ops.substitution import by_formula, is_symbolic, widened

# Above this many rows, stock PyTorch too computes Euclidean distances from a matrix product.
_PRODUCT_ROWS = 25


def _power(base: Tensor, exponent: float, zero: Tensor) -> Tensor:
    return base.masked_fill(zero, 1).pow(exponent).masked_fill(zero, 0)


def _size(x: Tensor) -> Tensor:
    """`abs`, whose own second derivative would fix symbolic sizes."""
    return x * x.detach().sign() if is_symbolic(*x.shape) else x.abs()


def _length(differences: Tensor, p: float) -> Tensor:
    if p == 0:
        return _size(differences.sign()).sum(-1)
    if p == 1:
        return _size(differences).sum(-1)
    if p == math.inf:
        return _size(differences).amax(-1)
    total = (differences.square() if p == 2 else _power(_size(differences), p, differences == 0)).sum(-1)
    return _power(total, 1 / p, total == 0)


def _squares_by_product(x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
    """The squared distances, and the size of the terms that cancelled in them."""
    sizes = x1.square().sum(-1).unsqueeze(-1) + x2.square().sum(-1).unsqueeze(-2)
    return sizes - 2 * (x1 @ x2.mT), sizes


def _euclidean_by_product(x1: Tensor, x2: Tensor) -> Tensor:
    squares, sizes = _squares_by_product(x1, x2)
    # What is left of a zero after rounding would be divided by, once more at each order.
    return _power(squares, 0.5, squares <= 4 * torch.finfo(squares.dtype).eps * sizes)


def cdist(
    x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary"
) -> Any:
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1] or p < 0:
        return NotImplemented
    by_product = {
        "use_mm_for_euclid_dist_if_necessary": max(x1.shape[-2], x2.shape[-2]) > _PRODUCT_ROWS,
        "use_mm_for_euclid_dist": True,
        "donot_use_mm_for_euclid_dist": False,
    }.get(compute_mode)
    if by_product is None:
        return NotImplemented
    if p == 2 and by_product:
        return _euclidean_by_product(x1, x2)
    return _length(x1.unsqueeze(-2) - x2.unsqueeze(-3), p)


def _pairs(points: Tensor) -> tuple[Tensor, Tensor]:
    """The indices above the diagonal. `triu_indices` would fix a symbolic size."""
    count = points.shape[0]
    total, rows = count * (count - 1) // 2, torch.arange(count, device=points.device)
    later = count - 1 - rows
    first = rows.repeat_interleave(later, output_size=total)
    return first, torch.arange(total, device=points.device) + (count - later.cumsum(0))[first]


def pdist(input: Tensor, p: float = 2.0) -> Any:
    if input.ndim != 2 or p < 0:
        return NotImplemented
    first, second = _pairs(input)
    return _length(input.index_select(0, first) - input.index_select(0, second), p)


def _cdist(chooser: Chooser, x1: Tensor, x2: Tensor, p: float = 2.0, *args: Any, **kwargs: Any) -> Any:
    distances = by_formula(torch.cdist, cdist)(chooser, x1, x2, p, *args, **kwargs)
    return _at_zero(chooser, "cdist", distances, x1, x2, p, lambda table: table)


def _pdist(chooser: Chooser, input: Tensor, p: float = 2.0) -> Any:
    distances = by_formula(torch.pdist, pdist)(chooser, input, p)
    return _at_zero(chooser, "pdist", distances, input, input, p, lambda table: table[_pairs(input)])


def _at_zero(
    chooser: Chooser, name: str, distances: Any, x1: Tensor, x2: Tensor, p: float, pick: Callable[..., Tensor]
) -> Any:
    """`pick` takes the entries of `distances` from a table of all pairs."""
    if distances is NotImplemented or p < 1 or not differentiating() or all_false(zero := distances == 0):
        return distances
    x1, x2, origin = widened(x1), widened(x2), NormCall(chooser, name)

    def square() -> Tensor:
        with without_autocast(x1.device):
            return pick(_squares_by_product(x1, x2)[0])

    # A point does not move against itself, so the diagonal of cdist(x, x) gives no warning.
    weights = uneven(x1.new_empty(x1.shape[-1]))
    probe = pick((x1 * weights).sum(-1).unsqueeze(-1) - (x2 * weights).sum(-1).unsqueeze(-2))
    distances = watched(distances, zero, probe, origin)
    return rooted(distances, lambda: zero, square if p == 2 else None, frozenset({origin}))


SUBSTITUTES: dict[Any, Callable[..., Any]] = {torch.cdist: _cdist, torch.pdist: _pdist}
