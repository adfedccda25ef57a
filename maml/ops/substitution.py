"""Replace a fused operator by its formula in ordinary operators, which autograd takes to any order."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from maml import torch_private
from maml.ops.context import Chooser, autocast_enabled, without_autocast

WRITTEN_OUT = "written out"
# Those of ATen's overloads that take the same arguments as the function of that name.
_OVERLOADS = ("default", "no_stats", "two", "int_Tensor")
_USUAL_NAMES = {"axis": "dim", "x2": "other", **dict.fromkeys(("self", "x", "x1", "a"), "input")}


def gradient_possible(*tensors: Tensor | None) -> bool:
    """Whether a result may be differentiated. Under a transform, `requires_grad` does not tell."""
    if torch.jit.is_tracing():  # A formula would fix its shapes in the trace, which is checked under no_grad.
        return False
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        return True
    return torch_private.transformed()


def is_checkpointed_without_tangents(*tensors: Tensor | None) -> bool:
    """A checkpoint must save the same tensors again when a backward pass in forward mode recomputes it."""
    return torch_private.maybe_checkpointing() and all(
        t is None or unpack_dual(t).tangent is None for t in tensors
    )


def is_dense(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor.is_nested


def is_dense_float(tensor: Any) -> bool:
    return is_dense(tensor) and tensor.is_floating_point()


def is_symbolic(*sizes: Any) -> bool:
    """Whether `make_fx` keeps one of these sizes open. A loop over it, or `len`, would fix it."""
    return any(isinstance(size, torch.SymInt) for size in sizes)


def widened(value: Any) -> Any:
    """Fused kernels compute half-precision operands in float32, so the formulas do too."""
    narrow = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if narrow else value


def computed_in(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matrix product takes `tensor`, which autocast may lower."""
    if tensor.is_floating_point() and tensor.dtype != torch.float64 and autocast_enabled(tensor.device):
        return torch.get_autocast_dtype(tensor.device.type)
    return tensor.dtype


def mapped_axis_first(tensor: Tensor, axis: int | None, count: int) -> Tensor:
    """A tensor that `vmap` does not map is expanded. Left to broadcast, its gradients would be summed."""
    if axis is None:
        return tensor.expand(count, *tensor.shape)
    return tensor.movedim(axis, 0) if axis else tensor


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
        elif autocast_enabled(floats[0].device):
            dtype = torch.promote_types(dtype, torch.float32)
        with without_autocast(floats[0].device):
            result = call_on(widened, formula, *args, **kwargs)
        if result is NotImplemented:
            return NotImplemented
        chooser.note(stock.__name__, WRITTEN_OUT)
        return result.to(dtype).contiguous()

    return substitute


def by_derivatives_of(
    formula: Callable[..., Any], name: str, *stocks: Any, needed: Callable[..., bool] | None = None
) -> dict[Any, Callable[..., Any]]:
    """Substitutes for `stocks`, which keep stock's results to the bit and take `formula`'s derivatives.

    Each of `stocks` has `formula`'s signature. It runs first, so the formula meets no bad input. Where an
    operator has several results, the formula gives a tuple, with None for those that have no derivative.
    """

    def substitute(stock: Any, in_place: bool, chooser: Chooser, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.pop("out", None) is not None or (needed is not None and not needed()):
            return NotImplemented
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if not gradient_possible(*tensors) or not all(is_dense(t) and t.numel() for t in tensors):
            return NotImplemented
        if not any(t.is_floating_point() or t.is_complex() for t in tensors):
            return NotImplemented
        target = args[0] if in_place else None
        if target is not None:
            if target.is_leaf and target.requires_grad:
                return NotImplemented  # For stock's error.
            args = (target.clone(), *args[1:])
        values = call_on(detached, stock, *((args[0].clone(), *args[1:]) if in_place else args), **kwargs)
        with without_autocast(tensors[0].device):
            results = call_on(widened, formula, *args, **usual_names(kwargs))
        if results is NotImplemented:
            return NotImplemented
        chooser.note(name, WRITTEN_OUT)
        if isinstance(values, tuple):
            return type(values)(list(map(_graft, values, results)))
        return _graft(values, results) if target is None else target.copy_(_graft(values, results))

    return {stock: partial(substitute, stock, is_in_place(stock)) for stock in stocks}


def usual_names(kwargs: dict[str, Any]) -> dict[str, Any]:
    """PyTorch's built-in functions also take NumPy's keywords, and ATen's say `self`."""
    return {_USUAL_NAMES.get(name, name): value for name, value in kwargs.items()}


def is_in_place(function: Any) -> bool:
    return bool(function.__name__.partition(".")[0].endswith("_"))


def _graft(value: Tensor, result: Tensor | None) -> Tensor:
    """`value`, with the derivatives of `result`. Adding a difference would turn infinities into NaN."""
    if result is None:
        return value
    grafted = torch.empty_like(value).copy_(result)
    grafted.detach().copy_(value)
    return grafted


def in_forward_mode(*args: Any, **kwargs: Any) -> bool:
    """`needed` for an operator whose reverse-mode derivatives are right at any order."""
    return torch_private.forward_mode_active()


def spellings(name: str) -> list[Any]:
    """`torch.NAME`, and the ATen spellings that exported models use. They share one signature."""
    operator = getattr(torch.ops.aten, name, None)
    if operator is None:  # A private operator that is gone, and so is called by nobody.
        return []
    overloads = [getattr(operator, each) for each in operator.overloads() if each in _OVERLOADS]
    return [getattr(torch, name, operator), operator, *overloads]


def every_spelling(*names: str) -> list[Any]:
    """Each operator's `spellings`, its method, in-place forms and namesakes in `linalg` and `special`."""
    found = [
        *(getattr(home, name, None) for home in (torch.linalg, torch.special) for name in names),
        *(getattr(Tensor, name + end, None) for name in names for end in ("", "_")),
    ]
    for name in names:
        for spelt in (name, f"{name}_", f"linalg_{name}", f"special_{name}"):
            found += spellings(spelt)
    return [function for function in found if function is not None]


def with_usual_names(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*args, **usual_names(kwargs))


def entry_points(name: str, substitute: Callable[..., Any]) -> dict[Any, Callable[..., Any]]:
    return dict.fromkeys(spellings(name), substitute)
