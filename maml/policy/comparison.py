"""Compare a kernel with the vendor's on the user's own card, before any result rests on it."""

import math

import torch
from torch import Tensor

from maml.errors import one_line
from maml.kernels.kernel import Kernel
from maml.kernels.refusals import classify, is_healthy, is_out_of_memory
from maml.kernels.settings import float32_precisions
from maml.kernels.shape import AttentionShape, ConvShape, Shape
from maml.ops.context import Call
from maml.policy import fallback, tuning
from maml.policy.site import Site

# In a norm, rounding may flip a rectifier or a tie in the pool, which changes a few elements wholly.
_NORM_TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-2}


class Undecided(Exception):
    """The comparison cannot be made in this call. A later call may try again."""


def fault_of(kernel: Kernel, site: Site, call: Call) -> str | None:
    """What is wrong with `kernel` for calls like this one, or None if it agrees with the reference."""
    if not tuning.can_measure(call):
        raise Undecided("a CUDA graph is being captured")
    reference, expected = _reference(site, call)
    if not all(tensor.isfinite().all() for tensor in expected):
        raise Undecided("the operands are not finite")
    try:
        gap = _gap(site.key.shape, call.results(kernel), expected)
    except Exception as error:
        if not is_healthy(site.key.shape.device):
            raise
        if is_out_of_memory(error):
            raise Undecided("memory ran out") from None
        return f"it failed: {one_line(error)[:400]}"
    return (
        None
        if gap <= _tolerance(site.key.shape)
        else f"it differs from the {reference.name} kernel by {gap:.2g}"
    )


def _reference(site: Site, call: Call) -> tuple[Kernel, list[Tensor]]:
    """The vendor's kernel, or if that refuses the next that needs no comparison, with its results."""
    for kernel in fallback.in_order(site):
        if not (kernel.compiled or kernel.name in site.excluded):
            try:
                return kernel, call.results(kernel)
            except Exception as error:
                if classify(error, site.key.shape.device) is None:
                    raise
    raise Undecided("every other kernel refused")


def _gap(shape: Shape, ours: list[Tensor], theirs: list[Tensor]) -> float:
    """The largest relative difference: of the worst element for a convolution, and else of a whole result."""

    def norm(tensor: Tensor) -> float:
        order, dtype = math.inf if isinstance(shape, ConvShape) else 2, tensor.dtype
        return float(torch.linalg.vector_norm(tensor, order, dtype=torch.promote_types(dtype, torch.float32)))

    gaps, sizes = [norm(a - b) for a, b in zip(ours, theirs, strict=True)], list(map(norm, theirs))
    # Where each query sees one key, some of attention's derivatives are nothing but rounding.
    least = max(sizes) / 4 if isinstance(shape, AttentionShape) else 0
    relative = [gap / (max(size, least) or 1) for gap, size in zip(gaps, sizes, strict=True)]
    return math.inf if any(map(math.isnan, relative)) else max(relative)


def _tolerance(shape: Shape) -> float:
    if isinstance(shape, AttentionShape):
        return 1e-4 if shape.may_round and float32_precisions(shape.device)[1] == "ieee" else 3e-2
    return (
        tuning.tolerance_of(shape)
        if isinstance(shape, ConvShape)
        else _NORM_TOLERANCES.get(shape.dtype, 5e-2)
    )
