"""Random streams that are functions of (seed, purpose, index).

No stream carries state from one step to the next. So a step does not depend on how often the run was
validated, and a checkpoint needs only the seed and the step to fix all that follows.
"""

import hashlib
import os
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

_CUBLAS_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"


def stream(seed: int, purpose: str, index: int = 0) -> torch.Generator:
    """A fresh CPU generator that depends on these three values alone."""
    return torch.Generator().manual_seed(_mix(seed, purpose, index))


@contextmanager
def seeded(device: torch.device, seed: int, purpose: str, index: int = 0) -> Iterator[None]:
    """Seed the global generators, which initialisers and dropout use, and restore them afterwards."""
    generators, value = [torch.default_generator], _mix(seed, f"global {purpose}", index)
    if device.type == "cuda":
        torch.cuda.init()
        position = torch.cuda.current_device() if device.index is None else device.index
        generators.append(torch.cuda.default_generators[position])
    with ExitStack() as restore:
        for generator in generators:
            restore.callback(generator.set_state, generator.get_state())
            generator.manual_seed(value)
        # A user's model or data set may draw from these, and a resumed run must draw the same.
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state(legacy=False))
        random.seed(value)
        np.random.seed(value % 2**32)
        yield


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


def _mix(seed: int, purpose: str, index: int) -> int:
    # A hash, because under seed + index the runs of a sweep over seeds would share their episodes.
    digest = hashlib.sha256(f"{seed}/{purpose}/{index}".encode()).digest()
    return int.from_bytes(digest[:8], "little")
