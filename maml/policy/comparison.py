"""Choose the reference and the tolerance for a site's kernel that must be compared before use."""

import math

import torch
from torch import Tensor

from maml.kernels.comparison import Fault, Tolerance, Undecided, compare
from maml.kernels.kernel import Kernel
from maml.kernels.refusals import Refusal, classify
from maml.kernels.settings import float32_precisions
from maml.kernels.shape import AttentionShape, ConvShape, Shape
from maml.ops.context import Call
from maml.policy import fallback, tuning
from maml.policy.site import Site

# In a norm, rounding may flip a rectifier or a tie in the pool, which changes a few elements wholly.
_NORM_TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-2}


def fault_of(kernel: Kernel, site: Site, call: Call) -> Fault | None:
    """What is wrong with `kernel` for calls like this one, or None if it agrees with the reference."""
    shape = site.key.shape
    if not tuning.can_measure(call):
        raise Undecided("a CUDA graph is being captured")
    reference, expected = _reference(site, call)
    try:
        return compare(lambda: (call.results(kernel), expected), reference, shape.device, _tolerance(shape))
    except (RuntimeError, MemoryError) as error:
        if classify(error, shape.device) is Refusal.OUT_OF_MEMORY:
            raise Undecided("memory ran out") from None
        raise


def _reference(site: Site, call: Call) -> tuple[str, list[Tensor]]:
    """The vendor's kernel, or if that refuses the next that needs no comparison, with its results."""
    for kernel in fallback.in_order(site):
        if not (kernel.compiled or kernel.name in site.excluded):
            try:
                return f"the {kernel.name} kernel", call.results(kernel)
            except Exception as error:
                if classify(error, site.key.shape.device) is None:
                    raise
    raise Undecided("every other kernel refused")


def _tolerance(shape: Shape) -> Tolerance:
    if isinstance(shape, ConvShape):
        return Tolerance(tuning.tolerance_of(shape), order=math.inf)
    if isinstance(shape, AttentionShape):
        exact = shape.may_round and float32_precisions(shape.device)[1] == "ieee"
        # Where each query sees one key, some of attention's derivatives are nothing but rounding.
        return Tolerance(1e-4 if exact else 3e-2, floor=0.25)
    return Tolerance(_NORM_TOLERANCES.get(shape.dtype, 5e-2))
