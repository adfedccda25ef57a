"""Change a user's modules for the length of one call, safely against Ctrl-C and against other threads.

Ctrl-C can strike between any two instructions, also inside a `finally` or an `__exit__`. So a change is not
undone by a context manager, but by `undoing`, whose undo can be repeated.
"""

import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any, Self, TypeVar

from torch import nn

from maml import torch_private
from maml.errors import UserError

T = TypeVar("T")
# A table, such as a module's attributes or parameters, one of its keys, and the value to put there.
Edit = tuple[Any, Any, Any]
# As a value: the key is removed.
ABSENT: Any = object()

_POLL_SECONDS = 1e-3
_PATIENCE_SECONDS = 60


def undoing(undo: Callable[[], None], fn: Callable[[], T]) -> T:
    """Call `fn`, and then `undo`, which must do no harm if it runs twice or before `fn` has done anything."""
    try:
        try:
            return fn()
        finally:
            undo()
    except BaseException:  # This may have come from inside the `finally`.
        while True:
            with suppress(KeyboardInterrupt):
                undo()
                break
        raise


def with_edits(edits: Sequence[Edit], fn: Callable[[], T]) -> T:
    """Call `fn` with these entries in place. Nothing else is touched."""
    before = [(table, key, read(table, key)) for table, key, _ in reversed(edits)]

    def edited() -> T:
        write(edits)
        return fn()

    return undoing(lambda: write(before), edited)


def read(table: Any, key: Any) -> Any:
    # A scripted module's table has no `get`, and a list is edited by a slice.
    return table[key] if isinstance(table, list) or key in table else ABSENT


def write(edits: Iterable[Edit]) -> None:
    for table, key, value in edits:
        if value is ABSENT:
            table.pop(key, None)
        else:
            table[key] = value


class Snapshot:
    """The attributes, parameters and buffers that some modules hold just now: the objects, not copies."""

    def __init__(self, modules: Collection[nn.Module]) -> None:
        self.tables = [table for m in modules for table in (vars(m), *torch_private.tensor_tables(m))]
        self.contents = [
            table.copy() if type(table) is dict else dict(table.items()) for table in self.tables
        ]
        # A scripted module keeps its mode elsewhere.
        self._modes = [(module, module.training) for module in modules if "training" not in vars(module)]

    def restore(self) -> None:
        for module, training in self._modes:
            module.training = training
        for table, saved in zip(self.tables, self.contents, strict=True):
            if isinstance(table, dict):
                table.update(saved)
                if len(table) > len(saved):
                    for key in table.keys() - saved.keys():
                        del table[key]
            else:  # A scripted module's table has fixed keys.
                write((table, key, value) for key, value in saved.items())

    def keep(self, fn: Callable[[], T]) -> T:
        """Call `fn`, and take back whatever it stores on the modules."""
        return undoing(self.restore, fn)

    def changes_since(self, earlier: "Snapshot") -> list[Edit]:
        """The entries that differ from those of an earlier snapshot of the same modules."""
        return [
            (table, key, value)
            for table, now, before in zip(self.tables, self.contents, earlier.contents, strict=True)
            for key, value in now.items()
            if before.get(key, ABSENT) is not value
        ]


class Turn:
    """Within this, no other thread has a turn with any of these modules. Threads are served in order.

    A backward pass on a GPU runs on a thread of PyTorch's, which shares the turn of the thread `behalf`.
    """

    def __init__(self, modules: Iterable[nn.Module], behalf: int | None = None) -> None:
        self._modules, self._thread, self._behalf = frozenset(map(id, modules)), threading.get_ident(), behalf

    def __enter__(self) -> Self:
        # Weakly, so that a turn whose exit an interrupt has skipped does not last for ever.
        self._place: weakref.ref[Turn] = weakref.ref(self)
        try:
            _queue.append(self._place)
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while len(_queue) > 1 and self._must_wait():
                # The other thread may itself be waiting for this one, which serves the whole device.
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
        # A turn that wants what this thread holds already is waiting for it, and is passed.
        return any(turn._modules & self._modules and not turn._modules & held for turn in earlier)

    def _leave(self) -> None:
        for place in _queue.copy():
            if place is self._place or place() is None:
                with suppress(ValueError):
                    _queue.remove(place)


_queue: list[weakref.ref[Turn]] = []
