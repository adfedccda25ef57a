"""A table's rows, as samples for a GAN."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import torch

from maml.data.io.marks import mark, marks_of_rows
from maml.data.io.tables import IGNORING_ADVICE, read_table
from maml.data.sampling.episodes import Batch
from maml.data.sampling.samples import SPLITS, RowSampler, SampleSet, held_out_count, split_by_name
from maml.errors import UserError


def load_table_rows(root: Path | None, *, ignore_columns: Sequence[str], decimal: str) -> SampleSet:
    """In the table's own units. The order of the rows does not change the splits."""
    if root is None:
        raise UserError("Set data.root to the table, a CSV file.")
    table = read_table(root, ignore_columns)
    ignored = [table.column(column, "which data.ignore_columns names") for column in ignore_columns]
    if not (columns := [column for column in table.named_columns() if column not in ignored]):
        raise UserError(f"{root} has no column left to learn.")
    values = table.numbers(columns, decimal, IGNORING_ADVICE)
    held_out = held_out_count(len(values), str(root))
    copies: dict[str, count[int]] = defaultdict(count)
    # Copies of a row are numbered, or they would all fall into one split.
    names = [f"{row} {next(copies[row])}" for row in map(mark, values)]
    rows = split_by_name(names, np.zeros(len(values), np.int64), held_out)
    read, marks = partial(_read_rows, values), partial(marks_of_rows, values)
    train, validation, test = (RowSampler(rows[split], read, marks, "all rows") for split in SPLITS)
    return SampleSet(
        root.name, train, validation, test, (len(columns),), (), synthetic=False, columns=tuple(columns)
    )


def _read_rows(values: np.ndarray, rows: np.ndarray, _: torch.Generator) -> Batch:
    """They stay float64 until they are standardised, as a timestamp needs."""
    return torch.from_numpy(values[rows]), torch.zeros(len(rows), dtype=torch.int64, device="cpu")
