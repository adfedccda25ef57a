"""Make activation checkpointing recompute a block under the policy and the weights of its first pass.

The recomputation runs inside a backward pass: later, perhaps on another thread, and with no
`TorchFunctionMode`. So whatever changes how a block computes opens a scope here, and each checkpoint
that starts within the scope gets its own recomputing function wrapped. Nothing shared is patched.
"""

import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from torch import nn

from maml import torch_private
from maml.errors import UserError

Replay = Callable[[], AbstractContextManager[Any]]
# Called as a checkpoint starts, with the block if the checkpoint is reentrant and otherwise with None.
Capture = Callable[[Any], Replay]


def enter(capture: Capture) -> None:
    """Open a scope. A checkpoint that is already running is outside it, and will open it again itself."""
    if torch_private.maybe_checkpointing():
        bind_checkpoints()
    _scopes.captures.append(capture)


def leave() -> None:
    _scopes.captures.pop()


def bind_checkpoints() -> None:
    """Tie the running checkpoints to the open scopes. Call this before a block's first operator runs."""
    for frame in torch_private.checkpoint_frames():
        if not isinstance(frame.recompute_fn, _Bound):
            frame.recompute_fn = _Bound(frame.recompute_fn)
            frame.recompute_fn.capture(None)
    for context in torch_private.reentrant_checkpoints():
        if not isinstance(context.run_function, _Bound):
            context.run_function = _Bound(context.run_function)
            context.run_function.capture(context.run_function.function)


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
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._replays: list[Replay] = []

    def capture(self, reentrant: Any) -> None:
        # Only once this is in place: a capture's own operators come back to `bind_checkpoints`.
        self._replays = [capture(reentrant) for capture in _scopes.captures]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for replay in self._replays:
                stack.enter_context(replay())
            return self.function(*args, **kwargs)


class _Scopes(threading.local):
    def __init__(self) -> None:
        self.captures: list[Capture] = []


_scopes = _Scopes()
