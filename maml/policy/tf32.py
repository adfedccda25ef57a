"""Keep cuDNN from rounding float32 to TF32, which PyTorch allows by default, for one kernel call.

cuDNN's backward kernels take that permission from a process-wide flag alone. It is withdrawn only while a
kernel is launched, so the user's own code finds the flags as it set them.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from maml.state.edits import undoing
from maml.torch_private import precision, set_precision

T = TypeVar("T")

# Without it, one thread could give the permission back just as another launches its kernel.
_lock = threading.RLock()


def without_tf32(launch: Callable[..., T], *args: Any, operation: str = "conv") -> T:
    """Call `launch` with TF32 off for "conv" or "rnn", unless the user has allowed it for matrix products."""
    with _lock:
        if precision(operation) == "tf32" and precision("matmul") != "tf32":
            before = precision("all")
            # cuDNN's flag may have had no value of its own, and followed the one for all backends.
            changed = {"all": "none" if before == precision("backend") else before}
            return undoing(partial(_put_back, changed), partial(_withdrawn, operation, changed, launch, args))
    return launch(*args)


def _withdrawn(operation: str, changed: dict[str, str], launch: Callable[..., T], args: tuple[Any, ...]) -> T:
    # Until it is first set, the operation's flag follows cuDNN's, and no value brings that back.
    set_precision("all", "ieee")
    if precision(operation) == "tf32":
        changed[operation] = "tf32"
        set_precision(operation, "ieee")
    return launch(*args)


def _put_back(changed: dict[str, str]) -> None:
    for operation, value in changed.items():
        set_precision(operation, value)
