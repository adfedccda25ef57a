"""What a policy did, as data and as a table."""

from dataclasses import dataclass

from maml.tables import markdown_table, text_table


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
    # Whether PyTorch's flags let a GPU round float32 convolutions or matrix products to 10 bits.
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

    def markdown(self) -> str:
        """The report's tables in Markdown, for a notebook."""
        rows = [[_code(row.shape), *_cells(row)] for row in self.rows]
        notes = [[_code(note.subject), _code(note.remark), f"{note.calls:,}"] for note in self.notes]
        tables = ((("shape", *_COLUMNS), rows), (("subject", "remark", "calls"), notes))
        return "\n\n".join([self._headline(), *(markdown_table(*table) for table in tables if table[1])])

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


def _code(text: str) -> str:
    # Remarks quote users' errors, which must not turn into markup.
    return "`" + " ".join(text.replace("`", "'").replace("|", "/").split()) + "`"
