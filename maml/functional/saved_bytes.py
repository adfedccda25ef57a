"""How much memory a graph holds for its backward pass."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, UntypedStorage


@dataclass
class SavedBytes:
    total: int = 0
    largest: int = 0
    # Held, so that no address is used twice while counting.
    _seen: dict[int, UntypedStorage] = field(default_factory=dict)

    def _count(self, tensor: Tensor) -> Tensor:
        storage = _storage(tensor)
        if storage is not None and id(storage) not in self._seen:
            self._seen[id(storage)] = storage
            self.total += storage.nbytes()
            self.largest = max(self.largest, storage.nbytes())
        # An output that held itself would never be freed.
        return tensor.detach()


@contextmanager
def saved_bytes(existing: Iterable[Tensor]) -> Iterator[SavedBytes]:
    """Count what autograd saves in the block, apart from the `existing` tensors and their views."""
    saved = SavedBytes(_seen={id(s): s for s in map(_storage, existing) if s is not None})
    try:
        with torch.autograd.graph.saved_tensors_hooks(saved._count, lambda tensor: tensor):
            yield saved
    finally:
        saved._seen.clear()


def _storage(tensor: Tensor) -> UntypedStorage | None:
    try:
        return tensor.untyped_storage()
    except (NotImplementedError, RuntimeError):  # Sparse tensors have none.
        return None
