"""Split a call's arguments or results into tensors and a hashable structure, and put them together again."""

from collections.abc import Callable, Iterator
from enum import Enum
from functools import lru_cache
from numbers import Number
from typing import Any, TypeVar

import torch
from torch import Tensor

from maml.trees import Shell, Structure, build, nodes_in, structure_of

T = TypeVar("T")

_CONSTANTS = (type(None), Number, str, bytes, range, torch.Size, torch.dtype, torch.device)


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Cache a fact about a class. The cache is bounded, as some programs make classes without end."""
    return lru_cache(maxsize=4096)(function)


def is_constant(value: Any) -> bool:
    """Whether `value` is immutable and has no attributes, so that any equal value can stand for it."""
    return _is_constant_type(type(value))


@per_class
def _is_constant_type(kind: type) -> bool:
    return issubclass(kind, _CONSTANTS) and not kind.__dictoffset__


def is_same(before: Any, after: Any) -> bool:
    return before is after or (type(before) is type(after) and is_constant(before) and bool(before == after))


class _ById:
    """Wraps a leaf that is neither a tensor nor a constant, to hash and compare it by identity."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ById) and other.value is self.value


def take_apart(value: Any, tensors: list[Tensor], whole: Callable[[Any], bool]) -> Structure:
    """Append the tensors of `value` to `tensors`. `whole` picks the dataclasses and mappings to keep shut."""

    def describe(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return tensors.append(leaf)
        return (type(leaf), leaf) if _is_constant_type(type(leaf)) else _ById(leaf)

    return structure_of(value, describe, None, whole)


def put_together(form: Structure, tensors: Iterator[Tensor]) -> Any:
    return build(form, lambda leaf: leaf.value if type(leaf) is _ById else leaf[1] if leaf else next(tensors))


def objects_in(form: Structure) -> list[Any]:
    """The leaves that are neither tensors nor constants."""
    return [leaf.value for _, leaf, _ in nodes_in(form) if type(leaf) is _ById]


def classes_in(form: Structure) -> set[type]:
    """The classes of the containers, whose methods and defaults bear on a call too."""
    return {kind for kind, _, _ in nodes_in(form) if kind is not None}


def notes_in(form: Structure) -> set[str]:
    """The names of the mappings' private attributes, which the structure leaves out."""
    return {name for _, shell, _ in nodes_in(form) if type(shell) is Shell for name in shell.notes}


def is_more_than_data(value: Any) -> bool:
    """Whether a dataclass or a mapping holds other objects than tensors and constants, as a trainer does."""
    if isinstance(value, torch.nn.Module):
        return True
    form = take_apart(value, [], lambda inner: inner is not value and is_more_than_data(inner))
    return any(not isinstance(found, Enum) for found in objects_in(form))
