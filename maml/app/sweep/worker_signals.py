"""A signal to a sweep whose jobs run in worker processes: each job saves itself, and no worker dies."""

import multiprocessing
import os
import signal
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import cast

from maml.errors import Stopped
from maml.training.signals import stopping_signals


@contextmanager
def stopping_workers() -> Iterator[Path]:
    """Passes a signal on to the workers and waits while they save. Yields the file that says so."""
    received: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        workers = multiprocessing.active_children()
        if not workers or (received and number == signal.SIGINT):  # A second Ctrl-C does not wait.
            raise Stopped(number)
        received.append(number)
        stop.touch()
        for worker in workers:
            # One that has had no job yet has no handler either, and would die. It will find the file.
            if _handler_file(stop, worker.pid).exists():
                with suppress(ProcessLookupError):
                    os.kill(cast(int, worker.pid), number)

    with tempfile.TemporaryDirectory() as folder, ExitStack() as handlers:
        stop = Path(folder, "stop")
        for number in stopping_signals():
            handlers.callback(signal.signal, number, signal.signal(number, pass_on))
        yield stop
    if received:
        raise Stopped(received[0])


class _WorkerHandler:
    """A worker that died of a signal, between jobs or before a job's loop, would take the others along."""

    in_job = False

    def __call__(self, number: int, frame: object) -> None:
        if self.in_job:
            self.in_job = False
            raise Stopped(number)


_WORKER_HANDLER = _WorkerHandler()


@contextmanager
def stoppable(stop: Path) -> Iterator[None]:
    """Goes around a job in a worker. ``stop`` is the file of ``stopping_workers``."""
    for number in stopping_signals():
        signal.signal(number, _WORKER_HANDLER)
    _WORKER_HANDLER.in_job = True
    try:
        _handler_file(stop, os.getpid()).touch()
        yield
    finally:
        _WORKER_HANDLER.in_job = False


def _handler_file(stop: Path, process: int | None) -> Path:
    """It exists once that process handles signals."""
    return stop.with_name(f"handler{process}")
