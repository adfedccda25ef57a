"""A PyTorch profiler trace of a few steps of a run."""

from contextlib import ExitStack
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from maml.functional.phases import naming_phases

_STEPS = 5
# By then the policy has measured its kernels, and the allocator has its blocks.
EARLIEST_END = 15


def steps_ending_at(last: int, *, after: int = 0) -> range:
    """The first step, which follows ``after``, is cold, so it is traced only if it is the only one."""
    return range(max(last - _STEPS + 1, after + (2 if last > after + 1 else 1)), last + 1)


class Tracer:
    """Records from the start of the first of ``steps`` until it is closed."""

    def __init__(self, steps: range, path: Path, device: torch.device) -> None:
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
        profiler.export_chrome_trace(str(self._path))
