"""Save and restore what a replay changes, and compare a replay with the eager call."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import combinations, starmap
from math import hypot, isfinite
from typing import Any

import torch
from torch import Tensor

from maml.compiling.program import Program
from maml.randomness import RandomState

# Another order of summing may flip a rectifier or a tie in pooling, which moves a gradient by this much.
_TOLERANCE = {torch.float64: 1e-7, torch.complex128: 1e-7, torch.float16: 1e-1, torch.bfloat16: 1e-1}
_USUAL_TOLERANCE = 1e-2
# A gradient that should be zero is all rounding, so a tensor's scale gains this share of the largest.
_SHARE_OF_ALL = 0.1
# A replay may differ from the eager call by this many times the spread of the reference runs.
_NOISE_MARGIN = 3
# So many elements are compared at a time.
_PIECE = 2**22

#: What a call has made or changed, in groups of like scale: results, stored tensors, and writes to inputs.
Effects = list[list[Tensor]]


class SavedState:
    """A copy of all that a program can change: the inputs that it writes to, and the random streams."""

    def __init__(self, program: Program, inputs: list[Any]) -> None:
        self._tensors = [inputs[place] for place in program.written]
        self.values = [tensor.clone() for tensor in self._tensors]
        self.random = RandomState([inputs[s] if isinstance(s, int) else s for s in program.streams])

    def restore(self) -> None:
        for tensor, value in zip(self._tensors, self.values, strict=True):
            tensor.copy_(value)
        self.random.restore()

    def changes_since(self, earlier: "SavedState") -> list[Tensor]:
        """The change in each written input. Comparing values would miss a small step of a large weight."""
        pairs = zip(self.values, earlier.values, strict=True)
        return [now - before.nan_to_num(0, 0, 0) if now.is_floating_point() else now for now, before in pairs]


def perturbed(inputs: list[Any], generator: torch.Generator) -> list[Any]:
    """`inputs`, with each tensor that takes a gradient replaced by a copy that differs in its last bits."""

    def perturb(tensor: Any) -> Any:
        if not (isinstance(tensor, Tensor) and tensor.requires_grad and tensor.is_floating_point()):
            return tensor
        signs = torch.randint(-1, 2, tensor.shape, generator=generator, device="cpu").to(tensor)
        copy = tensor.detach().clone().mul_(1 + torch.finfo(tensor.dtype).eps * signs)
        return copy if copy.stride() == tensor.stride() else tensor

    return list(map(perturb, inputs))


def agree(
    replayed: Effects, eager: Effects, program: Program, references: Callable[[], list[Effects]]
) -> bool:
    """Whether a replay had the eager call's effects, to within rounding or else within the call's own noise.

    A GPU's sums do not repeat, and a step such as Adam's first magnifies the difference. `references` gives
    the effects of a few more runs, whose spread measures that noise for each tensor.
    """
    dtypes = {v.layout.dtype for step in program.steps for v in step.makes if v.layout and v.layout.size}
    inexact = [dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
    tolerance = max((_TOLERANCE.get(dtype, _USUAL_TOLERANCE) for dtype in inexact), default=_USUAL_TOLERANCE)
    references = cache(references)
    for group, (ours, theirs) in enumerate(zip(replayed, eager, strict=True)):
        sizes = list(map(_norm, theirs))
        floor = _SHARE_OF_ALL * max(sizes, default=0.0)
        for place, error in enumerate(map(_distance, ours, theirs)):
            if error <= (allowed := tolerance * (sizes[place] + floor)):
                continue
            runs = [effects[group][place] for effects in references()]
            noise = max(filter(isfinite, starmap(_distance, combinations(runs, 2))), default=0.0)
            # A replay that did nothing leaves zeros, so zeros never pass for a tensor, however noisy.
            is_idle = not _norm(ours[place]) and all(map(_norm, runs))
            if is_idle or error > allowed + _NOISE_MARGIN * noise:
                return False
    return True


def _distance(ours: Tensor, theirs: Tensor) -> float:
    """The norm of the difference. Infinite if shapes, dtypes or the places of non-finite values differ."""
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return float("inf")
    size = 0.0
    for one, other in zip(_widened(ours), _widened(theirs), strict=True):
        if not torch.equal(one.isfinite(), other.isfinite()):
            return float("inf")
        size = hypot(size, _norm(one - other))
    return size


def _norm(tensor: Tensor) -> float:
    """The norm of the finite values."""
    return hypot(*(float(torch.linalg.vector_norm(t.where(t.isfinite(), 0))) for t in _widened(tensor)))


def _widened(tensor: Tensor) -> Iterator[Tensor]:
    """The elements in double precision, piece by piece. A GPU keeps its own, as the host takes seconds."""
    for piece in tensor.flatten().split(_PIECE):
        yield (piece if piece.is_cuda else piece.cpu()).to(torch.promote_types(tensor.dtype, torch.float64))
