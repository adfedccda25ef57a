"""Where public data sets are kept, and fetching their files."""

import logging
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

import pooch
from tqdm import tqdm

from maml.atomic import atomic_write
from maml.data.io.cache import cache_folder, filling, remove_partial_files
from maml.errors import UserError

CONNECT_SECONDS = 8.0
STALL_SECONDS = 15.0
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


def writable_root(root: Path, folder: str, missing: str) -> Path:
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


def download(url: str, path: Path, *, md5: str) -> None:
    """Save `url` as `path`, which appears only once every byte has arrived and the sum is right.

    Of several jobs that ask at once, one downloads and the others wait for it.
    """
    with filling(path):
        if os.path.isfile(path):
            return
        new_folders = [folder for folder in path.parents if not os.path.exists(folder)]
        log.info("Downloading %s to %s", url, path)
        try:
            _fetch(url, path, md5)
        except OSError as error:
            if not os.path.isfile(path):  # Or another job has overtaken this one.
                with suppress(OSError):
                    for folder in new_folders:
                        folder.rmdir()
                raise UserError(f"Could not download {url} to {path}: {_root_cause(error)}.") from error
        remove_partial_files(path)


def _fetch(url: str, path: Path, md5: str) -> None:
    # No timeout covers the name look-up, which takes minutes behind a firewall that drops packets.
    # So a thread downloads, and one that is given up on must not hold up the interpreter's exit.
    answered, done = threading.Event(), Future[None]()

    def fetch(file: BinaryIO, bar: tqdm) -> None:
        downloader = pooch.HTTPDownloader(
            progressbar=bar,
            chunk_size=1 << 16,
            timeout=STALL_SECONDS,
            headers={"Accept-Encoding": "identity"},
            hooks={"response": lambda *args, **kwargs: answered.set()},
        )
        try:
            done.set_result(downloader(url, file, None))
        except BaseException as error:
            done.set_exception(error)
        answered.set()

    # Not `pooch.retrieve`: its files are private to one user, and a data folder is often shared.
    with (
        atomic_write(path) as file,
        tqdm(desc=path.name, total=1, unit="B", unit_scale=True, disable=None) as bar,
    ):
        threading.Thread(target=fetch, args=(file, bar), daemon=True).start()
        if not answered.wait(CONNECT_SECONDS):
            raise TimeoutError(f"no answer within {CONNECT_SECONDS:g} seconds")
        done.result()
        if (found := pooch.file_hash(file.name, "md5")) != md5:
            raise OSError(f"what arrived is corrupt: its MD5 sum is {found}, not {md5}")


def _root_cause(error: BaseException) -> BaseException:
    """The HTTP libraries wrap "Connection refused" in several layers of their own."""
    return _root_cause(inner) if (inner := error.__cause__ or error.__context__) else error
