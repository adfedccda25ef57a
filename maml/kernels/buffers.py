"""Memory that stays with a thread: for its kernels to work in, and for results that have died.

The C library hands large blocks back to the system, and mapping their pages anew takes longer than a kernel
needs to fill them. Changing its thresholds instead would change them for the whole process.

A result borrows its block from NumPy, so its storage cannot be resized. That is why blocks are lent only
within the library's own calls. Keeping PyTorch's storages instead would stop autograd from adding gradients
in place.
"""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

# The C library keeps smaller blocks itself.
SMALLEST_BYTES = 2**19
MOST_BYTES = 2**29


@dataclass(slots=True)
class _Block:
    array: Any
    #: Gives None once no tensor has this memory.
    user: Callable[[], object] = lambda: None


class _Local(threading.local):
    def __init__(self) -> None:
        # By size, dtype and layout. What was last asked for comes last.
        self.blocks: dict[tuple[Any, ...], list[_Block]] = {}
        self.most_in_use, self.lending = 0, False
        self.scratch: dict[torch.dtype, Tensor] = {}


_local = _Local()


def scratch(elements: int, dtype: torch.dtype) -> Tensor:
    """At least so many elements, until the next call."""
    memory = _local.scratch.get(dtype)
    if memory is None or memory.numel() < elements:
        memory = _local.scratch[dtype] = torch.zeros(elements, dtype=dtype, device="cpu")
    return memory


def set_lending(lending: bool) -> None:
    _local.lending = lending


def empty(size: tuple[int, ...], dtype: torch.dtype, layout: torch.memory_format) -> Tensor:
    """As `torch.empty` on a CPU."""
    key, wanted = (size, dtype, layout), prod(size) * dtype.itemsize
    if wanted < SMALLEST_BYTES or not _local.lending:
        return torch.empty(size, dtype=dtype, device="cpu", memory_format=layout)
    blocks = _local.blocks[key] = _local.blocks.pop(key, [])
    # The newest first, as it may still be in a cache.
    for place in range(len(blocks) - 1, -1, -1):
        if blocks[place].user() is None:
            block = blocks.pop(place)
            break
    else:
        kept, fresh = _make_room(wanted), torch.empty(size, dtype=dtype, device="cpu", memory_format=layout)
        if not kept:
            return fresh
        block, blocks = _Block(fresh.numpy()), _local.blocks.setdefault(key, [])
    view = block.array.view()
    block.user = weakref.ref(view)
    blocks.append(block)
    return torch.from_numpy(view)


def held_bytes() -> int:
    return sum(block.array.nbytes for blocks in _local.blocks.values() for block in blocks)


def release_blocks() -> None:
    """Give up this thread's blocks. Each is freed with its tensor, or at once."""
    _local.blocks.clear()


def _make_room(wanted: int) -> bool:
    """Whether a new block may be kept. All together stay within twice the most that was ever in use."""
    blocks = [(key, block) for key, alike in _local.blocks.items() for block in alike]
    in_use = wanted + sum(block.array.nbytes for _, block in blocks if block.user() is not None)
    _local.most_in_use = max(_local.most_in_use, in_use)
    excess, kept = held_bytes() + wanted - min(2 * _local.most_in_use, MOST_BYTES), dict[Any, list[_Block]]()
    for key, block in blocks:
        if excess > 0 and block.user() is None:
            excess -= block.array.nbytes
        else:
            kept.setdefault(key, []).append(block)
    _local.blocks = kept
    return excess <= 0
