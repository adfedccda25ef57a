"""Compare a kernel with a reference on the user's own machine, before any result rests on it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maml import torch_private
from maml.errors import one_line
from maml.kernels.layout import extent_of
from maml.kernels.refusals import is_healthy, is_out_of_memory

Results = Sequence[Tensor]


class Undecided(Exception):
    """The comparison cannot be made in this call. A later call may try again."""


class Fault(NamedTuple):
    #: The rest of a sentence whose subject is the kernel.
    words: str
    #: Whether the kernel gave wrong numbers, and did not just fail to run.
    wrong: bool = False


class Tolerance(NamedTuple):
    relative: float
    #: The norm of a result and of its error. With infinity, the worst element counts.
    order: float = 2
    #: A result counts as at least this share of the largest, as it may be nothing but rounding.
    floor: float = 0.0


def compare(
    run: Callable[[], tuple[Results, Results]], reference: str, device: torch.device, tolerance: Tolerance
) -> Fault | None:
    """What is wrong with a kernel, if anything. `run` gives its results, and then the reference's."""
    if is_capturing(device):
        raise Undecided("a CUDA graph is being captured")
    try:
        gap = _gap(*run(), tolerance)
    except Undecided:
        raise
    except Exception as error:
        if is_out_of_memory(error) or not is_healthy(device):
            raise
        return Fault(f"failed ({one_line(error)[:400] or type(error).__name__})")
    return None if gap <= tolerance.relative else Fault(f"differs from {reference} by {gap:.2g}", wrong=True)


def compare_once(
    known: dict[Any, Fault | None], key: Any, comparison: Callable[[], Fault | None]
) -> Fault | None:
    """For a vendor's kernel, whose `comparison` gives a fact about the machine. `known` keeps that."""
    if key not in known:
        try:
            with torch.inference_mode(False), torch.enable_grad(), torch_private.unintercepted():
                known[key] = comparison()
        except Undecided as reason:
            return Fault(f"could not be compared first, as {reason}")
    return known[key]


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _gap(found: Results, expected: Results, tolerance: Tolerance) -> float:
    """The largest relative error among the results."""

    def norm(tensor: Tensor) -> float:
        dtype = torch.promote_types(tensor.dtype, torch.float32)
        return float(torch.linalg.vector_norm(tensor.detach(), tolerance.order, dtype=dtype))

    sizes = [norm(tensor) for tensor in expected]
    if not all(map(math.isfinite, sizes)):
        raise Undecided("the reference is not finite")
    least = tolerance.floor * max(sizes, default=0)
    gaps = [norm(a - b) / (max(size, least) or 1) for a, b, size in zip(found, expected, sizes, strict=True)]
    return math.inf if any(map(math.isnan, gaps)) else max(gaps, default=0)


def misalignment(tensor: Tensor) -> int:
    """How many elements lie between the last multiple of 16 bytes and the tensor's start."""
    return tensor.data_ptr() % 16 // tensor.element_size()


def random_like(tensor: Tensor, generator: torch.Generator, bound: float = 1) -> Tensor:
    """An operand of the same strides and alignment. Whole numbers are class indices, so they stay below 2."""
    first = misalignment(tensor)
    memory = torch.empty(first + extent_of(tensor), dtype=tensor.dtype, device=generator.device)
    if tensor.is_floating_point():
        memory.uniform_(-bound, bound, generator=generator)
    else:
        memory.random_(0, 2, generator=generator)
    return memory.as_strided(tensor.shape, tensor.stride(), first).detach()
