"""Fetch one file and check it."""

import hashlib
import http.client
import logging
import os
import threading
import urllib.request
from concurrent.futures import Future
from pathlib import Path

from tqdm import tqdm

from maml.atomic import atomic_write
from maml.data.cache import filling, remove_partial_files
from maml.errors import UserError

CONNECT_SECONDS = 8.0
STALL_SECONDS = 15.0

log = logging.getLogger(__name__)


def download(url: str, path: Path, *, md5: str) -> None:
    """Save `url` as `path`, which appears only once every byte has arrived and the sum is right.

    Of several jobs that ask at once, one downloads and the others wait for it.
    """
    with filling(path):
        if os.path.isfile(path):
            return
        log.info("Downloading %s to %s", url, path)
        try:
            _fetch(url, path, md5)
        except (OSError, http.client.HTTPException) as error:
            if not os.path.isfile(path):  # Or another job has overtaken this one.
                cause = getattr(error, "reason", error)
                raise UserError(f"Could not download {url} to {path}: {cause}.") from error
        remove_partial_files(path)


def _fetch(url: str, path: Path, md5: str) -> None:
    with _connect(url) as response, atomic_write(path) as file:
        expected, received = response.length, 0
        checksum = hashlib.md5(usedforsecurity=False)
        with tqdm(desc=path.name, total=expected, unit="B", unit_scale=True, disable=None) as bar:
            while chunk := response.read1(1 << 16):
                file.write(chunk)
                checksum.update(chunk)
                received += len(chunk)
                bar.update(len(chunk))
        if expected is not None and received < expected:
            raise OSError(f"the connection closed after {received:,} of {expected:,} bytes")
        if checksum.hexdigest() != md5:
            raise OSError(f"what arrived is corrupt: its MD5 sum is {checksum.hexdigest()}, not {md5}")


def _connect(url: str) -> http.client.HTTPResponse:
    # A socket's timeout does not cover the name look-up, and starts again for each of a host's addresses.
    # Behind a firewall that drops packets this adds up to minutes, so a thread waits in our place.
    # An executor's thread would hold up the interpreter's exit.
    response: Future[http.client.HTTPResponse] = Future()

    def connect() -> None:
        try:
            response.set_result(urllib.request.urlopen(url, timeout=STALL_SECONDS))
        except Exception as error:
            response.set_exception(error)

    thread = threading.Thread(target=connect, daemon=True)
    thread.start()
    thread.join(CONNECT_SECONDS)
    if not response.done():
        response.add_done_callback(lambda late: None if late.exception() else late.result().close())
        raise TimeoutError(f"no answer within {CONNECT_SECONDS:g} seconds")
    return response.result()
