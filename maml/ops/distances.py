"""Pairwise distances. Where two points coincide, every derivative of their distance is taken as zero."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from maml.ops.substitution import by_formula

# Above this many rows, stock PyTorch too computes Euclidean distances from a matrix product.
_PRODUCT_ROWS = 25


def _power(base: Tensor, exponent: float, zero: Tensor) -> Tensor:
    return base.masked_fill(zero, 1).pow(exponent).masked_fill(zero, 0)


def _length(differences: Tensor, p: float) -> Tensor:
    if p == 0:
        return differences.sign().abs().sum(-1)
    if p == 1:
        return differences.abs().sum(-1)
    if p == math.inf:
        return differences.abs().amax(-1)
    total = (differences.square() if p == 2 else _power(differences.abs(), p, differences == 0)).sum(-1)
    return _power(total, 1 / p, total == 0)


def _euclidean_by_product(x1: Tensor, x2: Tensor) -> Tensor:
    sizes = x1.square().sum(-1).unsqueeze(-1) + x2.square().sum(-1).unsqueeze(-2)
    squares = sizes - 2 * (x1 @ x2.mT)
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


def pdist(input: Tensor, p: float = 2.0) -> Any:
    if input.ndim != 2 or p < 0:
        return NotImplemented
    first, second = torch.triu_indices(len(input), len(input), 1, device=input.device)
    return _length(input.index_select(0, first) - input.index_select(0, second), p)


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    torch.cdist: by_formula(torch.cdist, cdist),
    torch.pdist: by_formula(torch.pdist, pdist),
}
