"""Special functions whose higher derivatives are NaN, or cancel to noise, in stock PyTorch."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from maml.ops.substitution import by_derivatives_of, every_spelling, in_forward_mode, is_symbolic, spellings

# Enough for a third derivative to double precision, where the series' argument is below 1.
_TERMS = range(11)
_SINC = [(-1) ** k / math.factorial(2 * k + 1) for k in _TERMS]
_I0 = [1 / (4**k * math.factorial(k) ** 2) for k in _TERMS]
_I1_OVER_X = [term / (2 * k + 2) for k, term in enumerate(_I0)]


def logaddexp(log_base: float, input: Tensor, other: Tensor) -> Tensor:
    """Stock PyTorch divides by `1 + exp(gap)`, which overflows. Here the exponent is never positive."""
    first = input.real >= other.real
    high, low = torch.where(first, input, other), torch.where(first, other, input)
    gap = (low - high).masked_fill(high.isinf(), -math.inf)
    return high + (gap * log_base).exp().log1p() / log_base


def _series_near_zero(
    stock: Callable[[Tensor], Tensor], scale: float, power: int, terms: Sequence[float], input: Tensor
) -> Tensor:
    """`z ** power` times a series in `z * z`, where `z = scale * input` is small. Stock divides by `z`."""
    near = input.abs() < 1 / scale
    # Each branch gets harmless arguments where the other is taken, as zero times NaN is NaN.
    z = scale * input.masked_fill(~near, 0)
    square = z * z
    series = square * terms[-1] + terms[-2]
    for term in reversed(terms[:-2]):
        series = series * square + term
    return torch.where(near, series * z if power else series, stock(input.masked_fill(near, 1)))


def _scan(combine: Callable[[Tensor, Tensor], Tensor], input: Tensor, dim: int) -> Any:
    """The running results of `combine`, by doubling."""
    if not isinstance(dim, int) or input.ndim == 0 or is_symbolic(input.shape[dim]):
        return NotImplemented
    total, reach = input.movedim(dim, 0), 1
    while reach < len(total):
        total = torch.cat((total[:reach], combine(total[reach:], total[:-reach])))
        reach *= 2
    return total.movedim(0, dim)


def logcumsumexp(input: Tensor, dim: int) -> Any:
    """Stock PyTorch takes the logarithm of the gradient, which may well be zero."""
    return _scan(partial(logaddexp, 1.0), input, dim)


def cumprod(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    """Stock's forward mode divides by the input, and is right at zeros only to first order."""
    return _scan(torch.mul, input.to(dtype or input.dtype), dim)


def _safe_softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """The softmax of decomposed attention, which gives zeros for a row that is all masked."""
    masked = input.isneginf().all(dim, keepdim=True)
    return input.masked_fill(masked, 0).softmax(dim, dtype).masked_fill(masked, 0)


_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "logaddexp": partial(logaddexp, 1.0),
    "logaddexp2": partial(logaddexp, math.log(2)),
    "logcumsumexp": logcumsumexp,
    "sinc": partial(_series_near_zero, torch.sinc, math.pi, 0, _SINC),
    "i0": partial(_series_near_zero, torch.i0, 1.0, 0, _I0),
    "i1": partial(_series_near_zero, torch.special.i1, 1.0, 1, _I1_OVER_X),
}
SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    **by_derivatives_of(cumprod, "cumprod", *every_spelling("cumprod"), needed=in_forward_mode),
    **by_derivatives_of(_safe_softmax, "softmax", *spellings("_safe_softmax"), needed=in_forward_mode),
}
for _name, _formula in _FORMULAS.items():
    SUBSTITUTES |= by_derivatives_of(_formula, _name, *every_spelling(_name))
