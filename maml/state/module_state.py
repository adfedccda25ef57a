"""A record of what some modules hold, to tell later whether it has changed and to restore it."""

import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from itertools import chain, compress, filterfalse
from operator import is_
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from maml import torch_private
from maml.state.edits import (
    ABSENT,
    CLASS,
    MODE,
    WHOLE,
    Edit,
    T,
    has_plain_tensor,
    read,
    undoing,
    values_of,
    with_edits,
    write,
)
from maml.state.turns import Turn

_CONTAINERS = frozenset((dict, OrderedDict, defaultdict, Counter, list, set, deque))
# These limits keep the search for containers out of any data set that a module refers to.
_MOST_STEPS, _MOST_ITEMS = 8, 256
_flat = chain.from_iterable
# Gets a module and one of its buffers, and gives a copy, or None to leave that buffer out.
_Copy = Callable[[nn.Module, Tensor], Tensor | None]


class KeepsRecords:
    """Marks a module of the library's, whose containers and plain tensors are not model state."""


class ModuleState:
    """The objects that `modules` and `others`, such as a batch, hold just now.

    It covers each module's class, attributes, parameters, buffers, children and hooks, and the contents of
    the containers and plain objects among them. No tensor is copied, except by `copy(module, buffer)` for
    `restore` and `rewinding`. Records of the same modules may share a `cache`, at first an empty list,
    which saves the search for containers while no attribute changes.
    """

    def __init__(
        self,
        modules: Collection[nn.Module],
        others: Iterable[Any] = (),
        *,
        copy: _Copy | None = None,
        cache: list[Any] | None = None,
    ) -> None:
        found: _Attributes = cache[0] if cache and not cache[0].reversals() else _Attributes(modules, others)
        # A cached tensor would keep its graph alive, and a large table is slower to compare than to copy.
        if cache is not None and not (found.has_tensors or found.has_large_table):
            cache[:] = [found]
        self._attributes, self._weights = found, _Tables(found.weight_tables, [])
        self._modules, self._thread = modules, threading.get_ident()
        self._values = buffer_values(modules, copy) if copy else []

    def changed(self) -> bool:
        """Whether any object has been added, removed or replaced. A write to a tensor does not count."""
        return bool(self.reversals())

    def restore(self) -> None:
        write(self.reversals())
        for _, _, buffer, value in self._values:
            write_back(buffer, value)

    def restoring(self, fn: Callable[[], T]) -> T:
        """Call `fn`, and then `restore`."""
        return undoing(self.restore, fn)

    def rewinding(self, fn: Callable[[], T]) -> T:
        """Call `fn` with the record back in place, and throwaway buffers, as a checkpoint's block needs."""
        with Turn(self._modules, self._thread):
            values = self._buffer_values()
            fresh = {id(buffer): value.clone() for _, _, buffer, value in values}
            buffers = [(table, key, fresh[id(buffer)]) for table, key, buffer, _ in values]
            return with_edits(self.reversals() + buffers, fn)

    def _buffer_values(self) -> list[tuple[Any, str, Tensor, Tensor]]:
        return self._values

    def reversals(self) -> list[Edit]:
        """The edits that undo every change since the record was made."""
        return self._attributes.reversals() + self._weights.reversals()

    def changes(self, reversals: list[Edit]) -> list[Edit]:
        """The edits that redo what `reversals` undo. A module's own tables are edited key by key."""
        edits: list[Edit] = []
        for table, key, before in reversals:
            now = read(table, key)
            if id(table) in self._attributes.own:
                entries = (dict.fromkeys(before, ABSENT) | now).items()
                edits += [(table, k, v) for k, v in entries if before.get(k, ABSENT) is not v]
            else:
                edits.append((table, key, now))
        return edits

    def table_ids(self) -> set[int]:
        """The ids of the modules and containers that the record covers."""
        found = self._attributes
        return found.own | set(map(id, chain(found.modules, found.nested, found.empty)))

    def plain_tensors(self) -> list[Edit]:
        """The entries that hold tensors, also in tuples, other than the modules' parameters and buffers."""
        found = self._attributes
        if not found.has_tensors:
            return []
        direct = [(t, key, v) for t in found.searched for key, v in t.items() if has_plain_tensor(v)]
        small = (t for t in found.nested if len(t) <= _MOST_ITEMS and not isinstance(t, set))
        return direct + [
            (t, WHOLE, read(t, WHOLE)) for t in small if any(map(has_plain_tensor, values_of(t)))
        ]


def copy_if_dense(module: nn.Module, buffer: Tensor) -> Tensor | None:
    return buffer.detach().clone() if is_dense(buffer) else None


def is_dense(buffer: Tensor) -> bool:
    return buffer.layout == torch.strided and not buffer.is_meta


def write_back(buffer: Tensor, value: Tensor) -> None:
    if buffer.shape != value.shape:  # A quantisation observer resizes its buffers in place.
        buffer.data = value
    # A needless write would spoil any graph of the caller's that has saved this buffer.
    elif not torch.equal(buffer, value):
        buffer.detach().copy_(value)


def buffer_values(modules: Collection[nn.Module], copy: _Copy) -> list[tuple[Any, str, Tensor, Tensor]]:
    return [
        (table, key, buffer, value)
        for module, (_, table) in zip(modules, map(torch_private.tensor_tables, modules), strict=True)
        for key, buffer in table.items()
        if buffer is not None and (value := copy(module, buffer)) is not None
    ]


class _Tables:
    """The contents of some containers. They are compared in every pass, so the loops are left to C."""

    def __init__(self, own: list[Any], nested: list[Any]) -> None:
        self._tables = tables = own + nested
        self._saved = [t.copy() if type(t) is dict else read(t, WHOLE) for t in tables]
        # A scripted module's table has no live view. Iterating over a nested dict compares its keys too.
        self._have_views = _CONTAINERS.issuperset(map(type, own))
        self._views = [t.values() for t in tables if isinstance(t, dict)] + nested
        self._sizes, self._items = list(map(len, tables)), list(_flat(self._views))

    def reversals(self) -> list[Edit]:
        same_sizes = self._have_views and list(map(len, self._tables)) == self._sizes
        if same_sizes and all(map(is_, _flat(self._views), self._items)):
            return []
        return [
            (t, WHOLE, saved)
            for t, saved in zip(self._tables, self._saved, strict=True)
            if not _holds(t, saved)
        ]


class _Attributes:
    """The part of a `ModuleState` that usually outlasts a pass: all but the parameters and buffers."""

    def __init__(self, modules: Collection[nn.Module], others: Iterable[Any]) -> None:
        self.modules, self._classes = list(modules), list(map(type, modules))
        # A scripted module keeps its mode outside `vars`.
        self._modes = [(m, MODE, m.training) for m in modules if "training" not in vars(m)]
        attributes, weights = list(map(vars, modules)), list(_flat(map(torch_private.tensor_tables, modules)))
        self.own = set(map(id, attributes + weights))
        self.weight_tables, self.empty = list(filter(None, weights)), list(filterfalse(None, weights))
        self.searched = [vars(module) for module in modules if not isinstance(module, KeepsRecords)]
        self.nested: list[Any] = []
        self.has_tensors = self.has_large_table = False
        values, seen = [*_flat(map(dict.values, self.searched)), *others], self.own.copy()
        for _ in range(_MOST_STEPS):
            if not (values := self._add(values, seen)):
                break
        self._tables = _Tables(attributes, self.nested)

    def _add(self, values: list[Any], seen: set[int]) -> list[Any]:
        """Record the containers among `values`, and return what is in them."""
        kinds = list(map(type, values))
        present = set(kinds)
        containers = list(compress(values, map(_CONTAINERS.__contains__, kinds)))
        self.has_tensors = self.has_tensors or any(map(_is_tensor, present))
        further: list[Any] = []
        if followed := set(filter(_is_followed, present)):
            for value in compress(values, map(followed.__contains__, kinds)):
                if isinstance(value, tuple):
                    further += value if len(value) <= _MOST_ITEMS else ()
                else:
                    containers.append(vars(value))
        self.empty += filterfalse(None, containers)
        for table in filter(None, containers):
            if id(table) not in seen:
                seen.add(id(table))
                self.nested.append(table)
                self.has_large_table |= len(table) > _MOST_ITEMS
                further += values_of(table) if len(table) <= _MOST_ITEMS else ()
        return [value for value in further if not isinstance(value, nn.Module)]

    def reversals(self) -> list[Edit]:
        edits: list[Edit] = [edit for edit in self._modes if edit[0].training != edit[2]]
        if list(map(type, self.modules)) != self._classes:
            classes = zip(self.modules, self._classes, strict=True)
            edits += [(module, CLASS, kind) for module, kind in classes if type(module) is not kind]
        edits += self._tables.reversals()
        if any(self.empty):
            edits += [(t, WHOLE, {} if isinstance(t, dict) else []) for t in filter(None, self.empty)]
        return edits


def _holds(table: Any, contents: Any) -> bool:
    now = read(table, WHOLE)
    same_keys = list(now) == list(contents) if isinstance(now, dict) else len(now) == len(contents)
    return same_keys and all(map(is_, values_of(now), values_of(contents)))


@lru_cache(maxsize=1024)
def _is_followed(kind: type) -> bool:
    """Whether objects of this class may hold a model's state. A key/value cache may, a logger or hook not."""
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
