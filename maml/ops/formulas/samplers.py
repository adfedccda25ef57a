"""Reparameterised samples that PyTorch can differentiate only once."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from maml.ops.context import Chooser
from maml.ops.formulas.first_order import first_order_only
from maml.ops.substitution import gradient_possible, spellings

_NO_SECOND_DERIVATIVE = (
    "Gamma.rsample (_standard_gamma), which Chi2, StudentT and others use too, has neither a second "
    "derivative nor a forward mode in its concentration. Detach the concentration, use a distribution "
    "such as LogNormal, or use first_order=True."
)


def standard_gamma(
    stock: Callable[..., Tensor], chooser: Chooser, input: Tensor, *args: Any, **kwargs: Any
) -> Any:
    if not gradient_possible(input):
        return NotImplemented
    return stock(first_order_only(input, _NO_SECOND_DERIVATIVE, others_are_right=True), *args, **kwargs)


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    stock: partial(standard_gamma, stock) for stock in spellings("_standard_gamma")
}
