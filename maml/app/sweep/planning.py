"""``maml train -m``: checks every job, has a launcher run those that need it, and sums them up."""

import math
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, RangeSweep
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, configure_log
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import InterpolationResolutionError

from maml.app.config.composing import explaining_mistakes, with_test_steps
from maml.app.config.device import choose_device
from maml.app.config.hydra_private import BasicSweeper, Callbacks, job_return
from maml.app.config.validate import check_config
from maml.app.runs.launch import as_literal, choose_folder
from maml.app.sweep.jobs import (
    JobFailed,
    SweepJob,
    check_data_is_unchanged,
    exit_status,
    number_jobs,
    settings_of,
    write_job_list,
)
from maml.app.sweep.launchers import check_launcher, is_slurm, run_jobs
from maml.app.sweep.table import JobTest, summarise
from maml.errors import UserError
from maml.training.distributed.processes import process_count
from maml.training.storage.run_folder import RunFolder, replace_text

MOST_JOBS = 10_000


def first_point(loader: ConfigLoader, overrides: Sequence[str]) -> list[str]:
    """Each sweep at its first value. Hydra would take the default task instead, and miss a GAN's keys."""
    point = []
    for text, override in zip(
        overrides, OverridesParser.create(loader).parse_overrides(list(overrides)), strict=True
    ):
        if not override.is_sweep_override():
            point.append(text)
        elif override.is_hydra_override():
            raise UserError(f"{text} is a sweep over one of Hydra's own keys, which take one value.")
        elif override.is_discrete_sweep():
            if isinstance(values := override.value(), RangeSweep):
                values.shuffle = False  # Hydra would list it first, however long it is.
            if (value := next(override.sweep_string_iterator(), None)) is None:
                raise UserError(f"{text} has no values.")
            point.append(f"{override.get_key_element()}={value}")
    return point


def grid(overrides: list[Override]) -> list[list[str]]:
    """Every combination of the swept values. They are counted first, as Hydra would list any number."""
    last = {override.get_key_element(): override for override in overrides}
    counts = {key: _count(override) for key, override in last.items() if override.is_discrete_sweep()}
    if (jobs := math.prod(counts.values())) > MOST_JOBS:
        raise UserError(
            f"The values of {' and '.join(counts)} make {jobs:,.0f} jobs, over the limit of {MOST_JOBS:,}."
        )
    return BasicSweeper.split_arguments(list(last.values()), None)[0]


def _count(override: Override) -> float:
    if isinstance(values := override.value(), RangeSweep) and values.step:
        return (values.stop - values.start) / values.step  # type: ignore[operator]
    return len(list(override.sweep_string_iterator()))


def sweep(loader: ConfigLoader, config: DictConfig, overrides: Sequence[str], *, resume: bool) -> int:
    """Run the sweep whose first point is ``config``, and return the exit status."""
    if process_count() > 1:
        raise UserError(
            "Under torchrun every process would run the whole sweep. Drop torchrun and choose a "
            "hydra/launcher, or drop -m and call torchrun once for each job."
        )
    hydra = config.hydra
    with explaining_mistakes():
        check_launcher(config)
        swept = [override for override in overrides if override not in hydra.overrides.hydra]
        folder, resume = choose_folder(config, "sweep", swept, resume=resume)
        hydra.mode, hydra.sweep.dir, hydra.overrides.task = RunMode.MULTIRUN, as_literal(folder), swept
        configure_log(hydra.hydra_logging, hydra.verbose)
        context = HydraContext(loader, Callbacks(config))
    state = _Sweep(context, config, folder, resume)
    if hydra.sweeper._target_.endswith(".BasicSweeper"):
        state.run_grid(swept)
    else:
        state.follow_sweeper(swept)
    return exit_status([job.outcome for job in state.jobs])


def _test_of(job: SweepJob) -> JobTest:
    outcome = job.outcome or JobFailed("It has not run.")
    seed = job.checked.seed if job.checked else job.settings.get("seed", "")
    scores = RunFolder(job.folder).read_task_scores(outcome) if isinstance(outcome, dict) else ()
    return JobTest(job.number, job.settings, seed, outcome, job.checked, scores)


class _Scored(dict[str, Any]):
    """A job's result. A sweeper that wants a number gets the validation score."""

    def __float__(self) -> float:
        score = self["validation/score"]
        return float("nan" if score is None else score)


@dataclass
class _Sweep:
    context: HydraContext
    config: DictConfig
    folder: Path
    resume: bool
    jobs: list[SweepJob] = field(default_factory=list)

    def run_grid(self, swept: list[str]) -> None:
        with explaining_mistakes():
            params = [f"{key}={value}" for key, value in (self.config.hydra.sweeper.params or {}).items()]
            parsed = OverridesParser.create(self.context.config_loader).parse_overrides(params + swept)
            points = grid(parsed)
            self._refuse_to_overwrite()
            jobs = self._plan(points, number_jobs(self.folder, [settings_of(point) for point in points]))
        if all(isinstance(job.outcome, JobFailed) for job in jobs):
            raise UserError(cast(JobFailed, jobs[0].outcome).message)
        with self._under_way():
            self._run(jobs)

    def follow_sweeper(self, swept: list[str]) -> None:
        """A plugin chooses the points, and takes this object for its launcher."""
        if self.resume:
            raise UserError(
                "Only a sweep of Hydra's own sweeper can be resumed. Use resume=RUN for each job."
            )
        with explaining_mistakes():
            sweeper = Plugins.instance().instantiate_sweeper(
                hydra_context=self.context, task_function=lambda config: None, config=self.config
            )
        sweeper.launcher = cast(Any, self)
        with self._under_way():
            sweeper.sweep(swept)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        with explaining_mistakes():
            jobs = self._plan(job_overrides, range(initial_job_idx, initial_job_idx + len(job_overrides)))
        self._run(jobs)
        return [
            job_return(_Scored(job.outcome) if isinstance(job.outcome, dict) else job.outcome, overrides)
            for overrides, job in zip(job_overrides, jobs, strict=True)
        ]

    def _plan(self, points: Sequence[Sequence[str]], numbers: Sequence[int]) -> list[SweepJob]:
        jobs = [self._job(point, number) for point, number in zip(points, numbers, strict=True)]
        folders = [self.folder, *(job.folder for job in self.jobs + jobs)]
        if len(set(folders)) < len(folders):
            raise UserError("hydra.sweep.subdir must give each job its own folder, as ${hydra.job.num} does.")
        for job in jobs:
            if not self.resume and RunFolder(job.folder).holds_work():
                raise self._taken()
            job.outcome = job.outcome or job.stored_result()
        check_data_is_unchanged(jobs)
        return jobs

    def _job(self, point: Sequence[str], number: int) -> SweepJob:
        config = with_test_steps(self.context.config_loader.load_sweep_config(self.config, list(point)))
        hydra = config.hydra
        hydra.mode, hydra.job.num, hydra.job.id = RunMode.MULTIRUN, number, number
        hydra.sweep.dir = as_literal(self.folder)
        hydra.runtime.output_dir = "${hydra.sweep.dir}/${hydra.sweep.subdir}"
        with read_write(hydra):  # Undoes the flag that Hydra sets.
            HydraConfig.instance().set_config(config)  # For interpolations such as ${hydra:job.num}.
        subdir = str(hydra.sweep.subdir)
        job = SweepJob(number, settings_of(point), config, self.folder / subdir)
        try:
            job.checked = check_config(
                OmegaConf.masked_copy(config, [str(k) for k in config if k != "hydra"])
            )
            if not is_slurm(config):
                choose_device(job.checked.device)
        except UserError as mistake:
            # An environment variable may be set on the job's node alone.
            if not (is_slurm(config) and isinstance(mistake.__cause__, InterpolationResolutionError)):
                job.outcome = JobFailed(str(mistake))
        hydra.sweep.subdir = as_literal(subdir)
        HydraConfig.instance().cfg = None  # A launcher would send it along with every job.
        return job

    def _run(self, jobs: list[SweepJob]) -> None:
        self.jobs += jobs
        with explaining_mistakes():
            write_job_list(self.folder, self.jobs)
        for job in jobs:
            if isinstance(job.outcome, JobFailed):
                job.outcome.report(job.number)
        if kept := sum(isinstance(job.outcome, dict) for job in jobs):
            print(f"{kept} of {len(jobs)} jobs have finished already.", flush=True)
        if waiting := [job for job in jobs if job.outcome is None]:
            run_jobs(waiting, self.config, self.context.callbacks)

    def _refuse_to_overwrite(self) -> None:
        if RunFolder(self.folder).holds_run():
            raise UserError(f"{self.folder} holds a single run. Choose another hydra.sweep.dir.")
        if not self.resume and (self.folder / "multirun.yaml").exists():
            # A sweep whose jobs all failed at the start leaves its folder free. Slurm's may still be queued.
            folders = (RunFolder(file.parent) for file in self.folder.rglob("config.yaml"))
            if is_slurm(self.config) or any(folder.holds_work() for folder in folders):
                raise self._taken()

    @contextmanager
    def _under_way(self) -> Iterator[None]:
        """Goes around the jobs. It claims the folder before them, and sums them up afterwards."""
        config, callbacks, name = self.config, self.context.callbacks, self.config.hydra.job.config_name
        with RunFolder(self.folder).locked():
            with explaining_mistakes():
                self._refuse_to_overwrite()  # Under the lock, so that no other sweep can come between.
                if not (record := self.folder / "multirun.yaml").exists() or not self.resume:
                    replace_text(record, OmegaConf.to_yaml(config))
            callbacks.on_multirun_start(config=config, config_name=name)
            try:
                yield
            except KeyboardInterrupt:
                place = shlex.quote(f"hydra.sweep.dir={self.folder}")
                queued = "Jobs that Slurm has taken go on, unless you scancel them. " * is_slurm(config)
                advice = f"To go on with the whole sweep, repeat its command with: resume=auto {place}"
                print(f"\n{queued}{advice}", file=sys.stderr, flush=True)
                raise
            callbacks.on_multirun_end(config=config, config_name=name)
            with explaining_mistakes():
                summarise(self.folder, list(map(_test_of, self.jobs)))
            print(f"  Curves and HParams: tensorboard --logdir {shlex.quote(str(self.folder))}", flush=True)

    def _taken(self) -> UserError:
        return UserError(
            f"{self.folder} already holds a sweep, and a new one would overwrite it. "
            "Add resume=auto to go on with it, or choose another hydra.sweep.dir."
        )
