"""The user's process-wide flags that bear on a kernel. They are only read here."""

from functools import cache
from typing import Any, NamedTuple

import torch

from maml import torch_private

_backends: Any = torch.backends


class Settings(NamedTuple):
    """A choice made under one value of these does not carry over to another."""

    vendor_enabled: bool
    deterministic: bool
    # CPU threads, or on CUDA whether cuDNN runs its own benchmark.
    effort: int


def read_settings(device: torch.device) -> Settings:
    deterministic = torch.are_deterministic_algorithms_enabled()
    if _is_cuda(device):
        enabled, its_own, benchmark = torch_private.cudnn_flags()
        return _settings(enabled, deterministic or its_own, int(benchmark))
    return _settings(_backends.mkldnn.enabled, deterministic, torch.get_num_threads())


# Both are asked on every call of a kernel, and a look-up is several times as quick.
_settings = cache(Settings)
_is_cuda = cache(lambda device: device.type == "cuda")


def float32_precisions(device: torch.device) -> tuple[str, str]:
    """What float32 convolutions and matrix products may round to: "ieee", "tf32" or "bf16"."""
    # `allow_tf32` raises once anyone has set one of these.
    if _is_cuda(device):
        conv, matmul = _backends.cudnn.conv, _backends.cuda.matmul
    else:
        conv, matmul = _backends.mkldnn.conv, _backends.mkldnn.matmul
    return conv.fp32_precision.replace("none", "ieee"), matmul.fp32_precision.replace("none", "ieee")
