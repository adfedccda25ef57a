"""Take a call's arguments or results apart into tensors and a hashable form, and put them together again."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterator
from enum import Enum
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from maml.torch_private import Shell, opened

# A kind (a type, `Tensor`, `_CONSTANT`, `Shell` or `Same`), and what else it takes to rebuild the value.
Form = tuple[Any, ...]

_CONSTANT = "constant"
CONSTANTS = (type(None), Number, str, bytes, range, Enum, torch.Size, torch.dtype, torch.device)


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
    if isinstance(value, CONSTANTS):
        return _CONSTANT, kind, value
    if isinstance(value, tuple):
        return kind, tuple([take_apart(item, tensors, whole, path) for item in value])
    if dataclasses.is_dataclass(kind) and not isinstance(value, dict) and not whole(value):
        names = tuple(field.name for field in dataclasses.fields(value))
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


def notes_in(form: Form) -> set[str]:
    """The names of the attributes that the form leaves out."""
    if form[0] in (Tensor, _CONSTANT, Same):
        return set()
    return set(form[2].notes if form[0] is Shell else ()).union(*map(notes_in, form[1]))


def is_more_than_data(value: Any) -> bool:
    """Whether a dataclass or a mapping holds other objects than tensors and constants, as a trainer does."""
    return isinstance(value, torch.nn.Module) or bool(
        objects_in(take_apart(value, [], lambda inner: inner is not value and is_more_than_data(inner)))
    )
