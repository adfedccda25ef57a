"""A policy's counts and warnings, in bounded memory."""

import os
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import torch

from maml.errors import PolicyWarning
from maml.kernels.kernel import Kernel
from maml.kernels.routes import KERNEL_ROUTES
from maml.kernels.shape import DIRECTIONS, ConvShape
from maml.policy.report import Note, Report, Row
from maml.policy.site import Site, Tally
from maml.torch_private import tf32_allowed

_MOST_REMARKS = 512
# Each folder ends in a separator, or a user's maml_demo.py beside the package would count as part of it.
_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (Path(__file__).parents[1], Path(torch.__file__).parent))


class Ledger:
    def __init__(self) -> None:
        self.kernel_seconds = 0.0
        self.tf32 = False
        self._calls_by_route = dict.fromkeys(KERNEL_ROUTES, 0)
        self._fallbacks = 0
        self._notes: Counter[tuple[str, str]] = Counter()
        self._warned: dict[object, None] = {}
        self._lock = threading.RLock()  # Reentrant, so that an interrupt cannot lock its own thread out.

    def count(self, site: Site, kernel: Kernel, reason: str, seconds: float, *, fallback: bool) -> None:
        tf32 = site.may_round and tf32_allowed(kernel.rounds_like)
        with self._lock:
            tally = site.tallies.get((kernel.name, reason, tf32))
            if tally is None:
                tally = Tally(kernel, kernel.describe(site.key.shape) + ", TF32 on" * tf32)
                site.tallies[kernel.name, reason, tf32] = tally
                self.tf32 |= tf32
            tally.calls += 1
            tally.seconds += seconds
            site.calls += 1
            site.seconds += seconds
            self.kernel_seconds += seconds
            if type(site.key.shape) is ConvShape:
                self._calls_by_route[kernel.route] += 1
                self._fallbacks += fallback

    def note(self, subject: str, remark: str) -> None:
        with self._lock:
            self._notes[subject, remark] += 1
            if len(self._notes) > _MOST_REMARKS:
                del self._notes[next(iter(self._notes))]

    def warn_once(self, topic: object, message: str) -> None:
        with self._lock:
            if topic in self._warned:
                return
            self._warned[topic] = None
            if len(self._warned) > _MOST_REMARKS:
                del self._warned[next(iter(self._warned))]
        warn_at_user(message)

    def report(self, route: str, sites: Iterable[Site]) -> Report:
        by_shape: dict[str, list[Row]] = {}
        with self._lock:
            for site in sites:
                shape = str(site.key.shape)
                by_shape.setdefault(shape, []).extend(
                    Row(shape, site.key.direction, t.kernel.route, t.library, reason, t.calls, t.seconds)
                    for (_, reason, _), t in site.tallies.items()
                )
            notes = tuple(Note(*key, calls) for key, calls in self._notes.items())
            calls_by_route, fallbacks = dict(self._calls_by_route), self._fallbacks
        rows = [row for rows in by_shape.values() for row in sorted(rows, key=_direction_order)]
        return Report(route, tuple(rows), notes, calls_by_route, fallbacks, self.tf32)


def _direction_order(row: Row) -> int:
    return [*map(str, DIRECTIONS)].index(row.direction)


def warn_at_user(message: str) -> None:
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    # `warn_explicit` points at the user's line, and skips Python's registry, which keeps every text for ever.
    module = frame.f_globals.get("__name__", "maml")
    warnings.warn_explicit(message, PolicyWarning, frame.f_code.co_filename, frame.f_lineno, module)
