"""The peak memory of one contender. On a CPU it is measured in a process of its own."""

import ctypes
import gc
import platform
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.catalogue import LONG, SCALED, WORKLOADS
from benchmarks.meta_workloads import GRAPHED
from benchmarks.workload import COMPILED, JAX, JAX_PATCHES, Setting

_STATUS = Path("/proc/self/status")
# PyTorch's count of a GPU's allocated bytes sees neither a CUDA graph's replay nor JAX.
_OUTSIDE_THE_ALLOCATOR = (COMPILED, GRAPHED, JAX, JAX_PATCHES)


def peak_bytes(workload: str, contender: str, device: torch.device) -> int | None:
    """How far two steps raise the peak above the model and its data. None where that cannot be read."""
    if device.type == "cuda":
        gc.collect()
        return None if contender in _OUTSIDE_THE_ALLOCATOR else _measure(workload, contender, device)
    if not _STATUS.exists():
        return None
    command = [sys.executable, "-m", __name__, workload, contender, str(device), str(torch.get_num_threads())]
    finished = subprocess.run(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1])
    return None if finished.returncode else int(finished.stdout.split()[-1])


def _resident(field: str) -> int:
    line = next(line for line in _STATUS.read_text().splitlines() if line.startswith(field))
    return 1024 * int(line.split()[1])


def _measure(workload: str, contender: str, device: torch.device) -> int:
    build = (WORKLOADS | SCALED | LONG)[workload].contenders[contender]
    # The first optimiser or transform imports the compiler, which is not the step's memory.
    torch.optim.SGD([torch.zeros(1)])
    step = build(Setting(device))
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
    else:
        if platform.libc_ver()[0] == "glibc":  # Or a step could use, unseen, what compiling it has freed.
            ctypes.CDLL(None).malloc_trim(0)
        before = _resident("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    step()
    step()
    return (torch.cuda.max_memory_allocated(device) if device.type == "cuda" else _resident("VmHWM")) - before


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[4]))
    print(_measure(sys.argv[1], sys.argv[2], torch.device(sys.argv[3])))
