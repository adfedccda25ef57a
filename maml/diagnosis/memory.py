"""How much host memory is free, and how much a process holds. Only Linux tells."""

import re
from pathlib import Path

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
