"""Walk nested containers of tensors: batches, outputs, and the arguments of a compiled call.

The walk opens what PyTorch's pytree opens, and also any mapping that holds tensors, such as a tokenizer's
`BatchEncoding`. Other objects are leaves, as copying them could lose state. The exception is a *record*: a
dict that is also a dataclass, such as a `ModelOutput`. It holds only data, so its key/value cache is opened.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, fields, is_dataclass, replace
from enum import Enum
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from maml.torch_private import pytree

Predicate = Callable[[Any], bool] | None
#: A container's class, what else rebuilds it (such as its keys), and the structure of each child.
#: A leaf is `(None, its description, ())`.
Structure = tuple[Any, Any, tuple[Any, ...]]
#: The objects that have been opened on the way to a value.
Path = tuple[Any, ...]

_SCALARS = (type(None), bool, int, float, str)
_SETTINGS = (*_SCALARS, Enum, type, torch.dtype, torch.device)


@dataclass(frozen=True)
class Shell:
    """A mapping or an object without its contents. Filling it runs no code of the object's class."""

    constants: tuple[tuple[str, Any], ...]
    #: Attributes that are second names for items.
    aliases: tuple[str, ...]
    #: Private attributes with no tensor in them, such as a tokenizer's offsets. Comparisons ignore them.
    notes: dict[str, Any] = field(compare=False, repr=False)

    def filled(self, kind: Any, items: dict[Any, Any], attributes: dict[str, Any]) -> Any:
        if kind is MappingProxyType:
            return MappingProxyType(items)
        value = kind.__new__(kind)
        for key, item in items.items():
            (OrderedDict if isinstance(value, OrderedDict) else dict).__setitem__(value, key, item)
        vars(value).update(self.constants, **self.notes, **attributes, **{n: items[n] for n in self.aliases})
        return value


@dataclass(frozen=True)
class _Registered:
    """One level of a class that is registered with pytree, whose spec need not be hashable."""

    spec: Any = field(hash=False)


def structure_of(
    tree: Any, describe: Any, is_leaf: Predicate = None, whole: Predicate = None, path: Path = ()
) -> Structure:
    """The containers of `tree`, with `describe(leaf)` for each leaf.

    With `whole`, dataclasses are opened and classes registered with pytree are not. A dataclass or a mapping
    for which `whole` is true then stays a leaf.
    """
    if (type(tree) is tuple or type(tree) is list) and not is_leaf:  # A shortcut for the usual case.
        return type(tree), None, tuple([structure_of(c, describe, None, whole, path) for c in tree])
    if isinstance(tree, Tensor) or (is_leaf and is_leaf(tree)) or not (node := _open(tree, whole, path)):
        return None, describe(tree), ()
    path = (*path, tree) if type(node[0]) is Shell else path
    return type(tree), node[0], tuple([structure_of(c, describe, is_leaf, whole, path) for c in node[1]])


def build(structure: Structure, make: Callable[[Any], Any]) -> Any:
    """A tree of this structure, with `make(description)` for each leaf."""
    kind, context, children = structure
    return make(context) if kind is None else _close(kind, context, [build(c, make) for c in children])


def nodes_in(structure: Structure) -> Iterator[Structure]:
    yield structure
    for child in structure[2]:
        yield from nodes_in(child)


def tree_flatten(tree: Any, is_leaf: Predicate = None) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, structure_of(tree, leaves.append, is_leaf)


def tree_unflatten(leaves: Iterable[Any], structure: Structure) -> Any:
    supply = iter(leaves)
    return build(structure, lambda _: next(supply))


def tree_map(
    fn: Callable[..., Any], tree: Any, *others: Any, is_leaf: Predicate = None, path: Path = ()
) -> Any:
    """Apply `fn` to each leaf, with its counterparts in `others`. Raises ValueError if one has none."""
    if isinstance(tree, Tensor) or (is_leaf and is_leaf(tree)) or not (node := _open(tree, None, path)):
        return fn(tree, *others)
    kind, (context, children) = type(tree), node
    if isinstance(context, Shell):
        path = (*path, tree)
        # An object that is made of several must not pass off the notes of one as those of all.
        for other in others:
            theirs = vars(other) if context.notes else {}
            notes = {name: note if theirs.get(name) is note else None for name, note in context.notes.items()}
            context = replace(context, notes=notes)
    rows = zip(children, *[_counterparts(kind, context, other) for other in others], strict=True)
    return _close(kind, context, [tree_map(fn, *row, is_leaf=is_leaf, path=path) for row in rows])


def map_tensors(fn: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `fn` to each tensor, with its counterparts in `others`, and keep the other leaves."""
    if isinstance(tree, Tensor):
        return fn(tree, *others)
    return _map_any(fn, tree, *others) if others else map_instances(fn, tree, Tensor, _map_any)


def map_instances(fn: Callable[[Any], Any], tree: Any, kind: Any, otherwise: Any = None) -> Any:
    """Apply `fn` to each instance of `kind` in plain tuples, lists and dicts, which is quick.

    Any other value is kept, or becomes `otherwise(fn, value)`.
    """
    if isinstance(tree, kind):
        return fn(tree)
    if type(tree) is tuple or type(tree) is list:
        return type(tree)([map_instances(fn, item, kind, otherwise) for item in tree])
    if type(tree) is dict:
        return {key: map_instances(fn, item, kind, otherwise) for key, item in tree.items()}
    return otherwise(fn, tree) if otherwise else tree


def _map_any(fn: Callable[..., Any], tree: Any, *others: Any) -> Any:
    return tree_map(lambda leaf, *rest: fn(leaf, *rest) if isinstance(leaf, Tensor) else leaf, tree, *others)


def tensors_of(tree: Any) -> list[Tensor]:
    """The tensors that `map_tensors` visits."""
    found: list[Tensor] = []
    map_tensors(lambda tensor: found.append(tensor) or tensor, tree)  # type: ignore[func-returns-value]
    return found


def split_tensors(tree: Any) -> tuple[list[Tensor], Callable[[list[Tensor]], Any]]:
    """The tensors in `tree`, and a function that builds the same tree around other tensors."""
    tensors: list[Tensor] = []
    structure = structure_of(tree, lambda leaf: tensors.append(leaf) if isinstance(leaf, Tensor) else [leaf])

    def rebuild(others: list[Tensor]) -> Any:
        supply = iter(others)
        return build(structure, lambda kept: kept[0] if kept else next(supply))

    return tensors, rebuild


def signature(tree: Any) -> Structure:
    """A hashable value that is equal for trees that differ only in their tensors' values."""
    return structure_of(tree, _leaf_signature)


def is_constant(leaf: Any) -> bool:
    return isinstance(leaf, _SCALARS)


def upload(tree: Any, device: torch.device) -> Any:
    """`tree` on `device`. From pinned memory a GPU copies in its own time, and the host need not wait."""

    def move(tensor: Tensor) -> Tensor:
        if device.type == "cuda" and tensor.is_cpu:
            if (pinned := tensor.contiguous().pin_memory()) is tensor:
                pinned = tensor.clone().pin_memory()  # Its owner may refill it before the GPU has read it.
            return pinned.to(device, non_blocking=True)
        return tensor.to(device)

    return map_tensors(move, tree)


def recording() -> AbstractContextManager[Any]:
    """Record a graph, also under the caller's `no_grad` or `inference_mode`.

    Backward passes run on this thread. Handing each to a GPU's own thread and back would only cost time.
    """
    if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        return torch.autograd.set_multithreading_enabled(False)
    return _forced_recording()


@contextmanager
def _forced_recording() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        yield


def recordable(tree: Any) -> Any:
    """Tensors made under `inference_mode` cannot be saved for a backward pass, but their copies can."""
    return map_tensors(lambda tensor: tensor.clone() if tensor.is_inference() else tensor, tree)


def _leaf_signature(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype, leaf.device
    return type(leaf), leaf if is_constant(leaf) else id(leaf)


def _open(value: Any, whole: Predicate, path: Path) -> tuple[Any, Iterable[Any]] | None:
    """What it takes to rebuild a container, and its children. None for a leaf."""
    kind = type(value)
    if kind is tuple or kind is list:
        return None, value
    if kind is dict or kind is OrderedDict:
        return tuple(value), value.values()
    if kind in _SCALARS or kind is torch.Size:
        return None
    if whole is None:
        if registered := _open_registered(value):
            return registered
        if kind.__new__ is tuple.__new__ and not getattr(value, "__dict__", None):
            return None, value
    elif isinstance(value, tuple) and not getattr(value, "__dict__", None):
        return None, value
    elif is_dataclass(kind) and not isinstance(value, dict) and not whole(value):
        declared = [entry.name for entry in fields(value) if hasattr(value, entry.name)]
        names = tuple(dict.fromkeys([*declared, *getattr(value, "__dict__", ())]))
        return names, [getattr(value, name) for name in names]
    if not _has_shell(value, path) or (whole and (_open_registered(value) or whole(value))):
        return None
    shell, children = _open_shell(value)
    # A compiled call's structure outlives the tensors that the notes are about.
    return replace(shell, notes=dict.fromkeys(shell.notes)) if whole else shell, children


def _close(kind: Any, context: Any, children: list[Any]) -> Any:
    """The inverse of `_open`."""
    if kind is tuple or kind is list:
        return kind(children)
    if kind is dict or kind is OrderedDict:
        return kind(zip(context, children, strict=True))
    if context is None:
        return kind(*children) if hasattr(kind, "_fields") and hasattr(kind, "_make") else kind(children)
    if isinstance(context, Shell):
        return context.filled(kind, *children)
    if isinstance(context, _Registered):
        return context.spec.unflatten(children)
    value = object.__new__(kind)  # A dataclass, whose initialiser must not run again.
    for name, child in zip(context, children, strict=True):
        object.__setattr__(value, name, child)
    return value


def _counterparts(kind: type, context: Any, other: Any) -> Any:
    """The children of `other`, in the order of the container that `_open` gave this context for."""
    if isinstance(context, Shell):
        return _open_shell(other)[1]
    if isinstance(context, _Registered):
        return context.spec.flatten_up_to(other)
    if context is None and type(other) is kind:
        return other
    if context is not None and isinstance(other, dict) and other.keys() == {*context}:
        return [other[key] for key in context]
    raise ValueError(f"A {kind.__name__} and a {type(other).__name__} differ in their class or their keys.")


def _open_registered(value: Any) -> tuple[_Registered, list[Any]] | None:
    if _is_record(value):  # pytree may know its class, but would not open the objects in it.
        return None
    children, spec = pytree.tree_flatten(value, is_leaf=lambda child: child is not value)
    return None if spec.is_leaf() else (_Registered(spec), children)


def _is_record(value: Any) -> bool:
    return isinstance(value, dict) and type(value) is not dict and is_dataclass(value)


def _has_shell(value: Any, path: Path) -> bool:
    """Whether `value` is a mapping of tensors or part of a record, and has only items and attributes."""
    in_record = any(map(_is_record, (*path, value)))
    if not (in_record or isinstance(value, Mapping)) or any(value is seen for seen in path):
        return False
    kind: Any = type(value)
    is_plain = kind.__new__ in (object.__new__, dict.__new__) and hasattr(value, "__dict__")
    if not (is_plain or kind is MappingProxyType) or callable(value):
        return False
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return not has_slots and (in_record or _holds_tensor(value, set()))


def _open_shell(value: Any) -> tuple[Shell, list[dict[Any, Any]]]:
    items, attributes = _items_and_attributes(value)
    aliases = tuple(name for name, held in attributes.items() if name in items and items[name] is held)
    constants, notes, parts = [], {}, {}
    for name, held in attributes.items():
        if name in aliases:
            continue
        if isinstance(held, _SETTINGS):
            constants.append((name, held))
        elif isinstance(value, Mapping) and name.startswith("_") and _is_opaque(held):
            notes[name] = held
        else:
            parts[name] = held
    return Shell(tuple(constants), aliases, notes), [items, parts]


def _items_and_attributes(value: Any) -> tuple[dict[Any, Any], dict[str, Any]]:
    items = dict(value.items()) if isinstance(value, dict | MappingProxyType) else {}
    return items, dict(getattr(value, "__dict__", {}))


def _holds_tensor(tree: Any, seen: set[int]) -> bool:
    for leaf in pytree.tree_leaves(tree):
        if isinstance(leaf, Tensor):
            return True
        if isinstance(leaf, Mapping) and id(leaf) not in seen:
            seen.add(id(leaf))
            if _holds_tensor(_items_and_attributes(leaf), seen):
                return True
    return False


def _is_opaque(tree: Any) -> bool:
    is_settings = all(isinstance(leaf, _SETTINGS) for leaf in pytree.tree_leaves(tree))
    return not (is_settings or _holds_tensor(tree, set()))
