"""The Python state that a call depends on or changes: globals, closures, attributes and containers.

The search starts at the function and its arguments. It follows an attribute or a global only once code that
names it starts to run, so it never wanders through a data set, and a step counter that the call does not
read is free to change.
"""

import argparse
import dis
import gc
import logging
import pickle
import random
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn, optim

from maml.compiling.structure import CONSTANTS
from maml.policy.custody import ABSENT
from maml.policy.policy import Policy
from maml.torch_private import Listener, dispatch_modes, tensor_tables

_LIBRARIES = {"maml", "torch", "numpy", "sympy", "mpmath", "triton", *sys.stdlib_module_names} - {"__main__"}
# Of a longer container only the length is watched.
_MOST_ITEMS = 2000
_CLOCKS = (time.time, time.time_ns, time.perf_counter, time.perf_counter_ns, time.monotonic)
_OUTSIDE: dict[Any, str] = {print: "prints", open: "opens a file"} | dict.fromkeys(_CLOCKS, "reads the clock")


def is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


class Unwatched:
    """An object whose state does not bear on any call's result."""


class _Cell:
    """A closure's variable, as a table with one key."""

    def __init__(self, cell: CellType) -> None:
        self._cell = cell

    def get(self, key: str, default: Any) -> Any:
        try:
            return self._cell.cell_contents
        except ValueError:  # It has not been assigned yet.
            return default

    def __setitem__(self, key: str, value: Any) -> None:
        self._cell.cell_contents = value


@dataclass
class Table:
    """Some entries of a container, with the values that they had before the call."""

    container: Any
    before: dict[Any, Any]
    #: What the user calls the container, unless its keys are names.
    label: str | None = None

    def reader(self) -> Callable[[], Iterable[Any]]:
        """Gives the present values, in the order of `before`."""
        container, keys = self.container, list(self.before)
        if self.label is None:
            return partial(map, container.get, keys, [ABSENT] * len(keys))
        return partial(_contents, container)

    def name(self, key: Any) -> str:
        return self.label or key


def _contents(container: Any) -> tuple[Any, ...]:
    if len(container) > _MOST_ITEMS:
        return (len(container),)
    return (len(container), *container, *(container.values() if isinstance(container, dict) else ()))


class Surroundings:
    """`meet` is told of each tensor that is found, and `refuse` of each effect that no replay could have.

    `notes` names attributes of the arguments that no guard checks, so that the call must not read them.
    """

    def __init__(
        self, meet: Callable[[Tensor], None], refuse: Callable[[str], None], notes: set[str]
    ) -> None:
        self.tables: list[Table] = []
        self.modules: list[nn.Module] = []
        self._meet, self._refuse, self._notes = meet, refuse, notes
        self._seen: dict[int, Any] = {}
        self._codes: set[tuple[CodeType, int]] = set()
        self._globals: dict[int, Table] = {}
        # Each object's table, with all the attributes that it had when it was found.
        self._objects: list[tuple[Table, dict[str, Any]]] = []
        # Both by whether only users' code counts, as no library knows the attributes of a user's class.
        self._named: dict[bool, set[str]] = {False: set(), True: set()}
        self._waiting: dict[tuple[bool, str], list[tuple[Table, Any]]] = defaultdict(list)
        self._streams: list[tuple[Any, bytes]] = []

    def knows(self, value: Any) -> bool:
        return id(value) in self._seen

    def explore(self, label: str, value: Any) -> None:
        waiting = [(label, value)]
        while waiting:
            label, value = waiting.pop()
            if not (isinstance(value, CONSTANTS) or id(value) in self._seen):
                self._seen[id(value)] = value
                waiting += self._enter(label, value)

    @contextmanager
    def following(self) -> Iterator[None]:
        """Follow the Python code that this thread runs. No profiler may be running."""
        collecting = gc.isenabled()
        try:
            gc.disable()  # A collection runs other people's callbacks, which are no part of the call.
            sys.setprofile(self._on_event)
            yield
        finally:
            sys.setprofile(None)
            if collecting:
                gc.enable()
        if any(pickle.dumps(stream) != state for stream, state in self._streams):
            self._refuse("draws random numbers from Python or NumPy")

    def changes(self) -> Iterator[tuple[Table, Any, Any, Any]]:
        """Each entry that the call has changed: its table, its key, and its values before and after."""
        for table, attributes in self._objects:  # `setattr` needs no name in the code.
            for key in table.container.keys() | attributes.keys():
                if not is_same(table.container.get(key, ABSENT), attributes.get(key, ABSENT)):
                    table.before.setdefault(key, attributes.get(key, ABSENT))
                    if isinstance(table.before[key], Tensor):
                        self._meet(table.before[key])
        for table in self.tables:
            for (key, before), after in zip(table.before.items(), table.reader()(), strict=False):
                if not is_same(before, after):
                    yield table, key, before, after

    def _enter(self, label: str, value: Any) -> Iterable[tuple[str, Any]]:
        """Start to watch `value`, and give what it leads to."""
        if isinstance(value, Tensor):
            self._meet(value)
        elif isinstance(value, (tuple, frozenset)):
            return [(label, item) for item in value] if len(value) <= _MOST_ITEMS else []
        elif isinstance(value, (list, dict, set, deque)):
            self.tables.append(Table(value, dict(enumerate(_contents(value))), label))
            return [(label, item) for item in self.tables[-1].before.values()]
        elif isinstance(value, MethodType):
            return [(label, value.__self__), (label, value.__func__)]
        elif isinstance(value, partial):
            return [(label, value.func), (label, value.args), (label, value.keywords)]
        elif isinstance(value, FunctionType):
            cells = zip(value.__code__.co_freevars, map(_Cell, value.__closure__ or ()), strict=True)
            tables = [Table(cell, {name: cell.get(name, ABSENT)}) for name, cell in cells]
            self.tables += tables
            return [(label, value.__defaults__), *(item for table in tables for item in table.before.items())]
        elif type(value) is random.Random or type(value).__module__.startswith("numpy.random"):
            self._streams.append((value, pickle.dumps(value)))
        elif _has_state(value):
            return self._enter_object(value)
        return []

    def _enter_object(self, value: Any) -> list[tuple[str, Any]]:
        attributes, table = dict(vars(value)), Table(vars(value), {})
        self.tables.append(table)
        self._objects.append((table, attributes))
        found: list[tuple[str, Any]] = [(kind.__name__, kind) for kind in type(value).__mro__]
        if isinstance(value, nn.Module):
            # At once, as the library swaps them for fast weights.
            self.modules.append(value)
            found += [("a module's parameters or buffers", held) for held in tensor_tables(value)]
            found += value.named_children()
        users = not (is_library(_home(value)) or isinstance(value, (nn.Module, optim.Optimizer)))
        for name, item in attributes.items():
            if name in self._named[users]:
                table.before[name] = item
                found.append((name, item))
            else:
                self._waiting[users, name].append((table, item))
        return found

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "call":
            if (key := (frame.f_code, id(frame.f_globals))) not in self._codes and _is_recorded():
                self._codes.add(key)
                self._on_new_code(frame)
        elif event == "c_call":
            name = function.__name__
            if not (name in ("tolist", "numpy", "write") or function in _OUTSIDE) or not _is_recorded():
                return
            if name in ("tolist", "numpy"):
                if isinstance(function.__self__, Tensor):
                    self._refuse(f"reads a tensor's values in Python, with {name}()")
            elif not is_library(frame.f_globals.get("__name__")):
                self._refuse(_OUTSIDE.get(function, "writes to a file"))

    def _on_new_code(self, frame: FrameType) -> None:
        code, home = frame.f_code, frame.f_globals.get("__name__") or ""
        if code is logging.Logger.handle.__code__:
            self._refuse("logs a message")
        if home.startswith("maml.compiling."):
            return
        names = set(code.co_names)
        # A mapping's `__getitem__` may name them too, and runs in every call.
        if names & self._notes and not code.co_name.startswith("__"):
            self._refuse(f"reads more of a mapping than its tensors, with {code.co_name}")
        if not is_library(home):
            if "getattr" in names:
                names.update(text for text in code.co_consts if isinstance(text, str))
            if id(frame.f_globals) not in self._globals:
                self._globals[id(frame.f_globals)] = Table(frame.f_globals, {})
                self.tables.append(self._globals[id(frame.f_globals)])
            for name in _globals_of(code):
                self._watch(self._globals[id(frame.f_globals)], name, frame.f_globals.get(name, ABSENT))
        for users in (False,) if is_library(home) else (False, True):
            self._named[users] |= names
            for name in sorted(names):
                for table, value in self._waiting.pop((users, name), ()):
                    self._watch(table, name, value)

    def _watch(self, table: Table, name: str, value: Any) -> None:
        if name not in table.before:
            table.before[name] = value
            self.explore(name, value)


def _is_recorded() -> bool:
    """Not so within an operator, whose Python a replay runs too, or within one of the library's trials."""
    return any(issubclass(mode, Listener) for mode in dispatch_modes())


def is_same(before: Any, after: Any) -> bool:
    return before is after or (
        type(before) is type(after) and isinstance(before, CONSTANTS) and before == after
    )


@lru_cache(maxsize=1024)
def _globals_of(code: CodeType) -> list[str]:
    return [step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")]


def _home(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    return str((value if isinstance(value, type) else type(value)).__module__)


def _has_state(value: Any) -> bool:
    """Whether it has attributes worth watching. A lock's, a logger's or a library class's are not."""
    if isinstance(value, (Policy, Unwatched)) or not (type(value).__dictoffset__ or isinstance(value, type)):
        return False
    if isinstance(value, (type, ModuleType)):
        return not is_library(_home(value))
    standard = _home(value).partition(".")[0] in _LIBRARIES - {"maml", "torch"}
    return not standard or isinstance(value, (SimpleNamespace, argparse.Namespace))
