"""Memory that stays with a thread: for its kernels to work in, and for results that have died.

The C library hands large blocks back to the system, and mapping their pages anew takes longer than a kernel
needs to fill them. Changing its thresholds instead would change them for the whole process.
"""

import threading
from math import prod
from typing import Any

import torch
from torch import Tensor

from maml.torch_private import holders_of

# The C library keeps smaller blocks itself.
SMALLEST_BYTES = 2**19
MOST_BYTES = 2**29


class _Block:
    def __init__(self, size: tuple[int, ...], dtype: torch.dtype, layout: torch.memory_format) -> None:
        self.strides = torch.empty(size, device="meta", memory_format=layout).stride()
        self.bytes = prod(size) * dtype.itemsize
        self.box = [torch.empty(self.bytes, dtype=torch.uint8, device="cpu").untyped_storage()]
        self._alone, self._address = holders_of(self.box), self.box[0].data_ptr()

    def is_idle(self) -> bool:
        return self._alone is not None and holders_of(self.box) == self._alone

    def is_intact(self) -> bool:
        """Its user may have resized it, moved it to shared memory, or fixed its size for NumPy."""
        storage = self.box[0]
        same = (storage.nbytes(), storage.data_ptr()) == (self.bytes, self._address)
        return same and storage.resizable() and self._alone is not None


class _Local(threading.local):
    def __init__(self) -> None:
        # By size, dtype and layout. What was last asked for comes last.
        self.blocks: dict[tuple[Any, ...], list[_Block]] = {}
        self.most_in_use = 0
        self.scratch: dict[torch.dtype, Tensor] = {}


_local = _Local()


def scratch(elements: int, dtype: torch.dtype) -> Tensor:
    """At least so many elements, until the next call."""
    memory = _local.scratch.get(dtype)
    if memory is None or memory.numel() < elements:
        memory = _local.scratch[dtype] = torch.zeros(elements, dtype=dtype, device="cpu")
    return memory


def empty(size: tuple[int, ...], dtype: torch.dtype, layout: torch.memory_format) -> Tensor:
    """As `torch.empty` on a CPU."""
    key, wanted = (size, dtype, layout), prod(size) * dtype.itemsize
    block = (_idle_block(key) or (_make_room(wanted) and _Block(*key))) if wanted >= SMALLEST_BYTES else None
    if not block:
        return torch.empty(size, dtype=dtype, device="cpu", memory_format=layout)
    blocks = _local.blocks[key] = _local.blocks.pop(key, [])
    blocks.append(block)
    return torch.empty(0, dtype=dtype, device="cpu").set_(block.box[0], 0, size, block.strides)


def _idle_block(key: tuple[Any, ...]) -> _Block | None:
    """The newest, as that may still be in a cache."""
    blocks = _local.blocks.get(key, [])
    for place in range(len(blocks) - 1, -1, -1):
        if blocks[place].is_idle() and (block := blocks.pop(place)).is_intact():
            return block
    return None


def held_bytes() -> int:
    return sum(block.bytes for blocks in _local.blocks.values() for block in blocks)


def release_blocks() -> None:
    """Give up this thread's blocks. Each is freed with its tensor, or at once."""
    _local.blocks.clear()


def _make_room(wanted: int) -> bool:
    """Whether a new block may be kept. All together stay within twice the most that was ever in use."""
    for alike in _local.blocks.values():
        alike[:] = filter(_Block.is_intact, alike)
    blocks = [(key, block) for key, alike in _local.blocks.items() for block in alike]
    in_use = wanted + sum(block.bytes for _, block in blocks if not block.is_idle())
    _local.most_in_use = max(_local.most_in_use, in_use)
    excess, kept = held_bytes() + wanted - min(2 * _local.most_in_use, MOST_BYTES), dict[Any, list[_Block]]()
    for key, block in blocks:
        if excess > 0 and block.is_idle():
            excess -= block.bytes
        else:
            kept.setdefault(key, []).append(block)
    _local.blocks = kept
    return excess <= 0
