"""The files that a command writes for its user."""

import codecs
import csv
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from maml.atomic import atomic_write
from maml.errors import UserError
from maml.tables import csv_text


def check_output(path: Path, suffix: str) -> None:
    """Refuse a place that cannot take the result now, before the work."""
    if path.suffix.lower() != suffix or os.path.isdir(path):
        raise UserError(f"output must be a {suffix} file, not {path}.")
    with writing(path):
        try_writing(path)


def try_writing(path: Path) -> None:
    """Raise the ``OSError`` that writing there would. It makes no folder, and leaves nothing behind."""
    tempfile.TemporaryFile(dir=next(folder for folder in path.parents if folder.exists())).close()


@contextmanager
def writing(path: Path, advice: str = "Choose another output.") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. {advice}") from error


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In UTF-8, with an apostrophe before text that a spreadsheet would take for a formula."""
    with atomic_write(path) as file:
        # A file's name need not be valid Unicode.
        writer = csv.writer(codecs.getwriter("utf-8")(file, "backslashreplace"))
        for row in chain([header], rows):
            writer.writerow(csv_text(cell) if isinstance(cell, str) else cell for cell in row)
