"""What a sweep has found: means and intervals over seeds, on the screen and as CSV."""

import math
import shlex
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from maml.app.output import write_csv
from maml.app.sweep.jobs import JobFailed, SweepJob, describe, varied_keys
from maml.tables import text_table
from maml.training.storage.record import Result

# A setting is shown by the first of these that it has, times the factor, to so many places.
_HEADLINES = {"test/accuracy": (100, 2), "test/loss": (1, 4), "test/swd": (1, 4)}
_SCORE = "validation/score"


@dataclass
class _Setting:
    """The jobs that differ in their seed alone."""

    #: By seed. A repeated seed is no new evidence.
    results: dict[int | str, Result] = field(default_factory=dict)
    failed: list[int] = field(default_factory=list)

    def estimate(self, metric: str) -> tuple[float | None, float | None]:
        """The mean and half its 95 % interval. Leaving out a seed without a finite value would flatter it."""
        values: list[Any] = [result.get(metric) for result in self.results.values()]
        if not values or not all(isinstance(value, int | float) for value in values):
            return None, None
        if (count := len(values)) == 1:
            return float(values[0]), None
        from scipy.special import stdtrit  # Slow to import, and a single run has no use for it.

        half = float(stdtrit(count - 1, 0.975)) * statistics.stdev(values) / math.sqrt(count)
        return statistics.fmean(values), half

    def cell(self, metric: str) -> str:
        factor, places = _HEADLINES.get(metric, (1, 4))
        parts = (f"{factor * value:.{places}f}" for value in self.estimate(metric) if value is not None)
        return " +/- ".join(parts) or "-"


def summarise(folder: Path, jobs: Sequence[SweepJob]) -> None:
    varied = varied_keys([job.settings for job in jobs])
    keys = [key for key in varied if key != "seed"]
    settings: dict[tuple[str, ...], _Setting] = defaultdict(_Setting)
    for job in jobs:
        setting = settings[tuple(job.settings.get(key, "") for key in keys)]
        if isinstance(job.outcome, JobFailed):
            setting.failed.append(job.number)
        elif job.outcome is not None:
            setting.results[_seed(job)] = job.outcome
    results = [result for setting in settings.values() for result in setting.results.values()]
    headlines = (next((name for name in _HEADLINES if name in result), _SCORE) for result in results)
    shown = list(dict.fromkeys([*headlines, _SCORE]))
    measured = (name for result in results for name in result if name.startswith("test/"))
    metrics = list(dict.fromkeys([*shown, *(name for name in measured if not name.endswith("_ci95"))]))

    header = [*keys, "seeds", *(f"{name} %" if name == "test/accuracy" else name for name in shown), "failed"]
    rows = [
        [*values, str(len(s.results)), *map(s.cell, shown), ", ".join(f"job {n}" for n in s.failed)]
        for values, s in settings.items()
    ]
    print(f"\nMean +/- 95 % interval over seeds (Student's t)\n\n{text_table(header, rows)}\n")
    lines = []
    for job in jobs:
        error, figures = "", job.outcome if isinstance(job.outcome, dict) else {}
        if isinstance(job.outcome, JobFailed):
            error = job.outcome.message
            label = f" ({describe(job.settings, varied)})" if varied else ""
            print(f"Job {job.number}{label} failed: {error.splitlines()[0]}")
        lines.append(
            [job.number, *map(job.settings.get, keys), _seed(job), error, *map(figures.get, metrics)]
        )

    columns = [f"{name}_{part}" for name in metrics for part in ("mean", "ci95")]
    summary = (
        [*values, len(s.results), " ".join(map(str, s.failed)), *chain(*map(s.estimate, metrics))]
        for values, s in settings.items()
    )
    write_csv(folder / "summary.csv", [*keys, "seeds", "failed", *columns], summary)
    write_csv(folder / "jobs.csv", ["job", *keys, "seed", "error", *metrics], lines)
    print(
        f"Files are in {folder}\n  summary.csv, jobs.csv\n"
        f"  Curves and HParams: tensorboard --logdir {shlex.quote(str(folder))}",
        flush=True,
    )


def _seed(job: SweepJob) -> int | str:
    return job.checked.seed if job.checked else job.settings.get("seed", "")
