"""Every private PyTorch call that the package makes.

Each wrapper says what happens on a PyTorch that lacks the call: slower or louder, never wrong.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

try:
    from torch.utils import pytree as _trees  # type: ignore[attr-defined]
except ImportError:  # The public name is planned, but has not shipped.
    from torch.utils import _pytree as _trees

tree_flatten = _trees.tree_flatten
tree_unflatten = _trees.tree_unflatten
tree_map = _trees.tree_map

_C: Any = torch._C


def gradient_requested(node: Any) -> bool:
    """Whether the running backward pass wants a gradient for `node`. Way out: it does."""
    try:
        return bool(_C._will_engine_execute_node(node))
    except (AttributeError, RuntimeError, TypeError):
        # Also raised for a leaf that `autograd.grad` was asked for, and outside the engine.
        return True


def conv_backend(x: Tensor, weight: Tensor, *geometry: Any) -> str | None:
    """ATen's name for the backend that `torch.convolution` would pick. Way out: None."""
    try:
        backend = _C._select_conv_backend(x, weight, None, *geometry)
        # Python has no name for the member that follows Mkldnn.
        unnamed = backend.name == "???" and int(backend) == int(type(backend).Mkldnn) + 1
        return "MkldnnTranspose" if unnamed else str(backend.name)
    except (AttributeError, RuntimeError, TypeError):
        return None


def conv_keeps_channels_last(x: Tensor, weight: Tensor, *geometry: Any) -> bool:
    """Whether that backend works in channels-last on these operands. Way out: yes, as most do."""
    try:
        backend = _C._select_conv_backend(x, weight, None, *geometry)
        return bool(_C._conv_determine_backend_memory_format(x, weight, backend) != torch.contiguous_format)
    except (AttributeError, RuntimeError, TypeError):
        return True


def transforms_active() -> bool:
    """Whether a `torch.func` transform is running. Way out: yes, whose code paths are right anywhere."""
    try:
        return bool(_C._are_functorch_transforms_active())
    except AttributeError:
        return True


def forward_mode_active() -> bool:
    """Whether tensors may carry forward-mode tangents. Way out: yes."""
    return getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0


def innermost_function_mode() -> Any:
    """The `TorchFunctionMode` that sees calls first. Way out: None, so that one more is entered."""
    try:
        depth = _C._len_torch_function_stack()
        return _C._get_function_stack_at(depth - 1) if depth else None
    except AttributeError:
        return None


def version(tensor: Tensor) -> int:
    """A count of the in-place writes to `tensor`. Way out: as for `vmap_level`."""
    return int(tensor._version)


def untracked_view(tensor: Tensor, size: tuple[int, ...]) -> Tensor:
    """`tensor.view(size)` for a tensor that nothing else holds. Way out: the ordinary view.

    An in-place operator on an ordinary view makes autograd copy the whole base in the backward pass.
    """
    try:
        return torch.ops.aten._unsafe_view.default(tensor, size)
    except AttributeError:
        return tensor.view(size)


def vmap_level() -> int | None:
    """The level of the innermost transform, if that is a `vmap`.

    Way out, for this and the next three: the error reaches `meta_backward`, which reports it and
    runs its tasks one at a time.
    """
    top = _C._functorch.peek_interpreter_stack()
    return top.level() if top is not None and top.key() == _C._functorch.TransformType.Vmap else None


def unwrap_batched(tensor: Tensor, level: int) -> tuple[Tensor, int | None]:
    """The whole tensor behind a `vmap` slice, and its mapped axis (None if it is not mapped)."""
    return _C._functorch._unwrap_batched(tensor, level)  # type: ignore[no-any-return]


def wrap_batched(tensor: Tensor, axis: int, level: int) -> Tensor:
    return _C._functorch._add_batch_dim(tensor, axis, level)  # type: ignore[no-any-return]


@contextmanager
def outside_transform() -> Iterator[None]:
    """Suspend the innermost transform."""
    saved = _C._functorch.pop_dynamic_layer_stack()
    try:
        yield
    finally:
        _C._functorch.push_dynamic_layer_stack(saved)
