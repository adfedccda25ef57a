"""The user's process-wide flags that bear on a kernel. They are read, and never written."""

from typing import Any, NamedTuple

import torch

_backends: Any = torch.backends


class Settings(NamedTuple):
    """A choice made under one value of these does not carry over to another."""

    vendor_enabled: bool
    deterministic: bool
    # CPU threads, or on CUDA whether cuDNN runs its own benchmark.
    effort: int


def read_settings(device: torch.device) -> Settings:
    deterministic = torch.are_deterministic_algorithms_enabled()
    if device.type == "cuda":
        cudnn = _backends.cudnn
        return Settings(cudnn.enabled, deterministic or cudnn.deterministic, int(cudnn.benchmark))
    return Settings(_backends.mkldnn.enabled, deterministic, torch.get_num_threads())


def float32_precisions(device: torch.device) -> tuple[str, str]:
    """What float32 convolutions and matrix products may round to: "ieee", "tf32" or "bf16"."""
    # `allow_tf32` raises once anyone has set one of these.
    if device.type == "cuda":
        conv, matmul = _backends.cudnn.conv, _backends.cuda.matmul
    else:
        conv, matmul = _backends.mkldnn.conv, _backends.mkldnn.matmul
    return conv.fp32_precision.replace("none", "ieee"), matmul.fp32_precision.replace("none", "ieee")
