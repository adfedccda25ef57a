"""Decoded data, kept in the user's cache folder."""

import contextlib
import hashlib
import logging
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

import filelock
import numpy as np
import platformdirs

from maml.atomic import atomic_write

Arrays = dict[str, np.ndarray]

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    return platformdirs.user_cache_path("maml-trainer", appauthor=False)


def digest(lines: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode(errors="backslashreplace")).hexdigest()


def cached(name: str, fingerprint: str, decode: Callable[[], Arrays]) -> Arrays:
    """The arrays stored under `name`, decoded anew if they are absent, damaged or out of date.

    `fingerprint` must change whenever `decode` would give something else. Of several jobs that ask at
    once, one decodes and the others wait for it.
    """
    path = cache_folder() / "decoded" / f"{name}.npz"
    if (arrays := _read(path, fingerprint)) is not None:
        return arrays
    with contextlib.ExitStack() as stack:
        # The lock only saves work, since writes are atomic; some network file systems have no locks.
        with contextlib.suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path.with_suffix(".lock")))
        if (arrays := _read(path, fingerprint)) is not None:
            return arrays
        if path.is_file():
            log.info("The cache %s is damaged or out of date, so it will be rebuilt.", path)
        arrays = decode()
        # A damaged zip index can hide an array without failing a checksum, hence the count.
        contents = {"fingerprint": fingerprint, "count": len(arrays), **arrays}
        try:
            with atomic_write(path) as file:
                np.savez(file, **contents)  # type: ignore[arg-type]
        except OSError as error:
            warnings.warn(
                f"Could not write the cache {path} ({error}), so the next run will decode the data again. "
                "Set XDG_CACHE_HOME to a writable folder with free space.",
                stacklevel=2,
            )
        return arrays


def _read(path: Path, fingerprint: str) -> Arrays | None:
    # The zip format's checksums catch altered bytes. Damage raises errors of many kinds, with one remedy.
    with contextlib.suppress(Exception), path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
        if stored["fingerprint"] == fingerprint and stored["count"] == len(stored.files) - 2:
            return {key: stored[key] for key in stored.files if key not in ("fingerprint", "count")}
    return None
