"""The context in which each public function runs, which protects the user's model and thread."""

import contextlib
import threading
from collections.abc import Callable, Iterable
from traceback import walk_tb
from types import TracebackType
from typing import Any

import torch
from torch import nn

from maml import torch_private
from maml.errors import UserError
from maml.kernels import buffers
from maml.state.turns import Turn

SHARDED = (
    "The model is sharded by FSDP, which swaps its parameters around each pass, so it supports neither fast "
    "weights nor second derivatives. Give each process the whole model, as DistributedDataParallel does."
)
_DEVICES = ("cpu", "cuda")
# One entry for each of the policy's per-thread stacks. It returns a function that resets the stack to now.
UNWINDERS: list[Callable[[], Callable[[], None]]] = []


class _Local(threading.local):
    call: object | None = None
    exact = False


_local = _Local()


def current_call() -> object | None:
    """A token for this thread's outermost `library_call`, or None outside any."""
    return _local.call


def is_exact() -> bool:
    """Whether a policy entered here turns off TF32, which cuDNN uses for float32 convolutions by default."""
    return _local.exact


def forget_cached_weights(modules: Iterable[nn.Module] = ()) -> None:
    """Autocast and `parametrize.cached()` keep what they derive from a weight, even after it has changed."""
    torch.clear_autocast_cache()
    torch_private.forget_parametrized(modules)


class library_call:
    """Lock `model` against other threads, and after Ctrl-C reset the modes and flags that the call has set.

    Cached weights are dropped on entry and exit, except when `recomputing` a checkpoint, which must repeat
    its first pass. `exact` sets `is_exact`. By default it holds if there is a model, or in an outer call.
    """

    def __init__(self, model: Any = None, *, exact: bool | None = None, recomputing: bool = False) -> None:
        modules = list(torch_private.named_modules(model).values()) if isinstance(model, nn.Module) else []
        if any(map(torch_private.is_sharded, modules)):
            raise UserError(SHARDED)
        self._turn, self._modules, self._recomputing = Turn(modules), modules, recomputing
        self._exact = (model is not None or _local.exact) if exact is None else exact

    def __enter__(self) -> None:
        if not self._recomputing:
            forget_cached_weights(self._modules)
        self._unwinders = [torch_private.stack_unwinder(), *(unwinder() for unwinder in UNWINDERS)]
        self._grad, self._cache = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
        self._autocast = [torch.is_autocast_enabled(device) for device in _DEVICES]
        self._turn.__enter__()
        self._outer, _local.call = _local.call, _local.call or object()
        self._was_exact, _local.exact = _local.exact, self._exact
        buffers.set_lending(True)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if interrupt := interrupt_behind(error):
                self._unwind(error)
                if interrupt is not error:
                    raise interrupt from None
        finally:
            _local.call, _local.exact = self._outer, self._was_exact
            buffers.set_lending(self._outer is not None)
            self._turn.__exit__()
            if not self._recomputing:
                forget_cached_weights()

    def _unwind(self, error: BaseException | None) -> None:
        while error is not None:
            # A `contextmanager` that was cut off must end now, and not whenever the traceback is freed.
            for frame, _ in reversed(list(walk_tb(error.__traceback__))):
                if frame.f_globals is vars(contextlib) and hasattr(frame.f_locals.get("self"), "gen"):
                    with contextlib.suppress(Exception):
                        frame.f_locals["self"].gen.close()
            error = None if isinstance(error, KeyboardInterrupt) else error.__context__
        for unwind in self._unwinders:
            unwind()
        torch.set_grad_enabled(self._grad)
        torch.set_autocast_cache_enabled(self._cache)
        for device, enabled in zip(_DEVICES, self._autocast, strict=True):
            torch.set_autocast_enabled(device, enabled)


def interrupt_behind(error: BaseException | None) -> BaseException | None:
    """The interrupt that `error` is, or that it follows from: a block cut short may fail as it exits."""
    while isinstance(error, Exception):
        error = error.__context__
    return error
