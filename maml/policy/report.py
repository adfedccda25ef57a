"""What a policy did: as data, as a summary and as a table."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from maml.tables import text_table

_COLUMNS = ("direction", "route", "kernel", "calls", "ms", "reason")
# The reasons of a kernel that was chosen. Any other says why the chosen one did not run.
_CHOICES = ("rule", "measured", "plan", "forced", "pinned")
# The summary lists so many shapes, and so many lines under any other heading.
_SLOWEST_SHAPES, _MOST_LINES = 3, 15
# With this many shapes that are too rare to be measured, padding the inputs would pay.
_MANY_SHAPES, _FEW_CALLS = 100, 20


@dataclass(frozen=True)
class Row:
    """The calls of one convolution shape and direction that one kernel served.

    Attributes:
        shape: The convolution's sizes, settings, dtype and device, as text.
        direction: "forward", "input_gradient" or "weight_gradient", or for attention "second".
        route: "cudnn", "contiguous" or "native".
        kernel: What really ran, such as "oneDNN" or "patches times a matrix".
        reason: Why that kernel was chosen.
        calls: The number of calls.
        seconds: Their total time. On CUDA it is the time to launch, as the policy does not synchronise.
    """

    shape: str
    direction: str
    route: str
    kernel: str
    reason: str
    calls: int
    seconds: float


@dataclass(frozen=True)
class Note:
    """A line of the report about anything but a convolution's kernel.

    Attributes:
        subject: What the note is about, such as an operator or the batching of tasks.
        remark: What the library did.
        calls: How often it did so.
        advice: None, unless the note tells of a slow path or came with a warning. Then it says what to
            try, or is empty.
    """

    subject: str
    remark: str
    calls: int
    advice: str | None = None

    def __str__(self) -> str:
        return f"{self.subject}: {self.remark} ({self.calls:,}x)"


@dataclass(frozen=True)
class Report:
    """What a policy had done when `Policy.report` was called. It prints as a summary.

    Attributes:
        route: The policy's route.
        rows: One record for each shape, direction and kernel of a convolution, a fused norm or
            attention, with the fields `shape`, `direction`, `route`, `kernel`, `reason`, `calls` and
            `seconds`.
        notes: Records about other operators, batching and compiling, with the fields `subject`, `remark`,
            `calls` and `advice`.
        calls_by_route: The number of convolution calls on each route, over the policy's whole life. It
            includes shapes that have dropped out of `rows`.
        fallbacks: How many of those calls ran on another kernel because one had refused.
        tf32: Whether PyTorch's flags let a GPU round float32 convolutions or matrix products to TF32.
    """

    route: str
    rows: tuple[Row, ...]
    notes: tuple[Note, ...]
    calls_by_route: dict[str, int]
    fallbacks: int
    tf32: bool = False

    def table(self) -> str:
        """Return the whole report: the summary, then every row under its shape, and every note."""
        parts, previous = [self._summary(with_the_rest=False)], None
        if self.rows:
            # One table, so that the columns line up, with each shape as a heading above its rows.
            header, *lines = text_table(_COLUMNS, [_cells(row) for row in self.rows]).splitlines()
            parts += ["", f"    {header}"]
            for row, line in zip(self.rows, lines, strict=True):
                parts += [f"    {line}"] if row.shape == previous else [row.shape, f"    {line}"]
                previous = row.shape
        if self.notes:
            parts += ["", *map(str, self.notes)]
        return "\n".join(parts)

    def __str__(self) -> str:
        return self._summary(with_the_rest=True)

    def __repr__(self) -> str:
        return str(self)

    def _headline(self) -> str:
        calls, shapes = sum(self.calls_by_route.values()), len({row.shape for row in self.rows})
        fell_back = f", {self.fallbacks:,} fell back" if self.fallbacks else ""
        rounded = ", TF32 was on" if self.tf32 else ""
        plural = "" if shapes == 1 else "s"
        return (
            f"Policy {self.route}: {calls:,} convolution calls, {shapes:,} shape{plural}{fell_back}{rounded}"
        )

    def _summary(self, *, with_the_rest: bool) -> str:
        stand_ins = [row for row in self.rows if not row.reason.startswith(_CHOICES)]
        on_cuda = any(" cuda" in row.shape for row in self.rows)
        caveat = " (on CUDA, only the time to launch)" * on_cuda
        sections = {
            f"Time by route{caveat}": self._by_route(),
            f"Slowest shapes{caveat}": [
                f"{_milliseconds(rows)} ms  {shape}"
                for shape, rows in _slowest_first(self.rows, lambda row: row.shape)[:_SLOWEST_SHAPES]
            ],
            "Fallbacks": [
                f"{row.direction} of {row.shape}: {row.reason}; "
                f"ran on {row.route}, {row.kernel} ({row.calls:,}x)"
                for row in stand_ins
            ],
            "Slow paths and warnings": [str(note) for note in self.notes if note.advice is not None],
            "What to try": list(dict.fromkeys(self._advice())),
            "Notes": [str(note) for note in self.notes if note.advice is None and with_the_rest],
        }
        parts = [self._headline()]
        for heading, lines in sections.items():
            rest = [f"... and {len(lines) - _MOST_LINES:,} more"] * (len(lines) > _MOST_LINES)
            parts += ["", heading, *(f"    {line}" for line in lines[:_MOST_LINES] + rest)] if lines else []
        if with_the_rest and (self.rows or len(self.notes) > _MOST_LINES):
            parts += ["", "print(report.table()) lists every shape and note."]
        return "\n".join(parts)

    def _by_route(self) -> list[str]:
        total, lines = sum(row.seconds for row in self.rows), []
        for route, rows in _slowest_first(self.rows, lambda row: row.route):
            kernels = [kernel for kernel, _ in _slowest_first(rows, lambda row: row.kernel)]
            share = f"{sum(row.seconds for row in rows) / (total or 1):4.0%}"
            lines.append(
                [route, f"{sum(row.calls for row in rows):,}", _milliseconds(rows), share, "; ".join(kernels)]
            )
        return text_table(("route", "calls", "ms", "share", "kernels"), lines).splitlines() if lines else []

    def _advice(self) -> Iterable[str]:
        yield from (note.advice for note in self.notes if note.advice)
        if self.fallbacks:
            yield "Keep the policy, or save its plan, so that a kernel that refused is not asked again."
        if self.route not in ("auto", "stock") and self.rows:
            yield f"The route is forced to {self.route}. The route auto would time the others for each shape."
        calls = [
            sum(row.calls for row in rows) for _, rows in _slowest_first(self.rows, lambda row: row.shape)
        ]
        if sum(count < _FEW_CALLS for count in calls) >= _MANY_SHAPES:
            yield "Many shapes came too seldom to be measured. Pad the inputs to a few sizes."


def _slowest_first(rows: Iterable[Row], key: Callable[[Row], str]) -> list[tuple[str, list[Row]]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return sorted(groups.items(), key=lambda group: -sum(row.seconds for row in group[1]))


def _milliseconds(rows: Iterable[Row]) -> str:
    return f"{sum(row.seconds for row in rows) * 1e3:,.1f}"


def _cells(row: Row) -> list[str]:
    return [row.direction, row.route, row.kernel, f"{row.calls:,}", _milliseconds([row]), row.reason]
