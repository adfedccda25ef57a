"""The one training loop: step, log, validate, keep checkpoints, then test the best weights."""

import json
import math
import shlex
import time
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from maml.errors import UserError
from maml.functional.phases import phase
from maml.training.board import Board
from maml.training.checkpoint import load_checkpoint, save_checkpoint
from maml.training.curvature_log import CurvatureLog
from maml.training.job import Evaluation, Job
from maml.training.progress import Progress
from maml.training.randomness import seeded
from maml.training.run_folder import RunFolder, replace_text
from maml.training.tracing import EARLIEST_END, Tracer, steps_ending_at

Result = dict[str, float | int | str | None]


@dataclass
class Schedule:
    """How long to train, and how many steps lie between chores. Each chore also follows the last step."""

    steps: int
    log_every: int
    validate_every: int
    checkpoint_every: int
    skip_limit: int = field(default=10, kw_only=True)

    def next_chore(self, step: int) -> int:
        """The first step after ``step`` that a chore follows. Every such step is logged."""
        periods = (self.log_every, self.validate_every, self.checkpoint_every)
        return min(self.steps, *((step // every + 1) * every for every in periods))


def run_job(
    job: Job,
    schedule: Schedule,
    folder: RunFolder,
    *,
    config: dict[str, Any],
    seed: int,
    device: torch.device,
    profile: bool = False,
    curvature_every: int = 0,
) -> Result:
    """Train ``job`` in a claimed folder and return what ``result.json`` holds.

    ``config`` is only recorded, in the checkpoints and in TensorBoard. ``profile`` traces a few steps.
    ``curvature_every`` is the number of steps between measurements of the curvature, or 0 for none.
    """
    print(f"{job.description}, on {device}\nWriting to {folder.path}", flush=True)
    with closing(Board(folder.path)) as board:
        board.text("config", folder.config.read_text(encoding="utf-8"), 0)
        board.text("job", job.description, 0)
        # The trace ends on a logged step, so that it shows logging without adding any.
        traced = steps_ending_at(schedule.next_chore(EARLIEST_END - 1)) if profile else range(0)
        tracer = Tracer(traced, folder.trace, device)
        run = _Run(job, schedule, folder, board, config, seed, device, tracer, curvature_every)
        if profile and not traced:
            print("There is no step to profile, so there will be no trace.", flush=True)
        with closing(Progress(schedule.steps, job.unit)) as progress, closing(tracer):
            run.train(progress)
        return run.test()


@dataclass
class _Run:
    job: Job
    schedule: Schedule
    folder: RunFolder
    board: Board
    config: dict[str, Any]
    seed: int
    device: torch.device
    tracer: Tracer
    curvature_every: int
    step: int = 0
    best_step: int | None = None
    best_score: float = -math.inf
    seconds_in_steps: float = 0.0

    def train(self, progress: Progress) -> None:
        schedule = self.schedule
        curvature = CurvatureLog(self.job, self.board, progress.say, seed=self.seed, device=self.device)
        while self.step < schedule.steps:
            self._advance_to(schedule.next_chore(self.step), progress, curvature)
            self.tracer.after(self.step)
            if self.step == schedule.steps:
                break
            if self.step % schedule.validate_every == 0:
                with phase("validation"):
                    self._validate(progress)
            if self.step % schedule.checkpoint_every == 0:
                with phase("checkpoint"):
                    save_checkpoint(self.folder.last, self._state())
        self._validate(progress)
        save_checkpoint(self.folder.last, self._state())

    def test(self) -> Result:
        self.job.load_state_dict(load_checkpoint(self.folder.best))
        with seeded(self.device, self.seed, "test"):
            test = self.job.test()
        result: Result = {
            "step": self.step,
            "best_step": self.best_step,
            **test.as_test_result(),
            "train/seconds": self.seconds_in_steps,
        }
        replace_text(self.folder.result, json.dumps(result, indent=2))
        self._report_kernels()
        self.board.text("result", test.summary, self.step)
        headline = {f"test/{name}": test.metrics[name] for name in test.headline or test.metrics}
        self.board.hyperparameters(self.config, headline, self.step)
        self._announce(test)
        return result

    def _advance_to(self, last_step: int, progress: Progress, curvature: CurvatureLog) -> None:
        """Take steps without waiting for the device, then read their mean metrics in one transfer."""
        started = time.perf_counter()
        history: list[dict[str, Tensor]] = []
        while self.step < last_step:
            self.step += 1
            self.tracer.before(self.step)
            with phase(f"step {self.step}"), seeded(self.device, self.seed, "train", self.step):
                history.append(self.job.step(self.step))
            progress.advance()
            # Not a chore, which would cut short the span that the metrics are averaged over.
            every = self.curvature_every
            if every and (self.step % every == 0 or self.step == self.schedule.steps):
                started += self._time_curvature(curvature)
        with phase("logging"):
            self._log(history, started, progress)

    def _time_curvature(self, curvature: CurvatureLog) -> float:
        """Record it, and return the seconds that this took."""
        if self.device.type == "cuda":  # The steps that are still queued belong to training.
            torch.cuda.synchronize(self.device)
        started = time.perf_counter()
        with phase("curvature"):
            curvature.record(self.step)
        return time.perf_counter() - started

    def _log(self, history: list[dict[str, Tensor]], started: float, progress: Progress) -> None:
        metrics = _mean_metrics(history)
        seconds = time.perf_counter() - started
        self.seconds_in_steps += seconds

        rate = len(history) * self.job.units_per_step / seconds
        self.board.scalars("train", {**metrics, f"{self.job.unit}_per_second": rate}, self.step)
        self._count_routes()
        progress.show(self.step, metrics, rate)
        for name, value in metrics.items():
            if not math.isfinite(value):
                raise UserError(
                    f"Training diverged by step {self.step}: {name} is {value}. "
                    f"No checkpoint holds those weights. {self.job.divergence_advice}"
                )

    def _validate(self, progress: Progress) -> None:
        with seeded(self.device, self.seed, "validation"):
            validation = self.job.validate()
            pictures = self.job.pictures()
        score = -math.inf if math.isnan(validation.score) else validation.score
        # A tie goes to the weights that have trained longer.
        improved = score >= self.best_score
        if improved:
            self.best_step, self.best_score = self.step, score
            save_checkpoint(self.folder.best, self._state())
        self.board.scalars("validation", validation.metrics, self.step)
        self.board.histograms("validation", validation.histograms, self.step)
        self.board.pictures("validation", pictures, self.step)
        self._report_kernels()
        progress.say(
            f"step {self.step}: validation {validation.summary}{', best so far' if improved else ''}"
        )

    def _state(self) -> dict[str, Any]:
        return {
            **self.job.state_dict(),
            "step": self.step,
            "best_step": self.best_step,
            "best_score": self.best_score,
            "config": self.config,
        }

    def _count_routes(self) -> None:
        report = self.job.policy.report()
        calls = {f"calls_{route}": count for route, count in report.calls_by_route.items()}
        self.board.scalars("policy", {**calls, "fallbacks": report.fallbacks}, self.step)

    def _report_kernels(self) -> None:
        report = self.job.policy.report()
        replace_text(self.folder.kernel_report, str(report))
        self.job.policy.save(self.folder.kernel_plan)
        self.board.markdown("kernels", report.markdown(), self.step)

    def _announce(self, test: Evaluation) -> None:
        conditions = ", ".join(f"{name}: {value}" for name, value in test.conditions.items())
        folder = self.folder
        files = (
            folder.result,
            folder.best,
            folder.last,
            folder.kernel_report,
            folder.kernel_plan,
            folder.config,
        )
        print(
            f"\nTest {test.summary}, with the weights of step {self.best_step}\n"
            f"  {conditions}\n"
            f"Files are in {folder.path}\n"
            f"  {', '.join(file.relative_to(folder.path).as_posix() for file in files)}\n"
            f"  Curves and pictures: tensorboard --logdir {shlex.quote(str(folder.path))}",
            flush=True,
        )
        if steps := self.tracer.steps:
            span = f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
            print(
                f"The profile of {span} is {folder.trace}\n"
                "  Open it at https://ui.perfetto.dev, or in Chrome at chrome://tracing",
                flush=True,
            )


def _mean_metrics(history: list[dict[str, Tensor]]) -> dict[str, float]:
    """Each metric's mean over the steps that reported it."""
    columns: dict[str, list[Tensor]] = {}
    for metrics in history:
        for name, value in metrics.items():
            columns.setdefault(name, []).append(value)
    means = torch.stack([torch.stack(column).float().mean() for column in columns.values()])
    return dict(zip(columns, means.tolist(), strict=True))
