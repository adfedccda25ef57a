"""Private PyTorch calls about users' Functions and the wrappers of `torch.func`."""

from typing import Any

import torch
from torch import Tensor

from maml import torch_private

_C: Any = torch._C
# What `Function.apply` calls under `torch.func`, in sight of a function mode. Way out: None.
FUNCTION_CALL: Any = getattr(
    getattr(torch._functorch, "autograd_function", None), "custom_function_call", None
)


def transform_kinds() -> list[str]:
    """Grad, Jvp or Vmap for each running transform, the outermost first. Way out: the error."""
    return [layer.key().name for layer in _C._functorch.get_interpreter_stack() or ()]


def unwrapped(tensor: Tensor) -> Tensor:
    """The plain tensor behind every transform, with all mapped samples. Only to be read, not computed on."""
    tensor = torch.func.debug_unwrap(tensor)
    while level := torch_private.old_vmap_level(tensor):
        tensor = torch_private.unwrap_old_batched(tensor, level)
    return tensor


def any_of(tensor: Tensor) -> bool:
    """`tensor.any()`, over all mapped samples too. False for a tensor that has no values."""
    plain = unwrapped(tensor != 0)
    return not (plain.is_meta or isinstance(plain, torch._subclasses.FakeTensor)) and bool(plain.any())


def in_graph(tensor: Tensor) -> bool:
    """`requires_grad`, which `vmap` hides. Way out: the error."""
    if torch_private.transforms_active():
        tensor = tensor.clone()  # Drops the wrapper of a `vjp` that has ended, as any operator does.
    while _C._functorch.is_batchedtensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return (unwrapped(tensor) if torch_private.old_vmap_level(tensor) else tensor).requires_grad


def saves_tensors(node: Any) -> bool:
    """Whether a Python Function saved any. Reading `saved_tensors` would rerun a checkpoint. Way out: yes."""
    return bool(getattr(node, "_raw_saved_tensors", True))


def run_backward(node: Any, gradients: tuple[Tensor | None, ...]) -> list[Tensor]:
    """Call the backward of a Python or C++ Function's node, outside the engine. Way out: the error."""
    results, _ = torch_private.tree_flatten(getattr(node, "apply", node)(*gradients))
    return [result for result in results if isinstance(result, Tensor)]
