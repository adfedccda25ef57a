"""The items of a user's labelled `Dataset`: each one's input, and its class or its target and task."""

import math
from collections import UserDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import StackDataset, TensorDataset
from tqdm import tqdm

from maml.data.sampling.user_dataset import (
    INPUT_KEYS,
    LABEL_KEYS,
    as_tensor,
    check_indexable,
    naming_item,
    unpack_item,
)
from maml.errors import UserError
from maml.randomness import seeded_for_transforms

_SPOT_CHECKS = 16


class Items:
    """One of the user's sets. Arrays are kept as such, so that a batch is read in one go."""

    def __init__(self, data: Any) -> None:
        if type(data) is TensorDataset and len(data.tensors) in (2, 3):
            data = data.tensors
        self.paired = isinstance(data, tuple) and len(data) in (2, 3)
        self.items = data[0] if self.paired else data
        if self.paired and isinstance(self.items, Mapping):
            if len(lengths := sorted(set(map(len, self.items.values())))) != 1:
                raise UserError(f"The arrays in the dict of inputs must have one length, not {lengths}.")
            self.items = StackDataset(**self.items)
        check_indexable(self.items)
        count = len(self.items)
        self._arrays = list(map(_listed, data[1:])) if self.paired else []
        for values, role in zip(self._arrays, ("labels", "tasks"), strict=False):
            if len(values) != count:
                raise UserError(f"There are {count:,} inputs and {len(values):,} {role}.")
        self._spots = (
            range(count) if self.paired else np.linspace(0, count - 1, _SPOT_CHECKS, dtype=int).tolist()
        )
        #: Each item's class, or for regression its task. `read_labels` fills these two.
        self.labels: list[str] = []
        self.targets: Tensor | None = None

    def is_regression(self) -> bool:
        """Whether its items name a task, and some targets could be no class."""
        with seeded_for_transforms(0):
            if self._described(0)[1] is None:
                return False
            return any(_as_class(self._described(index)[0]) is None for index in self._spots)

    def read_labels(self, *, regression: bool) -> None:
        targets = []
        with seeded_for_transforms(0):
            self.labels = [] if regression else self._declared_labels()
            unread = range(len(self.labels), len(self.items))
            for index in tqdm(unread, "Reading labels", leave=False, disable=self.paired or None):
                label, task = self._described(index)
                with naming_item(index):
                    self.labels.append(_name(task, "task") if regression else _name(label))
                    if regression:
                        targets.append(_target(label))
                        if targets[-1].shape != targets[0].shape:
                            raise UserError("its target has another shape than the first item's.")
        self.targets = torch.stack(targets) if regression else None

    def classes(self) -> list[str]:
        """Each item's class. Two image folders both number theirs from 0, so names count where known."""
        names = getattr(self.items, "classes", None) if self.targets is None else None
        if not isinstance(names, list | tuple) or getattr(self.items, "target_transform", None) is not None:
            return self.labels
        name_of = {str(number): str(name) for number, name in enumerate(names)}
        usable = len(set(name_of.values())) == len(names) and name_of.keys() >= set(self.labels)
        return [name_of[label] for label in self.labels] if usable else self.labels

    def input(self, index: int) -> Any:
        if self.paired:
            return _without_batch_axis(self.items[index])
        value, label, _ = self._item(index)
        with naming_item(index):
            if self.targets is not None and not torch.equal(_target(label), self.targets[index]):
                raise UserError("its target has changed since it was first read.")
            if self.targets is None and _name(label) != self.labels[index]:
                raise UserError(
                    f"it has the label {_name(label)}, but was listed as {self.labels[index]}. "
                    "A label must not change, and must agree with the set's targets."
                )
        return _without_batch_axis(value)

    def _item(self, index: int) -> tuple[Any, Any, Any]:
        item = self.items[index]  # The user's own errors keep their tracebacks.
        with naming_item(index):
            return _unpack(item)

    def _described(self, index: int) -> tuple[Any, Any]:
        """An item's label or target, and its task or None."""
        if not self.paired:
            return self._item(index)[1:]
        return self._arrays[0][index], self._arrays[1][index] if len(self._arrays) > 1 else None

    def _declared_labels(self) -> list[str]:
        """torchvision's `targets` spare reading every image, where they are what the items really carry."""
        if self.paired or getattr(self.items, "target_transform", None) is not None:
            return []
        with suppress(UserError):
            labels = list(map(_name, _listed(getattr(self.items, "targets", None))))
            agree = (_name(self._described(index)[0]) == labels[index] for index in self._spots)
            if len(labels) == len(self.items) and all(agree):
                return labels
        return []


def _unpack(item: Any) -> tuple[Any, Any, Any]:
    """The input, the label and the task. A dict with no usual key for its input has several inputs."""
    if not isinstance(item, Mapping):
        value, label = unpack_item(item)
        return value, label, item[2] if label is not None and len(item) == 3 else None
    item = _without_batch_axis(item)
    inputs = _inputs_of(item)
    if inputs and not inputs.keys() & set(INPUT_KEYS):
        item = {**item, INPUT_KEYS[0]: inputs}
    return (*unpack_item(item), item.get("task"))


def _inputs_of(item: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in item.items() if key not in (*LABEL_KEYS, "task")}


def _without_batch_axis(value: Any) -> Any:
    """A tokenizer or an image processor answers one example with a batch of one, in a `UserDict`."""
    if not isinstance(value, UserDict):
        return value
    inputs = _inputs_of(value)
    if all(_is_batch_of_one(field) for field in inputs.values()):
        return {**value, **{key: field[0] for key, field in inputs.items()}}
    return value


def _is_batch_of_one(field: Any) -> bool:
    arrays = list | Tensor | np.ndarray
    if not isinstance(field, arrays) or getattr(field, "ndim", 2) < 2:
        return False
    return len(field) == 1 and isinstance(field[0], arrays)


def _listed(values: Any) -> Sequence[Any]:
    if hasattr(values, "tolist"):
        values = values.tolist()
    if not isinstance(values, Sequence) or isinstance(values, str):
        raise UserError(f"The labels must be a tensor, an array or a list, not {type(values).__name__}.")
    return values


def _as_class(label: Any) -> str | None:
    if isinstance(label, Tensor | np.ndarray | np.generic) and math.prod(label.shape) == 1:
        label = label.item()
    if isinstance(label, list) and len(label) == 1:
        (label,) = label
    if isinstance(label, int) or (isinstance(label, float) and label.is_integer()):
        return str(int(label))
    return label if isinstance(label, str) else None


def _name(value: Any, role: str = "label") -> str:
    if (name := _as_class(value)) is None:
        fault = f"no {role}" if value is None else f"the {role} {value!r}, not one whole number or a name"
        raise UserError(
            f"it has {fault}. For classes, return (input, label), and set ways to at least 2. For "
            'regression, each item must name its task: return (input, target, task), or a dict with "task".'
        )
    return name


def _target(value: Any) -> Tensor:
    try:
        target = torch.atleast_1d(as_tensor(value)).float()
    except UserError:
        raise UserError(f"its target is {value!r}, not a number or an array of them.") from None
    if not target.isfinite().all():
        raise UserError("its target holds NaN or infinity.")
    return target
