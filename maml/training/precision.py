"""The arithmetic of a job's passes: its number format, and whether it repeats bit for bit."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch

from maml.errors import UserError

PRECISIONS = ("fp32", "tf32", "bf16")
_CUBLAS_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"


def check_precision(precision: str, device: torch.device) -> None:
    if precision == "bf16" and device.type == "cuda":
        with torch.cuda.device(device):
            if not torch.cuda.is_bf16_supported(including_emulation=False):
                raise UserError(
                    f"precision=bf16, but {torch.cuda.get_device_name(device)} ({device}) has no bfloat16 "
                    "arithmetic, and emulating it is slower than float32. Use precision=fp32."
                )


@contextmanager
def rounding_as(precision: str, device: torch.device) -> Iterator[None]:
    """Set what float32 kernels may round to, for a whole run: backward passes read these flags too."""
    backends: Any = torch.backends
    tf32 = precision == "tf32" and device.type == "cuda"
    wanted = dict.fromkeys(
        (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn), "tf32" if tf32 else "ieee"
    )
    on_cpu = dict.fromkeys((backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn), "ieee")
    with ExitStack() as restore:
        if device.type == "cuda" or any(flags.fp32_precision not in ("ieee", "none") for flags in on_cpu):
            for flags in wanted | on_cpu:
                restore.callback(_put_back, flags, flags.fp32_precision)
            # PyTorch has older flags too, and raises on reading them if the two kinds disagree.
            with suppress(RuntimeError):
                restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                torch.set_float32_matmul_precision("high" if tf32 else "highest")
            with suppress(RuntimeError):
                restore.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
                backends.cudnn.allow_tf32 = tf32
            for flags, value in (wanted | on_cpu).items():
                flags.fp32_precision = value
        yield


def _put_back(flags: Any, value: str) -> None:
    flags.fp32_precision = "none"  # It may have had no value of its own, and followed its backend's.
    if flags.fp32_precision != value:
        flags.fp32_precision = value


def computing_in(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    """Goes around a job's models and losses, and not its sampling: the data must not depend on it."""
    if precision != "bf16":
        return nullcontext()
    # A cached cast would outlive an update of its weight within the block.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


@contextmanager
def deterministic_algorithms(wanted: bool = True) -> Iterator[None]:
    """Switch PyTorch's deterministic mode on for the block. Unless it is ``wanted``, it stays as it is."""
    if not wanted:
        yield
        return
    with ExitStack() as restore:
        restore.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        # Some PyTorch versions refuse cuBLAS calls in deterministic mode without a fixed workspace.
        if _CUBLAS_WORKSPACE not in os.environ:
            os.environ[_CUBLAS_WORKSPACE] = ":4096:8"
            restore.callback(os.environ.pop, _CUBLAS_WORKSPACE, None)
        torch.use_deterministic_algorithms(True)
        yield
