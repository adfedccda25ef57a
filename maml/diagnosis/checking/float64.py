"""Run a model repeatably and in float64, whatever it was written for, and leave no trace."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from maml.functional.weights import Rebindable, Tensors
from maml.randomness import RandomState, foreign_streams
from maml.torch_private import Mode, tree_map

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

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NARROWING:
            func = Tensor.double
        elif func is Tensor.type:
            args = [torch.float64 if arg is torch.FloatTensor else arg for arg in args]
        args, kwargs = tree_map(_widen, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return _widen(result) if isinstance(result, Tensor) else result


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
