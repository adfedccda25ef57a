"""Where public data sets are kept, and fetching their files.

A download is tried three times, and each try ends after 15 seconds without data.
"""

import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import pooch

from maml.data.io.cache import cache_folder, filling
from maml.errors import UserError

TIMEOUT_SECONDS = 15.0
RETRIES = 2
_ROOT_IS_FOREIGN = ContextVar("root_is_foreign", default=False)

log = logging.getLogger(__name__)


def data_root(root: str | Path | None) -> Path:
    return Path(root or os.environ.get("MAML_DATA") or cache_folder()).expanduser().absolute()


@contextmanager
def foreign_root(is_foreign: bool) -> Iterator[None]:
    """Within the block, a root is only read if someone else has named it, as a stored run may have."""
    token = _ROOT_IS_FOREIGN.set(is_foreign)
    try:
        yield
    finally:
        _ROOT_IS_FOREIGN.reset(token)


def find_copy(root: Path, folders: Iterable[str], layouts: Sequence[Sequence[str]]) -> list[Path]:
    """The files of the first layout that is complete in one of the `folders` of `root`, or none."""
    copies = ([root / folder / name for name in layout] for folder in folders for layout in layouts)
    return next((paths for paths in copies if all(map(os.path.exists, paths))), [])


def obtain(
    name: str, root: Path, find: Callable[[Path], list[Path]], url: str, sums: Mapping[str, str], folder: str
) -> list[Path]:
    """The copy that `find` finds in `root`. Without one, the files in `sums` are downloaded to `folder`."""
    if copy := find(root):
        return copy
    if os.path.isfile(root):
        raise UserError(f"data.root must be the folder with {name}'s files, but {root} is a file.")
    destination = _writable_root(root, folder, name)
    try:
        return find(destination) or [
            download(url, destination / folder / file, md5) for file, md5 in sums.items()
        ]
    except UserError as error:
        raise UserError(
            f"There is no complete copy of {name} in {root}.\n{error}\n"
            f"Try again, or fetch {', '.join(sums)} elsewhere, put the files in {root}, or set data.root or "
            "MAML_DATA to their folder.\ntask=glyphs needs no download, nor does task=gan_toy."
        ) from error


def _writable_root(root: Path, folder: str, missing: str) -> Path:
    """`root` if `folder` can and may be written in it, else the default root or the cache folder."""
    if _ROOT_IS_FOREIGN.get() and root != data_root(None):
        log.warning("%s has no %s, and a run does not choose where downloads go.", root, missing)
        root = data_root(None)
    inner = root / folder
    nearest = next(candidate for candidate in (inner, *inner.parents) if os.path.isdir(candidate))
    if os.access(nearest, os.W_OK) or root == cache_folder():
        return root
    log.warning("%s has no %s and is read-only, so %s is used instead.", root, missing, cache_folder())
    return cache_folder()


def download(url: str, path: Path, md5: str) -> Path:
    """Fetch the file of that name under `url`. Of several jobs that ask at once, only one downloads."""
    source = pooch.create(path.parent, f"{url}/", registry={path.name: f"md5:{md5}"}, retry_if_failed=RETRIES)
    downloader = pooch.HTTPDownloader(sys.stderr.isatty(), chunk_size=1 << 16, timeout=TIMEOUT_SECONDS)
    try:
        with filling(path):
            source.fetch(path.name, downloader=downloader)
    except (OSError, ValueError) as error:  # A wrong sum is a ValueError.
        raise UserError(f"Could not download {url}/{path.name} to {path}: {error}") from error
    with suppress(OSError):  # Pooch's files are private to one user, and a data folder is often shared.
        path.chmod(path.parent.stat().st_mode & 0o666)
    return path


@contextmanager
def reading_copy(name: str, place: Path) -> Iterator[None]:
    """Any error in the block is blamed on the copy: each library reports damage in ways of its own."""
    try:
        yield
    except Exception as error:
        raise UserError(
            f"The copy of {name} at {place} is incomplete or damaged.\n{error}\n"
            "Replace it with the published files, or remove it and it will be downloaded."
        ) from error
