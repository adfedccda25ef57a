"""Recognise a GELU or an RMS norm that a model writes out in small operators, as Hugging Face's models do.

Each call runs as usual. If the calls so far are exactly a known sequence, the last is replaced by the
formula on the first one's input, and the graph of the others is freed with their results.

That graph would be needed for a hook on one of those results, or a gradient towards it. So all calls must
come from one function whose bytecode shows that none of them can get out of it.
"""

import dis
import sys
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from maml.ops.context import Chooser
from maml.ops.fused.activations import CUBIC, SLOPE, TANH_GELU, activate
from maml.ops.fused.formula import is_large
from maml.ops.fused.norms import RMS_NORM, normalize_large

# Each step is an operator with its operands. "0" is the input, "N" the result of step N, None any number.
_Step = tuple[Any, ...]
_GELU: list[_Step] = [
    ("mul", "0", 0.5),
    ("pow", "0", 3),
    ("mul", "2", CUBIC),
    ("add", "0", "3"),
    ("mul", "4", SLOPE),
    ("tanh", "5"),
    ("add", "6", 1),
    ("mul", "1", "7"),
]
_RMS_NORM: list[_Step] = [
    ("pow", "0", 2),
    ("mean", "1", -1, True),
    ("add", "2", None),
    ("rsqrt", "3"),
    ("mul", "0", "4"),
]
_NAMES = {
    getattr(home, spelling): name
    for name in {step[0] for step in (*_GELU, *_RMS_NORM)}
    for home in (torch, Tensor)
    for spelling in (name, f"__{name}__", *[f"__r{name}__"] * (name != "pow"))
    if hasattr(home, spelling)
}
#: For each function that may start a sequence, the number that it must be given and the sequence.
STARTS: dict[Any, tuple[float, list[_Step]]] = {
    function: (steps[0][2], steps)
    for steps in (_GELU, _RMS_NORM)
    for function, name in _NAMES.items()
    if name == steps[0][0]
}

# Instructions that only compute with local variables, and the functions that such code may call.
_LOCAL = (
    "LOAD_",
    "STORE_FAST",
    "BINARY_OP",
    "PRECALL",
    "CALL",
    "KW_NAMES",
    "PUSH_NULL",
    "RESUME",
    "COPY_FREE_VARS",
    "RETURN_",
)
_PURE = {*_NAMES.values(), "sqrt", "to", "float", "type_as"}


@lru_cache(maxsize=256)
def _keeps_its_locals(code: CodeType) -> bool:
    instructions = list(dis.get_instructions(code))
    calls = sum(each.opname.startswith("CALL") for each in instructions)
    pure = sum(each.opname in ("LOAD_ATTR", "LOAD_METHOD") and each.argval in _PURE for each in instructions)
    return calls == pure and all(each.opname.startswith(_LOCAL) for each in instructions)


def _caller() -> FrameType:
    """The innermost frame that is neither a function mode's nor PyTorch's, or a module's, as it has hooks."""
    frame = sys._getframe(1)
    while frame.f_back:
        home = frame.f_globals.get("__name__", "")
        if not home.startswith(("maml.", "torch.")) or home.startswith("torch.nn.modules."):
            break
        frame = frame.f_back
    return frame


class CallSequence:
    """A known sequence of calls that has begun."""

    def __init__(self, steps: list[_Step], x: Tensor, frame: FrameType) -> None:
        self._steps, self._frame, self._eps = steps, frame, 0.0
        #: The input, and the result of each call so far.
        self.tensors = [x]

    @staticmethod
    def started_by(func: Any, args: Any) -> "CallSequence | None":
        """`func` is one of `STARTS`."""
        number, steps = STARTS[func]
        if len(args) != 2 or type(args[1]) not in (int, float) or args[1] != number:
            return None
        if type(args[0]) is not Tensor or not is_large(args[0]):
            return None
        frame = _caller()
        return CallSequence(steps, args[0], frame) if _keeps_its_locals(frame.f_code) else None

    def goes_on_with(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        name, *expected = self._steps[len(self.tensors) - 1]
        if _NAMES.get(func) != name or list(kwargs) not in ([], ["keepdim"], ["dim", "keepdim"]):
            return False
        given = [*args, *kwargs.values()]
        if len(given) != len(expected):
            return False
        for value, wanted in zip(given, expected, strict=True):
            if isinstance(wanted, str):
                if value is not self.tensors[int(wanted)]:
                    return False
            elif type(value) not in (int, float, bool) or wanted not in (None, value):
                return False
            elif wanted is None:
                self._eps = value
        return _caller() is self._frame

    def ending(self, chooser: Chooser, args: Any) -> Tensor | None:
        """The formula's result, if the call with which the sequence goes on is its last."""
        if len(self.tensors) < len(self._steps):
            return None
        x, dtype = self.tensors[0], torch.promote_types(args[0].dtype, args[1].dtype)
        if self._steps is _GELU:
            return activate(chooser, TANH_GELU, x).to(dtype)  # type: ignore[no-any-return]
        if not x.is_contiguous():  # The written form keeps the input's layout.
            return None
        return normalize_large(chooser, RMS_NORM, (x, None, None), 1, self._eps, dtype)

    def with_result(self, result: Tensor) -> "CallSequence | None":
        """This sequence after one more call, or None if that was its last."""
        self.tensors.append(result)
        return self if len(self.tensors) <= len(self._steps) else None
