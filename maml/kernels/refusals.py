"""Tell from an error whether another kernel may be tried. PyTorch has no exception class for this."""

import re
from enum import Enum

import torch


class Refusal(Enum):
    # The kernel will refuse this shape every time.
    UNSUPPORTED = "unsupported"
    OUT_OF_MEMORY = "out of memory"
    # PyTorch swallows each cuDNN engine's own error, so "no engine" may have meant either of those.
    UNEXPLAINED = "unexplained"


BUILD_FAILED = "Triton could not build or launch"
# The first match decides. None: a fault of the caller's, or one that leaves the CUDA context unusable.
_TEXTS: list[tuple[str, Refusal | None]] = [
    (r"(CUDA|HIP)( driver)? error: (out of memory|CUBLAS_STATUS_ALLOC_FAILED)", Refusal.OUT_OF_MEMORY),
    (BUILD_FAILED, Refusal.UNSUPPORTED),
    (r"CUDA error: CUBLAS_STATUS_NOT_SUPPORTED", Refusal.UNSUPPORTED),
    (r"(CUDA|HIP)( driver)? error|illegal memory access|device-side assert|CUDNN_STATUS_BAD_PARAM", None),
    (
        r"out of memory|ALLOC_FAILED|ALLOCATION_FAILED|can't allocate memory|not enough memory",
        Refusal.OUT_OF_MEMORY,
    ),
    (r"std::bad_alloc", Refusal.OUT_OF_MEMORY),
    (r"CUDNN_STATUS_NOT_SUPPORTED|CUDNN_STATUS_ARCH_MISMATCH|cuDNN requires contiguous", Refusal.UNSUPPORTED),
    (r"RNN backward can only be called in training mode", Refusal.UNSUPPORTED),
    (r"canUse32BitIndexMath|must fit into 32-bit index math", Refusal.UNSUPPORTED),
    # The same limit, in the words of ATen's 3-D depthwise kernel and of its calls of cuBLAS.
    (r"(Input|Output|Weight) (tensor|size) is too large", Refusal.UNSUPPORTED),
    (r"at::cuda::blas::.* must be non-negative and less than", Refusal.UNSUPPORTED),
    (r"could not create a primitive descriptor", Refusal.UNSUPPORTED),
    (
        r"unable to find (an engine|a valid cuDNN algorithm)|no valid convolution algorithms",
        Refusal.UNEXPLAINED,
    ),
    (r"No valid engine configs|cuDNN Frontend error", Refusal.UNEXPLAINED),
    (r"CUDNN_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR|MAPPING_ERROR)", Refusal.UNEXPLAINED),
    (r"could not (create|execute) a primitive", Refusal.UNEXPLAINED),
]


def classify(error: BaseException, device: torch.device) -> Refusal | None:
    """The kind of refusal, or None if the error must reach the user as it is."""
    refusal = _by_text(error)
    return refusal if refusal is not None and is_healthy(device) else None


def is_out_of_memory(error: BaseException) -> bool:
    return _by_text(error) is Refusal.OUT_OF_MEMORY


def _by_text(error: BaseException) -> Refusal | None:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return Refusal.OUT_OF_MEMORY
    if not isinstance(error, RuntimeError):
        return None
    return next((kind for pattern, kind in _TEXTS if re.search(pattern, str(error), re.IGNORECASE)), None)


def is_healthy(device: torch.device) -> bool:
    """A kernel fault surfaces late, and often dressed as a cuDNN error."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return True
