"""Activations whose higher derivatives are missing or NaN in stock PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maml import torch_private
from maml.ops.context import Chooser
from maml.ops.substitution import WRITTEN_OUT, entry_points, gradient_possible, is_dense_float, widened


def hardsigmoid(chooser: Chooser, input: Tensor, inplace: bool = False) -> Any:
    if not is_dense_float(input) or not gradient_possible(input):
        return NotImplemented
    chooser.note("hardsigmoid", WRITTEN_OUT)
    # Like the stock kernel, and unlike `clamp`, `relu6` has slope 0 at its corners.
    y = F.relu6(widened(input) + 3) / 6
    return input.copy_(y) if inplace else y.to(input.dtype)


def mish(chooser: Chooser, input: Tensor, inplace: bool = False) -> Any:
    """Stock PyTorch's second derivative is NaN where `exp(input)` overflows."""
    if not is_dense_float(input) or not gradient_possible(input):
        return NotImplemented
    chooser.note("mish", WRITTEN_OUT)
    x = widened(input.clone() if inplace else input)
    y = x * torch.tanh(F.softplus(x))
    return input.copy_(y) if inplace else y.to(input.dtype)


def glu(chooser: Chooser, input: Tensor, dim: int = -1) -> Any:
    if not torch_private.forward_mode_active() or not is_dense_float(input):
        return NotImplemented
    if not -input.ndim <= dim < input.ndim or input.shape[dim] % 2 or input.numel() == 0:
        return NotImplemented
    chooser.note("glu", WRITTEN_OUT)
    signal, gate = widened(input).chunk(2, dim)
    return (signal * torch.sigmoid(gate)).to(input.dtype)


def rrelu(
    chooser: Chooser,
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Any:
    """Stock PyTorch has no `vmap` rule for it, and no forward mode in place."""
    if training or lower > upper or not is_dense_float(input) or not gradient_possible(input):
        return NotImplemented
    chooser.note("rrelu", "leaky_relu with the mean slope")
    return F.leaky_relu(input, (lower + upper) / 2, inplace)


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    F.hardsigmoid: hardsigmoid,
    **entry_points("hardsigmoid", hardsigmoid),
    **entry_points("hardsigmoid_", partial(hardsigmoid, inplace=True)),
    F.mish: mish,
    F.glu: glu,
    F.rrelu: rrelu,
}
