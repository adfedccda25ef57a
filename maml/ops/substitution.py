"""Replace a fused operator by its formula in ordinary operators, which autograd takes to any order."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from maml import torch_private
from maml.ops.autocast import autocast_enabled, without_autocast
from maml.ops.chooser import Chooser

WRITTEN_OUT = "written out"


def gradient_possible(*tensors: Tensor | None) -> bool:
    """Whether a result may be differentiated. Under a transform, `requires_grad` does not tell."""
    if torch.jit.is_tracing():  # A formula would fix its shapes in the trace, which is checked under no_grad.
        return False
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        return True
    return torch_private.transformed()


def is_dense(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor.is_nested


def is_dense_float(tensor: Any) -> bool:
    return is_dense(tensor) and tensor.is_floating_point()


def widened(value: Any) -> Any:
    """Fused kernels compute half-precision operands in float32, so the formulas do too."""
    narrow = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if narrow else value


def call_on(change: Callable[[Any], Any], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` with each of its arguments changed."""
    return function(*map(change, args), **{name: change(value) for name, value in kwargs.items()})


def detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def by_formula(
    stock: Callable[..., Tensor],
    formula: Callable[..., Tensor],
    *,
    needed: Callable[..., bool] = lambda *args, **kwargs: True,
    autocast_widens: bool = True,
) -> Callable[..., Any]:
    """A substitute for `stock`, whose signature `formula` has.

    The stock forward pass still runs, to reject bad input in its own words and to settle the dtype.
    It is skipped under `torch.func`, where it would be a loop over samples.
    """

    def substitute(chooser: Chooser, *args: Any, **kwargs: Any) -> Any:
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        floats = [tensor for tensor in tensors if tensor.is_floating_point()]
        if not floats or not gradient_possible(*floats) or not needed(*args, **kwargs):
            return NotImplemented
        if not all(map(is_dense, tensors)) or floats[0].numel() == 0:
            return NotImplemented
        dtype = floats[0].dtype
        if not torch_private.transforms_active():
            dtype = call_on(detached, stock, *args, **kwargs).dtype
        elif autocast_enabled(floats[0].device) and autocast_widens:
            dtype = torch.promote_types(dtype, torch.float32)
        with without_autocast(floats[0].device):
            result = call_on(widened, formula, *args, **kwargs)
        if result is NotImplemented:
            return NotImplemented
        chooser.note(stock.__name__, WRITTEN_OUT)
        return result.to(dtype).contiguous()

    return substitute


def in_forward_mode(*args: Any, **kwargs: Any) -> bool:
    """`needed` for an operator whose reverse-mode derivatives are right at any order."""
    return torch_private.forward_mode_active()


def spellings(name: str) -> list[Any]:
    """`torch.NAME`, and the ATen spellings that exported models use. They share one signature."""
    operator = getattr(torch.ops.aten, name, None)
    if operator is None:  # A private operator that is gone, and so is called by nobody.
        return []
    overloads = [getattr(operator, each) for each in operator.overloads() if each in ("default", "no_stats")]
    return [getattr(torch, name, operator), operator, *overloads]


def entry_points(name: str, substitute: Callable[..., Any]) -> dict[Any, Callable[..., Any]]:
    return dict.fromkeys(spellings(name), substitute)
