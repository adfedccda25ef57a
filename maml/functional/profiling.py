"""Measure a step: names for its parts, a profiler's trace, a progress bar, and the memory of a graph.

A trainer's step has the phases "sampling", "meta-gradient" (with "inner step", "query", "outer backward"
and any "recomputation") and "optimiser". A GAN's has "critic", "penalty", "generator", "backward" and
"averaging". Processes add "combining" and "all-reduce". Between updates come "logging", "validation",
"checkpoint" and "curvature".
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.profiler import ProfilerActivity, profile, record_function

# `record_function` is two operator calls even when no profiler listens.
_wanted = ContextVar("phases_wanted", default=False)
_UNNAMED = nullcontext()


def phase(name: str) -> AbstractContextManager[Any]:
    return record_function(name) if _wanted.get() else _UNNAMED


@contextmanager
def naming_phases() -> Iterator[None]:
    token = _wanted.set(True)
    try:
        yield
    finally:
        _wanted.reset(token)


def progress_bar(total: float, wanted: bool) -> AbstractContextManager[Callable[[float], object]]:
    """Gives a function that is told how much of `total` is done."""
    return _bar(total) if wanted else nullcontext(lambda done: None)


@contextmanager
def _bar(total: float) -> Iterator[Callable[[float], object]]:
    from tqdm import tqdm  # Imported late, as `import maml` needs PyTorch alone.

    form = "Inner steps: {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left"
    with tqdm(total=1000, bar_format=form, smoothing=0) as bar:
        yield lambda done: bar.update(int(1000 * done / total) - bar.n)


_STEPS = 5
# By this step the policy has measured its kernels, and the allocator has its blocks.
EARLIEST_END = 15


def steps_ending_at(last: int, *, after: int = 0) -> range:
    """The steps to trace. The first one after ``after`` is cold, and is traced only if there is no other."""
    return range(max(last - _STEPS + 1, after + (2 if last > after + 1 else 1)), last + 1)


class Tracer:
    """Records from the start of the first of ``steps`` until it is closed."""

    def __init__(self, steps: range, path: Callable[[], Path], device: torch.device) -> None:
        self.steps, self._path, self._device = steps, path, device
        self._open = ExitStack()

    def before(self, step: int) -> None:
        if not self.steps or step != self.steps[0]:
            return
        cuda = [ProfilerActivity.CUDA] if self._device.type == "cuda" else []
        profiler = profile(activities=[ProfilerActivity.CPU, *cuda])
        self._open.callback(self._write, profiler)
        self._open.enter_context(profiler)
        self._open.enter_context(naming_phases())

    def after(self, step: int) -> None:
        if self.steps and step == self.steps[-1]:
            self.close()

    def close(self) -> None:
        """Write the trace, also that of a run which ends early."""
        self._open.close()

    def _write(self, profiler: profile) -> None:
        profiler.export_chrome_trace(str(self._path()))


@dataclass
class SavedBytes:
    total: int = 0
    largest: int = 0
    # The storages are held, so that no id is reused while counting.
    _seen: dict[int, UntypedStorage] = field(default_factory=dict)

    def _count(self, tensor: Tensor) -> Tensor:
        storage = _storage(tensor)
        if storage is not None and id(storage) not in self._seen:
            self._seen[id(storage)] = storage
            self.total += storage.nbytes()
            self.largest = max(self.largest, storage.nbytes())
        # A node that saved its own output undetached would form a cycle, and never be freed.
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
