"""Keep cuDNN from rounding float32 to TF32, which PyTorch allows by default, for one kernel call.

cuDNN's backward kernels take that permission from a process-wide flag alone. It is withdrawn only while a
kernel is launched, so the user's own code finds the flags as it set them.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from maml.state.edits import undoing
from maml.torch_private import set_precision, tf32_allowed

T = TypeVar("T")

_cudnn: Any = torch.backends.cudnn
# Without it, one thread could give the permission back just as another launches its kernel.
_lock = threading.RLock()


def without_tf32(launch: Callable[[], T]) -> T:
    """Call `launch` with TF32 off for convolutions, unless the user has allowed it for matrix products."""
    with _lock:
        if tf32_allowed("conv") and not tf32_allowed("matmul"):
            # Until it is first set, the convolutions' flag follows cuDNN's, and no value brings that back.
            return _withdrawn("all", _cudnn.fp32_precision, lambda: _also_for_conv(launch))
    return launch()


def _also_for_conv(launch: Callable[[], T]) -> T:
    return _withdrawn("conv", "tf32", launch) if tf32_allowed("conv") else launch()


def _withdrawn(operation: str, before: str, launch: Callable[[], T]) -> T:
    def run() -> T:
        set_precision(operation, "ieee")
        return launch()

    def put_back() -> None:
        # cuDNN's flag may have had no value of its own, and followed the one for all backends.
        inherited = operation == "all" and before == torch.backends.fp32_precision  # type: ignore[attr-defined]
        set_precision(operation, "none" if inherited else before)

    return undoing(put_back, run)
