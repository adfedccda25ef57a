"""Start a run, or go on with one."""

import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf

from maml.app.config.device import choose_device
from maml.app.config.schema.meta import MetaConfig
from maml.app.config.schema.run import RunConfig
from maml.app.config.validate import check_config
from maml.app.runs.continuation import check_continues, recorded_config, restore
from maml.app.runs.stored import code_in
from maml.errors import UserError
from maml.training.distributed.processes import Processes, joined
from maml.training.job import Job
from maml.training.loop import run_job
from maml.training.precision import check_precision, deterministic_algorithms, rounding_as
from maml.training.progress import policy_warnings_as_lines
from maml.training.storage.checkpoint import Recovered, check_storable, recover
from maml.training.storage.record import Origin, Result
from maml.training.storage.run_folder import RunFolder, replace_text


def train(
    config: DictConfig | Mapping[str, Any],
    folder: str | Path,
    *,
    resume: bool = False,
    choices: Mapping[str, str] | None = None,
) -> Result:
    """Run the job that ``config`` describes, write it to ``folder``, and return its result.

    With ``resume``, a run of this config that ``folder`` holds already goes on. ``choices`` are Hydra's.
    """
    checked = check_config(config)
    device = choose_device(checked.device)
    check_precision(checked.precision, device)
    resolved = asdict(checked)
    origin = Origin(resolved, dict(choices or {}), needs_trust=code_in(resolved) is not None)
    with ExitStack() as stack:
        processes = stack.enter_context(joined(device, checked.trainer.process_timeout))
        if not processes.first:
            nowhere = stack.enter_context(open(os.devnull, "w", encoding="utf-8", errors="replace"))
            stack.enter_context(redirect_stdout(nowhere))
        stack.enter_context(policy_warnings_as_lines())
        stack.enter_context(deterministic_algorithms(checked.deterministic))
        stack.enter_context(rounding_as(checked.precision, device))

        run = RunFolder(processes.from_first(lambda: Path(folder).expanduser()))
        found, result = processes.from_first(lambda: _look_into(run, resolved, resume, stack))
        if result is not None:
            print(f"{run.path} has finished its {result['step']} steps. A higher trainer.steps lengthens it.")
            return result
        saved = found.state if found else None
        # Built before anything is written, so that a mistake leaves the folder as it was.
        job = _build(checked, device, processes, run, saved)
        check_storable({"config": resolved, **job.state_dict()})
        processes.from_first(lambda: _take_over(run, resolved, found, stack))
        return run_job(
            job,
            checked.trainer,
            run,
            origin,
            seed=checked.seed,
            device=device,
            saved=saved,
            processes=processes,
            profile=checked.trainer.profile,
            curvature_every=checked.trainer.curvature_every,
        )


def _look_into(
    run: RunFolder, config: dict[str, Any], resume: bool, stack: ExitStack
) -> tuple[Recovered | None, Result | None]:
    """What there is to go on from, and its result if nothing is left to do."""
    if not (resume and run.holds_run()):
        run.check_unused()
        if os.path.exists(run.path / "multirun.yaml"):  # The sweep could never go on.
            raise UserError(f"{run.path} holds a sweep. Add -m to go on with it, or choose another folder.")
        return None, None
    stack.enter_context(run.locked())
    found = recover(run)
    changed = check_continues(config, recorded_config(run, found), found, run)
    if changed or found.damaged or found.file != run.last:
        return found, None
    return found, run.finished_result(config["trainer"]["steps"])


def _build(
    config: RunConfig,
    device: torch.device,
    processes: Processes,
    run: RunFolder,
    saved: dict[str, Any] | None,
) -> Job:
    if saved and isinstance(config, MetaConfig):  # The checkpoint's weights replace those of the start.
        config.model.state_dict = None
    with _collector_paused():
        job = config.build(device, processes)
    if saved:
        restore(job, config, saved, run)
    return job


def _take_over(run: RunFolder, config: dict[str, Any], found: Recovered | None, stack: ExitStack) -> None:
    text = OmegaConf.to_yaml(config)
    if found is None:
        stack.enter_context(run.locked())
        return run.claim(text)
    with run.writing():
        replace_text(run.config, text.rstrip("\n"))
        for file in found.damaged:
            kept = file.replace(file.with_name(f"{file.name}.damaged"))
            print(f"{file.name} is damaged, and is now {kept}")
    if found.file is None or found.state is None:
        print("The run has no checkpoint yet, so it starts again.")
    else:
        print(f"Resuming after step {found.state['step']}, from {found.file.name}")


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The first optimiser imports PyTorch's compiler, whose many objects set off full collections."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
