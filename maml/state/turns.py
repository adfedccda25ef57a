"""Let one thread at a time swap a module's weights."""

import threading
import time
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

from torch import nn

from maml.errors import UserError
from maml.state.edits import undoing

_POLL_SECONDS = 1e-3
_PATIENCE_SECONDS = 60


class Turn:
    """A reentrant lock on a set of modules. Threads get it in the order in which they ask.

    A backward pass on a GPU runs on a thread of PyTorch's, which shares the turn of the thread `behalf`.
    """

    def __init__(self, modules: Iterable[nn.Module], behalf: int | None = None) -> None:
        self._modules, self._thread, self._behalf = frozenset(map(id, modules)), threading.get_ident(), behalf

    def __enter__(self) -> Self:
        # The queue holds a weak reference, so the turn also ends if Ctrl-C skips `__exit__`.
        self._place: weakref.ref[Turn] = weakref.ref(self)
        try:
            _queue.append(self._place)
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while len(_queue) > 1 and self._must_wait():
                # One thread runs all of a GPU's backward passes, so the holder may be waiting for this one.
                if self._behalf not in (None, self._thread) and time.monotonic() > deadline:
                    raise UserError(
                        "A backward pass needs a model that another thread is using with other weights. "
                        "Give each thread its own copy of the model."
                    )
                time.sleep(_POLL_SECONDS)
        except BaseException:
            self._leave()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        undoing(self._leave, lambda: None)

    def _must_wait(self) -> bool:
        places = _queue.copy()
        earlier = [turn for place in places[: places.index(self._place)] if (turn := place()) is not None]
        held = {
            key for turn in earlier if turn._thread in (self._thread, self._behalf) for key in turn._modules
        }
        # A turn that wants a module which this thread already holds is waiting for it. Overtake that turn.
        return any(turn._modules & self._modules and not turn._modules & held for turn in earlier)

    def _leave(self) -> None:
        for place in _queue.copy():
            if place is self._place or place() is None:
                with suppress(ValueError):
                    _queue.remove(place)


_queue: list[weakref.ref[Turn]] = []
