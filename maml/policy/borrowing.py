"""What each of the library's functions promises about the user's model and thread, whatever happens."""

import contextlib
import threading
from collections.abc import Callable
from traceback import walk_tb
from types import TracebackType
from typing import Any

import torch
from torch import nn

from maml import torch_private
from maml.kernels.vectorised import buffers
from maml.policy.custody import Turn

_DEVICES = ("cpu", "cuda")
# For each stack that the policy keeps per thread: gives a function that puts it back as it is now.
UNWINDERS: list[Callable[[], Callable[[], None]]] = []


class _Local(threading.local):
    call: object | None = None


_local = _Local()


def current_call() -> object | None:
    """Stands for the outermost call of the library that this thread is in."""
    return _local.call


class borrowing:
    """Other threads that want `model` wait, and an interrupt leaves no mode or flag of ours switched on."""

    def __init__(self, model: Any = None) -> None:
        self._turn = Turn(model.modules() if isinstance(model, nn.Module) else ())

    def __enter__(self) -> None:
        self._unwinders = [torch_private.stack_unwinder(), *(unwinder() for unwinder in UNWINDERS)]
        self._grad, self._cache = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
        self._autocast = [torch.is_autocast_enabled(device) for device in _DEVICES]
        self._turn.__enter__()
        self._outer, _local.call = _local.call, _local.call or object()
        buffers.set_lending(True)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if interrupt := interrupt_behind(error):
                self._unwind(error)
                if interrupt is not error:
                    raise interrupt from None
        finally:
            _local.call = self._outer
            buffers.set_lending(self._outer is not None)
            self._turn.__exit__()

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
