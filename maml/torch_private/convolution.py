"""Which backend ATen would pick for a convolution, and cuDNN's flags."""

from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C


def conv_backend(x: Tensor, weight: Tensor, *geometry: Any) -> str | None:
    """ATen's name for the backend that `torch.convolution` would pick. Fallback: None."""
    try:
        backend = _C._select_conv_backend(x, weight, None, *geometry)
        # Python has no name for the member that follows Mkldnn.
        unnamed = backend.name == "???" and int(backend) == int(type(backend).Mkldnn) + 1
        return "MkldnnTranspose" if unnamed else str(backend.name)
    except (AttributeError, RuntimeError, TypeError):
        return None


def conv_keeps_channels_last(x: Tensor, weight: Tensor, *geometry: Any) -> bool:
    """Whether ATen's backend for these operands works in channels-last. Fallback: yes, as most do."""
    try:
        backend = _C._select_conv_backend(x, weight, None, *geometry)
        return bool(_C._conv_determine_backend_memory_format(x, weight, backend) != torch.contiguous_format)
    except (AttributeError, RuntimeError, TypeError):
        return True


def cudnn_flags() -> tuple[bool, bool, bool]:
    """cuDNN's `enabled`, `deterministic` and `benchmark`. Fallback: the slower public properties."""
    try:
        return _C._get_cudnn_enabled(), _C._get_cudnn_deterministic(), _C._get_cudnn_benchmark()
    except AttributeError:
        cudnn = torch.backends.cudnn
        return cudnn.enabled, cudnn.deterministic, cudnn.benchmark  # type: ignore[return-value]


def tf32_allowed(operation: str) -> bool:
    """Whether CUDA's "conv" or "matmul" may round float32 to TF32. Fallback: the public property."""
    try:
        return bool(_C._get_fp32_precision_getter("cuda", operation) == "tf32")
    except AttributeError:
        return bool(_flags_of(operation).fp32_precision == "tf32")


def set_precision(operation: str, value: str) -> None:
    """Set `fp32_precision` for "conv" or "all". Fallback: the public property, which can be frozen."""
    try:
        _C._set_fp32_precision_setter("cuda", operation, value)
    except AttributeError:
        _flags_of(operation).fp32_precision = value


def _flags_of(operation: str) -> Any:
    backends: Any = torch.backends
    return {"all": backends.cudnn, "conv": backends.cudnn.conv, "matmul": backends.cuda.matmul}[operation]
