"""Decoded data, kept in the user's cache folder.

Jobs can share the cache: one decodes while the others wait, for up to 15 minutes. Entries above 500 MB are
not checked for altered bytes. Windows reports no change time, so a file that is replaced by another of the
same size and date goes unnoticed there.
"""

import contextlib
import hashlib
import logging
import os
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

import filelock
import numpy as np
import platformdirs

from maml.atomic import atomic_write, partial_files

# Past this size, reading a whole file to test its checksum would defeat mapping it.
CHECKED_BYTES = 500_000_000
# A job that holds a lock may be suspended, or on a machine that has died.
LOCK_SECONDS = 900.0

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    return platformdirs.user_cache_path("maml-trainer", appauthor=False)


def digest(lines: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode(errors="backslashreplace")).hexdigest()


def cached(name: str, stamp: str, decode: Callable[[], Iterable[np.ndarray]]) -> np.ndarray:
    """The array stored under `name`, mapped read-only. It is decoded anew if absent, damaged or out of date.

    `decode` gives blocks of rows, and each is written as it comes, so the array may be larger than memory.
    `stamp` must change whenever the rows would. Of several jobs that ask at once, only one decodes.
    """
    path = cache_folder() / "decoded" / f"{name}.npy"
    if (array := _read(path, stamp)) is not None:
        return array
    cause = "another job has replaced it"
    with filling(path):
        if (array := _read(path, stamp)) is not None:
            return array
        if os.path.isfile(path):
            log.info("The cache %s is damaged or out of date, so it will be rebuilt.", path)
        try:
            with atomic_write(path) as file:
                _write(file, stamp, decode())
            for abandoned in partial_files(path):  # No later write would tidy up after killed jobs.
                abandoned.unlink()
        except OSError as error:
            cause = str(error)
        if (array := _read(path, stamp)) is not None:
            return array
    warnings.warn(
        f"Could not write the cache {path} ({cause}), so the data is decoded into memory. "
        "Set XDG_CACHE_HOME to a writable folder with free space.",
        stacklevel=2,
    )
    return np.concatenate(list(decode()))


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


def _write(file: IO[bytes], stamp: str, blocks: Iterable[np.ndarray]) -> None:
    """Two NumPy arrays: the rows, then a digest of the stamp, their form and their checksum."""
    count = checksum = 0
    # Not through a memory map, whose writes kill the process when the disk is full.
    for block in map(np.ascontiguousarray, blocks):
        header = np.lib.format.header_data_from_array_1_0(block)
        if not file.tell():
            np.lib.format.write_array_header_1_0(file, header)
        file.write(data := block.tobytes())
        count, checksum = count + len(block), zlib.crc32(data, checksum)
    shape = (count, *block.shape[1:])
    np.save(file, [digest([stamp, str(block.dtype.descr), str(shape)]), str(checksum)])
    file.seek(0)  # NumPy pads a header, so that the number of rows can be corrected in place.
    np.lib.format.write_array_header_1_0(file, header | {"shape": shape})


def _read(path: Path, stamp: str) -> np.ndarray | None:
    # Damage raises errors of many kinds, with one remedy.
    with contextlib.suppress(Exception), path.open("rb") as file:
        array = np.load(path, mmap_mode="r")
        file.seek(array.offset + array.nbytes)
        stored, checksum = np.load(file)
        current = stored == digest([stamp, str(array.dtype.descr), str(array.shape)])
        if current and (array.nbytes > CHECKED_BYTES or zlib.crc32(array.data) == int(checksum)):
            return np.asarray(array)
    return None
