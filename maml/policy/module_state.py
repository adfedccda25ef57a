"""Change a user's modules for the length of one call, safely against Ctrl-C and against other threads.

Ctrl-C can strike between any two instructions, also inside a `finally` or an `__exit__`. So a change is not
undone by a context manager, but by `undoing`, whose undo can be repeated.
"""

import sys
import threading
import time
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, compress, filterfalse
from operator import is_
from types import SimpleNamespace
from typing import Any, Self, TypeVar

from torch import Tensor, nn

from maml import torch_private
from maml.errors import UserError

T = TypeVar("T")
# A table, such as a module's attributes or parameters, one of its keys, and the value to put there.
Edit = tuple[Any, Any, Any]
# As a value: the key is removed.
ABSENT: Any = object()
# As a key: all that a dict, list, set or deque holds.
WHOLE: Any = object()

_CONTAINERS = frozenset((dict, OrderedDict, defaultdict, Counter, list, set, deque))
# A snapshot must not wander through a data set.
_MOST_STEPS, _MOST_ITEMS = 8, 256

_POLL_SECONDS = 1e-3
_PATIENCE_SECONDS = 60


class _Attribute(str):
    """As a key: an attribute that no table holds, such as `__class__`."""


_CLASS, MODE = _Attribute("__class__"), _Attribute("training")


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
    if key is WHOLE:
        return _contents(table)
    if type(key) is _Attribute:
        return getattr(table, key)
    # A scripted module's table has no `get`, and a list is edited by a slice.
    return table[key] if isinstance(table, list) or key in table else ABSENT


def write(edits: Iterable[Edit]) -> None:
    for table, key, value in edits:
        if key is WHOLE:
            _refill(table, value)
        elif type(key) is _Attribute:
            setattr(table, key, value)
        elif value is ABSENT:
            table.pop(key, None)
        else:
            table[key] = value


def _contents(table: Any) -> Any:
    if type(table) is dict:
        return table.copy()
    return dict(table.items()) if hasattr(table, "items") else list(table)


def _refill(table: Any, contents: Any) -> None:
    if not isinstance(contents, dict):
        table.clear()
        (table.update if isinstance(table, set) else table.extend)(contents)
        return
    # Emptied only for the order's sake, as another thread may be reading a module's attributes.
    if isinstance(table, dict):
        for key in table.keys() - contents.keys():
            del table[key]
        if list(table) != list(contents):
            table.clear()
    for key, value in contents.items():
        table[key] = value


def _values(contents: Any) -> Any:
    return contents.values() if isinstance(contents, dict) else contents


def _holds(table: Any, contents: Any) -> bool:
    now = _contents(table)
    same_keys = list(now) == list(contents) if isinstance(now, dict) else len(now) == len(contents)
    return same_keys and all(map(is_, _values(now), _values(contents)))


@lru_cache(maxsize=1024)
def _is_followed(kind: type) -> bool:
    """Whether such an object may hold a model's state, as a cache does. A logger or a hook is not one."""
    if kind is SimpleNamespace or issubclass(kind, tuple):
        return True
    home = str(kind.__module__).partition(".")[0]
    if home in ("torch", "maml") or (home != "__main__" and home in sys.stdlib_module_names):
        return False
    is_callable = any("__call__" in vars(base) for base in kind.__mro__)
    return bool(kind.__dictoffset__) and not is_callable and not issubclass(kind, Tensor)


@lru_cache(maxsize=1024)
def _is_tensor(kind: type) -> bool:
    return issubclass(kind, Tensor)


class KeepsRecords:
    """Marks a module of the library's, whose containers and plain tensors are its records and no model's."""


class Snapshot:
    """What some modules and other values, such as a batch, hold just now: the objects, not copies.

    That is each module's class, attributes, parameters, buffers, children and hooks, and the contents of the
    containers and plain objects among them. One is taken for every pass, so its loops are left to C.
    """

    def __init__(self, modules: Collection[nn.Module], others: Iterable[Any] = ()) -> None:
        self._modules, self._classes = list(modules), list(map(type, modules))
        attributes = list(map(vars, modules))
        # A scripted module keeps its mode elsewhere.
        self._modes = [(m, MODE, m.training) for m in modules if "training" not in vars(m)]
        self._tables = [*attributes, *chain.from_iterable(map(torch_private.tensor_tables, modules))]
        self._contents = [t.copy() if type(t) is dict else _contents(t) for t in self._tables]
        # The modules' own tables come first, and are edited key by key.
        self._own = len(self._tables)
        self._empty: list[Any] = []
        self._has_tensors = False
        seen = set(map(id, self._tables))
        self._watched = [vars(module) for module in modules if not isinstance(module, KeepsRecords)]
        values = [*chain.from_iterable(map(dict.values, self._watched)), *others]
        for _ in range(_MOST_STEPS):
            if not (values := self._add(values, seen)):
                break

    def _add(self, values: list[Any], seen: set[int]) -> list[Any]:
        """Record the containers among `values`, and give the values that are one step further."""
        kinds = list(map(type, values))
        present = set(kinds)
        containers = list(compress(values, map(_CONTAINERS.__contains__, kinds)))
        self._has_tensors = self._has_tensors or any(map(_is_tensor, present))
        further: list[Any] = []
        if followed := set(filter(_is_followed, present)):
            for value in compress(values, map(followed.__contains__, kinds)):
                if isinstance(value, tuple):
                    further += value if len(value) <= _MOST_ITEMS else ()
                else:
                    containers.append(vars(value))
        self._empty += filterfalse(None, containers)
        for table in filter(None, containers):
            if id(table) not in seen:
                seen.add(id(table))
                self._tables.append(table)
                self._contents.append(contents := _contents(table))
                further += _values(contents) if len(contents) <= _MOST_ITEMS else ()
        return [value for value in further if not isinstance(value, nn.Module)]

    def restore(self) -> None:
        write(self.reversals())

    def keep(self, fn: Callable[[], T]) -> T:
        """Call `fn`, and take back whatever it stores."""
        return undoing(self.restore, fn)

    def reversals(self, *, nested: bool = False) -> list[Edit]:
        """What takes back every change since. With `nested`, only those inside containers and objects."""
        edits: list[Edit] = []
        if not nested:
            edits += [edit for edit in self._modes if read(edit[0], MODE) != edit[2]]
            if list(map(type, self._modules)) != self._classes:
                classes = zip(self._modules, self._classes, strict=True)
                edits += [(module, _CLASS, kind) for module, kind in classes if type(module) is not kind]
        if not self._all_hold():
            pairs = list(zip(self._tables, self._contents, strict=True))[self._own * nested :]
            edits += [(table, WHOLE, saved) for table, saved in pairs if not _holds(table, saved)]
        if any(self._empty):
            edits += [(t, WHOLE, {} if isinstance(t, dict) else []) for t in filter(None, self._empty)]
        return edits

    def _all_hold(self) -> bool:
        """A quick answer for all tables at once. False only means that each must be asked."""
        tables, contents, flat = self._tables, self._contents, chain.from_iterable
        if not set(map(type, tables)) <= _CONTAINERS or list(map(len, tables)) != list(map(len, contents)):
            return False
        # A dict gives its keys here. Of a module's own tables, the sizes and values tell enough.
        if not all(map(is_, flat(tables[self._own :]), flat(contents[self._own :]))):
            return False
        are_dicts = [type(saved) is dict for saved in contents]
        now = flat(map(dict.values, compress(tables, are_dicts)))
        return all(map(is_, now, flat(map(dict.values, compress(contents, are_dicts)))))

    def changes(self, reversals: list[Edit]) -> list[Edit]:
        """What makes the changes again that these `reversals` take back."""
        own, edits = set(map(id, self._tables[: self._own])), list[Edit]()
        for table, key, before in reversals:
            now = read(table, key)
            if id(table) in own:
                entries = (dict.fromkeys(before, ABSENT) | now).items()
                edits += [(table, k, v) for k, v in entries if before.get(k, ABSENT) is not v]
            else:
                edits.append((table, key, now))
        return edits

    def places(self) -> set[int]:
        """The ids of all that an edit of this state can name as its table."""
        return set(map(id, chain(self._modules, self._tables, self._empty)))

    def plain_tensors(self) -> list[Edit]:
        """The entries that hold tensors, also in tuples, other than the modules' parameters and buffers."""
        if not self._has_tensors:
            return []
        pairs = list(zip(self._tables, self._contents, strict=True))
        direct = [(t, key, v) for t in self._watched for key, v in t.items()]
        nested = [
            (t, WHOLE, saved)
            for t, saved in pairs[self._own :]
            if len(saved) <= _MOST_ITEMS and not isinstance(t, set) and any(map(_has_tensor, _values(saved)))
        ]
        return [edit for edit in direct if _has_tensor(edit[2])] + nested


def _has_tensor(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_has_tensor, value))
    return isinstance(value, Tensor) and not isinstance(value, nn.Parameter)


def _mapped(fn: Callable[[Tensor], Tensor], value: Any) -> Any:
    if not _has_tensor(value):
        return value
    if isinstance(value, Tensor):
        return fn(value)
    return getattr(value, "_make", type(value))([_mapped(fn, item) for item in value])


def with_tensors(edit: Edit, fn: Callable[[Tensor], Tensor]) -> Edit:
    """The edit, with `fn` applied to the tensors that it writes, other than parameters."""
    table, key, value = edit
    if key is not WHOLE:
        return table, key, _mapped(fn, value)
    items = [_mapped(fn, item) for item in _values(value)]
    return table, key, dict(zip(value, items, strict=True)) if isinstance(value, dict) else items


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
