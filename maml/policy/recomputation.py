"""Make activation checkpointing recompute a block under the policy and the weights of its first pass.

The recomputation runs inside a backward pass: later, perhaps on another thread, and with no
`TorchFunctionMode`. So whatever changes how a block computes opens a scope here, and each checkpoint
that starts within the scope gets its own recomputing function wrapped. Nothing shared is patched.
"""

import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from maml import torch_private
from maml.errors import PolicyWarning, UserError
from maml.state.held_weights import HeldWeights, modules_behind

# Calls a function in the circumstances of the first pass.
Replay = Callable[[Callable[[], Any]], Any]
# Called as a checkpoint starts, with the block if the checkpoint is reentrant and otherwise with None.
Capture = Callable[[Any], Replay]


def enter(capture: Capture, modules: Iterable[nn.Module] = ()) -> None:
    """Open a scope. Its `capture` must put back the weights of `modules` for a recomputation.

    A checkpoint that is already running does not capture the scope, as its block will open it again.
    """
    if torch_private.maybe_checkpointing():
        bind_checkpoints()
    _scopes.open.append((capture, modules))


def leave() -> None:
    _scopes.open.pop()
    _scopes.starting = None


def scope_unwinder() -> Callable[[], None]:
    """A function that leaves every scope that was opened since."""
    depth = len(_scopes.open)
    return lambda: _scopes.open.__delitem__(slice(depth, None))


def for_second_order(forward: Callable[[], Any]) -> Any:
    """Run a forward pass whose gradient will be differentiated, so that it skips first-order kernels."""
    enter(_capture_second_order)
    try:
        return forward()
    finally:
        leave()


def expects_second_order() -> bool:
    return any(capture is _capture_second_order for capture, _ in _scopes.open)


def _capture_second_order(reentrant: Any) -> Replay:
    return for_second_order


def function_calls() -> int:
    """A count that rises whenever an autograd Function's forward pass calls PyTorch within a scope."""
    return _scopes.function_calls


def notice_start() -> None:
    """Record the weights as a checkpoint reads its inputs' device, before its block can swap them."""
    call = torch_private.starting_checkpoint()
    if call is not None and torch.is_grad_enabled():
        block, args, keywords = call
        if _scopes.starting is None or _scopes.starting[0] is not keywords:
            _scopes.starting = keywords, block, _held_weights(block, *args, *keywords.values())


def bind_checkpoints() -> None:
    """Tie the running checkpoints to the open scopes. Call this before a block's first operator runs."""
    if torch_private.in_function_forward():
        _scopes.function_calls += 1
        if torch_private.forward_mode_active():
            torch_private.require_function_calls()
    frames = torch_private.checkpoint_frames()
    if frames is None:
        _cannot_follow()
    for frame in frames or ():
        if not isinstance(recompute := torch_private.recompute_function(frame), _Bound):
            block, keywords = torch_private.checkpoint_call(frame)
            torch_private.set_recompute_function(frame, bound := _Bound(recompute))
            starting = _scopes.starting
            if starting is not None and (
                starting[1] is block if keywords is None else starting[0] is keywords
            ):
                held, _scopes.starting = starting[2], None
            else:
                held = _held_weights(block, keywords)
            bound.capture(None, held.rewinding)
    for context in torch_private.reentrant_checkpoints():
        if not isinstance(block := torch_private.recompute_function(context), _Bound):
            torch_private.set_recompute_function(context, bound := _Bound(block))
            bound.capture(block, partial(_refuse_if_swapped, block, _held_weights(block)))


def _cannot_follow() -> None:
    if any(modules for _, modules in _scopes.open):
        torch_private.refusing("give fast weights to an activation checkpoint", "Turn checkpointing off. ")()
    warnings.warn(
        f"With PyTorch {torch.__version__}, an activation checkpoint recomputes its block outside the "
        "policy, and with the weights that the block has by then.",
        PolicyWarning,
        stacklevel=1,
    )


def _held_weights(*block_and_arguments: Any) -> HeldWeights:
    if not _scopes.open:
        return HeldWeights([])
    looked_after = {module for _, modules in _scopes.open for module in modules}
    modules = modules_behind([*block_and_arguments, *torch_private.functionally_called()])
    return HeldWeights([module for module in modules if module not in looked_after])


def _refuse_if_swapped(block: Any, held: HeldWeights, fn: Callable[[], Any]) -> Any:
    if held.swapped():
        raise reentrant_error(block, {})
    return fn()


def reentrant_error(block: Any, modules: Mapping[str, nn.Module]) -> UserError:
    block = block.function if isinstance(block, _Bound) else block
    block = getattr(block, "func", block)
    owner = getattr(block, "__self__", block)
    kind = getattr(block, "__qualname__", type(block).__name__)
    path = next((name for name, module in modules.items() if module is owner), "")
    return UserError(
        f"The block {f'{path} ({kind})' if path else kind} is checkpointed with use_reentrant=True, which "
        "supports neither fast weights nor second derivatives. Pass use_reentrant=False to checkpoint()."
    )


class _Bound:
    """A checkpoint's recomputing function, wrapped in the scopes and weights of its first pass."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._replays: list[Replay] = []
        self._transforms = _count_transforms()

    def capture(self, reentrant: Any, weights: Replay) -> None:
        # Not in `__init__`: a capture runs operators, and `bind_checkpoints` must find this in place.
        self._replays = [weights, *(capture(reentrant) for capture, _ in _scopes.open)]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call: Callable[[], Any] = partial(self.function, *args, **kwargs)
        for replay in reversed(self._replays):
            call = partial(replay, call)
        # Under a transform around the backward pass, operators would take routes that save other tensors.
        with ExitStack() as stack:
            for _ in range(_count_transforms() - self._transforms):
                stack.enter_context(torch_private.outside_transform())
            return call()


def _count_transforms() -> int:
    return len(torch_private.transform_kinds()) if torch_private.transforms_active() else 0


class _Scopes(threading.local):
    def __init__(self) -> None:
        self.open: list[tuple[Capture, Iterable[nn.Module]]] = []
        # The keywords, block and weights of a checkpoint whose block is about to run.
        self.starting: tuple[dict[str, Any], Any, HeldWeights] | None = None
        self.function_calls = 0


_scopes = _Scopes()
