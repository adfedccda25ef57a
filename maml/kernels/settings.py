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
    # Whether a GPU's convolutions, and its matrix products, may round this dtype to TF32.
    conv_tf32: bool = False
    matmul_tf32: bool = False
    # Whether a GPU's kernels are launched from Python, and not by a replay. The host may then be the limit.
    eager: bool = False


def read_settings(
    device: torch.device, dtype: torch.dtype | None = None, exact: bool = False, replayed: bool = True
) -> Settings:
    """An `exact` call withdraws TF32 from convolutions, unless matrix products may use it too."""
    if _is_cuda(device):
        return _on_cuda(torch_private.cuda_flags(), dtype is torch.float32, exact, replayed)
    deterministic = torch.are_deterministic_algorithms_enabled()
    return _settings(_backends.mkldnn.enabled, deterministic, torch.get_num_threads())


@cache
def _on_cuda(
    flags: tuple[bool, bool, bool, str, str], float32: bool, exact: bool, replayed: bool
) -> Settings:
    enabled, deterministic, benchmark, *precisions = flags
    conv, matmul = (float32 and precision == "tf32" for precision in precisions)
    return Settings(
        enabled, deterministic, int(benchmark), conv and (matmul or not exact), matmul, not replayed
    )


# Each forward pass of a layer asks for these, and a look-up is several times as quick.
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
