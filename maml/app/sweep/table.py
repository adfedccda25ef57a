"""What a sweep has found: means and intervals over seeds, on the screen and as CSV."""

import math
import shlex
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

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

    values: tuple[str, ...]
    #: One for each seed. A repeated seed is no new evidence.
    results: list[Result]
    failed: list[int]

    def estimate(self, metric: str) -> tuple[float | None, float | None]:
        """The mean and half its 95 % interval. Leaving out a seed without a finite value would flatter it."""
        values = [value for result in self.results if isinstance(value := result.get(metric), int | float)]
        if not values or len(values) < len(self.results):
            return None, None
        return statistics.fmean(values), _half_interval(values)

    def cell(self, metric: str) -> str:
        factor, places = _HEADLINES.get(metric, (1, 4))
        parts = (f"{factor * value:.{places}f}" for value in self.estimate(metric) if value is not None)
        return " +/- ".join(parts) or "-"


def summarise(folder: Path, jobs: Sequence[SweepJob]) -> None:
    varied = varied_keys([job.settings for job in jobs])
    keys = [key for key in varied if key != "seed"]
    settings = _settings(jobs, keys)
    results = [result for setting in settings for result in setting.results]
    headlines = (next((name for name in _HEADLINES if name in result), _SCORE) for result in results)
    shown = list(dict.fromkeys([*headlines, _SCORE]))
    measured = (name for result in results for name in result if name.startswith("test/"))
    metrics = list(dict.fromkeys([*shown, *(name for name in measured if not name.endswith("_ci95"))]))

    header = [*keys, "seeds", *(f"{name} %" if name == "test/accuracy" else name for name in shown), "failed"]
    rows = [
        [*s.values, str(len(s.results)), *map(s.cell, shown), ", ".join(f"job {n}" for n in s.failed)]
        for s in settings
    ]
    print(f"\nMean +/- 95 % interval over seeds (Student's t)\n\n{text_table(header, rows)}\n")
    for job in jobs:
        if isinstance(job.outcome, JobFailed):
            label = f" ({describe(job.settings, varied)})" if varied else ""
            print(f"Job {job.number}{label} failed: {job.outcome.message.splitlines()[0]}")

    write_csv(
        folder / "summary.csv",
        [*keys, "seeds", "failed", *(f"{name}_{part}" for name in metrics for part in ("mean", "ci95"))],
        (
            [
                *s.values,
                len(s.results),
                " ".join(map(str, s.failed)),
                *(x for m in metrics for x in s.estimate(m)),
            ]
            for s in settings
        ),
    )
    write_csv(
        folder / "jobs.csv", ["job", *keys, "seed", "error", *metrics], (_row(j, keys, metrics) for j in jobs)
    )
    print(
        f"Files are in {folder}\n  summary.csv, jobs.csv\n"
        f"  Curves and HParams: tensorboard --logdir {shlex.quote(str(folder))}",
        flush=True,
    )


def _settings(jobs: Sequence[SweepJob], keys: Sequence[str]) -> list[_Setting]:
    groups: dict[tuple[str, ...], list[SweepJob]] = {}
    for job in jobs:
        groups.setdefault(tuple(job.settings.get(key, "") for key in keys), []).append(job)
    return [
        _Setting(
            values,
            list({_seed(job): job.outcome for job in group if isinstance(job.outcome, dict)}.values()),
            [job.number for job in group if isinstance(job.outcome, JobFailed)],
        )
        for values, group in groups.items()
    ]


def _seed(job: SweepJob) -> int | str:
    return job.checked.seed if job.checked else job.settings.get("seed", "")


def _row(job: SweepJob, keys: Sequence[str], metrics: Sequence[str]) -> list[object]:
    error = job.outcome.message if isinstance(job.outcome, JobFailed) else ""
    result = job.outcome if isinstance(job.outcome, dict) else {}
    return [job.number, *map(job.settings.get, keys), _seed(job), error, *map(result.get, metrics)]


def _half_interval(values: Sequence[float]) -> float | None:
    if len(values) < 2:
        return None
    from scipy.special import stdtrit  # Slow to import, and a single run has no use for it.

    return float(stdtrit(len(values) - 1, 0.975)) * statistics.stdev(values) / math.sqrt(len(values))
