"""The number format of a job's passes. Weights, their gradients and the optimiser stay as they are."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from maml.errors import UserError

PRECISIONS = ("fp32", "bf16")


def check_precision(precision: str, device: torch.device) -> None:
    if precision == "bf16" and device.type == "cuda":
        with torch.cuda.device(device):
            if not torch.cuda.is_bf16_supported():
                raise UserError(f"precision=bf16, but {device} has no bfloat16. Use precision=fp32.")


def computing_in(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    """Goes around a job's models and losses, and not its sampling: the data must not depend on it."""
    if precision == "fp32":
        return nullcontext()
    # A cached cast would outlive an update of its weight within the block.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)
