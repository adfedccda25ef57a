"""One view of the files in a folder or a zip archive, which is never unpacked."""

import contextlib
import functools
import os
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

from maml.data.cache import digest
from maml.errors import UserError

_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}

# The name of each file, relative and with forward slashes, and a function that reads it.
Files = dict[str, Callable[[], bytes]]


@contextlib.contextmanager
def open_files(source: Path) -> Iterator[Files]:
    """The files in `source`, less hidden ones and what operating systems leave behind."""
    if source.is_dir():
        yield {name: Path(entry).read_bytes for name, entry in _walk(source)}
        return
    try:
        archive = zipfile.ZipFile(source)
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile) as error:
        raise UserError(f"{source} cannot be read as a zip archive: {error}.") from error
    with archive:
        files: Files = {}
        for member in archive.infolist():
            # Some Windows tools write backslashes, and some Unix ones a leading "./".
            name = member.filename.replace("\\", "/").removeprefix("./")
            if name and not name.endswith("/") and not any(map(_is_litter, name.split("/"))):
                files[name] = functools.partial(archive.read, member)
        yield files


def fingerprint(source: Path) -> str:
    """A digest of names, sizes and modification times: it notices a change without reading any file."""
    entries = _walk(source) if source.is_dir() else [("", source)]
    try:
        stats = ((name, entry.stat()) for name, entry in entries)
        return digest(sorted(f"{name} {stat.st_size} {stat.st_mtime_ns}" for name, stat in stats))
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from error


def _walk(folder: Path, prefix: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    try:
        with os.scandir(folder) as listing:
            entries = [(entry, entry.is_dir()) for entry in listing if not _is_litter(entry.name)]
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from error
    for entry, is_folder in entries:
        if not is_folder:
            yield prefix + entry.name, entry
        elif entry.is_symlink() and folder.resolve().is_relative_to(Path(entry).resolve()):
            raise UserError(f"{entry.path} is a link to a folder that contains it.")
        else:
            yield from _walk(Path(entry), f"{prefix}{entry.name}/")


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER
