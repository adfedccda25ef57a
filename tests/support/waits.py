"""Count the times that the host waits for a CUDA device."""

import warnings
from contextlib import contextmanager

import torch


@contextmanager
def counting_waits():
    """Yields a list, which afterwards names the line of each wait."""
    waits = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]
