"""One run from the command line, as a job of Hydra's, and the folder that a run or a sweep gets."""

import glob
import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobStatus, configure_log, run_job
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from maml.app.config.composing import explaining_mistakes
from maml.app.config.files import OWN_ALGORITHM
from maml.app.config.hydra_private import Callbacks, outcome_of
from maml.app.runs.start import train
from maml.errors import UserError
from maml.training.distributed.processes import is_first_process
from maml.training.storage.record import Result, check_finite


def launch(loader: ConfigLoader, config: DictConfig, *, resume: bool) -> None:
    """Run ``config``, which has its ``hydra`` section."""
    if (launcher := config.hydra.runtime.choices["hydra/launcher"]) != "basic":
        raise UserError(
            f"hydra/launcher={launcher} needs -m, even for one job. Without it, it would run here."
        )
    with explaining_mistakes():
        folder, resume = choose_folder(config, "run", config.hydra.overrides.task, resume=resume)
        config.hydra.mode, config.hydra.run.dir = RunMode.RUN, as_literal(folder)
        if not is_first_process():  # It is told the folder by the first, and must make none of its own.
            config.hydra.run.dir, config.hydra.output_subdir = ".", None
        configure_log(config.hydra.hydra_logging, config.hydra.verbose)
        callbacks = Callbacks(config)
        callbacks.on_run_start(config=config, config_name=config.hydra.job.config_name)
        # It catches what the job raises.
        returned = run_job(
            lambda job: train_as_job(job, resume=resume),
            config,
            "hydra.run.dir",
            None,
            HydraContext(loader, callbacks),
            configure_logging=is_first_process(),
        )
    callbacks.on_run_end(config=config, config_name=config.hydra.job.config_name, job_return=returned)
    if returned.status == JobStatus.FAILED:
        raise outcome_of(returned)


def train_as_job(config: DictConfig, *, resume: bool) -> Result:
    """Train in the folder of the job that Hydra is running."""
    runtime = HydraConfig.get().runtime
    folder = Path(runtime.output_dir)
    choices = {
        group: name
        for group, name in runtime.choices.items()
        if not group.startswith(("hydra/", OWN_ALGORITHM))
    }
    try:
        result = train(config, folder, resume=resume, choices=choices)
    except BaseException:
        with suppress(OSError):
            if folder != Path.cwd():
                folder.rmdir()  # Hydra made it before the config was checked. This removes no file.
        raise
    check_finite(result)
    return result


def choose_folder(
    config: DictConfig, kind: str, overrides: Sequence[str], *, resume: bool
) -> tuple[Path, bool]:
    """``hydra.KIND.dir``, and whether to go on with what it holds."""
    section = config.hydra[kind]
    folder = Path(os.path.abspath(os.path.expanduser(section.dir)))
    requeued = os.environ.get("SLURM_RESTART_COUNT", "0") not in ("", "0")
    if "${now:" in cast(dict[str, Any], OmegaConf.to_container(section))["dir"]:
        if job := os.environ.get("SLURM_JOB_ID"):
            # The time differs after a requeue, and one script may run several commands.
            mark = f"_slurm{job}-{zlib.crc32(repr(list(overrides)).encode()):08x}"
            earlier = sorted(folder.parent.glob(f"*{glob.escape(mark)}")) if requeued else []
            folder = earlier[-1] if earlier else folder.with_name(folder.name + mark)
        if resume:
            raise UserError(
                f"resume=auto needs a folder that is the same each time, so add hydra.{kind}.dir=DIR."
            )
    if requeued and folder.exists() and is_first_process():
        print(f"Slurm has requeued this job, so it goes on in {folder}", flush=True)
    return folder, resume or requeued


def as_literal(path: str | Path) -> str:
    """So that OmegaConf sees no interpolation in a path that is resolved already."""
    return str(path).replace("${", "\\${")
