"""A value that changes from one inner step to the next."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from maml.errors import UserError
from maml.policy.policy import note
from maml.trees import map_tensors, recordable


@dataclass(frozen=True, eq=False)
class PerStep:
    """A new batch, or a new rate, for each inner step. It stands for a support set, a query or a rate.

    In the place of one task's support set, each entry is a batch, and the batches may differ in size. In the
    place of all support sets, each entry holds every task's batch. As `lr`, each entry is a number, a tensor
    or a dict of them. As a value in a dict `lr`, each entry is that parameter's rate.

    A query takes the same forms as a support set. Its batch n is scored after step n, and the task's loss is
    the mean of those scores.

    Args:
        values: A sequence with at least one entry for each step, or a function of the step, which counts
            from 0. A function keeps only one batch in memory, but it may be asked for a step more than
            once. So it must give the same value each time, or draw from PyTorch's generators, which are
            replayed. It is kept as the attribute `values`.

    Example:
        >>> import torch, maml
        >>> from torch.nn.functional import mse_loss
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> _ = torch.nn.init.zeros_(model.weight)
        >>> x, y = torch.tensor([[1.0]]), torch.tensor([[1.0]])
        >>> batches, rates = maml.PerStep([(x, y), (x, 3 * y)]), maml.PerStep(lambda step: 0.25 / (step + 1))
        >>> maml.adapt(model, mse_loss, batches, steps=2, lr=rates).params["weight"].item()
        1.125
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
    """A `PerStep`'s entry for `step`, or its last if it is shorter. Any other value serves every step."""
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
    if count > steps == 1:  # 1 is the default, so `steps` was probably forgotten.
        note("PerStep", "only its first entry is used, as steps is 1", warn=True)


def is_stored(given: Any) -> bool:
    """Whether all of `given`'s values are in memory. A function or a `Dataset` makes them on demand."""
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
