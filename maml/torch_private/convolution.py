"""Which backend ATen would pick for a convolution. Wrong answers cost time or a layout, never a value."""

from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C


def conv_backend(x: Tensor, weight: Tensor, *geometry: Any) -> str | None:
    """ATen's name for the backend that `torch.convolution` would pick. Way out: None."""
    try:
        backend = _C._select_conv_backend(x, weight, None, *geometry)
        # Python has no name for the member that follows Mkldnn.
        unnamed = backend.name == "???" and int(backend) == int(type(backend).Mkldnn) + 1
        return "MkldnnTranspose" if unnamed else str(backend.name)
    except (AttributeError, RuntimeError, TypeError):
        return None


def conv_keeps_channels_last(x: Tensor, weight: Tensor, *geometry: Any) -> bool:
    """Whether that backend works in channels-last on these operands. Way out: yes, as most do."""
    try:
        backend = _C._select_conv_backend(x, weight, None, *geometry)
        return bool(_C._conv_determine_backend_memory_format(x, weight, backend) != torch.contiguous_format)
    except (AttributeError, RuntimeError, TypeError):
        return True
