"""Let a batch of tasks through an `if` on a mask or on whole numbers, such as `if attention_mask.all()`.

`vmap` refuses all data-dependent control flow. But if a condition has the same value for all tasks, each
takes the path that it would take alone. If not, `TasksDiffer` is raised, and each side runs as its own batch.

A comparison of floating-point values is left to `vmap`'s refusal. Its answer tends to move with the weights,
so the batch would be split again at every step, and each time all its work would be lost.
"""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from maml import torch_private
from maml.errors import NotBatchable
from maml.ops.substitution import every_spelling
from maml.trees import tensors_of

_CONDITIONS = frozenset(
    (Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero, Tensor.item, Tensor.__contains__)
)
_ORDERS = ("eq", "ne", "lt", "le", "gt", "ge")
# A comparison that is missing from this list can cost time, but cannot change a result.
_COMPARISONS = frozenset(
    (
        *every_spelling(*_ORDERS, "greater", "less", "greater_equal", "less_equal", "not_equal", "isclose"),
        *every_spelling("isnan", "isinf", "isfinite", "all", "any", "argmax", "argmin", "argsort"),
        *(getattr(Tensor, f"__{name}__") for name in _ORDERS),
    )
)
_WATCHED = _CONDITIONS | _COMPARISONS


class TasksDiffer(NotBatchable):
    """The tasks of a batch disagree on a condition. `answers` has its value for each task."""

    def __init__(self, answers: list[bool]) -> None:
        super().__init__("the tasks take different branches in the model or the loss")
        self.answers = answers


class Branches:
    """Evaluates the conditions of one forward pass, within the `vmap` of this `level`."""

    def __init__(self, level: int) -> None:
        self._level = level
        # Tensors that come from a comparison of a task's floating-point values, once there are any.
        self._compared: WeakValueDictionary[int, Tensor] | None = None
        self._differing: list[bool] | None = None

    def watches(self, func: Any) -> bool:
        """Whether `answer` and `follow` must see this call."""
        return func in _WATCHED or self._compared is not None

    def check(self) -> None:
        """Raise `TasksDiffer` again, in case the model caught it and went on along a wrong path."""
        if self._differing is not None:
            raise TasksDiffer(self._differing)

    def follow(self, func: Any, arguments: Any, result: Any) -> None:
        """Remember `result` if it comes from a comparison of a task's floating-point values."""
        if not isinstance(result, Tensor) or result.is_floating_point():
            return
        given = tensors_of(arguments)
        compares = func in _COMPARISONS and any(t.is_floating_point() and self._is_mapped(t) for t in given)
        if compares or any(map(self._is_compared, given)):
            if self._compared is None:
                self._compared = WeakValueDictionary()
            self._compared[id(result)] = result

    def _is_compared(self, tensor: Tensor) -> bool:
        return self._compared is not None and id(tensor) in self._compared

    def _is_mapped(self, tensor: Tensor) -> bool:
        return torch_private.unwrap_batched(tensor, self._level)[1] is not None

    def answer(self, func: Any, args: Any, kwargs: Any) -> bool | None:
        """The truth value that this call has for all tasks, or None to leave the call to `vmap`."""
        if func not in _CONDITIONS or kwargs:
            return None
        flag, *element = args
        if torch_private.vmap_level() != self._level or flag.is_floating_point() or self._is_compared(flag):
            return None
        if func is Tensor.__contains__ and isinstance(element[0], Tensor | int):
            flag = (flag == element[0]).any()
        elif element or (func is Tensor.item and flag.dtype != torch.bool):
            return None
        if not self._is_mapped(flag) or flag.numel() != 1:
            return None
        with torch_private.outside_transform(), torch_private.unintercepted():
            flags = torch_private.unwrap_batched(flag, self._level)[0].flatten().bool()
            for answer in (False, True):
                # Through `guard_value`, so that a replay of a compiled function asks again.
                if torch_private.guard_value((flags == answer).all()):
                    return answer
            # Reading the values ends a recording by `maml.compile`, as no replay could split the batch.
            self._differing = self._differing or flags.tolist()
        raise TasksDiffer(self._differing)
