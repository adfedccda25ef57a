"""The ``output=FILE`` argument of a command."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from maml.errors import UserError


def check_output(path: Path, suffix: str) -> None:
    """Refuse a place that cannot take the result now, before the work. Nothing is left behind."""
    if path.suffix.lower() != suffix or os.path.isdir(path):
        raise UserError(f"output must be a {suffix} file, not {path}.")
    with writing(path):
        tempfile.TemporaryFile(dir=next(folder for folder in path.parents if folder.exists())).close()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another output.") from error
