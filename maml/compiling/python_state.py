"""The Python state that a call reads or changes: globals, closures, attributes and containers.

The search starts at the function and its arguments, and everything that it reaches is either guarded or
refused. It follows an attribute or a variable only once a line that names it is about to run. So it never
wanders through a data set, and a step counter that the call does not read is free to change.
"""

import builtins
import importlib
import inspect
import operator
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from torch import Tensor, nn, optim

from maml import torch_private
from maml.compiling import bytecode, trust
from maml.compiling.structure import is_constant, is_same, per_class
from maml.compiling.trust import Origin, origin_of
from maml.errors import one_line
from maml.policy.policy import Policy
from maml.state.edits import ABSENT

# Checking more values than this would take longer than most steps do.
_MOST_VALUES = 200_000
_CLASS_AND_ATTRIBUTES = operator.attrgetter("__class__", "__dict__")
# Handed on as values, these may read any attribute of any object.
_REFLECTIVE = {
    id(function)
    for function in (
        *(vars(builtins)[name] for name in bytecode.BY_NAME | bytecode.WHOLE),
        *(operator.attrgetter, operator.methodcaller, inspect.getmembers, inspect.getattr_static),
    )
}


class Unguarded:
    """An object whose state does not bear on any call's result."""


@dataclass(eq=False)
class Entries:
    """The entries of a namespace that the call reads, with the values that they had before it."""

    namespace: Any
    #: Every entry, as it was when the search found the namespace.
    found: dict[str, Any]
    before: dict[str, Any] = field(default_factory=dict)
    #: Whether a change counts also in an entry that no line has named, as `setattr` needs no name.
    is_complete: bool = True


@dataclass(eq=False)
class Contents:
    """All that `read` gave for `owner` before the call, such as a list's length and items."""

    owner: Any
    read: Callable[[Any], tuple[Any, ...]]
    before: tuple[Any, ...]
    #: The name by which the call reached `owner`.
    label: str


@dataclass(frozen=True)
class Change:
    """A value that the call has replaced. `target` is a container and a key, if a replay can store there."""

    name: str
    before: Any
    after: Any
    target: tuple[Any, Any] | None


class _Slots:
    """A closure's variables or an object's `__slots__` as a namespace, from descriptors and owners."""

    def __init__(self, slots: dict[str, tuple[Any, Any]]) -> None:
        self._slots = slots

    def get(self, name: str, default: Any) -> Any:
        descriptor, owner = self._slots[name]
        try:
            return descriptor.__get__(owner)
        except (AttributeError, ValueError):  # It has not been assigned yet.
            return default

    def __setitem__(self, name: str, value: Any) -> None:
        descriptor, owner = self._slots[name]
        descriptor.__set__(owner, value)

    def entries(self) -> Entries:
        return Entries(self, {name: self.get(name, ABSENT) for name in self._slots})


class GuardedState:
    """Collects the Python values that a call may read, for the guard.

    `meet` is called with each tensor that is found, and `refuse` for each object that cannot be guarded.
    A value is reached *strictly* if the user's code may use it. What only a library reaches, among its own
    classes and caches, is guarded as far as it is understood, and otherwise by its identity.
    """

    def __init__(self, meet: Callable[[Tensor], None], refuse: Callable[[str], None]) -> None:
        self.entries: list[Entries] = []
        self.contents: list[Contents] = []
        self.modules: list[nn.Module] = []
        self._meet, self._refuse = meet, refuse
        # By `id`: each object, the values that are searched along with it, and its attributes' namespaces.
        self._found: dict[int, tuple[Any, list[Any], list[Entries]]] = {}
        self._strict: set[int] = set()
        self._globals: dict[int, Entries] = {}
        # The attributes that no line has named yet, by reader ("user", "library" or "cell") and name.
        self._waiting: dict[tuple[str, str], list[tuple[Entries, bool]]] = defaultdict(list)
        self._named: dict[str, set[str]] = {"user": set(), "library": set(), "cell": set()}
        # The user's code objects that have run, and the default arguments that wait for their code to run.
        self._running: set[CodeType] = set()
        self._defaults: dict[CodeType, list[Any]] = defaultdict(list)
        self._read: set[tuple[int, str | None]] = set()
        self._reads_everything = False
        self._queue: list[tuple[str, Any, bool]] = []
        self._values = 0

    def knows(self, value: Any) -> bool:
        return id(value) in self._found

    def explore(self, label: str, value: Any) -> None:
        self._queue.append((label, value, True))
        self._search()

    def read_defaults(self, code: CodeType) -> None:
        """Guard the default arguments of the user's `code`, which starts to run."""
        self._running.add(code)
        for defaults in self._defaults.pop(code, ()):
            self.explore(f"a default of {code.co_name}", defaults)

    def read_names(self, reader: str, names: Iterable[str]) -> None:
        """Guard these names wherever they occur. `reader` is "user", "library", or "cell" for closures."""
        for name in sorted(set(names) - self._named[reader]):
            self._named[reader].add(name)
            for entries, strict in self._waiting.pop((reader, name), ()):
                self._watch(entries, name, strict)
        self._search()

    def read_global(self, namespace: dict[str, Any], name: str) -> Any:
        if id(namespace) not in self._globals:
            self._globals[id(namespace)] = Entries(namespace, {})
            self.entries.append(self._globals[id(namespace)])
        entries = self._globals[id(namespace)]
        entries.found.setdefault(name, namespace.get(name, ABSENT))
        # Only the user's globals are strict: a registry such as `copyreg`'s holds every package's classes.
        self._watch(entries, name, origin_of(namespace.get("__name__")) is Origin.USER)
        self._search()
        return entries.before[name]

    def read_attributes(self, owner: Any, name: str | None) -> None:
        """Guard one attribute of `owner`, or all for None. If the call made `owner`, guard its class's."""
        subject = owner if self.knows(owner) or isinstance(owner, type) else type(owner)
        if (id(subject), name) in self._read or not self.knows(subject):
            return
        self._read.add((id(subject), name))
        for holder in (subject, *(subject if isinstance(subject, type) else type(subject)).__mro__):
            # A library's class may be patched, but is not read whole, and is trusted with what it holds.
            strict = _is_users(holder) or (holder is owner and name is not None)
            for entries in self._found[id(holder)][2] if self.knows(holder) and (strict or name) else ():
                for key in entries.found if name is None else entries.found.keys() & {name}:
                    self._watch(entries, key, strict)
        self._search()

    def read_everything(self) -> None:
        """Guard every attribute of the user's objects, as the call may read any."""
        if not self._reads_everything:
            self._reads_everything = True
            for owner, _, namespaces in list(self._found.values()):
                for entries in namespaces if _is_users(owner) else ():
                    for name in entries.found:
                        self._watch(entries, name, self._is_strict_instance(owner))
            self._search()

    def read_holders(self, tensors: set[int]) -> None:
        """Guard the attributes that hold these tensors, which a library has read by a computed name."""
        for entries in self.entries.copy():
            for name, value in entries.found.items():
                if id(value) in tensors:
                    self._watch(entries, name, False)
        self._search()

    def changes(self) -> Iterator[Change]:
        for entries in self.entries.copy():
            for name, before in [*(entries.found if entries.is_complete else entries.before).items()]:
                if not is_same(before, after := entries.namespace.get(name, ABSENT)):
                    entries.before[name] = before
                    if isinstance(before, Tensor):
                        self._meet(before)
                    can_store = hasattr(entries.namespace, "__setitem__")
                    yield Change(name, before, after, (entries.namespace, name) if can_store else None)
        for contents in self.contents:
            now = contents.read(contents.owner)
            if contents.read is tuple and len(now) != len(contents.before):
                yield Change(str(({*now} ^ {*contents.before}).pop()), ABSENT, ABSENT, None)
            for place, (before, after) in enumerate(zip(contents.before, now, strict=False)):
                if not is_same(before, after):
                    yield Change(contents.label, before, after, _target(contents, place))

    def _watch(self, entries: Entries, name: str, strict: bool) -> None:
        entries.before[name] = entries.found[name]
        self._queue.append((name, entries.before[name], strict))

    def _search(self) -> None:
        while self._queue:
            label, value, strict = self._queue.pop()
            if is_constant(value) or id(value) in self._strict:
                continue
            if value is sys.modules or value is importlib.import_module:  # A module is looked up by its name.
                if strict:
                    self._strict.add(id(value))
                    self._queue += [(label, module, False) for module in _own_modules()]
                continue
            if strict:
                self._strict.add(id(value))
            if id(value) not in self._found:
                self._found[id(value)] = value, [], []
                try:
                    self._enter(label, value)
                except Exception as error:  # It would surface in the user's code, at the line being traced.
                    self._refuse(f"uses `{label}`, whose state cannot be read ({one_line(error)})")
            elif not strict:
                continue
            if strict:
                self._check(label, value)
            # An `lru_cache` also holds the arguments and results of unrelated calls.
            strict = strict and type(value) is not trust.CACHED_FUNCTION
            self._queue += [(label, held, strict) for held in self._found[id(value)][1]]

    def _check(self, label: str, value: Any) -> None:
        """Refuse a value that the user's code may use, unless the guard understands it."""
        kind = type(value)
        if id(value) in _REFLECTIVE:
            self.read_everything()
        elif kind is BuiltinFunctionType or (issubclass(kind, type) and trust.is_native(value)):
            if effect := trust.effect_of(value):
                self._refuse(effect)
        elif not issubclass(kind, Tensor) and trust.reader_of(value) is None:
            home = getattr(value, "__module__", None) or kind.__module__
            is_iterator = hasattr(kind, "__next__") and not hasattr(kind, "write")
            what = "an iterator" if is_iterator else f"a {kind.__module__}.{kind.__qualname__}"
            effect = trust.effect_of_package(str(home))
            self._refuse(effect or f"uses `{label}`, {what}, whose state a replay cannot follow")

    def _enter(self, label: str, value: Any) -> None:
        """Start to guard `value`, and note what it leads to."""
        kind, (_, held, _) = type(value), self._found[id(value)]
        if issubclass(kind, Tensor):
            self._meet(value)
            held += [*torch_private.hooks_of(value), *vars(value).values()]
            self._queue.append((label, kind, False))
            return
        if issubclass(kind, Policy | Unguarded) or (issubclass(kind, type) and trust.is_native(value)):
            return
        is_trusted = kind is FunctionType and not value.__closure__ and not _is_users(value)
        if is_trusted or (read := trust.reader_of(value)) is None:
            return
        if read is not trust.nothing:
            held += self._keep(value, read, label)
        if kind is FunctionType:
            self._enter_function(label, value)
        elif read is not trust.nothing and trust.is_native(kind) and kind is not partial:
            return  # A built-in container, whose own attributes nobody uses.
        if issubclass(kind, nn.Module):  # Its tensors are guarded unnamed, as fast weights replace them.
            self.modules.append(value)
            held += [*torch_private.tensor_tables(value), *value.children()]
        if not trust.is_native(kind):
            self._queue += [(base.__name__, base, False) for base in kind.__mro__]
        if issubclass(kind, type):
            self._queue += [(base.__name__, base, False) for base in value.__mro__]
        if has_dict(kind):
            # An attribute that appears later may hide one of the class, or answer a `hasattr`.
            if _is_users(value):
                self._keep(vars(value), tuple, label)
            if not issubclass(kind, ModuleType | type | FunctionType):
                self._keep(value, _CLASS_AND_ATTRIBUTES, label)
            self._enter_attributes(value, Entries(vars(value), dict(vars(value))))
        if slots := _slots_of(kind):
            self._enter_attributes(value, _Slots({n: (slot, value) for n, slot in slots.items()}).entries())

    def _keep(self, owner: Any, read: Callable[[Any], tuple[Any, ...]], label: str) -> tuple[Any, ...]:
        before = read(owner)
        self._values += len(before)
        if self._values > _MOST_VALUES:
            self._refuse(f"reads `{label}`, which holds too much to check in every call")
            return ()
        if type(owner) not in (tuple, frozenset):
            self.contents.append(Contents(owner, read, before, label))
        return before

    def _enter_function(self, label: str, function: FunctionType) -> None:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        entries = _Slots({name: (CellType.cell_contents, cell) for name, cell in cells}).entries()
        self.entries.append(entries)
        users = origin_of(function.__globals__.get("__name__")) is Origin.USER
        self._found[id(function)][1].clear()
        defaults = function.__defaults__, function.__kwdefaults__
        self._queue.append((label, defaults, function.__code__ in self._running))
        self._defaults[function.__code__].append(defaults)
        for name in entries.found:
            if users:
                self._wait("cell", entries, name, True)
            else:  # A decorator, such as `torch.no_grad()`, keeps the user's function here.
                self._watch(entries, name, False)

    def _enter_attributes(self, owner: Any, entries: Entries) -> None:
        self.entries.append(entries)
        self._found[id(owner)][2].append(entries)
        if not _is_users(owner):
            self._enter_library(owner, entries)
            return
        # Through a module or an optimiser, a library reaches the user's hooks or TorchScript's C++ state.
        holds_users = isinstance(owner, nn.Module | optim.Optimizer)
        known, is_class = _known_to_libraries(type(owner)), isinstance(owner, type)
        for name, value in entries.found.items():
            # Python calls a class's special methods without naming them. A library opens any mapping whole.
            is_special = is_class and name.startswith("__") and callable(value)
            if is_special or self._reads_everything or isinstance(owner, Mapping):
                self._watch(entries, name, self._reads_everything and self._is_strict_instance(owner))
            self._wait("user", entries, name, True)
            if known is None or name in known or is_class or callable(value):
                self._wait("library", entries, name, holds_users)

    def _enter_library(self, owner: Any, entries: Entries) -> None:
        """Guard what is named in a library's module or class. Its other state is trusted not to matter."""
        entries.is_complete = False
        for name, value in entries.found.items():
            if isinstance(owner, type) and owner is not Tensor and callable(value):  # Patchable.
                self._wait("library", entries, name, False)
            if _origin(owner) is Origin.HELPER or isinstance(owner, type):
                self._wait("user", entries, name, False)

    def _is_strict_instance(self, owner: Any) -> bool:
        """Whether the user's code holds `owner`, an instance of a class that no library defines."""
        is_instance = not isinstance(owner, ModuleType | type)
        return is_instance and id(owner) in self._strict and _known_to_libraries(type(owner)) is not None

    def _wait(self, reader: str, entries: Entries, name: str, strict: bool) -> None:
        if name in self._named[reader]:
            self._watch(entries, name, strict)
        else:
            self._waiting[reader, name].append((entries, strict))


@per_class
def has_dict(kind: type) -> bool:
    return any("__dict__" in vars(base) for base in kind.__mro__) or issubclass(kind, threading.local)


def _own_modules() -> list[ModuleType]:
    """The user's own modules, as against installed packages and the standard library."""
    modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    return [
        m for m in modules if _origin(m) is Origin.USER and "-packages" not in str(vars(m).get("__file__"))
    ]


def _origin(value: Any) -> Origin:
    if isinstance(value, ModuleType):
        return origin_of(vars(value).get("__name__"))
    return origin_of(str((value if isinstance(value, type | FunctionType) else type(value)).__module__))


def _is_users(value: Any) -> bool:
    """Whether the user may keep state on it, as on any instance, but not on a library's module or class."""
    return not isinstance(value, ModuleType | type | FunctionType) or _origin(value) is Origin.USER


@per_class
def _known_to_libraries(kind: type) -> frozenset[str] | None:
    """The attributes that a class's library bases read. None if the class is itself a library's."""
    if origin_of(kind.__module__) is not Origin.USER:
        return None if kind.__module__ not in ("types", "argparse") else frozenset()
    names: set[str] = set()
    for base in kind.__mro__:
        for member in vars(base).values() if origin_of(base.__module__) is not Origin.USER else ():
            with suppress(AttributeError):
                names.update(getattr(member, "fget", member).__code__.co_names)
    return frozenset(names)


@per_class
def _slots_of(kind: type) -> dict[str, MemberDescriptorType]:
    bases = [base for base in reversed(kind.__mro__) if "__slots__" in vars(base)]
    return {n: slot for base in bases for n, slot in vars(base).items() if type(slot) is MemberDescriptorType}


def _target(contents: Contents, place: int) -> tuple[Any, Any] | None:
    """The container and key of a value of `contents`, which are a length, the items, and a dict's values."""
    if contents.read in (tuple, _CLASS_AND_ATTRIBUTES) or not place:
        return None
    owner, size = contents.owner, contents.before[0]
    if isinstance(owner, dict):
        return (owner, contents.before[place - size]) if place > size else None
    return (owner, place - 1) if isinstance(owner, list) else None
