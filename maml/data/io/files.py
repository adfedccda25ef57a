"""One view of the files in a folder or a zip archive, which is never unpacked."""

import contextlib
import functools
import logging
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from maml.data.io.cache import digest
from maml.errors import UserError, some_of
from maml.validation import did_you_mean

MAX_BYTES = 500_000_000
# An archive is refused if it unpacks to more than both of these. Real images never shrink that much.
MAX_UNPACKED_BYTES = 2_000_000_000
MAX_EXPANSION = 200

_LITTER = {"__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "icon\r"}
_HIDDEN_BY_PROGRAMS = (
    *("._", ".appledouble", ".cache", ".dvc", ".git", ".ipynb_checkpoints", ".snapshot"),
    *(".spotlight-", ".svn", ".thumb", ".trash", ".venv"),
)
_UTF8_FLAG = 0x800

# Gives a file's bytes, up to `MAX_BYTES` if `limited`. An error gives the cause without the name.
Reader = Callable[..., bytes]
# The name of each file, relative and with forward slashes, and a function that reads it.
Files = dict[str, Reader]

log = logging.getLogger(__name__)


@contextlib.contextmanager
def naming(what: str) -> Iterator[None]:
    """Readers give only the cause of an error. This adds the name of the file or item that they read."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{what} cannot be used: {error}") from error


def refuse_all(faults: Sequence[str], what: str, advice: str) -> None:
    """Raise if there are any `faults`. The message counts them as `what`, and shows the first few."""
    if faults:
        raise UserError(f"{len(faults):,} {what}:\n{some_of(faults)}\n{advice}")


def warn_left_out(names: Sequence[str], what: str) -> None:
    if names:
        log.warning("Left out %d %s:\n%s", len(names), what, some_of(names))


@contextlib.contextmanager
def open_files(source: Path, *, everything: bool = False) -> Iterator[Files]:
    """The files in `source`, less what programs leave behind.

    Only `everything` has hidden files, and the folders too, whose names end in a slash.
    """
    if not os.path.exists(source):
        beside = did_you_mean(source.name, [path.name for path in source.parent.glob("*")])
        raise UserError(f"{source} does not exist. {beside}".strip() + " Give a folder or a zip archive.")
    if source.is_dir():
        yield {name: functools.partial(read_file, entry) for name, entry in _walk(source, everything)}
        return
    try:
        archive = zipfile.ZipFile(source)
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile) as error:
        raise UserError(f"{source} cannot be read as a zip archive: {error}.") from error
    with archive:
        unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > max(MAX_UNPACKED_BYTES, MAX_EXPANSION * source.stat().st_size):
            raise UserError(
                f"{source} unpacks to {unpacked:,} bytes, over the limit of {MAX_UNPACKED_BYTES:,} bytes "
                f"and of {MAX_EXPANSION} times its size. If you trust it, unpack it and give the folder."
            )
        files: Files = {}
        for member in archive.infolist():
            parts = (name := _member_name(member)).split("/")
            if (parts[-1] or everything) and not any(_is_skipped(part, everything) for part in parts):
                if name in files and not everything:
                    raise UserError(f"{source} holds two files named {name}. Pack it again with only one.")
                files[name] = functools.partial(_read_member, archive, member)
        yield files


def empty_folders(source: Path, files: Iterable[str]) -> list[str]:
    """The outermost folders in `source` that hold none of `files`, at any depth."""
    inner = map(PurePosixPath, {name.rpartition("/")[0] for name in files})
    filled = {folder for path in inner for folder in (path, *path.parents)}
    with open_files(source, everything=True) as names:
        folders = (PurePosixPath(name) for name in names if name.endswith("/"))
    return sorted(str(f) for f in folders if f.parent in filled and f not in filled and f.name[0] != ".")


def _is_skipped(name: str, everything: bool) -> bool:
    return name.lower() in _LITTER or name.lower().startswith(_HIDDEN_BY_PROGRAMS if everything else ".")


def fingerprint(source: Path) -> str:
    """A digest that notices a change without reading any file.

    Archives and copies restore a file's modification time, but not its inode or that one's change time.
    """
    entries = _walk(source) if source.is_dir() else [("", source)]
    try:
        stats = ((name, entry.stat()) for name, entry in entries)
        return digest(
            sorted(f"{name} {s.st_size} {s.st_mtime_ns} {s.st_ctime_ns} {s.st_ino}" for name, s in stats)
        )
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from error


def _member_name(member: zipfile.ZipInfo) -> str:
    name = member.filename
    # macOS and Info-ZIP write UTF-8 without saying so, and zipfile then reads the names as code page 437.
    if not member.flag_bits & _UTF8_FLAG:
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    # Some Windows tools write backslashes, and some Unix tools a leading "./" or "../".
    *folders, last = name.replace("\\", "/").split("/")
    return "/".join([*(folder for folder in folders if folder not in ("", ".", "..")), last])


def read_file(file: Path | os.DirEntry[str], limited: bool = True) -> bytes:
    try:
        _check_size(file.stat().st_size, limited)
        # A user may name a pipe, but one that lies in a folder would block for ever.
        if isinstance(file, os.DirEntry) and not file.is_file():
            raise UserError("it is not a regular file.")
        return Path(file).read_bytes()
    except OSError as error:
        raise UserError(f"it cannot be read ({error.strerror}).") from error


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, limited: bool = True) -> bytes:
    _check_size(member.file_size, limited)
    try:
        with archive.open(member.filename) as file:
            # With a count, no more is inflated than the archive declares.
            return file.read(member.file_size + 1)
    except Exception as error:  # zipfile and each decompressor report damage in ways of their own.
        raise UserError(f"it cannot be unpacked ({error}).") from error


def _check_size(size: int, limited: bool) -> None:
    if limited and size > MAX_BYTES:
        raise UserError(f"it has {size:,} bytes, over the limit of {MAX_BYTES:,}.")


def _walk(folder: Path, everything: bool = False, prefix: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    try:
        with os.scandir(folder) as listing:
            entries = [
                (entry, entry.is_dir()) for entry in listing if not _is_skipped(entry.name, everything)
            ]
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from error
    for entry, is_folder in entries:
        if not is_folder:
            yield prefix + entry.name, entry
        elif entry.is_symlink() and folder.resolve().is_relative_to(Path(entry).resolve()):
            raise UserError(f"{entry.path} is a link to a folder that contains it.")
        else:
            if everything:
                yield f"{prefix}{entry.name}/", entry
            # A hidden folder is only looked at for a warning, so it need not be readable.
            with contextlib.suppress(*[UserError] * entry.name.startswith(".")):
                yield from _walk(Path(entry), everything, f"{prefix}{entry.name}/")
