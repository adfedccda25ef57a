"""Take a call's arguments or results apart into tensors and a hashable form, and put them together again."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterator
from enum import Enum
from functools import lru_cache
from numbers import Number
from typing import Any, TypeVar

import torch
from torch import Tensor

from maml.torch_private import Shell, opened

T = TypeVar("T")
# A kind (a type, `Tensor`, `_CONSTANT`, `Shell` or `Same`), and what else it takes to rebuild the value.
Form = tuple[Any, ...]

_CONSTANT = "constant"
_CONSTANTS = (type(None), Number, str, bytes, range, torch.Size, torch.dtype, torch.device)


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Cache a fact about a class. The cache is bounded, as some programs make classes without end."""
    return lru_cache(maxsize=4096)(function)


def is_constant(value: Any) -> bool:
    """Whether equal values of its type are interchangeable, and it has no attributes that could change."""
    return _is_constant_type(type(value))


@per_class
def _is_constant_type(kind: type) -> bool:
    return issubclass(kind, _CONSTANTS) and not kind.__dictoffset__


def is_same(before: Any, after: Any) -> bool:
    return before is after or (type(before) is type(after) and is_constant(before) and bool(before == after))


class Same:
    """Any other object. It equals nothing but itself."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


def take_apart(
    value: Any, tensors: list[Tensor], whole: Callable[[Any], bool], path: tuple[Any, ...] = ()
) -> Form:
    """Adds its tensors to `tensors`. Dataclasses and mappings are taken apart, unless `whole` says no."""
    kind = type(value)
    if isinstance(value, Tensor):
        tensors.append(value)
        return (Tensor,)
    if kind is tuple or kind is list:
        return kind, tuple([take_apart(item, tensors, whole, path) for item in value])
    if kind is dict or kind is OrderedDict:
        return kind, tuple([take_apart(item, tensors, whole, path) for item in value.values()]), tuple(value)
    if is_constant(value):
        return _CONSTANT, kind, value
    if isinstance(value, tuple) and not getattr(value, "__dict__", None):
        return kind, tuple([take_apart(item, tensors, whole, path) for item in value])
    if dataclasses.is_dataclass(kind) and not isinstance(value, dict) and not whole(value):
        fields = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        names = tuple(dict.fromkeys([*fields, *getattr(value, "__dict__", ())]))
        return kind, tuple([take_apart(getattr(value, name), tensors, whole, path) for name in names]), names
    if (found := opened(value, path)) and not whole(value):
        shell, contents = found
        return Shell, tuple([take_apart(part, tensors, whole, (*path, value)) for part in contents]), shell
    return Same, Same(value)


def put_together(form: Form, tensors: Iterator[Tensor]) -> Any:
    kind = form[0]
    if kind is Tensor:
        return next(tensors)
    if kind is _CONSTANT:
        return form[2]
    if kind is Same:
        return form[1].value
    items = [put_together(part, tensors) for part in form[1]]
    if kind is Shell:  # Its notes were about the recorded call's tensors.
        return dataclasses.replace(form[2], notes=dict.fromkeys(form[2].notes)).filled(items)
    if len(form) == 2:
        return kind(*items) if hasattr(kind, "_fields") and hasattr(kind, "_make") else kind(items)
    if kind is dict or kind is OrderedDict:
        return kind(zip(form[2], items, strict=True))
    value = object.__new__(kind)  # Its own initialiser has run already, in the recorded call.
    for name, item in zip(form[2], items, strict=True):
        object.__setattr__(value, name, item)
    return value


def objects_in(form: Form) -> list[Any]:
    """Those that were left whole."""
    if form[0] is Same:
        return [form[1].value]
    return [] if form[0] in (Tensor, _CONSTANT) else [found for part in form[1] for found in objects_in(part)]


def classes_in(form: Form) -> set[type]:
    """The classes of the objects that were taken apart. Their methods and defaults bear on a call too."""
    if form[0] in (Tensor, _CONSTANT, Same):
        return set()
    return {form[2].kind if form[0] is Shell else form[0]}.union(*map(classes_in, form[1]))


def notes_in(form: Form) -> set[str]:
    """The names of the attributes that the form leaves out."""
    if form[0] in (Tensor, _CONSTANT, Same):
        return set()
    return set(form[2].notes if form[0] is Shell else ()).union(*map(notes_in, form[1]))


def is_more_than_data(value: Any) -> bool:
    """Whether a dataclass or a mapping holds other objects than tensors and constants, as a trainer does."""
    return isinstance(value, torch.nn.Module) or any(
        not isinstance(found, Enum)
        for found in objects_in(
            take_apart(value, [], lambda inner: inner is not value and is_more_than_data(inner))
        )
    )
