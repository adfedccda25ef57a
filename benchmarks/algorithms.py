"""The algorithms on Omniglot, each trained for the same seconds of processor time.

python -m benchmarks.algorithms --seconds 60 --plot algorithms.png
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from time import process_time

import torch
from matplotlib.figure import Figure

import maml
from benchmarks.tables import markdown_table
from maml.app.config.validate import check_config
from maml.meta.algorithm.recipes import RECIPES
from maml.randomness import seeded
from maml.training.job import Evaluation

# A compiled step would be recorded again each time that the schedule's length is corrected.
_SETTINGS = (
    "task=omniglot",
    "trainer.tasks_per_step=8",
    "trainer.validation_tasks=96",
    "trainer.compile=false",
    "trainer.headline=as_trained",
)
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Outcome:
    algorithm: str
    steps: int
    #: Seconds of training, and the validation accuracy by then.
    curve: list[tuple[float, float]]
    test: Evaluation


def train_for(seconds: float, points: int, algorithm: str, overrides: Sequence[str]) -> Outcome:
    """Only steps count towards ``seconds``. The last weights are tested."""
    settings = [*_SETTINGS, f"algorithm={algorithm}", *overrides]
    config = check_config(maml.compose_config(settings))
    job = config.build(_CPU)
    step, spent, curve = 0, 0.0, [(0.0, job.validate().score)]
    for point in range(1, points + 1):
        while spent < seconds * point / points:
            if step:  # So that the rate's schedule ends when the time does.
                job.updater.rates = replace(job.updater.rates, steps=int(step * seconds / spent) + 1)
            step, started = step + 1, process_time()
            with seeded(_CPU, config.seed, "train", step):
                job.step(step)
            spent += process_time() - started
        curve.append((spent, job.validate().score))
    return Outcome(algorithm, step, curve, job.test())


def _accuracy(test: Evaluation, name: str) -> str:
    return f"{100 * test.metrics[name]:.1f} ± {100 * test.metrics[name + '_ci95']:.1f}"


def table(outcomes: Sequence[Outcome]) -> str:
    rows = [
        (
            f"`{outcome.algorithm}`",
            f"{outcome.steps:,}",
            _accuracy(outcome.test, "accuracy_together"),
            _accuracy(outcome.test, "accuracy_alone"),
        )
        for outcome in sorted(outcomes, key=lambda outcome: -outcome.test.score)
    ]
    return markdown_table(("Algorithm", "Steps", "Together, %", "Alone, %"), rows)


def plot(outcomes: Sequence[Outcome], path: Path) -> None:
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.add_subplot(xlabel="Processor seconds of training", ylabel="Validation accuracy, %")
    axes.set_title(f"{outcomes[0].test.conditions['data']}: the same time for each algorithm", fontsize=11)
    by_last_point = sorted(outcomes, key=lambda outcome: -outcome.curve[-1][1])
    for outcome, marker in zip(by_last_point, cycle("os^vDPX<>"), strict=False):
        times, accuracies = zip(*outcome.curve, strict=True)
        axes.plot(times, [100 * value for value in accuracies], marker=marker, label=outcome.algorithm)
    axes.grid(alpha=0.3)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    figure.savefig(path, dpi=110)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--points", type=int, default=4, help="validations after the untrained one")
    parser.add_argument("--algorithms", nargs="+", default=list(RECIPES), choices=list(RECIPES))
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for every run")
    options = parser.parse_args(arguments)
    outcomes = []
    for algorithm in options.algorithms:
        outcomes.append(train_for(options.seconds, options.points, algorithm, options.set))
        print(f"{algorithm}: {outcomes[-1].test.summary}, after {outcomes[-1].curve}", flush=True)
    print(table(outcomes))
    if options.plot:
        plot(outcomes, options.plot)


if __name__ == "__main__":
    main()
