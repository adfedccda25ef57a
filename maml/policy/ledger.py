"""A policy's counts and warnings, in bounded memory."""

import os
import sys
import threading
import warnings
from collections.abc import Iterable
from pathlib import Path

import torch

from maml.errors import PolicyWarning
from maml.kernels.kernel import Kernel
from maml.kernels.routes import KERNEL_ROUTES
from maml.kernels.shape import ALL_DIRECTIONS, ConvShape
from maml.policy.report import Note, Report, Row
from maml.policy.site import Site, Tally

_MOST_REMARKS = 512
# Each folder ends in a separator, or a user's maml_demo.py beside the package would count as part of it.
_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (Path(__file__).parents[1], Path(torch.__file__).parent))


class Ledger:
    def __init__(self) -> None:
        self.kernel_seconds = 0.0
        self.tf32 = False
        self._calls_by_route = dict.fromkeys(KERNEL_ROUTES, 0)
        self._fallbacks = 0
        self._notes: dict[tuple[str, str, str | None], int] = {}
        self._warned: dict[object, None] = {}
        self._lock = threading.RLock()  # Reentrant, so that an interrupt cannot lock its own thread out.

    def count(self, site: Site, kernel: Kernel, reason: str, seconds: float, *, fallback: bool) -> None:
        with self._lock:
            self.catch_up(site)
            tally = site.tallies.get((kernel.name, reason))
            if tally is None:
                tf32 = getattr(site.key.settings, f"{kernel.rounds_like}_tf32")
                tally = Tally(kernel, kernel.describe(site.key.shape) + ", TF32 on" * tf32)
                site.tallies[kernel.name, reason] = tally
                self.tf32 |= tf32
            site.last_seen, site.briefest = (tally, seconds, fallback), min(site.briefest, seconds)
            self._add(site, 1, *site.last_seen)

    def catch_up(self, site: Site) -> None:
        """Count the calls that the site has launched unwatched."""
        with self._lock:
            if site.last_seen is not None and (calls := site.launches - site.counted):
                site.counted += calls
                self._add(site, calls, *site.last_seen)

    def _add(self, site: Site, calls: int, tally: Tally, seconds_each: float, fallback: bool) -> None:
        tally.calls += calls
        tally.seconds += calls * seconds_each
        site.calls += calls
        site.seconds += calls * seconds_each
        self.kernel_seconds += calls * seconds_each
        if type(site.key.shape) is ConvShape:
            self._calls_by_route[tally.kernel.route] += calls
            self._fallbacks += calls * fallback

    def note(self, subject: str, remark: str, advice: str | None) -> None:
        try:
            self._notes[subject, remark, advice] += 1  # Python switches no threads within this.
        except KeyError:
            with self._lock:
                self._notes[subject, remark, advice] = self._notes.get((subject, remark, advice), 0) + 1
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
        # Sites that differ only in their settings share a row.
        by_shape: dict[str, dict[tuple[str, str, str, str], list[Tally]]] = {}
        with self._lock:
            for site in sites:
                self.catch_up(site)
                for (_, reason), tally in site.tallies.items():
                    row = site.key.direction, tally.kernel.route, tally.library, reason
                    by_shape.setdefault(str(site.key.shape), {}).setdefault(row, []).append(tally)
            rows = tuple(
                Row(shape, *row, sum(t.calls for t in tallies), sum(t.seconds for t in tallies))
                for shape, of_shape in by_shape.items()
                for row, tallies in sorted(
                    of_shape.items(), key=lambda item: ALL_DIRECTIONS.index(item[0][0])
                )
            )
            notes = tuple(Note(*key[:2], calls, key[2]) for key, calls in self._notes.copy().items())
            calls_by_route, fallbacks = dict(self._calls_by_route), self._fallbacks
        return Report(route, rows, notes, calls_by_route, fallbacks, self.tf32)


def warn_at_user(message: str) -> None:
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    # `warn_explicit` points at the user's line, and skips Python's registry, which keeps every text for ever.
    module = frame.f_globals.get("__name__", "maml")
    warnings.warn_explicit(message, PolicyWarning, frame.f_code.co_filename, frame.f_lineno, module)
