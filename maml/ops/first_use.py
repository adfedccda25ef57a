"""Compare a vendor's fused kernel with our own form of its operator, before any gradient rests on it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from maml import torch_private
from maml.errors import one_line
from maml.kernels.refusals import is_healthy, is_out_of_memory

# What is wrong with a kernel, if anything, and whether its values are.
Fault = tuple[str | None, bool]
Results = Sequence[Tensor]


def compare_once(
    known: dict[Any, Fault],
    key: Any,
    library: str,
    device: torch.device,
    difference: Callable[[], float | None],
) -> Fault:
    """The fault that `known` keeps under `key`. `difference` gives None if rounding explains it."""
    if key not in known:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return f"{library} cannot be compared with it while a CUDA graph is being captured", False
        try:
            with torch.inference_mode(False), torch.enable_grad(), torch_private.unintercepted():
                gap = difference()
            known[key] = (None, False) if gap is None else (f"{library} differs from it by {gap:.2g}", True)
        except (AttributeError, RuntimeError, TypeError) as error:  # A private operator may have changed.
            if is_out_of_memory(error) or not is_healthy(device):
                raise
            known[key] = f"{library} failed ({one_line(error).split('. ')[0]})", False
    return known[key]


def gap_beyond(tolerance: float, ours: Results, theirs: Results, dtype: torch.dtype) -> float | None:
    """The largest relative difference between two results that belong together, unless it is tolerable."""
    gaps = []
    for a, b in zip(ours, theirs, strict=True):
        a, b = a.detach().double(), b.detach().double()
        gaps.append((a - b).norm() / (b.norm() + torch.finfo(dtype).tiny * b.numel() ** 0.5))
    gap = float(torch.stack(gaps).max())
    return None if gap <= tolerance else gap
