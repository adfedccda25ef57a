"""Read a table of numbers with a heading, as a spreadsheet or a program has saved it."""

import logging
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from maml.data.io.files import naming, single_file
from maml.data.io.text_files import DELIMITERS, as_typed, heading_key, read_text, split_rows
from maml.errors import UserError, some_of
from maml.validation import suggest

DECIMALS = ("auto", "point", "comma")
IGNORING_ADVICE = " To leave a column out, set data.ignore_columns=[NAME]."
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

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Table:
    name: str
    delimiter: str
    heading: list[str]
    #: Each row's line in the file, and its cells, as many as the heading has.
    rows: list[tuple[int, list[str]]]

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

    def check_has_heading(self) -> None:
        """Where no column is asked for by name, a first row of numbers would pass for one."""
        if _is_data(self.heading):
            raise UserError(f"{self.name} starts with numbers. Put a row above them that names each column.")

    def texts(self, column: str) -> list[str]:
        place = self.heading.index(column)
        self._refuse(
            [f"row {row}, column {column!r} is empty" for row, cells in self.rows if not cells[place]]
        )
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
            if not texts[index]:
                return f"{cell(index)} is empty"
            is_text = all(np.isnan(values[index]) for values in readings.values())
            mixed = (
                f"but other cells have a decimal {mark}"
                if decimal == "auto"
                else f"but data.decimal is {mark}"
            )
            reason = "which is not a number" if is_text else mixed
            return f"{cell(index)} holds {texts[index][:40]!r}, {reason}"

        self._refuse(list(map(fault, faults[mark].tolist())), advice)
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

    def _refuse(self, faults: list[str], advice: str = "") -> None:
        if faults:
            raise UserError(
                f"{self.name} has {len(faults):,} unusable cell{'s' * (len(faults) > 1)}:\n"
                f"{some_of(faults)}\nCorrect the cells, or remove their rows.{advice}"
            )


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


def _first_full_row(top: str) -> tuple[str, int, list[str]] | None:
    """Under the delimiter that gives the most numbers. A title leaves cells empty, and so may an index."""
    tables = {delimiter: split_rows(top, delimiter) for delimiter in DELIMITERS}
    delimiter = max(tables, key=lambda d: sum(_is_number(cell) for _, cells in tables[d] for cell in cells))
    rows = [
        (row, cells) for row, cells in tables[delimiter] if any(cells[1:]) or not cells[0].startswith("#")
    ]
    shapes = [{place for place, cell in enumerate(cells) if cell and place} for _, cells in rows]
    usual = Counter(map(frozenset, shapes)).most_common(1)
    for index, shape in enumerate(shapes):
        if shape >= usual[0][0]:
            # Numbers alone are no heading. A lone column may have been split at its decimal commas.
            return delimiter, *rows[max(index - _is_data(rows[index][1]), 0)]
    return None


def read_table(path: Path, expected: Sequence[str]) -> Table:
    """The heading is the row that has most of the `expected` columns, or without any the first full one.

    So a title may stand above it.
    """
    if path.is_dir():
        raise UserError(f"{path} is a folder, and a table must be a CSV file.")
    name = str(path)
    text = read_text({name: single_file(path)}, name)
    top, keys = "\n".join(text.split("\n", _TOP_ROWS)[:_TOP_ROWS]), set(map(heading_key, expected))
    with naming(name):
        candidates = [(delimiter, *row) for delimiter in DELIMITERS for row in split_rows(top, delimiter)]
    if not candidates:
        raise UserError(f"{name} is empty.")

    def fit(candidate: tuple[str, int, list[str]]) -> tuple[int, int]:
        cells = candidate[2]
        words = sum(any(map(str.isalpha, cell)) and not _is_number(cell) for cell in cells)
        return len(keys & set(map(heading_key, filter(None, cells)))), words

    delimiter, start, heading = (not expected and _first_full_row(top)) or max(candidates, key=fit)
    if len(heading) == 1:  # A comma in a lone column is part of a number.
        delimiter = ";" if re.search(r"\d,\d", text) else delimiter
    with naming(name):
        return Table(name, delimiter, heading, _body(heading, split_rows(text, delimiter), start))


def _body(heading: list[str], rows: list[tuple[int, list[str]]], start: int) -> list[tuple[int, list[str]]]:
    if twice := [cell for cell, count in Counter(heading).items() if cell and count > 1]:
        raise UserError(f"several of its columns are headed {twice[0]!r}. Rename or remove all but one.")
    # Files that were joined repeat their heading, and a comment fills only its first cell.
    body = [
        (row, cells)
        for row, cells in rows
        if row > start and cells != heading and not (cells[0].startswith("#") and not any(cells[1:]))
    ]
    if long := [f"row {row}" for row, cells in body if any(cells[len(heading) :])]:
        raise UserError(
            f"{len(long):,} of its rows have more cells than the heading:\n{some_of(long)}\n"
            "If numbers have decimal commas, part the cells by semicolons."
        )
    if not body:
        raise UserError("it has a heading and no rows.")
    return [(row, (cells + [""] * len(heading))[: len(heading)]) for row, cells in body]
