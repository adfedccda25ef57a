"""Few-shot regression tasks from a table, one of whose columns names each row's task."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from maml.data.io.marks import marks_of_rows
from maml.data.io.number_tables import DECIMALS, IGNORING_ADVICE, read_table
from maml.data.sampling.class_splits import UNSPLIT, EpisodePlan, grouped
from maml.data.sampling.episodes import Batch, TableFormat, TaskSet, with_each_set
from maml.data.sampling.samples import SPLITS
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
    """Regression tasks from a CSV file, split by task, and standardised by the training tasks' rows.

    Args:
        task_column: Rows with the same text here make one task.
        target_column: The number to predict. Every other column is an input, but for `ignore_columns`.
        decimal: "point" or "comma". By default the cells tell.
        min_examples: Leave out tasks of fewer rows.
    """
    if root is None:
        raise UserError("Set data.root to the table, a CSV file.")
    check_choice("decimal", decimal, DECIMALS)
    plan = EpisodePlan(ways=1, shots=shots, queries=queries, min_examples=min_examples, regression=True)
    path = Path(root).expanduser()
    table = read_table(path, [task_column, target_column])
    task = table.column(task_column, "which data.task_column names")
    target = table.column(target_column, "which data.target_column names")
    if task == target:
        raise UserError(f"data.task_column and data.target_column are both {task!r}.")
    ignored = [table.column(column, "which data.ignore_columns names") for column in ignore_columns]
    inputs = [column for column in table.named_columns() if column not in (task, target, *ignored)]
    if not inputs:
        raise UserError(f"{path} has no column left for the inputs.")
    columns, names = [*inputs, target], table.texts(task)
    values = table.numbers(columns, decimal, IGNORING_ADVICE)

    splits = plan.divide(grouped((UNSPLIT, name, row) for row, name in enumerate(names)), str(path))
    trained = values[sorted(row for rows in splits["train"].values() for row in rows)]
    # The deviation of equal values is rounding, and no scale.
    scales = np.where(np.ptp(trained, axis=0) > 0, trained.std(axis=0), 1.0)
    form = TableFormat(task, inputs, target, trained.mean(axis=0).tolist(), scales.tolist())
    standard = form.standardise(torch.from_numpy(values))
    # In an order that moving a column does not change.
    marks = partial(marks_of_rows, values[:, np.argsort(columns)])
    train, validation, test = (
        plan.sampler(standard[:, :-1], splits[split], marks, targets=standard[:, -1:]) for split in SPLITS
    )
    return TaskSet(
        *(path.name, train, validation, test, (len(inputs),), 1),
        classification=False,
        synthetic=False,
        table_format=form,
    )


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
    order = [*map(own.inputs.index, wanted.inputs), -1]

    def convert(batch: Batch, generator: torch.Generator) -> Batch:
        values: Tensor = wanted.standardise(own.restore(torch.cat(batch, dim=-1))[..., order])
        return values[..., :-1], values[..., -1:]

    return replace(with_each_set(tasks, convert, SPLITS), table_format=wanted)
