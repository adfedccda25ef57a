"""Count the bytes of live tensors, and run out of memory on demand."""

import gc
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _storages(tree):
    tensors = (t for t in tree_leaves(tree) if type(t) is torch.Tensor and t.layout == torch.strided)
    return [tensor.untyped_storage() for tensor in tensors]


class LiveBytes(TorchDispatchMode):
    """Of what is allocated in the block, with the garbage collector off, as it mostly is in a real step.

    It fails when over `capacity` bytes are live, and once at allocation number `fail_at`.
    """

    def __init__(self, capacity=float("inf"), fail_at=None):
        super().__init__()
        self.capacity, self.fail_at = capacity, fail_at
        self.now = self.peak = self.allocations = 0

    def __enter__(self):
        gc.disable()
        return super().__enter__()

    def __exit__(self, *error):
        gc.enable()
        return super().__exit__(*error)

    def _free(self, size):
        self.now -= size

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        known = _storages([t.detach() if isinstance(t, torch.nn.Parameter) else t for t in given])
        for storage in _storages(result):
            if storage.device.type != "meta" and not any(storage is other for other in known):
                known.append(storage)
                self.allocations += 1
                if self.now + storage.nbytes() > self.capacity or self.allocations == self.fail_at:
                    raise torch.OutOfMemoryError("out of memory")
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result
