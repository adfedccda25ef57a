"""What a policy did, as data and as a table."""

from dataclasses import dataclass

from maml.tables import text_table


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
    """

    subject: str
    remark: str
    calls: int


@dataclass(frozen=True)
class Report:
    """What a policy had done when `Policy.report` was called. It prints as a table.

    Attributes:
        route: The policy's route.
        rows: One record for each shape, direction and kernel of a convolution, a fused norm or
            attention, with the fields `shape`, `direction`, `route`, `kernel`, `reason`, `calls` and
            `seconds`.
        notes: Records about other operators, batching and compiling, with the fields `subject`, `remark`
            and `calls`.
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

    def __str__(self) -> str:
        parts, previous = [self._headline()], None
        if self.rows:
            # One table, so that the columns line up, with each shape as a heading above its rows.
            header, *lines = text_table(_COLUMNS, [_cells(row) for row in self.rows]).splitlines()
            parts += ["", f"    {header}"]
            for row, line in zip(self.rows, lines, strict=True):
                parts += [f"    {line}"] if row.shape == previous else [row.shape, f"    {line}"]
                previous = row.shape
        if self.notes:
            parts += ["", *(f"{note.subject}: {note.remark} ({note.calls:,}x)" for note in self.notes)]
        return "\n".join(parts)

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


_COLUMNS = ("direction", "route", "kernel", "calls", "ms", "reason")


def _cells(row: Row) -> list[str]:
    return [row.direction, row.route, row.kernel, f"{row.calls:,}", f"{row.seconds * 1e3:,.1f}", row.reason]
