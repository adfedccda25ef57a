"""PyTorch's walk over nested containers, extended to the mappings that nobody has registered with it.

A mapping that holds tensors, such as a tokenizer's `BatchEncoding`, opens like a dict and keeps its class.
Other objects stay whole, as they may have a life of their own. The exception is a record of results: a dict
that is also a dataclass, such as a `ModelOutput`. All in it is data, so its key/value cache is opened too.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass, replace
from enum import Enum
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

try:
    from torch.utils import pytree as _pytree  # type: ignore[attr-defined]
except ImportError:  # The public name is planned, but has not shipped.
    from torch.utils import _pytree

IsLeaf = Callable[[Any], bool] | None
#: An object's items, and those of its attributes that may hold tensors.
Contents = tuple[dict[Any, Any], dict[str, Any]]
#: The objects that have been opened on the way to a value.
Path = tuple[Any, ...]

_CONSTANTS = (type(None), bool, int, float, str, Enum, type, torch.dtype, torch.device)


@dataclass(frozen=True)
class Shell:
    """An object without its contents. It is filled without running any code of the object's class."""

    kind: Any
    constants: tuple[tuple[str, Any], ...]
    #: Attributes that are second names for items.
    aliases: tuple[str, ...]
    #: Private attributes with no tensor in them, such as a tokenizer's offsets. They tell no shells apart.
    notes: dict[str, Any] = field(compare=False, repr=False)

    def filled(self, contents: Contents) -> Any:
        items, attributes = contents
        if self.kind is MappingProxyType:
            return MappingProxyType(items)
        value = self.kind.__new__(self.kind)
        for key, item in items.items():
            (OrderedDict if isinstance(value, OrderedDict) else dict).__setitem__(value, key, item)
        vars(value).update(self.constants, **self.notes, **attributes, **{n: items[n] for n in self.aliases})
        return value


def opened(value: Any, path: Path = ()) -> tuple[Shell, Contents] | None:
    """None for what stays whole, and for the containers that PyTorch opens itself."""
    if isinstance(value, Tensor) or not _can_open(value, path):
        return None
    if _is_record(value) or any(map(_is_record, path)) or _holds_tensor(value, set()):
        return _taken_apart(value)
    return None


def tree_map(fn: Callable[..., Any], tree: Any, *others: Any, is_leaf: IsLeaf = None, path: Path = ()) -> Any:
    def visit(leaf: Any, *rest: Any) -> Any:
        if (is_leaf and is_leaf(leaf)) or (found := opened(leaf, path)) is None:
            return fn(leaf, *rest)
        (shell, contents), theirs = found, [_taken_apart(other) for other in rest]
        # What is made of several objects must not pass one's notes off as those of all.
        notes = {
            name: note if all(other.notes.get(name) is note for other, _ in theirs) else None
            for name, note in shell.notes.items()
        }
        mapped = tree_map(fn, contents, *(parts for _, parts in theirs), is_leaf=is_leaf, path=(*path, leaf))
        return replace(shell, notes=notes).filled(mapped)

    return _pytree.tree_map(visit, tree, *others, is_leaf=_stopping(is_leaf))


def tree_flatten(tree: Any, is_leaf: IsLeaf = None, path: Path = ()) -> tuple[list[Any], Any]:
    outer, spec = _pytree.tree_flatten(tree, is_leaf=_stopping(is_leaf))
    leaves: list[Any] = []
    shells = {}
    for place, leaf in enumerate(outer):
        if (is_leaf and is_leaf(leaf)) or (found := opened(leaf, path)) is None:
            leaves.append(leaf)
        else:
            inner, structure = tree_flatten(found[1], is_leaf, (*path, leaf))
            leaves += inner
            shells[place] = found[0], structure
    return leaves, (spec, shells)


def tree_unflatten(leaves: list[Any], structure: Any) -> Any:
    return _built(iter(leaves), structure) if structure[1] else _pytree.tree_unflatten(leaves, structure[0])


def _built(leaves: Iterator[Any], structure: Any) -> Any:
    spec, shells = structure
    outer = [
        shells[place][0].filled(_built(leaves, shells[place][1])) if place in shells else next(leaves)
        for place in range(spec.num_leaves)
    ]
    return _pytree.tree_unflatten(outer, spec)


def _stopping(is_leaf: IsLeaf) -> Callable[[Any], bool]:
    """PyTorch may know a record's class, and would then not say that a leaf lies within one."""
    return _is_record if is_leaf is None else lambda node: is_leaf(node) or _is_record(node)


def _is_record(value: Any) -> bool:
    return isinstance(value, dict) and type(value) is not dict and is_dataclass(value)


def _can_open(value: Any, path: Path) -> bool:
    if not (isinstance(value, Mapping) or any(map(_is_record, path))) or any(value is seen for seen in path):
        return False
    kind: Any = type(value)
    # Otherwise its items and attributes are not all that there is to it.
    is_plain = kind.__new__ in (object.__new__, dict.__new__) and hasattr(value, "__dict__")
    if not (is_plain or kind is MappingProxyType) or callable(value):
        return False
    if any(vars(base).get("__slots__") for base in kind.__mro__):
        return False
    return _is_record(value) or any(leaf is value for leaf in _leaves(value))


def _leaves(tree: Any) -> list[Any]:
    return _pytree.tree_flatten(tree)[0]  # type: ignore[no-any-return]


def _state(value: Any) -> Contents:
    items = dict(value.items()) if isinstance(value, dict | MappingProxyType) else {}
    return items, dict(getattr(value, "__dict__", {}))


def _holds_tensor(tree: Any, seen: set[int]) -> bool:
    for leaf in _leaves(tree):
        if isinstance(leaf, Tensor):
            return True
        if isinstance(leaf, Mapping) and id(leaf) not in seen:
            seen.add(id(leaf))
            if _holds_tensor(_state(leaf), seen):
                return True
    return False


def _taken_apart(value: Any) -> tuple[Shell, Contents]:
    items, attributes = _state(value)
    aliases = tuple(name for name, held in attributes.items() if name in items and items[name] is held)
    constants, notes, parts = [], {}, {}
    for name, held in attributes.items():
        if name in aliases:
            continue
        if isinstance(held, _CONSTANTS):
            constants.append((name, held))
        elif isinstance(value, Mapping) and name.startswith("_") and _is_opaque(held):
            notes[name] = held
        else:
            parts[name] = held
    return Shell(type(value), tuple(constants), aliases, notes), (items, parts)


def _is_opaque(tree: Any) -> bool:
    return not (all(isinstance(leaf, _CONSTANTS) for leaf in _leaves(tree)) or _holds_tensor(tree, set()))
