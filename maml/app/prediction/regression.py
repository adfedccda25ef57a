"""Predict the missing column of a table, from rows of the same tasks that have it."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from maml.app.output import write_csv
from maml.app.prediction.backtracking import Backtracking
from maml.data.io.tables import Table, read_table
from maml.data.sampling.episodes import TableFormat
from maml.errors import UserError, some_of
from maml.functional.objective import Loss
from maml.trees import upload

_ROLE = "which the run was trained on"


@dataclass(frozen=True)
class Estimates:
    """A number for each query row, as `TrainedRun.predict` returns it for a run on a table.

    Attributes:
        values: A float64 tensor of shape (rows,), in the table's own units.
    """

    values: Tensor
    _heading: list[str]
    _rows: list[list[Any]]

    def write_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the query's columns and `prediction`, in UTF-8 and with decimal points.

        Args:
            path: The file to write.
        """
        name = "prediction"
        while name in self._heading:
            name += "_"
        rows = ([*row, value] for row, value in zip(self._rows, self.values.tolist(), strict=True))
        write_csv(Path(path).expanduser(), [*self._heading, name], rows)


@torch.no_grad()
def estimate(
    adapt: Backtracking, loss_fn: Loss, support: Any, query: Any, form: TableFormat, decimal: str
) -> Estimates:
    """Adapt to each task's rows of the file `support`, and predict that task's rows of `query`."""
    for role, path in (("support", support), ("query", query)):
        if not isinstance(path, str | os.PathLike):
            raise UserError(f"This run was trained on a table, so {role} must be a CSV file.")
    expected = [form.task, *form.inputs, form.target]
    known, asked = (read_table(Path(path).expanduser(), expected) for path in (support, query))
    given = [known.column(name, _ROLE) for name in (*form.inputs, form.target)]
    examples = known.numbers(given, decimal, known=[form.decimal])
    marks = [form.decimal, known.shown_decimal(given)]
    columns = [asked.column(name, _ROLE) for name in form.inputs]
    inputs = asked.numbers(columns, decimal, known=marks)
    standard, queries = (form.units(x.shape[1]).standardise(torch.from_numpy(x)) for x in (examples, inputs))
    outputs, device = torch.empty(len(queries), 1), next(adapt.learner.model.parameters()).device
    for task, own, rows in _tasks(known, asked, form.task):
        which = f"the task {task!r}" if task else "this support set"
        adapted = adapt(loss_fn, upload((standard[own, :-1], standard[own, -1:]), device), which)
        for part in torch.tensor(rows).split(adapt.settings.batch_size):
            outputs[part] = adapted(queries[part].to(device)).cpu().float()
        if not outputs[rows].isfinite().all():
            raise UserError(f"A prediction for {which} is not finite. Check the units of {asked.name}.")
    values = form.units().restore(torch.cat([queries, outputs], dim=1))[:, -1]
    # No more digits than the model has.
    places = 6 - math.floor(math.log10(form.scales[-1]))
    values = torch.tensor([round(value, places) for value in values.tolist()], dtype=torch.float64)
    # The output has the inputs as numbers, and the target too if the query has all of it.
    numbers = dict(zip(columns, inputs.T, strict=True))
    if target := asked.find(form.target):
        with suppress(UserError):
            numbers[target] = asked.numbers([*columns, target], decimal, known=marks)[:, -1]
    cells: list[list[Any]] = [list(row) for _, row in asked.rows]
    for name, column in numbers.items():
        for row, value in zip(cells, column.tolist(), strict=True):
            row[asked.heading.index(name)] = (
                int(value) if value.is_integer() and abs(value) < 2**53 else value
            )
    return Estimates(values, asked.heading, cells)


def _tasks(support: Table, query: Table, column: str) -> list[tuple[str, list[int], list[int]]]:
    """Each task of the query, with its rows in both tables. A table without the column holds one task."""
    known, asked = _by_task(support, column), _by_task(query, column)
    if "" in known or "" in asked:
        if len(known) > 1 or len(asked) > 1:
            has, lacks = (support, query) if "" in asked else (query, support)
            raise UserError(f"{has.name} has several tasks, so {lacks.name} needs the column {column!r} too.")
        return [("", *known.values(), *asked.values())]  # type: ignore[list-item]
    if missing := [
        f"{task!r}, in row {query.rows[rows[0]][0]}" for task, rows in asked.items() if task not in known
    ]:
        raise UserError(
            f"{len(missing):,} tasks of {query.name} have no row in {support.name}:\n{some_of(missing)}"
        )
    return [(task, known[task], rows) for task, rows in asked.items()]


def _by_task(table: Table, column: str) -> dict[str, list[int]]:
    tasks: dict[str, list[int]] = {}
    for place, task in enumerate(table.texts(table.find(column) or "")):
        tasks.setdefault(task, []).append(place)
    return tasks
