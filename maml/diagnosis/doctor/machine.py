"""The versions, devices and flags that decide which kernels run, and the host's memory."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

import torch

from maml.kernels.settings import float32_precisions

_VARIABLES = (
    "CUDA_VISIBLE",
    "CUDA_LAUNCH",
    "CUBLAS_",
    "CUDNN_",
    "TORCH_CUDNN",
    "NVIDIA_TF32",
    "ONEDNN_",
    "DNNL_",
)


def describe_machine(device: torch.device) -> dict[str, str]:
    """Headings, each with one line."""
    lines = {
        "Versions": _versions(),
        "cpu": f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, "
        f"threads: {torch.get_num_threads()}",
    }
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        memory = f"{gpu.total_memory / 2**30:.0f} GiB"
        lines[f"cuda:{index}"] = f"{gpu.name}, capability {gpu.major}.{gpu.minor}, {memory}"
    if not torch.cuda.device_count():
        lines["cuda"] = "no device" if torch.version.cuda else "not in this build of PyTorch"
    lines["Flags"] = _flags(device)
    if variables := [f"{name}={value}" for name, value in os.environ.items() if name.startswith(_VARIABLES)]:
        lines["Variables"] = ", ".join(sorted(variables))
    return lines


def _versions() -> str:
    try:
        ours = metadata.version("maml-trainer")
    except metadata.PackageNotFoundError:
        ours = "(not installed)"
    versions = {
        "maml-trainer": ours,
        "Python": platform.python_version(),
        "PyTorch": torch.__version__,
        "CUDA": torch.version.cuda,
        "cuDNN": _cudnn_version(),
    }
    return ", ".join(f"{name} {version}" for name, version in versions.items() if version)


def _cudnn_version() -> object:
    try:
        return torch.backends.cudnn.version() if torch.cuda.is_available() else None
    except RuntimeError as error:  # It does not suit this PyTorch or GPU, which is worth reporting.
        return f"unusable ({str(error).splitlines()[0]})"


def _flags(device: torch.device) -> str:
    flags: dict[str, object]
    if device.type == "cuda":
        flags = {
            f"cudnn.{name}": getattr(torch.backends.cudnn, name)
            for name in ("enabled", "benchmark", "deterministic")
        }
    else:
        flags = {"mkldnn.enabled": torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled}
    flags["deterministic"] = torch.are_deterministic_algorithms_enabled()
    flags["conv.fp32_precision"], flags["matmul.fp32_precision"] = float32_precisions(device)
    return ", ".join(f"{name}={value}" for name, value in flags.items())


_ROOT = Path("/")
# A container's limit, and where its use without the file cache stands: cgroups v2, then v1.
_CGROUPS = (
    ("sys/fs/cgroup/memory.max", "sys/fs/cgroup/memory.stat", "anon"),
    ("sys/fs/cgroup/memory/memory.limit_in_bytes", "sys/fs/cgroup/memory/memory.stat", "total_rss"),
)


def available() -> int | None:
    """The bytes that can be taken without swapping or passing a container's limit. None if unknown."""
    free = _bytes("proc/meminfo", "MemAvailable:")
    if free is None:
        return None
    for limit_file, use_file, label in _CGROUPS:
        if (limit := _bytes(limit_file)) is not None:
            free = min(free, limit - (_bytes(use_file, label) or 0))
    return max(free, 0)


def held_by(pid: int | None) -> int:
    """The resident bytes of a process, without mapped files if the kernel tells them apart."""
    status = f"proc/{pid}/status"
    return _bytes(status, "RssAnon:") or _bytes(status, "VmRSS:") or 0


def _bytes(file: str, label: str = "") -> int | None:
    try:
        text = (_ROOT / file).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return None
    match = re.search(rf"^{label}\s*(\d+)( kB)?$", text, re.MULTILINE)
    return None if match is None else int(match[1]) * (1024 if match[2] else 1)
