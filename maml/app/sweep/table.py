"""What a sweep, or a test of one, has found: means over seeds, and differences from the best."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from maml.app.config.schema.run import RunConfig
from maml.app.output import write_csv
from maml.app.sweep.formats import Estimate, Figure, Table
from maml.app.sweep.jobs import JobFailed, Settings, describe, varied_keys
from maml.training.storage.record import Result
from maml.training.storage.run_folder import replace_text

FILES = ("summary.csv", "summary.md", "summary.tex", "jobs.csv")
# A row is ranked by the first of these that it has. The sign is that of an improvement.
_HEADLINES = {"test/accuracy": 1, "test/loss": -1, "test/swd": -1}
_ALONE, _TOGETHER, _SCORE = "test/accuracy_alone", "test/accuracy_together", "validation/score"
_TITLES = {
    _ALONE: "acc. alone (%)",
    _TOGETHER: "acc. together (%)",
    "test/loss": "loss",
    "test/swd": "SWD",
}


@dataclass
class JobTest:
    """A job of a sweep under one setting of the test."""

    number: int
    #: The overrides of its training.
    settings: Settings
    seed: int | str
    outcome: Result | JobFailed
    #: As it was tested. A job that failed may have none.
    config: RunConfig | None = None
    #: The headline measure of each test task, if it was stored.
    task_scores: Sequence[float] = ()
    #: The overrides of a later test.
    overrides: Settings = field(default_factory=dict)

    @property
    def labels(self) -> Settings:
        """A key that both the training and the test set gets two names. ``seed`` is that of training."""
        tested = {"test/seed" if key == "seed" else key: value for key, value in self.overrides.items()}
        return {f"train/{key}" if key in tested else key: v for key, v in self.settings.items()} | tested

    @property
    def result(self) -> Result:
        """Empty if the job failed. An older run has only the kind of accuracy that its mode gives."""
        result = self.outcome if isinstance(self.outcome, dict) else {}
        if "test/accuracy" not in result or _ALONE in result:
            return result
        mode = result.get("batch_norm")
        kinds = {_ALONE: mode != "transductive", _TOGETHER: mode in ("transductive", "frozen", "none")}
        return result | {kind: result["test/accuracy"] for kind, is_known in kinds.items() if is_known}

    @property
    def conditions(self) -> str:
        """Tests that agree in this measure the same thing, and with one seed they draw the same tasks."""
        config: dict[str, Any] = asdict(self.config) if self.config else {"data": {}}
        data = {
            key: value
            for key, value in config["data"].items()
            if not key.startswith(("train_", "min_ways", "min_shots"))
        }
        stated = [self.result.get(key) for key in ("data", "tasks", "samples", "features")]
        loss = None if "test/accuracy" in self.result else config.get("loss")
        # An algorithm's own number of steps is a part of it. One that the command gives is a setting.
        steps = self.labels.get("algorithm.test_inner_steps")
        together = self.result.get("batch_norm") == "transductive"
        return repr((data, stated, loss, steps, together, self.overrides))


@dataclass
class _Row:
    """The jobs that differ in their seed alone."""

    labels: Settings
    #: By seed. A repeated seed is no new evidence.
    tests: dict[int | str, JobTest] = field(default_factory=dict)
    failed: list[int] = field(default_factory=list)
    #: The best of the rows that were tested as this one was, and the difference from it.
    best: "_Row | None" = field(default=None, compare=False, repr=False)
    difference: Estimate = (None, None)
    #: What the difference is a mean over: "seeds" or "tasks".
    paired_over: str = ""

    @property
    def first(self) -> Result:
        return next((test.result for test in self.tests.values()), {})

    @property
    def headline(self) -> str:
        return next((name for name in _HEADLINES if name in self.first), "")

    @property
    def untrained(self) -> list[int]:
        return [test.number for test in self.tests.values() if test.result.get("best_step") == 0]

    def estimate(self, metric: str) -> Estimate:
        return _estimate([test.result.get(metric) for test in self.tests.values()])

    def compare(self, best: "_Row") -> None:
        """A seed decides the test tasks, so only runs of one seed make a pair."""
        self.best, name = best, self.headline
        pairs: list[Any] = [(test, best.tests[s]) for s, test in self.tests.items() if s in best.tests]
        if best is self:
            self.difference = (0.0, None)
        elif pairs:
            self.difference = _estimate([ours.result[name] - theirs.result[name] for ours, theirs in pairs])
            self.paired_over = "seeds"
            ours, theirs = (test.task_scores for test in pairs[0])
            if len(pairs) == 1 and len(ours) == len(theirs) > 1:
                _, half = _estimate([a - b for a, b in zip(ours, theirs, strict=True)])
                self.difference, self.paired_over = (self.difference[0], half), "tasks"

    @property
    def notes(self) -> str:
        jobs = {"untrained": self.untrained, "failed": self.failed}
        notes = [f"{word}: job {', '.join(map(str, numbers))}" for word, numbers in jobs.items() if numbers]
        if self.best and self.best.tests.keys() != self.tests.keys():
            notes.append(f"seeds paired: {len(self.best.tests.keys() & self.tests.keys())}")
        return "; ".join(notes + ["paired over tasks"] * (self.paired_over == "tasks"))


def summarise(folder: Path, tests: Sequence[JobTest]) -> None:
    """Print the table, and write ``FILES``."""
    if not tests:  # A sweeper plugin may choose no point.
        return
    varied = varied_keys([test.labels for test in tests])
    keys = [key for key in varied if key != "seed"]
    rows = _rows(tests, keys)
    groups = _compared(rows)
    try:
        _write_csv(folder, tests, rows, keys)
        for_a_paper = _table(groups, keys, tests[0].overrides, with_score=False)
        replace_text(folder / "summary.md", for_a_paper.markdown())
        replace_text(folder / "summary.tex", for_a_paper.latex())
    finally:  # Neither a full disk nor a closed pipe loses the other result.
        print(f"\n{_table(groups, keys, tests[0].overrides, with_score=True).text()}\n")
    for test in tests:
        if isinstance(test.outcome, JobFailed):
            label = f" ({describe(test.labels, varied)})" if varied else ""
            print(f"Job {test.number}{label} failed: {test.outcome.message.splitlines()[0]}")
    print(f"Files are in {folder}\n  {', '.join(FILES)}", flush=True)


def _estimate(values: Sequence[Any]) -> Estimate:
    """Leaving out a seed without a finite value would flatter the mean, so there is then none."""
    if not values or not all(isinstance(value, int | float) for value in values):
        return None, None
    if (count := len(values)) == 1:
        return float(values[0]), None
    from scipy.special import stdtrit  # Slow to import, and a single run has no use for it.

    half = float(stdtrit(count - 1, 0.975)) * statistics.stdev(values) / math.sqrt(count)
    return statistics.fmean(values), half


def _rows(tests: Sequence[JobTest], keys: Sequence[str]) -> list[_Row]:
    """Seeds that were tested in different ways, as in a sweep that outlived an upgrade, share no mean."""
    settings: dict[str, list[JobTest]] = defaultdict(list)
    for test in tests:
        settings[repr([test.labels.get(key) for key in keys])].append(test)
    rows = []
    for same in settings.values():
        ways: dict[object, _Row] = {}
        for test in (test for test in same if test.result):
            way = test.conditions, test.result.get("batch_norm")
            ways.setdefault(way, _Row(test.labels)).tests[test.seed] = test
        own = list(ways.values()) or [_Row(same[0].labels)]
        own[-1].failed = [test.number for test in same if not test.result]
        rows += own
    return rows


def _compared(rows: Sequence[_Row]) -> list[list[_Row]]:
    """The rows in groups that were tested alike. Each row is compared with the best of its group."""
    groups: dict[object, list[_Row]] = defaultdict(list)
    for row in rows:
        groups[next((test.conditions for test in row.tests.values()), None)].append(row)
    for group in groups.values():
        means = [(row.estimate(row.headline)[0], row) for row in group]
        ranked = [(_HEADLINES[row.headline] * mean, row) for mean, row in means if mean is not None]
        if ranked:
            _, best = max(ranked, key=lambda pair: pair[0])
            for _, row in ranked:
                row.compare(best)
    return list(groups.values())


def _write_csv(folder: Path, tests: Sequence[JobTest], rows: Sequence[_Row], keys: Sequence[str]) -> None:
    measured = [name for test in tests for name in test.result if name.startswith("test/")]
    leading = [
        *filter(None, (row.headline for row in rows)),
        *(n for n in (_ALONE, _TOGETHER) if n in measured),
    ]
    metrics = list(dict.fromkeys([*leading, _SCORE, *(n for n in measured if not n.endswith("_ci95"))]))
    final = [name for name in metrics if not name.rpartition("_after_")[2].isdigit()]
    places = {id(row): place for place, row in enumerate(rows, 1)}
    write_csv(
        folder / "summary.csv",
        [
            *(*keys, "seeds", "failed"),
            *(f"{name}_{part}" for name in (*final, "difference") for part in ("mean", "ci95")),
            *("paired_over", "best_row", "batch_norm", "untrained"),
        ],
        (
            [
                *(*map(row.labels.get, keys), len(row.tests), " ".join(map(str, row.failed))),
                *chain(*map(row.estimate, final), row.difference),
                *(row.paired_over, places.get(id(row.best)), row.first.get("batch_norm")),
                " ".join(map(str, row.untrained)),
            ]
            for row in rows
        ),
    )
    figures = [*metrics, "batch_norm", "best_step"]
    write_csv(
        folder / "jobs.csv",
        ["job", *keys, "seed", "error", *figures],
        (
            [
                *(test.number, *map(test.labels.get, keys), test.seed),
                test.outcome.message if isinstance(test.outcome, JobFailed) else "",
                *map(test.result.get, figures),
            ]
            for test in tests
        ),
    )


def _table(groups: list[list[_Row]], keys: Sequence[str], overrides: Settings, *, with_score: bool) -> Table:
    headlines = dict.fromkeys(row.headline for group in groups for row in group if row.headline)
    shown = [kind for name in headlines for kind in ((_ALONE, _TOGETHER) if "accuracy" in name else (name,))]
    shown += [_SCORE] * with_score

    def cells(row: _Row, has_rivals: bool) -> dict[str, str]:
        difference = Figure.of(row.difference, percent=row.headline == "test/accuracy")
        return {
            "batch norm": str(row.first.get("batch_norm", "")),
            "seeds": str(len(row.tests)),
            **{_TITLES.get(n, n): Figure.of(row.estimate(n), percent="accuracy" in n) for n in shown},
            "difference": "" if not has_rivals else "best" if row.best is row else difference,
            "notes": row.notes,
        }

    body = [[(row.labels, cells(row, len(group) > 1)) for row in group] for group in groups]
    titles = [title for title in body[0][0][1] if any(line[title] for _, line in chain(*body))]
    caption = "Means with 95 % intervals over seeds (Student-t)."
    if "difference" in titles:
        caption += " A difference is paired, and is from the best row with the same test settings."
    if "difference" in titles and "test/accuracy" in headlines:
        caption += " It is in the accuracy together if batch norm is transductive, and otherwise alone."
    if any(row.paired_over == "tasks" for row in chain(*groups)):
        caption += " An interval that is paired over tasks leaves out the variation between seeds."
    if fixed := describe(
        overrides, [k for k in overrides if (k if k != "seed" else "test/seed") not in keys]
    ):
        caption += f" Tested with {fixed}."
    return Table(
        [*keys, *titles],
        [
            [[*(labels.get(key, "") for key in keys), *(line[t] for t in titles)] for labels, line in group]
            for group in body
        ],
        caption,
    )
