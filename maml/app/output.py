"""The files that a command writes for its user."""

import codecs
import csv
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from maml.app.runs.stored import StoredRun
from maml.atomic import atomic_write
from maml.errors import UserError
from maml.tables import csv_text


def check_output(path: Path, suffix: str) -> None:
    """Refuse a place that cannot take the result now, before the work."""
    if path.suffix.lower() != suffix or os.path.isdir(path):
        raise UserError(f"output must be a {suffix} file, not {path}.")
    with writing(path):
        # This makes no folder, and leaves nothing behind.
        tempfile.TemporaryFile(dir=next(folder for folder in path.parents if folder.exists())).close()


def check_keeps_inputs(path: Path, run: StoredRun | None, *inputs: Path) -> None:
    """Refuse to replace, under any of its names, one of `inputs`, the run's data or the run's own records."""
    place = Path(os.path.realpath(path))
    if not os.path.isfile(place):
        return
    kept = [(place, one) for one in inputs]
    if run is not None:
        records = (run.folder.result, run.folder.task_scores, run.folder.inventory, run.folder.kernel_plan)
        kept += [(place, one) for one in records]
        root = getattr(getattr(run.config, "data", None), "root", None)
        # The run's folder may lie within its data's.
        around = () if place.parent == run.folder.path.resolve() else place.parents
        kept += [(part, Path(root).expanduser()) for part in (place, *around) if root]
    for part, one in kept:
        if os.path.exists(one) and part.samefile(one):
            what = "the input" if part == place else "a file in the run's data,"
            raise UserError(f"Writing {path} would replace {what} {one}. Choose another output.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # The terminal's, not the file's.
        raise
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror}. Choose another, as in output=DIR/{path.name}."
        ) from error


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In UTF-8, with an apostrophe before text that a spreadsheet would take for a formula."""
    with atomic_write(path) as file:
        # A file's name need not be valid Unicode.
        writer = csv.writer(codecs.getwriter("utf-8")(file, "backslashreplace"))
        for row in chain([header], rows):
            writer.writerow(csv_text(cell) if isinstance(cell, str) else cell for cell in row)
