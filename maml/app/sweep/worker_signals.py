"""A signal to a sweep whose jobs run in worker processes: each job saves itself, and no worker dies."""

import multiprocessing
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from maml.errors import Stopped
from maml.training.signals import stopping_signals

_SECONDS_BETWEEN_LOOKS = 0.05


@contextmanager
def stopping_workers() -> Iterator[Path]:
    """On a signal, tells the workers to stop and waits while they save. Yields the file that tells them.

    A signal could not tell them: on Windows, ``os.kill`` ends a process without running its handler.
    """
    received: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        workers = multiprocessing.active_children()
        if not workers or (received and number == signal.SIGINT):  # A second Ctrl-C does not wait.
            raise Stopped(number)
        received.append(number)
        stop.touch()

    # Windows cannot remove the lock files that living workers hold in the folder.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, ExitStack() as handlers:
        stop = Path(folder, "stop")
        for number in stopping_signals():
            handlers.callback(signal.signal, number, signal.signal(number, pass_on))
        yield stop
    if received:
        raise Stopped(received[0])


@contextmanager
def stoppable(stop: Path) -> Iterator[None]:
    """Goes around a job in a worker. ``stop`` is the file of ``stopping_workers``.

    Its handler stays after the job, as a worker that died of a signal would take the others along.
    """
    in_job, ended = False, threading.Event()

    def stop_job(number: int, frame: object) -> None:
        nonlocal in_job
        if in_job:
            in_job = False
            raise Stopped(number)

    def watch() -> None:
        while not ended.wait(_SECONDS_BETWEEN_LOOKS):
            if stop.exists():
                # Not SIGINT, which would count as a second Ctrl-C after the terminal's own.
                return signal.raise_signal(signal.SIGTERM)

    for number in stopping_signals():
        signal.signal(number, stop_job)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        in_job = True
        yield
    finally:
        in_job = False
        ended.set()
        watcher.join()
