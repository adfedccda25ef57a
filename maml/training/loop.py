"""The one training loop: step, log, validate, keep checkpoints, then test the best weights."""

import math
import shlex
import time
from collections import deque
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field, fields
from typing import Annotated, Any

import torch
from torch import Tensor

from maml.errors import UserError
from maml.functional.profiling import EARLIEST_END, Tracer, phase, steps_ending_at
from maml.randomness import seeded
from maml.training.curvature_log import CurvatureLog
from maml.training.job import Evaluation, Job, stack_metrics
from maml.training.progress import Progress, say
from maml.training.signals import Signals
from maml.training.storage.callbacks import Callbacks
from maml.training.storage.checkpoint import load_checkpoint
from maml.training.storage.record import Origin, Record, Result
from maml.training.storage.run_folder import RunFolder
from maml.training.updates import Checks, NonFinite, settle_all
from maml.validation import Count, CountOrZero, Range

# The host runs at most this many steps ahead of a GPU. That bounds their pinned memory, and a signal's wait.
_MOST_QUEUED = 8


@dataclass
class Schedule:
    """How long to train, and how many steps lie between chores. Each chore also follows the last step."""

    steps: Annotated[int, Range(0, 10_000_000_000)]
    log_every: Count
    validate_every: Count
    checkpoint_every: Count
    #: The run ends when this many steps in a row were not finite.
    skip_limit: Count = field(default=10, kw_only=True)
    #: Whether to trace a few steps.
    profile: bool
    #: The number of steps between measurements of the curvature, or 0 for none.
    curvature_every: CountOrZero = field(default=0, kw_only=True)

    def next_chore(self, step: int) -> int:
        """The first step after ``step`` that a chore follows. Every such step is logged."""
        periods = (self.log_every, self.validate_every, self.checkpoint_every)
        return min(self.steps, *((step // every + 1) * every for every in periods))


@dataclass
class _Position:
    """The loop's own keys of a checkpoint. A checkpoint is written after the chores of its step."""

    step: int = 0
    validated_step: int | None = None
    best_step: int | None = None
    best_score: float = -math.inf
    seconds_in_steps: float = 0.0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0


def run_job(
    job: Job,
    schedule: Schedule,
    folder: RunFolder,
    origin: Origin,
    saved: dict[str, Any] | None,
    callbacks: Callbacks,
) -> Result:
    """Train ``job`` in a claimed and locked folder, and return what ``result.json`` holds.

    ``saved`` is the checkpoint that ``job`` was restored from.
    """
    processes, device = job.processes, job.device
    at = _Position(**{key.name: saved[key.name] for key in fields(_Position) if saved and key.name in saved})

    def saved_note() -> str:
        launcher = (
            "" if processes.count == 1 else " (for several processes, put torchrun OPTIONS -m before it)"
        )
        return f"saved step {at.step}. To go on{launcher}:\n  {origin.resume_command(folder)}"

    with ExitStack() as stack:
        signals = stack.enter_context(Signals(saved_note if processes.first else None))
        place = f"{device}" if processes.count == 1 else f"{processes.count} {device.type} processes"
        print(f"{job.description}, on {place}\nWriting to {folder.path}", flush=True)
        record = None
        if processes.first:
            record = stack.enter_context(closing(Record(folder, job, origin, saved, callbacks)))
            callbacks.tell("on_start", folder.path, origin.config, at.step)
        traced = range(0)
        if schedule.profile and record:
            # The trace ends on a logged step, so that it shows logging without adding any.
            traced = steps_ending_at(schedule.next_chore(at.step + EARLIEST_END - 1), after=at.step)
            if not traced:
                print("There is no step to profile, so there will be no trace.", flush=True)
        tracer = Tracer(traced, lambda: folder.trace, device)
        run = _Run(job, schedule, record, signals, tracer, at)
        if record and saved:  # So that a longer trainer.steps outlives the next kill.
            record.checkpoint(asdict(at), is_new=False)
        if at.step < schedule.steps:
            with seeded(device, job.seed, "comparison"):
                if line := job.prepare():
                    print(line, flush=True)
        with closing(Progress(schedule.steps, at.step)) as progress, closing(tracer):
            run.train(progress)
        with signals.released_at_once():
            job.load_state_dict(processes.from_first(lambda: load_checkpoint(folder.best)))
            test, result = run.test()
    _announce(folder, test, at, traced)
    return result


@dataclass
class _Run:
    job: Job
    schedule: Schedule
    record: Record | None
    signals: Signals
    tracer: Tracer
    at: _Position
    #: Printed after a step's checkpoint, which a closed terminal or pipe then cannot prevent.
    lines: list[str] = field(default_factory=list)
    #: The steps whose checks are still unread, and the metrics of the finite steps since the last log.
    launched: list[tuple[int, dict[str, Tensor], Checks]] = field(default_factory=list)
    history: list[dict[str, Tensor]] = field(default_factory=list)
    #: The ends of the latest steps in a GPU's queue.
    queued: deque[torch.cuda.Event] = field(default_factory=deque)

    def train(self, progress: Progress) -> None:
        job, schedule, at = self.job, self.schedule, self.at
        curvature = CurvatureLog(job, self.record, self.lines.append) if self.record else None
        if job.start_competes and at.step == 0 < schedule.steps and at.validated_step is None:
            with phase("validation"):
                self._validate()
            self._say()
        while at.step < schedule.steps or at.validated_step != at.step:
            signal, metrics, rate = self._advance_to(schedule.next_chore(at.step), progress, curvature)
            self.tracer.after(at.step)
            is_last = at.step == schedule.steps
            if is_last or at.step % schedule.validate_every == 0:
                with phase("validation"):
                    self._validate()
            if self.record and (is_last or signal or at.step % schedule.checkpoint_every == 0):
                with phase("checkpoint"):
                    self.record.checkpoint(asdict(at))
            if signal:
                # No process ends, and so has its launcher end the others, before the first has saved.
                self.signals.release(self.job.processes.largest(signal))
            if rate:
                progress.show(at.step, f"{rate:.1f} {job.unit}/s", metrics)
            self._say()

    def _say(self) -> None:
        while self.lines:
            say(self.lines.pop(0))

    def test(self) -> tuple[Evaluation, Result]:
        at = self.at
        with seeded(self.job.device, self.job.seed, "test"):
            test = self.job.test()
        result: Result = {
            "step": at.step,
            "best_step": at.best_step,
            **test.as_test_result(),
            "validation/score": at.best_score if math.isfinite(at.best_score) else None,
            "train/seconds": at.seconds_in_steps,
            "train/skipped_steps": at.skipped_steps,
        }
        if self.record:
            self.record.test(at.step, test, result)
        return test, result

    def _advance_to(
        self, last_step: int, progress: Progress, curvature: CurvatureLog | None
    ) -> tuple[int, dict[str, float], float]:
        """Take steps and log them. Returns the signal that cut them short or 0, the means and the rate."""
        at, started, first_step = self.at, time.perf_counter(), self.at.step
        every, signal = self.schedule.curvature_every, 0
        while at.step < last_step and not signal:
            # Measuring is not a chore, which would cut short the span that the metrics are averaged over.
            pause = min(last_step, (at.step // every + 1) * every) if every else last_step
            with self.job.feeding():
                while at.step < pause and not signal:
                    at.step += 1
                    self.tracer.before(at.step)
                    self._launch()
                    progress.advance()
                    signal = self.job.processes.largest(self.signals.pending)
            with phase("logging"):
                self._settle()
            if curvature and every and (at.step % every == 0 or at.step == self.schedule.steps):
                started += self._time_curvature(curvature)
            signal = signal or self.job.processes.largest(self.signals.pending)
        if at.step == first_step:
            return 0, {}, 0.0
        with phase("logging"):
            metrics, self.history = _mean_metrics(self.history), []
            seconds = time.perf_counter() - started
            at.seconds_in_steps += seconds
            rate = (at.step - first_step) * self.job.units_per_step / seconds
            if self.record:
                skips = {"skipped_steps": at.skipped_steps} if at.skipped_steps else {}
                self.record.training(at.step, {**metrics, f"{self.job.unit}_per_second": rate, **skips})
        return signal, metrics, rate

    def _launch(self) -> None:
        at, job, rank = self.at, self.job, self.job.processes.rank
        purpose = f"train {rank}" if rank else "train"  # Or all processes would share their dropout masks.
        try:
            with phase(f"step {at.step}"), seeded(job.device, job.seed, purpose, at.step):
                metrics, checks = job.launch(at.step)
        except NonFinite as cause:
            self._settle()
            self._skip(at.step, str(cause))
            return
        self.launched.append((at.step, metrics, checks))
        if not checks.updates:
            self._settle()
        elif job.device.type == "cuda":
            self.queued.append(torch.cuda.current_stream(job.device).record_event())
            if len(self.queued) > _MOST_QUEUED and not (oldest := self.queued.popleft()).query():
                oldest.synchronize()

    def _settle(self) -> None:
        """Wait for the launched steps, and count those that were not finite."""
        launched, self.launched = self.launched, []
        causes = settle_all([checks for *_, checks in launched])
        for (step, metrics, _), cause in zip(launched, causes, strict=True):
            if cause:
                self._skip(step, cause)
            else:
                self.at.skipped_in_a_row = 0
                self.history.append(metrics)

    def _skip(self, step: int, cause: str) -> None:
        at = self.at
        at.skipped_steps += 1
        at.skipped_in_a_row += 1
        # A short run that skips most of its steps has diverged too.
        if at.skipped_in_a_row >= min(self.schedule.skip_limit, self.schedule.steps // 2 + 1):
            raise UserError(
                f"Training diverged by step {step}: {cause}, and {at.skipped_in_a_row} steps in a row "
                f"were skipped. The weights and checkpoints hold none of them. {self.job.divergence_advice}"
            )
        if at.skipped_steps.bit_count() == 1:  # Report the 1st, 2nd, 4th, 8th, ... skipped step.
            self.lines.append(f"step {step}: skipped, as {cause} ({at.skipped_steps} so far)")

    def _time_curvature(self, curvature: CurvatureLog) -> float:
        """Record it, and return the seconds that this took."""
        if self.job.device.type == "cuda":  # The steps that are still queued belong to training.
            torch.cuda.synchronize(self.job.device)
        started = time.perf_counter()
        with phase("curvature"):
            curvature.record(self.at.step)
        return time.perf_counter() - started

    def _validate(self) -> None:
        at = self.at
        with seeded(self.job.device, self.job.seed, "validation"):
            validation = self.job.validate()
            pictures = self.job.pictures() if self.record else {}
        score = -math.inf if math.isnan(validation.score) else validation.score
        # A tie goes to the weights that have trained longer.
        improved = score >= at.best_score
        at.validated_step = at.step
        if improved:
            at.best_step, at.best_score = at.step, score
        if self.record:
            self.record.validation(at.step, validation, pictures)
            if improved:
                self.record.checkpoint(asdict(at), best=True)
        self.lines.append(f"step {at.step}: validation {validation.summary}{', best so far' * improved}")
        if validation.warning:
            self.lines.append(f"Warning: {validation.warning}")


def _announce(folder: RunFolder, test: Evaluation, at: _Position, traced: range) -> None:
    files = (folder.result, folder.best, folder.last, folder.kernel_report, folder.kernel_plan, folder.config)
    if at.skipped_steps:
        print(f"Skipped {at.skipped_steps} of {at.step} steps, whose loss or gradient was not finite.")
    print(
        f"\n{test.as_test_report(at.best_step)}\n"
        f"Files are in {folder.path}\n"
        f"  {', '.join(file.relative_to(folder.path).as_posix() for file in files)}\n"
        f"  Curves and pictures: tensorboard --logdir {shlex.quote(str(folder.path))}",
        flush=True,
    )
    if traced:
        span = f"step {traced[0]}" if len(traced) == 1 else f"steps {traced[0]} to {traced[-1]}"
        print(
            f"The profile of {span} is {folder.trace}\n"
            "  Open it at https://ui.perfetto.dev, or in Chrome at chrome://tracing",
            flush=True,
        )


def _mean_metrics(history: list[dict[str, Tensor]]) -> dict[str, float]:
    """This waits for the device only once."""
    if not (columns := stack_metrics(history)):
        return {}
    means = torch.stack([column.float().mean() for column in columns.values()])
    return dict(zip(columns, means.tolist(), strict=True))
