"""Runs a sweep's jobs through one of Hydra's launchers, so that no job's end is the end of another."""

import copy
import itertools
import os
import shutil
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import filelock
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn
from hydra.types import HydraContext
from omegaconf import DictConfig, read_write

from maml.app.config.composing import explaining_mistakes
from maml.app.config.device import side_by_side
from maml.app.config.hydra_private import Callbacks, job_return, outcome_of
from maml.app.runs.launch import train_as_job
from maml.app.sweep.jobs import JobFailed, SweepJob
from maml.app.sweep.worker_signals import stoppable, stopping_workers
from maml.errors import UserError
from maml.training.storage.record import Result


def is_slurm(config: DictConfig) -> bool:
    return bool(config.hydra.launcher._target_.endswith(".SlurmLauncher"))


def check_launcher(config: DictConfig) -> None:
    if is_slurm(config) and shutil.which("srun") is None:
        raise UserError("There is no Slurm here: srun was not found. hydra/launcher=local needs none.")
    for key in ("nodes", "tasks_per_node"):
        if config.hydra.launcher.get(key, 1) != 1:
            raise UserError(
                f"hydra.launcher.{key} must be 1: a job of a sweep is one process. "
                "Start a run of several processes with torchrun."
            )


def run_jobs(jobs: Sequence[SweepJob], config: DictConfig, callbacks: Callbacks) -> None:
    """Give each job its ``outcome``. A job goes on with what its folder holds, so a requeued one resumes."""
    target, folder = config.hydra.launcher._target_, Path(config.hydra.sweep.dir)
    task = _Task({os.path.abspath(job.folder): job.number for job in jobs})

    def launch(batch: Sequence[SweepJob]) -> None:
        context = HydraContext(cast(Any, _Composed), callbacks)
        with explaining_mistakes():
            launcher = Plugins.instance().instantiate_launcher(context, task, config)
        overrides = [[_Composed(" ".join(job.config.hydra.overrides.task))] for job in batch]
        for job, (composed,) in zip(batch, overrides, strict=True):
            composed.config = job.config
        for job, outcome in zip(batch, map(outcome_of, launcher.launch(overrides, 0)), strict=True):
            job.outcome = outcome if isinstance(outcome, dict | JobFailed) else JobFailed(repr(outcome))

    if target.endswith(".BasicLauncher"):
        task.home = os.getpid()
        return launch(jobs)
    if target.endswith(".JoblibLauncher"):
        import joblib

        task.home = os.getpid()
        task.slots = min(len(jobs), joblib.effective_n_jobs(config.hydra.launcher.n_jobs))
        print(f"Running {len(jobs)} jobs. Their output is in {folder / 'logs'}", flush=True)
        with stopping_workers() as task.stop:
            _outlast_deaths(jobs, launch, task.stop)
    else:
        task.slots = len(jobs) if target.endswith(".LocalLauncher") else 1
        print(f"Submitting {len(jobs)} jobs. They write to {folder}, and this command waits.", flush=True)
        with _awaiting_every_job() if "submitit" in target else nullcontext():
            launch(jobs)
    for job in jobs:
        if isinstance(job.outcome, JobFailed):
            job.outcome.report(job.number)


class _Composed(str):
    """A job's overrides with the config that was checked. The class is also the launcher's config loader.

    A launcher takes only text, which it would compose where the job runs, perhaps days later and from
    edited files.
    """

    config: DictConfig

    @staticmethod
    def load_sweep_config(master_config: DictConfig, overrides: list["_Composed"]) -> DictConfig:
        return copy.deepcopy(overrides[0].config)


@dataclass
class _Task:
    """What a launcher calls, in this process or another."""

    #: By folder. A launcher counts only the jobs that it is given.
    numbers: dict[str, int]
    #: The sweep's own process, if jobs run on its machine.
    home: int | None = None
    #: For workers that share a terminal: the file that tells them to stop. Their output goes to `logs`.
    stop: Path | None = None
    #: How many jobs run at once on one machine.
    slots: int = 1

    def __call__(self, config: DictConfig) -> Result:
        hydra = cast(DictConfig, HydraConfig.get())
        with read_write(hydra):
            number = hydra.job.num = self.numbers[hydra.runtime.output_dir]
        title = f"Job {number}: {' '.join(hydra.overrides.task)}"
        if self.stop is None:
            print(f"\n{title}", flush=True)
            return self._train(config, number, number % self.slots)
        slot, _ = _take_slot(self.stop.parent)
        if self.stop.exists():
            raise JobFailed("The sweep was stopped.")
        print(title, flush=True)
        (logs := Path(hydra.sweep.dir, "logs")).mkdir(exist_ok=True)
        with (
            (logs / f"{number}.log").open("a", encoding="utf-8", errors="backslashreplace") as log,
            redirect_stdout(log),
            redirect_stderr(log),
            nullcontext() if os.getpid() == self.home else stoppable(self.stop),
        ):
            result = self._train(config, number, slot)
        print(f"Job {number} has finished.", flush=True)
        return result

    def _train(self, config: DictConfig, number: int, slot: int) -> Result:
        try:
            with side_by_side(slot, self.slots, str(config.device)):
                return train_as_job(config, resume=True)
        except Exception as error:
            failure = JobFailed.of(error)
        except KeyboardInterrupt as stop:
            if os.getpid() == self.home:
                raise
            # If it left a worker, the launcher would kill the others while they save.
            name = signal.Signals(getattr(stop, "signal", signal.SIGINT)).name
            failure = JobFailed(f"It was stopped by {name}, and resume=auto goes on with it.")
        failure.report(number)
        raise failure


@cache
def _take_slot(folder: Path) -> tuple[int, filelock.BaseFileLock]:
    """The lowest number that no other worker has, and its lock. A worker keeps it, and so keeps its GPU."""
    for slot in itertools.count():
        lock = filelock.FileLock(folder / f"slot{slot}.lock", thread_local=False)
        with suppress(filelock.Timeout):
            lock.acquire(timeout=0)
            break
    return slot, lock


def _outlast_deaths(
    jobs: Sequence[SweepJob], launch: Callable[[Sequence[SweepJob]], None], stop: Path
) -> None:
    """When a worker dies, joblib kills the others. Those that were under way resume, one at a time."""
    while (left := [job for job in jobs if job.outcome is None]) and not stop.exists():
        try:
            launch(left)
        except BrokenExecutor as death:
            if len(left) == 1:
                left[0].outcome = JobFailed("Its process died. It may have run out of memory.", str(death))
            elif not stop.exists():
                print("A worker has died. The jobs that were under way go on one at a time.", file=sys.stderr)
                for job in [job for job in left if job.folder.exists()] or left[:1]:
                    job.outcome = job.stored_result()
                    _outlast_deaths([job], launch, stop)


@contextmanager
def _awaiting_every_job() -> Iterator[None]:
    """The launcher would raise at the first job that was killed, and not wait for the rest."""
    import submitit
    from submitit.core.utils import FailedJobError, UncompletedJobError

    results = submitit.Job.results

    def results_or_failure(job: Any) -> list[JobReturn]:
        try:
            return results(job)
        except UncompletedJobError as error:
            failure = JobFailed(f"Its process ended without a result. See {job.paths.stderr}", str(error))
            return [job_return(failure)]

    try:
        with patch.object(submitit.Job, "results", results_or_failure):
            yield
    except FailedJobError as error:
        raise UserError(f"The jobs could not be submitted: {error}") from error
