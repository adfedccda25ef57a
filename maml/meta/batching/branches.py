"""Let a batch of tasks through an `if` on a mask or on whole numbers, such as `if attention_mask.all()`.

`vmap` refuses every such question. But if all tasks give the same answer, each takes the path that it would
take alone. If they differ, nothing is guessed: the batch is given up, and each side runs as its own batch.

A comparison of floating-point values is left to `vmap`'s refusal. Its answer tends to move with the weights,
so the tasks would part again at every step, and each time all their work would be lost.
"""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from maml import torch_private
from maml.errors import NotBatchable
from maml.ops.substitution import every_spelling
from maml.trees import map_tensors

_QUESTIONS = frozenset(
    (Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero, Tensor.item, Tensor.__contains__)
)
_ORDERS = ("eq", "ne", "lt", "le", "gt", "ge")
# One that is missing here costs time at the worst: no result rests on this list.
_COMPARISONS = frozenset(
    (
        *every_spelling(*_ORDERS, "greater", "less", "greater_equal", "less_equal", "not_equal", "isclose"),
        *every_spelling("isnan", "isinf", "isfinite", "all", "any", "argmax", "argmin", "argsort"),
        *(getattr(Tensor, f"__{name}__") for name in _ORDERS),
    )
)
_WATCHED = _QUESTIONS | _COMPARISONS


class TasksDiffer(NotBatchable):
    """`answers` has one entry for each task of the batch, and they are not all the same."""

    def __init__(self, answers: list[bool]) -> None:
        super().__init__("the tasks take different branches in the model or the loss")
        self.answers = answers


class Branches:
    """For one pass, within the `vmap` of this level."""

    def __init__(self, level: int) -> None:
        self._level = level
        # Tensors that come from a comparison of a task's floating-point values, once there are any.
        self._compared: WeakValueDictionary[int, Tensor] | None = None
        self._parting: list[bool] | None = None

    def watches(self, func: Any) -> bool:
        """Whether `answer` and `follow` must see this call."""
        return func in _WATCHED or self._compared is not None

    def check(self) -> None:
        """The model may have caught the error, and gone on along a path that no task would take."""
        if self._parting is not None:
            raise TasksDiffer(self._parting)

    def follow(self, func: Any, arguments: Any, result: Any) -> None:
        """Remember `result` if it comes from a comparison of a task's floating-point values."""
        if not isinstance(result, Tensor) or result.is_floating_point():
            return
        given: list[Tensor] = []
        map_tensors(given.append, arguments)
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
        if func not in _QUESTIONS or kwargs:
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
            # This ends a recording: no replay could divide the tasks anew.
            self._parting = self._parting or flags.tolist()
        raise TasksDiffer(self._parting)
