"""Files that appear whole or not at all."""

import contextlib
import glob
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_ABANDONED_AFTER_SECONDS = 3600


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only if the block ends normally. Writers may overlap."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A killed process cannot tidy up after itself. A recent file may belong to a live one.
    for leftover in partial_files(path):
        with contextlib.suppress(OSError):
            if time.time() - leftover.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                leftover.unlink()

    # Not tempfile: its files are private to one user, and a data folder is often shared.
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.part")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        sync_folder(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def partial_files(path: Path) -> Iterator[Path]:
    """The unfinished writes of `path`, by live processes and by killed ones."""
    return path.parent.glob(f".{glob.escape(path.name)}.*.part")


def sync_folder(folder: Path) -> None:
    """Make the names in `folder` outlast a power cut. Windows and some network file systems cannot."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
