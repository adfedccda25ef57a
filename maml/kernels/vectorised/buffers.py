"""Memory for results, which is used again once its tensor has died.

The C library hands large blocks back to the system, and mapping their pages anew takes longer than a kernel
needs to fill them. Changing its thresholds instead would change them for the whole process.

A tensor may die on any thread and in the middle of any line here, so there is no lock: whoever pops a block
from the dictionary owns it.
"""

import weakref
from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor

# The C library keeps smaller blocks itself.
_SMALLEST = 2**18
MOST_IDLE_BYTES = 2**29


class Pool:
    """What lies idle is no more than was once in use at the same time."""

    def __init__(self) -> None:
        self._idle: dict[int, Any] = {}
        self._lent: dict[int, int] = {}
        self._limit = 0

    def empty(self, size: tuple[int, ...], dtype: torch.dtype, layout: torch.memory_format) -> Tensor:
        """As `torch.empty` on a CPU, except that a large tensor's storage cannot be resized."""
        wanted = prod(size) * dtype.itemsize
        if not _SMALLEST <= wanted <= MOST_IDLE_BYTES:
            return torch.empty(size, dtype=dtype, device="cpu", memory_format=layout)
        import numpy as np

        # Sizes that are nearly alike share their blocks.
        grain = 1 << (wanted.bit_length() - 4)
        block = self._take(-(-wanted // grain) * grain)
        array = np.ndarray(size, f"f{dtype.itemsize}", block, 0, _byte_strides(size, dtype, layout))
        weakref.finalize(array, self._give_back, block).atexit = False
        return torch.from_numpy(array)

    def idle_bytes(self) -> int:
        return sum(map(len, self._idle.copy().values()))

    def release(self) -> None:
        self._idle.clear()

    def _take(self, size: int) -> Any:
        # The newest first, as it may still be in a cache.
        for key, block in reversed(self._idle.copy().items()):
            if len(block) == size and self._idle.pop(key, None) is not None:
                break
        else:
            block = torch.empty(size, dtype=torch.uint8, device="cpu").numpy()
            self._limit = min(max(self._limit, size + sum(self._lent.copy().values())), MOST_IDLE_BYTES)
        self._lent[id(block)] = size
        return block

    def _give_back(self, block: Any) -> None:
        self._lent.pop(id(block), None)
        self._idle[id(block)] = block
        excess = self.idle_bytes() - self._limit
        for key in self._idle.copy() if excess > 0 else ():
            if (excess := excess - len(self._idle.pop(key, ()))) <= 0:
                break


@lru_cache(maxsize=1024)
def _byte_strides(size: tuple[int, ...], dtype: torch.dtype, layout: torch.memory_format) -> tuple[int, ...]:
    return tuple(n * dtype.itemsize for n in torch.empty(size, device="meta", memory_format=layout).stride())


POOL = Pool()
