"""A value that changes from one inner step to the next."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from maml.errors import UserError
from maml.functional.trees import map_tensors, recordable
from maml.policy.policy import note


@dataclass(frozen=True, eq=False)
class PerStep:
    """A new batch, or a new rate, for each inner step. It goes wherever one support batch or one rate does.

    `values` is a sequence with an entry for each step, or a function of the step, which counts from 0.
    A step may be asked for more than once. So a function must give the same value each time, or draw
    from PyTorch's generators, which are replayed.

        PerStep(lambda step: (images[order[step]], labels[order[step]]))
    """

    values: Any

    def __post_init__(self) -> None:
        values = self.values
        if _is_function(values):
            return
        if not _is_sequence(values) or isinstance(values, str | Mapping) or getattr(values, "ndim", 1) == 0:
            raise UserError(
                f"PerStep takes a sequence or a function of the step, not a {type(values).__name__}. "
                "Steps may be run again, so turn a DataLoader or an iterator into a list."
            )
        if not len(values):
            raise UserError("PerStep is empty. Give it a value for each inner step.")


def value_at(given: Any, step: int) -> Any:
    """Anything but a `PerStep` holds for every step. Beyond a sequence's end, its last entry does."""
    if not isinstance(given, PerStep):
        return given
    values = given.values
    return recordable(values(step) if _is_function(values) else values[min(step, len(values) - 1)])


def check_covers(given: Any, steps: int, what: str) -> None:
    if not isinstance(given, PerStep) or _is_function(given.values):
        return
    count = len(given.values)
    if count < steps:
        pair = " For tensors with a leading step axis, pass list(zip(inputs, targets))."
        raise UserError(
            f"{what} is a PerStep of length {count:,}, which is too short for {steps:,} steps."
            + pair * (type(given.values) is tuple and count == 2 and what != "lr")
        )
    if count > steps == 1:  # That is the default, so the argument was probably forgotten.
        note("PerStep", "only its first entry is used, as steps is 1", warn=True)


def is_stored(given: Any) -> bool:
    """Whether all its values are at hand. A function or a `Dataset` makes them on demand."""
    return not isinstance(given, PerStep) or isinstance(given.values, list | tuple | Tensor)


def map_stored(fn: Callable[[Tensor], Any], given: Any) -> Any:
    """Like `map_tensors`, also on a `PerStep` that `is_stored`."""
    if not isinstance(given, PerStep):
        return map_tensors(fn, given)
    return PerStep(map_tensors(fn, given.values)) if is_stored(given) else given


def _is_sequence(values: Any) -> bool:
    return hasattr(values, "__getitem__") and hasattr(values, "__len__")


def _is_function(values: Any) -> bool:
    return callable(values) and not _is_sequence(values)  # A ParameterList is both.
