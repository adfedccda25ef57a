"""Aligned text tables. Written here so that the library needs nothing but torch."""

from collections.abc import Sequence


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join("  ".join(cells).rstrip() for cells in _aligned(header, rows))


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    first, *others = _aligned(header, rows)
    rule = ["-" * len(cell) for cell in first]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (first, rule, *others))


def _aligned(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[list[str]]:
    """Columns of numbers go to the right."""
    columns = []
    for column in zip(header, *rows, strict=True):
        width = max(map(len, column))
        numeric = all(cell.replace(",", "").replace(".", "").isdigit() for cell in column[1:])
        columns.append([cell.rjust(width) if numeric else cell.ljust(width) for cell in column])
    return [list(cells) for cells in zip(*columns, strict=True)]
