"""Run a model repeatably and in float64, whatever it was written for, and leave no trace."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from maml import torch_private
from maml.functional.weights import Rebindable, Tensors
from maml.policy import recomputation
from maml.randomness import RandomState, foreign_streams
from maml.torch_private import Mode
from maml.trees import tree_map

T = TypeVar("T")

_WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}
_NARROWING = (Tensor.float, Tensor.half, Tensor.bfloat16)


def wide_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to(_WIDER.get(tensor.dtype, tensor.dtype), copy=True)


def run_wide(model: Rebindable, fn: Callable[[], T]) -> T:
    """Call `fn` while the model holds float64 copies of its tensors."""
    parameters = {name: wide_copy(p).requires_grad_(p.requires_grad) for name, p in model.parameters.items()}
    return model.run(parameters, {name: wide_copy(buffer) for name, buffer in model.buffers.items()}, fn)


def run_repeatably(model: Rebindable, weights: Tensors, fn: Callable[[], T]) -> T:
    """Call `fn` with these weights. Every such call sees the same buffers and the same random draws."""
    with _rewinding(model.model):
        return model.run(weights, model.copy_buffers(), fn)


class Widening(Mode):
    """Widens what copying the weights cannot: `x.float()`, a fresh hidden state, a loss's class weights."""

    def __enter__(self) -> Self:
        # A checkpoint recomputes its block in a backward pass, which no mode reaches.
        recomputation.enter(lambda reentrant: widely)
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        recomputation.leave()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch_private.maybe_checkpointing():
            recomputation.bind_checkpoints()
        if getattr(func, "__name__", "").lstrip("_") == "grouped_mm":
            func = partial(_grouped_product, func)
        elif func in _NARROWING:
            func = Tensor.double
        elif func is Tensor.type:
            args = [torch.float64 if arg is torch.FloatTensor else arg for arg in args]
        args, kwargs = tree_map(_widen, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return _widen(result) if isinstance(result, Tensor) else result


def widely(fn: Callable[[], T]) -> T:
    with Widening():
        return fn()


def _grouped_product(func: Any, a: Tensor, b: Tensor, offs: Tensor | None = None, **settings: Any) -> Any:
    """`grouped_mm` has no float64 kernel. A mixture of experts gives each group of rows its own matrix."""
    if offs is None or (a.ndim, b.ndim) != (2, 3) or settings.get("bias") is not None:
        return func(a, b, offs=offs, **settings)
    *groups, rest = a.tensor_split(offs.tolist())
    products = [rows @ matrix for rows, matrix in zip(groups, b, strict=True)]
    return torch.cat([*products, rest.new_zeros(len(rest), b.shape[-1])])


def _widen(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(_WIDER[value.dtype]) if value.dtype in _WIDER else value
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


def _rewinding(model: nn.Module) -> RandomState:
    """A context that puts every random generator that the model is likely to use back where it was."""
    own = [v for m in model.modules() for v in vars(m).values() if isinstance(v, torch.Generator)]
    return RandomState([torch.default_generator, *torch.cuda.default_generators, *own, *foreign_streams()])


def hold_spectral_norms(model: Rebindable, forward: Callable[[], object]) -> None:
    """Stop their power iterations until the enclosing `run_wide` ends.

    Autograd takes the singular vectors as constants, so the differences must too.
    """
    layers = [
        module
        for module in model.model.modules()
        if hasattr(module, "n_power_iterations")
        or (hasattr(module, "weight_orig") and hasattr(module, "weight_u"))
    ]
    if layers:
        with _rewinding(model.model):
            forward()  # The vectors are random until the first call.
    for layer in layers:
        layer.training = False
