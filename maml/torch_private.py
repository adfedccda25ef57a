"""Every private PyTorch call that the package makes.

Each wrapper says what happens on a PyTorch that lacks the call: slower or louder, never wrong.
"""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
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
_OLD_VMAP = getattr(_C, "_parse_dispatch_key", lambda name: None)("VmapMode")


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
    """Whether a `torch.func` transform is running, or autograd's own older `vmap`.

    Way out: yes, whose code paths are right anywhere.
    """
    try:
        return bool(
            _C._are_functorch_transforms_active() or _C._dispatch_tls_is_dispatch_key_included(_OLD_VMAP)
        )
    except (AttributeError, TypeError):
        return True


def forward_mode_active() -> bool:
    """Whether tensors may carry forward-mode tangents. Way out: yes."""
    return getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0


def transformed() -> bool:
    """Either of those two. Then `requires_grad` does not tell what will be differentiated."""
    return transforms_active() or forward_mode_active()


def innermost_function_mode() -> Any:
    """The `TorchFunctionMode` that sees calls first. Way out: None, so that one more is entered."""
    try:
        depth = _C._len_torch_function_stack()
        return _C._get_function_stack_at(depth - 1) if depth else None
    except AttributeError:
        return None


def unintercepted() -> AbstractContextManager[Any]:
    """A context whose calls no `TorchFunctionMode` sees. Way out: they are seen, which costs time."""
    return getattr(_C, "DisableTorchFunction", nullcontext)()  # type: ignore[no-any-return]


def version(tensor: Tensor) -> int:
    """A count of the in-place writes to `tensor`. Way out: as for `vmap_level`."""
    return int(tensor._version)


def is_view(tensor: Tensor) -> bool:
    """Whether autograd tracks `tensor` as a view of another. Way out: yes."""
    return getattr(tensor, "_base", tensor) is not None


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


def functionalizing() -> bool:
    """Whether `torch.func.functionalize` is running. Way out: no, and then that raises by itself."""
    try:
        stack = _C._functorch.get_interpreter_stack() or ()
        return any(layer.key() == _C._functorch.TransformType.Functionalize for layer in stack)
    except AttributeError:
        return False


def forward_mode_on() -> Any:
    """A context that turns tangents back on, inside a Function's `jvp`. Way out: the error."""
    return torch.autograd.forward_ad._set_fwd_grad_enabled(True)


def old_vmap_level(tensor: Tensor) -> int:
    """The innermost level at which `is_grads_batched` or `vectorize` has mapped `tensor`, or 0.

    Way out, for this and the next two: 0, since a PyTorch without these calls has no such tensors.
    """
    level = 0
    try:
        while _C._functorch.is_legacy_batchedtensor(tensor):
            level += 1
            tensor = torch._remove_batch_dim(tensor, level, 1, 0)
    except AttributeError:
        return 0
    return level


def unwrap_old_batched(tensor: Tensor, level: int) -> Tensor:
    """The whole tensor behind a slice that is mapped at `level`, with the mapped axis first."""
    return torch._remove_batch_dim(tensor, level, 1, 0)


def wrap_old_batched(tensor: Tensor, axis: int, level: int) -> Tensor:
    return torch._add_batch_dim(tensor, axis, level)


def checkpoints_visible() -> bool:
    """Whether `checkpoint_frames` works. Its callers' way out: they refuse checkpointing."""
    return hasattr(getattr(_C, "_autograd", None), "_top_saved_tensors_default_hooks")


def maybe_checkpointing() -> bool:
    """A quick test before the next two: saved-tensor hooks are set, or a Function's `forward` runs."""
    try:
        return _C._autograd._top_saved_tensors_default_hooks(False) is not None or not (
            _C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
        )
    except (AttributeError, TypeError):
        return True


def checkpoint_frames() -> list[Any]:
    """The state of each non-reentrant checkpoint whose forward pass is running, with its `recompute_fn`.

    Way out, should that state move: using it raises.
    """
    if not checkpoints_visible():
        return []
    autograd, stack = _C._autograd, []
    try:
        # Only the top of this thread's stack of hooks can be read.
        while (hooks := autograd._top_saved_tensors_default_hooks(False)) is not None:
            autograd._pop_saved_tensors_default_hooks()
            stack.append(hooks)
    finally:
        for hooks in reversed(stack):
            autograd._push_saved_tensors_default_hooks(*hooks)
    return [
        _closed_over(pack, "frame")
        for pack, _ in stack
        if getattr(pack, "__qualname__", "").startswith("_checkpoint_hook.")
    ]


def checkpoint_call(frame: Any) -> tuple[Any, dict[str, Any] | None]:
    """The block of a checkpoint's state, and its keywords: a dict that is new with each call.

    PyTorch 2.11 keeps those elsewhere, and they are None.
    """
    return _closed_over(frame.recompute_fn, "fn"), _closed_over(frame.recompute_fn, "kwargs")


def starting_checkpoint() -> tuple[Any, tuple[Any, ...], dict[str, Any]] | None:
    """The block, arguments and keywords of the non-reentrant checkpoint that is reading `Tensor.device`.

    That is its last call that a mode can see before the block runs. Way out: None, and the block's
    first operator stands for its start.
    """
    frame: Any = sys._getframe(2)
    while frame is not None and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__name__") != "torch.utils.checkpoint":
        return None
    while frame is not None and frame.f_globals.get("__name__", "").startswith("torch.utils."):
        if frame.f_code.co_name.startswith("_checkpoint_without_reentrant_generator"):
            names = frame.f_locals
            return (names["fn"], names["args"], names["kwargs"]) if "kwargs" in names else None
        frame = frame.f_back
    return None


def functionally_called() -> list[Any]:
    """The module of each `functional_call` that is running. Way out: none, beyond those a block names."""
    code = getattr(getattr(torch.nn.utils.stateless, "_functional_call", None), "__code__", None)
    found = []
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_code is code:
            found.append(frame.f_locals.get("module"))
        frame = frame.f_back
    return found


def tensor_tables(module: torch.nn.Module) -> tuple[Any, Any]:
    """The tables of the module's own parameters and buffers. Way out: the error."""
    return module._parameters, module._buffers


def higher_weights(module: torch.nn.Module) -> list[list[Any]]:
    """The lists from which a module of `higher` refills its parameters at each call. Way out: none."""
    patched: Any = module
    box = _closed_over(type(module).forward, "params_box") if hasattr(type(module), "_wrapped_name") else None
    return [] if box is None else [box, patched.root._fast_params]


def is_sharded(module: torch.nn.Module) -> bool:
    """Whether FSDP swaps the module's parameters, also for a recomputation. Way out: no."""
    return "_is_fsdp_managed_module" in vars(module)


def _dispatch_modes() -> list[type]:
    try:
        return [type(_C._get_dispatch_stack_at(i)) for i in range(_C._len_torch_dispatch_stack())]
    except AttributeError:
        return []


def replaying_operators() -> bool:
    """Whether a selective checkpoint is storing or replaying results. Way out: no."""
    return any(mode.__module__ == "torch.utils.checkpoint" for mode in _dispatch_modes())


def foreign_dispatch_modes() -> tuple[type, ...]:
    """The classes of the active dispatch modes that are not PyTorch's own. Way out: none."""
    return tuple(mode for mode in _dispatch_modes() if not mode.__module__.startswith("torch."))


def _closed_over(function: Any, name: str) -> Any:
    names = function.__code__.co_freevars
    return function.__closure__[names.index(name)].cell_contents if name in names else None


def reentrant_checkpoints() -> list[Any]:
    """The context of each reentrant checkpoint whose forward pass is running, with its `run_function`."""
    module = sys.modules.get("torch.utils.checkpoint")
    if module is None or getattr(_C, "_is_fwd_grad_enabled", bool)():
        return []
    code, found = module.CheckpointFunction.forward.__code__, []
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_code is code:
            found.append(frame.f_locals[code.co_varnames[0]])
        frame = frame.f_back
    return [context for context in found if hasattr(context, "run_function")]


def function_behind(node: Any) -> Any:
    """The `autograd.Function` class that made `node`. None for PyTorch's own nodes, and as the way out."""
    function = getattr(type(node), "_forward_cls", None)
    # `torch.func` wraps a Function in one of its own making, once per transform.
    while function is not None and function.setup_context.__module__.startswith("torch._functorch."):
        inner = _closed_over(function.setup_context, "autograd_function")
        if inner is None:
            break
        function = inner
    return function


def is_once_differentiable(function: Any) -> bool:
    """Whether the class's `backward` has that decorator. Way out: no, and its cut graph gets a warning."""
    backward = function.backward
    while backward is not None:
        if getattr(backward, "__code__", None) is _ONCE_DIFFERENTIABLE:
            return True
        backward = getattr(backward, "__wrapped__", None)
    return False


_ONCE_DIFFERENTIABLE = torch.autograd.function.once_differentiable(lambda ctx: None).__code__


def used_batch_statistics(node: Any) -> bool:
    """Whether a node of stock batch norm's second derivative is of training mode. Way out: yes."""
    return bool(getattr(node, "_saved_train", True))


def uncompiled_attributes(module: torch.nn.Module) -> dict[str, Any]:
    """Instance attributes with which a compiled module runs eagerly. Way out: none, and it raises later."""
    attributes = vars(module)
    if attributes.get("_compiled_call_impl") is not None:
        return {"_compiled_call_impl": None}
    if "dynamo_ctx" in attributes and "_orig_mod" in attributes["_modules"]:
        return {"forward": attributes["_modules"]["_orig_mod"].__call__}
    return {}
