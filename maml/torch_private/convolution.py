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


def cuda_flags() -> tuple[bool, bool, bool, str, str]:
    """Whether cuDNN is on, deterministic and benchmarking, and the `precision` of "conv" and "matmul".

    Fallback: the slower public properties.
    """
    try:
        deterministic = _C._get_cudnn_deterministic() or _C._get_deterministic_algorithms()
        conv, matmul = (
            _C._get_fp32_precision_getter("cuda", "conv"),
            _C._get_fp32_precision_getter("cuda", "matmul"),
        )
        return _C._get_cudnn_enabled(), deterministic, _C._get_cudnn_benchmark(), conv, matmul
    except AttributeError:
        cudnn: Any = torch.backends.cudnn
        deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
        return cudnn.enabled, deterministic, cudnn.benchmark, precision("conv"), precision("matmul")


def precision(operation: str) -> str:
    """CUDA's `fp32_precision` for "conv", "rnn", "matmul" or "all", or that of every "backend".

    Fallback: the public property.
    """
    try:
        place = ("generic", "all") if operation == "backend" else ("cuda", operation)
        return _C._get_fp32_precision_getter(*place)  # type: ignore[no-any-return]
    except AttributeError:
        return str(_flags_of(operation).fp32_precision)


def set_precision(operation: str, value: str) -> None:
    """Set `fp32_precision` for "conv", "rnn" or "all". Fallback: the public property, which can be frozen."""
    try:
        _C._set_fp32_precision_setter("cuda", operation, value)
    except AttributeError:
        _flags_of(operation).fp32_precision = value


def _flags_of(operation: str) -> Any:
    backends: Any = torch.backends
    cudnn = backends.cudnn
    flags = {"all": cudnn, "conv": cudnn.conv, "rnn": cudnn.rnn, "matmul": backends.cuda.matmul}
    return flags.get(operation, backends)
