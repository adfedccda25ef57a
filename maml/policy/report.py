"""What a policy did, as data and as a table."""

from dataclasses import dataclass

from tabulate import tabulate


@dataclass(frozen=True)
class Row:
    """The calls of one shape and direction that one kernel served."""

    shape: str
    direction: str
    route: str
    kernel: str
    reason: str
    calls: int
    # On CUDA this is the time to launch: the policy does not synchronise to count.
    seconds: float


@dataclass(frozen=True)
class Note:
    """Anything that is not a convolution: other operators, and how tasks were batched."""

    subject: str
    remark: str
    calls: int


@dataclass(frozen=True)
class Report:
    """A snapshot. `print` it, or read `rows` and `notes`."""

    route: str
    rows: tuple[Row, ...]
    notes: tuple[Note, ...]
    # Over the policy's whole life, also for shapes that have dropped out of `rows`.
    calls_by_route: dict[str, int]
    fallbacks: int

    def __str__(self) -> str:
        lines, previous = [], None
        for row in self.rows:
            lines.append([row.direction, row.route, row.kernel, row.calls, row.seconds * 1e3, row.reason])
        parts = [self._headline()]
        if lines:
            # One table, so that the columns line up, with each shape as a heading above its rows.
            header, *body = tabulate(lines, _COLUMNS, tablefmt="plain", floatfmt=".1f").splitlines()
            parts += ["", f"    {header}"]
            for row, line in zip(self.rows, body, strict=True):
                parts += [f"    {line}"] if row.shape == previous else [row.shape, f"    {line}"]
                previous = row.shape
        if self.notes:
            parts += ["", *(f"{note.subject}: {note.remark} ({note.calls:,}x)" for note in self.notes)]
        return "\n".join(parts)

    def markdown(self) -> str:
        """The same tables for TensorBoard or a notebook."""
        rows = [
            [_code(r.shape), _code(r.direction), r.route, r.kernel, r.calls, r.seconds * 1e3, _code(r.reason)]
            for r in self.rows
        ]
        notes = [[_code(note.subject), _code(note.remark), note.calls] for note in self.notes]
        tables = ((rows, ("shape", *_COLUMNS)), (notes, ("subject", "remark", "calls")))
        return "\n\n".join(
            [self._headline()]
            + [
                tabulate(lines, columns, tablefmt="github", floatfmt=".1f")
                for lines, columns in tables
                if lines
            ]
        )

    def _headline(self) -> str:
        calls, shapes = sum(self.calls_by_route.values()), len({row.shape for row in self.rows})
        fell_back = f", {self.fallbacks:,} fell back" if self.fallbacks else ""
        plural = "" if shapes == 1 else "s"
        return f"Policy {self.route}: {calls:,} convolution calls, {shapes:,} shape{plural}{fell_back}"


_COLUMNS = ("direction", "route", "kernel", "calls", "ms", "reason")


def _code(text: str) -> str:
    # Remarks quote users' errors, which must not turn into markup.
    return "`" + " ".join(text.replace("`", "'").replace("|", "/").split()) + "`"
