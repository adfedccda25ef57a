"""Decoded data, kept in the user's cache folder."""

import contextlib
import hashlib
import logging
import math
import os
import tempfile
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

import filelock
import numpy as np
import platformdirs

from maml.atomic import atomic_write, partial_files
from maml.errors import UserError

Arrays = dict[str, np.ndarray]

# Past this size, reading a whole file to test its checksum would defeat mapping it.
CHECKED_BYTES = 500_000_000
# A job that holds a lock may be suspended, or on a machine that has died.
LOCK_SECONDS = 900.0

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
    with filling(path):
        if (arrays := _read(path, fingerprint)) is not None:
            return arrays
        if os.path.isfile(path):
            log.info("The cache %s is damaged or out of date, so it will be rebuilt.", path)
        arrays = decode()
        # A damaged zip index can hide an array without failing a checksum, hence the count.
        contents = {"fingerprint": fingerprint, "count": len(arrays), **arrays}
        try:
            with atomic_write(path) as file:
                np.savez(file, **contents)  # type: ignore[arg-type]
            remove_partial_files(path)
        except OSError as error:
            if _read(path, fingerprint) is None:  # Or another job has overtaken this one.
                _warn_unwritten(path, error)
        return arrays


def cached_rows(
    name: str, fingerprint: str, shape: tuple[int, ...], decode: Callable[[], Iterable[np.ndarray]]
) -> np.ndarray:
    """Like `cached`, for one array of bytes that may be larger than memory. It is mapped read-only.

    `decode` gives the rows in order, and each is written as it comes.
    """
    path = cache_folder() / "decoded" / f"{name}.npy"
    stamp = digest([fingerprint, str(shape)])
    if (rows := _read_rows(path, stamp)) is not None:
        return rows
    with filling(path):
        if (rows := _read_rows(path, stamp)) is not None:
            return rows
        if os.path.isfile(path):
            log.info("The cache %s is damaged or out of date, so it will be rebuilt.", path)
        try:
            with atomic_write(path) as file:
                _write_rows(file, stamp, shape, decode())
            remove_partial_files(path)
        except OSError as error:
            if _read_rows(path, stamp) is None:
                _warn_unwritten(path, error)
        # Without locks, another job may already have put something else there.
        if (rows := _read_rows(path, stamp)) is not None:
            return rows
    try:
        with tempfile.TemporaryFile() as temporary:
            start = _write_rows(temporary, stamp, shape, decode())
            return np.asarray(np.memmap(temporary, np.uint8, "r", start, shape))
    except OSError as error:
        raise UserError(
            f"The decoded data takes {math.prod(shape):,} bytes, and could be written neither to "
            f"{path.parent} nor to a temporary file ({error}). "
            "Set XDG_CACHE_HOME to a writable folder with free space."
        ) from error


@contextlib.contextmanager
def filling(path: Path) -> Iterator[None]:
    """Jobs take turns in the block, where they can. That only saves work, since writes are atomic."""
    # Not beside the file, which may be in the user's own data folder.
    lock_file = cache_folder() / "locks" / f"{digest([os.path.realpath(path)])[:16]}.lock"
    with contextlib.ExitStack() as stack:
        # Some network file systems have no locks. A timeout is an OSError too.
        with contextlib.suppress(OSError, NotImplementedError):
            lock_file.parent.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(lock_file)
            try:
                stack.enter_context(lock.acquire(timeout=0))
            except filelock.Timeout:
                log.warning("Waiting for another job, which is writing %s", path)
                stack.enter_context(lock.acquire(timeout=LOCK_SECONDS))
        yield


def remove_partial_files(path: Path) -> None:
    """What killed jobs wrote of `path`. Once that is whole, no later write would tidy up after them."""
    for partial in partial_files(path):
        with contextlib.suppress(OSError):
            partial.unlink()


def _warn_unwritten(path: Path, error: OSError) -> None:
    warnings.warn(
        f"Could not write the cache {path} ({error}), so the next run will decode the data again. "
        "Set XDG_CACHE_HOME to a writable folder with free space.",
        stacklevel=3,
    )


def _write_rows(file: IO[bytes], stamp: str, shape: tuple[int, ...], rows: Iterable[np.ndarray]) -> int:
    """Two NumPy arrays: the rows, then the stamp and the rows' checksum. Returns the first row's offset."""
    # Not through a memory map, whose writes kill the process when the disk is full.
    np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
    start, checksum = file.tell(), 0
    for _, row in zip(range(shape[0]), rows, strict=True):
        if row.shape != shape[1:] or row.dtype != np.uint8:
            raise ValueError(f"Expected bytes of shape {shape[1:]}, not {row.dtype} of shape {row.shape}.")
        data = row.tobytes()
        file.write(data)
        checksum = zlib.crc32(data, checksum)
    np.save(file, [stamp, str(checksum)])
    file.flush()
    return start


def _read_rows(path: Path, stamp: str) -> np.ndarray | None:
    with contextlib.suppress(Exception), path.open("rb") as file:
        rows = np.load(path, mmap_mode="r")
        file.seek(rows.offset + rows.nbytes)
        stored, checksum = np.load(file)
        if stored == stamp and (rows.nbytes > CHECKED_BYTES or zlib.crc32(rows.data) == int(checksum)):
            return np.asarray(rows)
    return None


def _read(path: Path, fingerprint: str) -> Arrays | None:
    # The zip format's checksums catch altered bytes. Damage raises errors of many kinds, with one remedy.
    with contextlib.suppress(Exception), path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
        if stored["fingerprint"] == fingerprint and stored["count"] == len(stored.files) - 2:
            return {key: stored[key] for key in stored.files if key not in ("fingerprint", "count")}
    return None
