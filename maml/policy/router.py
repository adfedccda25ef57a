"""Choose a kernel per shape and direction, run it, and keep count."""

import threading
import warnings
from collections import Counter
from dataclasses import dataclass
from time import perf_counter

from torch import Tensor

from maml.errors import PolicyWarning
from maml.kernels.routes import Kernel, kernels_for
from maml.kernels.shape import DIRECTIONS, ConvShape, Direction
from maml.policy.report import Note, Report, Row


@dataclass
class _Site:
    kernel: Kernel
    ran: str
    reason: str
    calls: int = 0
    seconds: float = 0.0


class Router:
    """The `Chooser` that a policy hands to the operators."""

    def __init__(self, route: str) -> None:
        self.route = route
        self._sites: dict[tuple[ConvShape, Direction], _Site] = {}
        self._notes: Counter[tuple[str, str]] = Counter()
        self._lock = threading.Lock()

    def convolve(
        self, shape: ConvShape, direction: Direction, a: Tensor, b: Tensor, bias: Tensor | None
    ) -> Tensor:
        site = self._sites.get((shape, direction))
        if site is None:
            kernel = next(k for k in kernels_for(shape, direction) if self.route in ("auto", k.route))
            reason = "rule: the vendor library first" if self.route == "auto" else "forced"
            site = self._sites.setdefault((shape, direction), _Site(kernel, kernel.describe(shape), reason))
        start = perf_counter()
        result = site.kernel.run(shape, direction, a, b, bias)
        with self._lock:
            site.calls += 1
            site.seconds += perf_counter() - start
        return result

    def note(self, subject: str, remark: str, *, warn: bool = False) -> None:
        with self._lock:
            self._notes[subject, remark] += 1
            first = self._notes[subject, remark] == 1
        if warn and first:
            warnings.warn(f"{subject}: {remark}", PolicyWarning, stacklevel=2)

    def report(self) -> Report:
        with self._lock:
            sites, notes = dict(self._sites), list(self._notes.items())
        rows = [
            Row(str(shape), direction, site.kernel.route, site.ran, site.reason, site.calls, site.seconds)
            for shape in dict.fromkeys(shape for shape, _ in sites)
            for direction in DIRECTIONS
            if (site := sites.get((shape, direction)))
        ]
        return Report(self.route, tuple(rows), tuple(Note(*key, calls) for key, calls in notes))
