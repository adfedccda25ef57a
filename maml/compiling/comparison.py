"""Take a replay back, and compare one with the eager call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from maml.compiling.program import Program
from maml.randomness import RandomState, Stream

# Another order of summing may flip a rectifier or a tie in pooling, which moves a gradient by this much.
_TOLERANCE = {torch.float64: 1e-7, torch.complex128: 1e-7, torch.float16: 1e-1, torch.bfloat16: 1e-1}
_USUAL_TOLERANCE = 1e-2
# A gradient that should be zero is all rounding, so each tensor is also allowed this share of the others'.
_SHARE_OF_ALL = 0.1


class Reach:
    """All that a program can change: some of its inputs, and the random streams."""

    def __init__(self, program: Program) -> None:
        self.written = program.written
        self.generators = [place for place, value in enumerate(program.inputs) if value.layout is None]
        drawing = (v for step in program.steps if step.lasting for v in (*step.makes, *step.writes))
        devices = {value.layout.device for value in drawing if value.layout}
        self.devices = [*{torch.device("cpu"), *devices} - {torch.device("meta")}]


class State:
    """A copy of that, as it is now."""

    def __init__(self, reach: Reach, inputs: list[Any]) -> None:
        self._tensors = [inputs[place] for place in reach.written]
        self.values = [tensor.clone() for tensor in self._tensors]
        streams: list[Stream] = [*reach.devices, *(inputs[place] for place in reach.generators)]
        self.random = RandomState(streams)

    def restore(self) -> None:
        for tensor, value in zip(self._tensors, self.values, strict=True):
            tensor.copy_(value)
        self.random.restore()

    def changes_since(self, earlier: "State") -> list[Tensor]:
        """A small step of a large weight would otherwise pass for no step at all."""
        pairs = zip(self.values, earlier.values, strict=True)
        return [now - before.nan_to_num(0, 0, 0) if now.is_floating_point() else now for now, before in pairs]


def agree(replayed: Sequence[Tensor], eager: Sequence[Tensor], program: Program) -> bool:
    """To within the rounding of the program's narrowest dtype."""
    dtypes = {v.layout.dtype for step in program.steps for v in step.makes if v.layout and v.layout.size}
    inexact = [dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
    tolerance = max((_TOLERANCE.get(dtype, _USUAL_TOLERANCE) for dtype in inexact), default=_USUAL_TOLERANCE)
    errors, sizes = [], []
    for ours, theirs in zip(replayed, eager, strict=True):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return False
        ours, theirs = (t.cpu().to(torch.promote_types(t.dtype, torch.float64)) for t in (ours, theirs))
        finite = theirs.isfinite()
        if not torch.equal(ours.isfinite(), finite):
            return False
        errors.append(float(torch.linalg.vector_norm((ours - theirs)[finite])))
        sizes.append(float(torch.linalg.vector_norm(theirs[finite])))
    floor = _SHARE_OF_ALL * max(sizes, default=0.0)
    return all(error <= tolerance * (size + floor) for error, size in zip(errors, sizes, strict=True))
