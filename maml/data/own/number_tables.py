"""A table of numbers, as few-shot regression tasks or as samples for a GAN."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import torch

from maml.data.io.marks import mark, marks_of_rows
from maml.data.io.tables import DECIMALS, IGNORING_ADVICE, Table, read_table
from maml.data.sampling.class_splits import UNSPLIT, EpisodePlan, grouped
from maml.data.sampling.episodes import Batch, TableFormat, TaskSet, with_each_set
from maml.data.sampling.samples import SPLITS, RowSampler, SampleSet, held_out_count, split_by_name
from maml.errors import UserError
from maml.validation import check_choice


def load_table(
    root: str | Path | None,
    *,
    task_column: str,
    target_column: str,
    shots: int,
    queries: int,
    ignore_columns: Sequence[str] = (),
    decimal: str = "auto",
    min_examples: int = 0,
) -> TaskSet:
    """Make few-shot regression tasks from the rows of a CSV file.

    Whole tasks are held out for validation and the test. The inputs and the target are standardised by the
    mean and the deviation of the training tasks' rows. In a column's name, case and punctuation count only
    where two headings differ in nothing else.

    Repeated headings and rows with only a `#` remark are skipped, and a column without a heading is left
    out with a warning. In a prediction, a file whose own cells do not show the decimal mark follows the
    training table and the support file, unless the evidence is evenly split.

    Args:
        root: The CSV file.
        task_column: Rows with the same text in this column make one task.
        target_column: The column to predict. Every other column is an input.
        shots, queries: The numbers of support rows and of query rows in a task.
        ignore_columns: Columns that are not inputs, such as identifiers and remarks.
        decimal: The decimal mark, "point" or "comma". With "auto" the cells decide. A mark that might part
            thousands, as in 1,234, is read that way only if three other cells show it, or one such as
            1,234.5. If no cell decides, the decimal mark is a comma between semicolons and a point between
            other delimiters. A case that is still unclear is an error.
        min_examples: Leave out tasks with fewer rows. Otherwise a task that is too small is an error.

    Returns:
        A `TaskSet`, whose `table_format` holds the columns with their means and scales.

    Example:
        >>> import pathlib, tempfile
        >>> from maml.data import load_table
        >>> rows = [f"site{site},{rain},{site * rain}" for site in range(10) for rain in range(6)]
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     file = pathlib.Path(folder, "trials.csv")
        ...     _ = file.write_text("\\n".join(["site,rain,yield", *rows]))
        ...     tasks = load_table(file, task_column="site", target_column="yield", shots=3, queries=3)
        >>> tasks.table_format.inputs, tasks.input_shape
        (['rain'], (1,))
    """
    check_choice("decimal", decimal, DECIMALS)
    plan = EpisodePlan(ways=1, shots=shots, queries=queries, min_examples=min_examples, regression=True)
    table, kept = _open(root, [task_column, target_column], ignore_columns)
    task = table.column(task_column, "which data.task_column names")
    target = table.column(target_column, "which data.target_column names")
    if task == target:
        raise UserError(f"data.task_column and data.target_column are both {task!r}.")
    inputs = [column for column in kept if column not in (task, target)]
    if not inputs:
        raise UserError(f"{table.name} has no column left for the inputs.")
    columns, names = [*inputs, target], table.texts(task)
    values = table.numbers(columns, decimal, IGNORING_ADVICE)

    splits = plan.divide(grouped((UNSPLIT, name, row) for row, name in enumerate(names)), table.name)
    trained = values[sorted(row for rows in splits["train"].values() for row in rows)]
    # The deviation of equal values is rounding, and no scale.
    scales = np.where(np.ptp(trained, axis=0) > 0, trained.std(axis=0), 1.0)
    means = trained.mean(axis=0).tolist()
    form = TableFormat(task, inputs, target, means, scales.tolist(), table.shown_decimal(columns))
    standard = form.units().standardise(torch.from_numpy(values))
    # In an order that moving a column does not change.
    marks = partial(marks_of_rows, values[:, np.argsort(columns)])
    name = Path(table.name).name
    return plan.tasks(name, standard[:, :-1], splits, marks, targets=standard[:, -1:], table_format=form)


def in_table_format(tasks: TaskSet, wanted: TableFormat) -> TaskSet:
    """The tasks with the columns and units of a run, which changed data must not move."""
    own = tasks.table_format
    if own is None or own == wanted:
        return tasks
    if sorted(own.inputs) != sorted(wanted.inputs):
        raise UserError(
            f"The run takes the columns {', '.join(wanted.inputs)}, and {tasks.name} has "
            f"{', '.join(own.inputs)}. Rename them, or set data.ignore_columns."
        )
    order, old, new = [*map(own.inputs.index, wanted.inputs), -1], own.units(), wanted.units()

    def convert(batch: Batch, generator: torch.Generator) -> Batch:
        values = new.standardise(old.restore(torch.cat(batch, dim=-1))[..., order])
        return values[..., :-1], values[..., -1:]

    return replace(with_each_set(tasks, convert, SPLITS), table_format=wanted)


def load_table_rows(root: Path | None, *, ignore_columns: Sequence[str], decimal: str) -> SampleSet:
    """A GAN's samples, in the table's own units. The order of the rows does not change the splits."""
    table, columns = _open(root, ignore_columns, ignore_columns)
    if not columns:
        raise UserError(f"{root} has no column left to learn.")
    values = table.numbers(columns, decimal, IGNORING_ADVICE)
    held_out = held_out_count(len(values), str(root))
    copies: dict[str, count[int]] = defaultdict(count)
    # Copies of a row are numbered, or they would all fall into one split.
    names = [f"{row} {next(copies[row])}" for row in map(mark, values)]
    rows = split_by_name(names, np.zeros(len(values), np.int64), held_out)
    read, marks = partial(_read_rows, values), partial(marks_of_rows, values)
    train, validation, test = (RowSampler(rows[split], read, marks, "all rows") for split in SPLITS)
    name, shape = Path(table.name).name, (len(columns),)
    return SampleSet(name, train, validation, test, shape, (), synthetic=False, columns=tuple(columns))


def _read_rows(values: np.ndarray, rows: np.ndarray, _: torch.Generator) -> Batch:
    """They stay float64 until they are standardised, as a timestamp needs."""
    return torch.from_numpy(values[rows]), torch.zeros(len(rows), dtype=torch.int64, device="cpu")


def _open(root: str | Path | None, expected: Sequence[str], ignore: Sequence[str]) -> tuple[Table, list[str]]:
    """The table, and its columns that are not ignored."""
    if root is None:
        raise UserError("Set data.root to the table, a CSV file.")
    table = read_table(Path(root).expanduser(), expected)
    ignored = [table.column(column, "which data.ignore_columns names") for column in ignore]
    return table, [column for column in table.named_columns() if column not in ignored]
