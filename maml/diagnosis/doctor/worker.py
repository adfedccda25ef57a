"""A second process for calls that may break the CUDA context, crash, fill the memory or never end."""

import multiprocessing
import pickle
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from maml.diagnosis.doctor.machine import held_by

T = TypeVar("T")

# A forked child cannot use CUDA.
_START_METHOD = "spawn"
_SECONDS_TO_START = 120
_SECONDS_BETWEEN_LOOKS = 0.02


class WorkerLost(Exception):
    """The process died, or was stopped for taking too much time or memory."""


class Worker:
    """Starts a process when called, and keeps it until `close` or until it is lost.

    `memory` is the most bytes that the process may hold. It is watched and not set as a resource limit,
    because CUDA reserves far more addresses than it uses.
    """

    def __init__(self, memory: int | None = None) -> None:
        self._memory = memory
        self._running: tuple[BaseProcess, Connection] | None = None

    def call(self, function: Callable[[], T], seconds: float) -> T:
        if self._running is None:
            context: Any = multiprocessing.get_context(_START_METHOD)
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs,), daemon=True)
            process.start()
            theirs.close()
            self._running = process, ours
            # Importing PyTorch does not count against the first call.
            self.call(bool, _SECONDS_TO_START)
        (process, connection), deadline, reason = self._running, time.monotonic() + seconds, ""
        try:
            # `send` would pass tensors through shared memory, of which containers have little.
            connection.send_bytes(pickle.dumps(function))
            while not reason:
                if connection.poll(_SECONDS_BETWEEN_LOOKS):
                    return pickle.loads(connection.recv_bytes())
                if self._memory is not None and held_by(process.pid) > self._memory:
                    reason = f"Stopped for taking more than {self._memory / 2**30:.1f} GiB of memory."
                elif time.monotonic() > deadline:
                    reason = f"Stopped after {seconds:g} s."
        except (EOFError, OSError):
            process.join(5)
            reason = f"The process died with exit code {process.exitcode}."
        self.close()
        raise WorkerLost(reason)

    def close(self) -> None:
        if self._running is not None:
            (process, connection), self._running = self._running, None
            process.kill()
            process.join()
            connection.close()


def _serve(connection: Connection) -> None:
    # The parent reports an interrupt, and may be gone.
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while True:
            function = pickle.loads(connection.recv_bytes())
            connection.send_bytes(pickle.dumps(function()))
