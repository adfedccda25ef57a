"""GELU in both forms and SiLU, each by its value, its gradient and its second derivative."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maml.ops.context import Chooser
from maml.ops.fused.formula import Formula, Tensors, apply, is_followed, is_large, with_tasks_first
from maml.ops.substitution import entry_points, widened

#: The approximate GELU is  x (1 + tanh(SLOPE (x + CUBIC x^3))) / 2.
SLOPE, CUBIC = math.sqrt(2 / math.pi), 0.044715
# Beyond this, either GELU's second derivative is zero in float64, and its powers of x might overflow.
_FLAT = 40.0
_aten = torch.ops.aten


def _activation(
    name: str,
    value: Callable[[Tensor], Tensor],
    gradient: Callable[[Tensor, Tensor], Tensor],
    curvature: Callable[[Tensor], Tensor],
) -> Formula:
    def second(v: Tensor, g: Tensor, x: Tensor) -> Tensors:
        return gradient(v, x), curvature(widened(x)) * g * v

    return Formula(name, value, lambda g, x: [gradient(g, x)], second)


def _gelu_curvature(x: Tensor) -> Tensor:
    square = x.clamp(-_FLAT, _FLAT).square()
    return torch.exp(square * -0.5) * torch.rsub(square, SLOPE, alpha=SLOPE / 2)


def _tanh_gelu_curvature(x: Tensor) -> Tensor:
    x = x.clamp(-_FLAT, _FLAT)
    cubic = x.square() * (SLOPE * CUBIC)
    tanh, inner = torch.tanh((cubic + SLOPE) * x), torch.rsub(cubic, SLOPE, alpha=-3)
    bracket = torch.addcmul(torch.add(inner, cubic, alpha=3), x * tanh, inner.square(), value=-1)
    return _aten.tanh_backward(bracket, tanh)  # type: ignore[no-any-return]


def _silu_gradient(g: Tensor, x: Tensor) -> Tensor:
    if not is_followed():
        return _aten.silu_backward(g, x)  # type: ignore[no-any-return]
    s = torch.sigmoid(widened(x))
    return g * s * (1 + x * (1 - s))


def _silu_curvature(x: Tensor) -> Tensor:
    s = torch.sigmoid(x)
    return _aten.sigmoid_backward(2 + x * torch.rsub(s, 1, alpha=2), s)  # type: ignore[no-any-return]


GELU = _activation("gelu", F.gelu, _aten.gelu_backward, _gelu_curvature)
TANH_GELU = _activation(
    "gelu with tanh",
    partial(F.gelu, approximate="tanh"),
    partial(_aten.gelu_backward, approximate="tanh"),
    _tanh_gelu_curvature,
)
SILU = _activation("silu", F.silu, _silu_gradient, _silu_curvature)


def activate(chooser: Chooser, formula: Formula, x: Any) -> Any:
    """NotImplemented unless `x` is large."""
    return with_tasks_first(lambda x: apply(chooser, formula, [x]), x) if is_large(x) else NotImplemented


def gelu(chooser: Chooser, input: Any = None, approximate: str = "none", **others: Any) -> Any:
    if others or approximate not in ("none", "tanh"):
        return NotImplemented
    return activate(chooser, GELU if approximate == "none" else TANH_GELU, input)


def silu(chooser: Chooser, input: Any = None, inplace: bool = False, **others: Any) -> Any:
    return NotImplemented if inplace or others else activate(chooser, SILU, input)


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    F.gelu: gelu,
    F.silu: silu,
    **entry_points("gelu", gelu),
    **entry_points("silu", silu),
}
