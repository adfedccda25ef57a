"""Real processes that fill one cache at once, while one is killed or the disk refuses them."""

import ctypes
import hashlib
import logging
import multiprocessing
import signal
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from maml import UserError
from maml.data.io import cache as module
from maml.data.io.cache import cached
from maml.data.io.download import download

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]

ROWS = np.random.default_rng(0).integers(256, size=(20, 10_000), dtype=np.uint8)
BODY = ROWS.tobytes()
MD5 = hashlib.md5(BODY).hexdigest()
PATIENCE = 60


@pytest.fixture
def fork():
    yield multiprocessing.get_context("fork")
    for child in multiprocessing.active_children():
        child.kill()


class Job:
    """`work` in a process of its own."""

    def __init__(self, fork, work):
        self.waits = fork.Event()
        self._answer, sending = fork.Pipe(duplex=False)
        self.process = fork.Process(target=self._run, args=(work, sending))
        self.process.start()
        sending.close()

    def _run(self, work, sending):
        log = logging.getLogger(module.__name__)
        log.addFilter(lambda record: "Waiting for another job" in record.getMessage() and self.waits.set())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                outcome = hashlib.md5(work()).hexdigest()
            except UserError as error:
                outcome = str(error)
        sending.send((outcome, [str(warning.message) for warning in caught]))

    def answer(self):
        assert self._answer.poll(PATIENCE)
        return self._answer.recv()


def read(rows):
    return cached("set", "a", lambda: (row[None] for row in rows())).tobytes()


def fetched(server, path):
    download(server.url, path, MD5)
    return path.read_bytes()


def test_when_the_decoding_job_is_killed_one_other_takes_over(fork, cache):
    halfway, decodings = fork.Event(), fork.Value("i")

    def stuck():
        yield from ROWS[:10]
        halfway.set()
        signal.pause()

    def counted():
        with decodings.get_lock():
            decodings.value += 1
        return ROWS

    victim = Job(fork, partial(read, stuck))
    assert halfway.wait(PATIENCE)
    others = [Job(fork, partial(read, counted)) for _ in range(4)]
    assert all(job.waits.wait(PATIENCE) for job in others)
    victim.process.kill()
    assert [job.answer() for job in others] == [(MD5, [])] * 4
    assert decodings.value == 1
    assert not list(cache.rglob("*.part"))


def test_when_the_downloading_job_is_killed_one_other_takes_over(fork, cache, server, tmp_path, monkeypatch):
    server.files["/a.zip"], path = BODY, tmp_path / "data" / "a.zip"
    halfway = fork.Event()
    with monkeypatch.context() as patch:
        patch.setattr("pooch.HTTPDownloader.__call__", lambda *_: halfway.set() or signal.pause())
        victim = Job(fork, partial(fetched, server, path))
    assert halfway.wait(PATIENCE)
    assert not path.exists()
    others = [Job(fork, partial(fetched, server, path)) for _ in range(4)]
    assert all(job.waits.wait(PATIENCE) for job in others)
    victim.process.kill()
    assert [job.answer() for job in others] == [(MD5, [])] * 4
    assert len(server.requests) == 1


@pytest.mark.parametrize("kind", ["decoding", "download"])
def test_a_job_that_hangs_is_overtaken_and_can_still_finish(fork, cache, server, tmp_path, monkeypatch, kind):
    """This is also what happens where a lock does not reach other machines."""
    monkeypatch.setattr(module, "LOCK_SECONDS", 0.05)
    server.files["/a.zip"] = BODY
    work = partial(fetched, server, tmp_path / "a.zip")
    if kind != "download":
        work = partial(read, lambda: ROWS)
    writing, go_on = fork.Event(), fork.Event()
    with monkeypatch.context() as patch:
        for last_step in ("os.fsync", "pooch.core.hash_matches"):
            patch.setattr(last_step, lambda *args, **options: writing.set() or go_on.wait(PATIENCE))
        slow = Job(fork, work)
    assert writing.wait(PATIENCE)
    assert Job(fork, work).answer() == (MD5, [])
    go_on.set()
    assert slow.answer() == (MD5, [])


def on_a_full_disk(work):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (len(BODY) // 2,) * 2)
    return work()


def test_a_full_disk_is_named_and_leaves_nothing_half_written(fork, cache, server, tmp_path):
    server.files["/a.zip"], path = BODY, tmp_path / "a.zip"
    works = [partial(read, lambda: ROWS), partial(fetched, server, path)]
    jobs = [[Job(fork, partial(on_a_full_disk, work)) for _ in range(2)] for work in works]
    in_memory, downloads = ([job.answer() for job in pair] for pair in jobs)
    assert all(outcome == MD5 and "XDG_CACHE_HOME" in warned[0] for outcome, warned in in_memory)
    assert all(f"to {path}: [Errno 27] File too large" in outcome for outcome, _ in downloads)
    assert {file.suffix for file in tmp_path.rglob("*") if file.is_file()} <= {".lock"}


def test_a_read_only_cache_is_read_and_an_unreadable_one_is_done_without(fork, tmp_path, monkeypatch):
    def unprivileged(rows):
        # Permissions bind root once it has no capabilities. As another user, it could import nothing more
        # from a Python in root's home.
        version_3, no_capabilities = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(version_3, no_capabilities) == 0
        return read(rows)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(module, "cache_folder", lambda: Path("cache"))
    monkeypatch.setattr("tempfile.tempdir", "/tmp")
    read(lambda: ROWS)
    (file,) = (file for file in Path("cache/decoded").iterdir() if file.suffix != ".lock")
    try:
        file.parent.chmod(0o555)
        assert Job(fork, partial(unprivileged, None)).answer() == (MD5, [])
        file.parent.chmod(0)
        outcome, (warning,) = Job(fork, partial(unprivileged, lambda: ROWS)).answer()
    finally:
        file.parent.chmod(0o755)
    assert outcome == MD5
    assert "Permission denied" in warning
