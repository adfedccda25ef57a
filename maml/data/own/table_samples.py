"""A table's rows, as samples for a GAN."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from pathlib import Path

import numpy as np

from maml.data.io.marks import mark
from maml.data.io.number_tables import IGNORING_ADVICE, read_table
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
    table.check_has_heading()
    values = table.numbers(columns, decimal, IGNORING_ADVICE)
    held_out = held_out_count(len(values), str(root))
    copies: dict[str, count[int]] = defaultdict(count)
    # Copies of a row are numbered, or they would all fall into one split.
    names = [f"{row} {next(copies[row])}" for row in map(mark, values)]
    rows = split_by_name(names, np.zeros(len(values), np.int64), held_out)
    train, validation, test = (RowSampler(values, rows[split]) for split in SPLITS)
    return SampleSet(
        root.name, train, validation, test, (len(columns),), (), synthetic=False, columns=tuple(columns)
    )
