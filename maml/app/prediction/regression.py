"""Predict the missing column of a table, from rows of the same tasks that have it."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from maml.app.output import write_csv
from maml.data.io.tables import Table, read_table
from maml.data.sampling.episodes import Batch, TableFormat
from maml.errors import UserError, some_of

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


def estimate(
    adapt: Callable[[Batch, str], Callable[[Tensor], Tensor]],
    support: Any,
    query: Any,
    form: TableFormat,
    decimal: str,
) -> Estimates:
    """Adapt to each task's rows of the file `support`, and predict that task's rows of `query`."""
    known, asked = (_read(role, path, form) for role, path in (("support", support), ("query", query)))
    given = [known.column(name, _ROLE) for name in (*form.inputs, form.target)]
    examples = known.numbers(given, decimal, known=[form.decimal])
    read = partial(asked.numbers, decimal=decimal, known=[form.decimal, known.shown_decimal(given)])
    columns = [asked.column(name, _ROLE) for name in form.inputs]
    inputs = read(columns)
    standard, queries = (form.standardise(torch.from_numpy(values)) for values in (examples, inputs))
    outputs = torch.empty(len(queries), 1)
    for task, own, rows in _tasks(known, asked, form.task):
        which = f"the task {task!r}" if task else "this support set"
        outputs[rows] = adapt((standard[own, :-1], standard[own, -1:]), which)(queries[rows]).float()
        if not outputs[rows].isfinite().all():
            raise UserError(f"A prediction for {which} is not finite. Check the units of {asked.name}.")
    values = form.restore(torch.cat([queries, outputs], dim=1))[:, -1]
    # No more digits than the model has.
    places = 6 - math.floor(math.log10(form.scales[-1]))
    values = torch.tensor([round(value, places) for value in values.tolist()], dtype=torch.float64)
    return Estimates(
        values, asked.heading, _cells(asked, dict(zip(columns, inputs.T, strict=True)), form, read)
    )


def _read(role: str, path: Any, form: TableFormat) -> Table:
    if not isinstance(path, str | os.PathLike):
        raise UserError(f"This run was trained on a table, so {role} must be a CSV file.")
    return read_table(Path(path).expanduser(), [form.task, *form.inputs, form.target])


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
    found = table.find(column)
    tasks: dict[str, list[int]] = {}
    for place, task in enumerate(table.texts(found) if found else [""] * len(table.rows)):
        tasks.setdefault(task, []).append(place)
    return tasks


def _cells(
    table: Table, numbers: dict[str, Any], form: TableFormat, read: Callable[..., Any]
) -> list[list[Any]]:
    """The inputs as numbers, and the target too if the query has all of it. The rest stays text."""
    if target := table.find(form.target):
        with suppress(UserError):
            numbers = numbers | {target: read([*numbers, target])[:, -1]}
    return [
        [
            _plain(numbers[name][place]) if name in numbers else cell
            for name, cell in zip(table.heading, cells, strict=True)
        ]
        for place, (_, cells) in enumerate(table.rows)
    ]


def _plain(value: float) -> float | int:
    return int(value) if value.is_integer() and abs(value) < 2**53 else float(value)
