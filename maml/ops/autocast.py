"""Autocast for operators that PyTorch's own autocast does not see."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor


def autocast_enabled(device: torch.device) -> bool:
    kind = _autocast_type(device)
    return kind is not None and torch.is_autocast_enabled(kind)


@cache
def _autocast_type(device: torch.device) -> str | None:
    return device.type if torch.amp.is_autocast_available(device.type) else None


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if autocast_enabled(device) else nullcontext()


def to_autocast_dtype(first: Tensor, *others: Tensor | None) -> tuple[Any, ...]:
    """The tensors as autocast would hand them to a lower-precision operator."""
    tensors = (first, *others)
    if not autocast_enabled(first.device):
        return tensors
    dtype = torch.get_autocast_dtype(first.device.type)
    return tuple(
        t.to(dtype) if t is not None and t.is_floating_point() and t.dtype != torch.float64 else t
        for t in tensors
    )
