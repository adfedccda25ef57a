"""Holds back the signals that would end a run, until it has saved itself."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, Self

from maml.errors import Stopped

# Slurm sends SIGTERM when it pre-empts a job, and the usual choices for its --signal are USR1 and USR2.
_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP")
# A launcher may pass on the same Ctrl-C that the terminal has sent.
_SECONDS_OF_ONE_PRESS = 1.0


def stopping_signals() -> list[int]:
    """The signals that end a run and that this thread may handle."""
    if threading.current_thread() is not threading.main_thread():  # Python gives signals to that one alone.
        return []
    numbers = (getattr(signal, name) for name in _NAMES if hasattr(signal, name))
    # An ignored signal stays ignored (nohup). None is a handler that could not be put back.
    return [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]


class Signals:
    """A context manager. ``saved_note()`` is printed once the run is safe."""

    def __init__(self, saved_note: Callable[[], str] | None) -> None:
        self._saved_note = saved_note
        self._handlers: dict[int, Any] = {}
        self._pending: dict[int, float] = {}
        self._holding = True

    def __enter__(self) -> Self:
        for number in stopping_signals():
            self._handlers[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    @property
    def pending(self) -> int:
        """The earliest signal that is held back, or 0."""
        return next(iter(self._pending), 0)

    def release(self, number: int) -> None:
        """End the run, unless its host has a handler, as submitit has: that decides, and may return."""
        self._pending.pop(number, None)
        if self._saved_note:
            with suppress(OSError):  # The same Ctrl-C ends a `| tee`.
                print(f"\n{signal.Signals(number).name}: {self._saved_note()}", file=sys.stderr, flush=True)
        handler = self._handlers.get(number)
        if not callable(handler) or handler is signal.default_int_handler:
            raise Stopped(number)
        handler(number, None)

    @contextmanager
    def released_at_once(self) -> Iterator[None]:
        """For work that comes after the last checkpoint."""
        self._holding = False
        try:
            while self.pending:
                self.release(self.pending)
            yield
        finally:
            self._holding = True

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if not self._holding:
            return self.release(number)
        since = time.monotonic() - self._pending.setdefault(number, time.monotonic())
        if number == signal.SIGINT and since > _SECONDS_OF_ONE_PRESS:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait for the step.
