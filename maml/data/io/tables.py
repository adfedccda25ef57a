"""Read a table of numbers or of labels, as a spreadsheet or a program has saved it."""

import csv
import io
import logging
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from maml.data.io.files import naming, read_file, refuse_all
from maml.data.io.text_files import as_typed, read_text
from maml.errors import UserError
from maml.validation import suggest

DELIMITERS = (",", ";", "\t", "|")
DECIMALS = ("auto", "point", "comma")
IGNORING_ADVICE = " To leave a column out, set data.ignore_columns=[NAME]."
_CORRECTING = "Correct the cells, or remove their rows."
# How far down a heading is looked for.
_TOP_ROWS = 50
_MARKS = {"point": ".", "comma": ","}
# By decimal mark. The other mark, a space or an apostrophe may part groups of three digits.
_NUMBERS = {
    name: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}([{other} '\u2019])\d{{3}}(?:\1\d{{3}})*)"
        rf"(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?"
    )
    for name, mark, other in (("point", ".", ","), ("comma", ",", "."))
}
# What pandas writes above its index, on saving a table again.
_NO_NAME = re.compile(r"(Unnamed: \d+(\.\d+)?)?")
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|sum:?", re.IGNORECASE)

# Each row's line in the file, and its cells.
Rows = list[tuple[int, list[str]]]
# A table's delimiter, and the line and the cells of its heading.
Heading = tuple[str, int, list[str]]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Table:
    name: str
    delimiter: str
    heading: list[str]
    #: Each has as many cells as the heading.
    rows: Rows

    def find(self, column: str) -> str | None:
        """The heading that `column` means: the same, or else the only one that differs in case or spacing."""
        if (column := as_typed(column).strip()) in self.heading:
            return column
        alike = [cell for cell in self.heading if cell and heading_key(cell) == heading_key(column)]
        return alike[0] if len(alike) == 1 and heading_key(column) else None

    def column(self, wanted: str, role: str) -> str:
        if (found := self.find(wanted)) is None:
            choices = suggest(wanted, [cell for cell in self.heading if cell])
            raise UserError(f"{self.name} has no column {wanted!r}, {role}. {choices}")
        return found

    def named_columns(self) -> list[str]:
        for place, cell in enumerate(self.heading):
            if _NO_NAME.fullmatch(cell) and any(cells[place] for _, cells in self.rows):
                log.warning("Column %d of %s has no heading, so it is left out.", place + 1, self.name)
        return [cell for cell in self.heading if not _NO_NAME.fullmatch(cell)]

    def texts(self, column: str) -> list[str]:
        """The cells of a column, of which none may be empty. Without a column, all are."""
        if not column:
            return [""] * len(self.rows)
        place = self.heading.index(column)
        empty = [f"row {row}, column {column!r} is empty" for row, cells in self.rows if not cells[place]]
        refuse_all(empty, f"of the cells of {self.name} cannot be used", _CORRECTING)
        return [cells[place] for _, cells in self.rows]

    def shown_decimal(self, columns: Sequence[str]) -> str | None:
        """The decimal mark of the first cell that is a number under only one."""
        places = [self.heading.index(column) for column in columns]
        for text in (cells[place] for _, cells in self.rows for place in places):
            if len(marks := [mark for mark in _NUMBERS if not math.isnan(read_number(text, mark))]) == 1:
                return marks[0]
        return None

    def numbers(
        self,
        columns: Sequence[str],
        decimal: str = "auto",
        advice: str = "",
        known: Sequence[str | None] = (),
    ) -> np.ndarray:
        """(rows, columns), in float64. `known` has the decimal marks that related tables have shown."""
        places = [self.heading.index(column) for column in columns]
        texts = [cells[place] for _, cells in self.rows for place in places]
        readings = {mark: np.array([read_number(text, mark) for text in texts]) for mark in _NUMBERS}
        faults = {mark: np.flatnonzero(np.isnan(values)) for mark, values in readings.items()}

        def cell(index: int) -> str:
            return f"row {self.rows[index // len(places)][0]}, column {columns[index % len(places)]!r}"

        mark = min(faults, key=lambda name: len(faults[name])) if decimal == "auto" else decimal

        def fault(index: int) -> str:
            if not _is_number(text := texts[index]):
                return f"holds {text[:40]!r}, which is not a number" if text else "is empty"
            against = "other cells have a decimal" if decimal == "auto" else "data.decimal is"
            return f"holds {text[:40]!r}, but {against} {mark}"

        unusable = [f"{cell(index)} {fault(index)}" for index in faults[mark].tolist()]
        refuse_all(unusable, f"of the cells of {self.name} cannot be used", _CORRECTING + advice)
        # Cells such as 1,234, which can be read either way.
        unclear = np.flatnonzero(abs(readings["point"] - readings["comma"]) > 0).tolist()
        if decimal == "auto" and unclear:
            telling = [texts[index] for indices in faults.values() for index in indices]
            # Semicolons part the cells where the comma is the decimal mark. A lone column shows neither.
            usual = {";": "comma", ",": "point"}.get(self.delimiter) if len(self.heading) > 1 else None
            lead = [*known, usual].count("comma") - [*known, usual].count("point")
            if not telling and lead > 0:
                mark = "comma"
            thousands = [index for index in unclear if _MARKS[mark] not in texts[index]]
            # One or two cells may be slips, unless they part thousands themselves.
            shown = len(telling) >= 3 or any(_NUMBERS[mark].sub(r"\1", text) for text in telling)
            disputed = any(known) and not (telling or lead)
            if disputed or (thousands and not shown and mark not in known):
                first = (thousands or unclear)[0]
                raise UserError(
                    f"In {self.name}, {cell(first)} holds {texts[first]}, and too few cells "
                    "show whether that mark starts the decimals or parts thousands. "
                    "Name the decimal mark: data.decimal=point or data.decimal=comma."
                )
        return readings[mark].reshape(-1, len(places))


def read_number(text: str, decimal: str) -> float:
    """NaN for anything but a finite number."""
    match = _NUMBERS[decimal].fullmatch(text := text.replace("\u2212", "-"))
    if match is None:
        return math.nan
    value = float((text.replace(match[1], "") if match[1] else text).replace(",", "."))
    return value if math.isfinite(value) else math.nan


def _is_number(text: str) -> bool:
    return any(not math.isnan(read_number(text, mark)) for mark in _NUMBERS)


def _is_data(cells: list[str]) -> bool:
    """Numbers after a blank are the headings that pandas gives to unnamed columns."""
    return bool(cells[0]) and all(map(_is_number, filter(None, cells)))


def heading_key(cell: str) -> str:
    """A heading without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", cell.casefold())


def split_rows(text: str, delimiter: str) -> Rows:
    """The line number and trimmed cells of each row that is not empty."""
    if re.search(r"[\0-\x08]", text):
        raise UserError(
            "it is a workbook, or holds NUL bytes or other control codes. Save it as CSV in UTF-8."
        )
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows, line = [], 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"line {line} cannot be read ({error}). Is a quotation mark left open?") from error
    return rows


def top_rows(text: str, delimiter: str) -> Rows:
    return split_rows("\n".join(text.split("\n", _TOP_ROWS)[:_TOP_ROWS]), delimiter)


def find_heading(text: str, expected: Sequence[str]) -> Heading:
    """The row that has most of the `expected` columns, under any delimiter. A title may stand above it."""
    keys = set(map(heading_key, expected))

    def fit(candidate: Heading) -> tuple[int, int]:
        words = sum(any(map(str.isalpha, cell)) and not _is_number(cell) for cell in candidate[2])
        return len(keys & set(map(heading_key, filter(None, candidate[2])))), words

    candidates = [(delimiter, *row) for delimiter in DELIMITERS for row in top_rows(text, delimiter)]
    return max(candidates, key=fit, default=(",", 0, []))


def _first_full_row(text: str) -> Heading | None:
    """Under the delimiter that gives the most numbers. A title leaves cells empty, and so may an index."""
    # Commas lose a tie: they part 1,5;2,5 into two numbers as well.
    tables = {delimiter: top_rows(text, delimiter) for delimiter in reversed(DELIMITERS)}
    delimiter = max(tables, key=lambda d: sum(_is_number(cell) for _, cells in tables[d] for cell in cells))
    rows = [row for row in tables[delimiter] if not _is_remark(row[1])]
    shapes = [{place for place, cell in enumerate(cells) if cell and place} for _, cells in rows]
    usual = Counter(map(frozenset, shapes)).most_common(1)
    for index, shape in enumerate(shapes):
        if shape >= usual[0][0]:
            # Numbers alone are no heading. A lone column may have been split at its decimal commas.
            return delimiter, *rows[max(index - _is_data(rows[index][1]), 0)]
    return None


def _is_remark(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not any(cells[1:])


def parse_table(name: str, text: str, delimiter: str, start: int, heading: list[str]) -> Table:
    """The rows below line `start`. Remarks are skipped, and so are the headings of files that were joined."""
    rows = split_rows(text, delimiter)
    body = [(row, cells) for row, cells in rows if row > start and cells != heading and not _is_remark(cells)]
    long = [f"row {row}" for row, cells in body if any(cells[len(heading) :])]
    advice = "If cells hold commas, quote them, or part the cells by semicolons."
    refuse_all(long, "of its rows have more cells than the heading", advice)
    if not body:
        raise UserError("it has no rows under a heading.")
    padding = [""] * len(heading)
    return Table(name, delimiter, heading, [(row, (cells + padding)[: len(heading)]) for row, cells in body])


def read_table(path: Path, expected: Sequence[str]) -> Table:
    """A file of numbers. Where no column is `expected`, the first full row is the heading."""
    text = read_text(lambda: read_file(path), str(path))
    with naming(str(path)):
        delimiter, start, heading = (not expected and _first_full_row(text)) or find_heading(text, expected)
        if heading and _is_data(heading) and not expected:
            raise UserError("it starts with numbers. Put a row above them that names each column.")
        if twice := [cell for cell, count in Counter(heading).items() if cell and count > 1]:
            raise UserError(f"several of its columns are headed {twice[0]!r}. Rename or remove all but one.")
        if len(heading) == 1 and re.search(r"\d,\d", text):  # A comma in a lone column is part of a number.
            delimiter = ";"
        table = parse_table(str(path), text, delimiter, start, heading)
        names = [next(filter(None, cells)) for _, cells in table.rows]
        for name, count in Counter(filter(_TOTAL.fullmatch, names)).items():
            if count == 1:  # A name that several rows bear is a task's.
                row = table.rows[names.index(name)][0]
                raise UserError(
                    f"row {row}, {name!r}, may sum up the others. Remove it, or rename it if it is data."
                )
        return table
