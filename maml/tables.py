"""Aligned text tables, and cells of CSV files. Written here so that the library needs nothing but torch."""

import re
from collections.abc import Sequence

# Apostrophes before the sign count too, so that the one we add can always be told from the user's own.
_FORMULA = re.compile(r"'*(?:[\t\r\n]|\s*[=+\-@])")
# A signed number is no formula, with either decimal mark and with groups of digits.
_NUMBER = re.compile(r" *[+-][.,]?\d+(?:[.,'\u2019 \xa0\u202f]\d+)*\.?(?:[eE][+-]?\d+)?%? *")


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Columns of numbers go to the right."""
    columns = []
    for column in zip(header, *rows, strict=True):
        width = max(map(len, column))
        numeric = all(cell.replace(",", "").replace(".", "").isdigit() for cell in column[1:])
        columns.append([cell.rjust(width) if numeric else cell.ljust(width) for cell in column])
    return "\n".join("  ".join(cells).rstrip() for cells in zip(*columns, strict=True))


def csv_text(value: object) -> str:
    text = str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
