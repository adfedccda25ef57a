"""Find the activation checkpoints and autograd Functions whose forward pass is running."""

import sys
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from maml.torch_private.modes import dispatch_modes
from maml.torch_private.self_tests import answering, closed_over, leaf, passes, private

_C: Any = torch._C


def _sees_forward_passes() -> bool:
    seen = []

    def look(x: Tensor) -> Tensor:
        seen.append((maybe_checkpointing(), in_function_forward(), len(_saving_hooks())))
        return x.clone()

    class Looking(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: look(x))

    with saved_tensors_hooks(Tensor.detach, Tensor.detach), saved_tensors_hooks(Tensor.clone, Tensor.clone):
        x = look(look(leaf()))
    look(Looking.apply(x))
    return seen == [(True, False, 2), (True, False, 2), (True, True, 0), (False, False, 0)]


def checkpoints_visible() -> bool:
    """Whether saved-tensor hooks can be inspected. If not, they must be forbidden under fast weights."""
    return passes(_sees_forward_passes)


@private(_sees_forward_passes, answering(True))
def maybe_checkpointing() -> bool:
    """Whether saved-tensor hooks are set or a Function's `forward` runs. If not, no checkpoint is running."""
    return _C._autograd._top_saved_tensors_default_hooks(False) is not None or not (
        _C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )


@private(_sees_forward_passes, answering(True))
def in_function_forward() -> bool:
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


@private(_sees_forward_passes, answering([]))
def _saving_hooks() -> list[Any]:
    """The packing function of each active pair of saved-tensor hooks."""
    autograd, stack = _C._autograd, list[Any]()
    top = partial(autograd._top_saved_tensors_default_hooks, False)

    def put_back() -> None:
        while top() in stack:
            autograd._pop_saved_tensors_default_hooks()
        for hooks in reversed(stack):
            autograd._push_saved_tensors_default_hooks(*hooks)

    try:
        # Only the top of this thread's stack of hooks can be read.
        while (hooks := top()) is not None:
            stack.append(hooks)
            autograd._pop_saved_tensors_default_hooks()
        put_back()
    except BaseException:  # An interrupt, perhaps half-way through putting them back.
        put_back()
        raise
    return [pack for pack, _ in stack]


def _rebinds_checkpoints() -> bool:
    from torch.utils.checkpoint import checkpoint

    recomputed, found = [], []

    def recompute(own: Any, *args: Any) -> None:
        recomputed.append(True)
        own(*args)

    def block(x: Tensor) -> Tensor:
        for frame in checkpoint_frames() or ():
            found.append(checkpoint_call(frame)[0])
            frame.recompute_fn = partial(recompute, frame.recompute_fn)
        return x.sin()

    checkpoint(block, leaf(), use_reentrant=False, preserve_rng_state=False).sum().backward()
    return found == [block] and recomputed == [True]


def checkpoint_frames() -> list[Any] | None:
    """The state of each non-reentrant checkpoint whose forward pass is running.

    Fallback: None, if some hooks may be a checkpoint's, and checkpoints are not as this function expects.
    """
    hooks = [pack for pack in _saving_hooks() if not str(getattr(pack, "__module__", "")).startswith("maml.")]
    # The self-test imports PyTorch's compiler, so it runs only once there are hooks to identify.
    if hooks and not passes(_rebinds_checkpoints):
        return None
    frames = []
    for cell in (cell for pack in hooks for cell in getattr(pack, "__closure__", None) or ()):
        with suppress(ValueError):  # The variable has not been assigned yet.
            frames += [cell.cell_contents] if hasattr(cell.cell_contents, "recompute_fn") else []
    return frames


def checkpoint_call(frame: Any) -> tuple[Any, dict[str, Any] | None]:
    """The function that a checkpoint runs, and its keyword dict, which is a new object in each call.

    On PyTorch 2.11 the dict cannot be reached from here, and is None.
    """
    return closed_over(frame.recompute_fn, "fn"), closed_over(frame.recompute_fn, "kwargs")


def recompute_function(state: Any) -> Any:
    """What a checkpoint's backward pass calls. `state` is a frame, or a reentrant checkpoint's context."""
    return state.recompute_fn if hasattr(state, "recompute_fn") else state.run_function


def set_recompute_function(state: Any, function: Any) -> None:
    setattr(state, "recompute_fn" if hasattr(state, "recompute_fn") else "run_function", function)


def starting_checkpoint() -> tuple[Any, tuple[Any, ...], dict[str, Any]] | None:
    """The block, arguments and keywords of the non-reentrant checkpoint that is reading `Tensor.device`.

    That read is the last call that a function mode sees before the block runs. Fallback: None, and the
    caller takes the block's first operator for its start.
    """
    frame: Any = sys._getframe(2)
    while frame is not None and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__name__") != "torch.utils.checkpoint":
        return None
    while frame is not None and frame.f_globals.get("__name__", "").startswith("torch.utils."):
        if frame.f_code.co_name.startswith("_checkpoint_without_reentrant_generator"):
            names = frame.f_locals
            return (
                (names["fn"], names["args"], names["kwargs"])
                if {"fn", "args", "kwargs"} <= {*names}
                else None
            )
        frame = frame.f_back
    return None


def reentrant_checkpoints() -> list[Any]:
    """The context of each reentrant checkpoint whose forward pass is running.

    Fallback: an empty list. The checkpoint is then treated like any other autograd Function.
    """
    function = getattr(sys.modules.get("torch.utils.checkpoint"), "CheckpointFunction", None)
    if function is None or not in_function_forward():
        return []
    code, found = function.forward.__code__, []
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_code is code:
            found.append(frame.f_locals[code.co_varnames[0]])
        frame = frame.f_back
    return [context for context in found if hasattr(context, "run_function")]


def replaying_operators() -> bool:
    """Whether a selective checkpoint is storing or replaying results. Fallback: no, and PyTorch raises."""
    modes = dispatch_modes()
    return bool(modes) and any(mode.__module__ == "torch.utils.checkpoint" for mode in modes)
