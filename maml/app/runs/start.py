"""Start a run, or go on with one."""

import gc
import os
from collections.abc import Mapping
from contextlib import ExitStack, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf

from maml.app.config.device import choose_device
from maml.app.config.schema.run import RunConfig
from maml.app.config.sizes import naming_sizes
from maml.app.config.validate import check_config
from maml.app.runs.continuation import check_continues, keep_headline, recorded_config
from maml.app.runs.data_check import data_of_run
from maml.app.runs.stored import StoredRun, code_in
from maml.data.sampling.inventory import Inventory
from maml.errors import UserError
from maml.policy.policy import adopt_plan
from maml.training.distributed.processes import Processes, joined
from maml.training.job import Job
from maml.training.loop import run_job
from maml.training.precision import check_precision, deterministic_algorithms, rounding_as
from maml.training.progress import policy_warnings_as_lines
from maml.training.storage.callbacks import Callbacks
from maml.training.storage.checkpoint import Recovered, check_storable, recover
from maml.training.storage.record import Origin, Result
from maml.training.storage.run_folder import RunFolder, replace_text

# A change of one of these keys asks a finished run for another result.
_OF_THE_RESULT = ("trainer.steps", "trainer.test_tasks", "trainer.test_samples", "model.id", "metrics")


def train(
    config: DictConfig | Mapping[str, Any],
    folder: str | Path,
    *,
    resume: bool = False,
    choices: Mapping[str, str] | None = None,
) -> Result:
    """Train and test a meta-learner or a GAN, as the command `maml train` does.

    The run prints its progress, and writes checkpoints, TensorBoard's data and its result to `folder`. It
    leaves PyTorch's generators and flags as it found them.

    On the main thread, Ctrl-C or a signal such as SIGTERM makes the run finish its step and save. It then
    calls your program's own handler for that signal, or raises `KeyboardInterrupt` if there is none.

    Args:
        config: The result of `maml.compose_config`, or a nested mapping with the same keys.
        folder: The run's folder, which is created if it does not exist.
        resume: Whether to go on with a run that `folder` already holds, like the command's `resume=auto`.
            A finished run then returns its stored result. Without `resume`, such a folder is refused.
        choices: The choice in each config group, such as `{"model": "conv4_small"}`. They are only
            recorded, so that a command which resumes the run may repeat them.

    Returns:
        A flat dict with the contents of the run's `result.json`, such as `"test/loss"` and
        `"validation/score"`. A figure that is not finite is `None`.

    Raises:
        UserError: If the config, the data or the folder cannot be used, or if training diverges. When
            memory runs out, PyTorch's own error is raised, with a note on the keys that set the size.

    Example:
        >>> import os, maml
        >>> short = ["trainer.steps=2", "trainer.validation_tasks=4", "trainer.test_tasks=8"]
        >>> result = maml.train(maml.compose_config(["task=sinusoid", *short]), "run")
        maml on sinusoid ...
        >>> result["step"], result["tasks"]
        (2, 8)
        >>> sorted(os.listdir("run/checkpoints"))
        ['best.pt', 'last.pt']
    """
    checked = check_config(config)
    device = choose_device(checked.device)
    check_precision(checked.precision, device)
    with ExitStack() as stack, naming_sizes(checked):
        processes = stack.enter_context(joined(device, checked.trainer.process_timeout))
        if not processes.first:
            nowhere = stack.enter_context(open(os.devnull, "w", encoding="utf-8", errors="replace"))
            stack.enter_context(redirect_stdout(nowhere))
        stack.enter_context(policy_warnings_as_lines())
        stack.enter_context(deterministic_algorithms(checked.deterministic))
        stack.enter_context(rounding_as(checked.precision, device))

        run = RunFolder(processes.from_first(lambda: Path(folder).expanduser()))
        found, result = processes.from_first(lambda: _look_into(run, checked, resume, stack))
        if result is not None:
            print(f"{run.path} has finished its {result['step']} steps. A higher trainer.steps lengthens it.")
            return result
        saved = found.state if found else None
        if saved:
            keep_headline(checked, saved)
        resolved = asdict(checked)
        # Built before anything is written, so that a mistake leaves the folder as it was.
        job, inventory = _build(checked, device, processes, run, saved)
        listed = asdict(inventory) if inventory else None
        origin = Origin(resolved, dict(choices or {}), needs_trust=bool(code_in(resolved)), inventory=listed)
        check_storable({"config": resolved, **job.state_dict()})
        callbacks = checked.build_callbacks() if processes.first else Callbacks()
        processes.from_first(lambda: _take_over(run, resolved, found, stack))
        return run_job(job, checked.trainer, run, origin, saved, callbacks)


def _look_into(
    run: RunFolder, config: RunConfig, resume: bool, stack: ExitStack
) -> tuple[Recovered | None, Result | None]:
    """What there is to go on from, and its result if nothing is left to do."""
    if not (resume and run.holds_run()):
        run.check_unused()
        if os.path.exists(run.path / "multirun.yaml"):  # The sweep could never go on.
            raise UserError(f"{run.path} holds a sweep. Add -m to go on with it, or choose another folder.")
        return None, None
    stack.enter_context(run.locked())
    found = recover(run)
    if not run.holds_work():
        return found, None
    changed = check_continues(config, recorded_config(run, found.state), run)
    if found.state is not None and config.trainer.steps < found.state["step"]:
        raise UserError(
            f"trainer.steps is {config.trainer.steps}, and the run in {run.path} has already taken "
            f"{found.state['step']}. Give at least that."
        )
    asks_for_more = any(key.startswith(_OF_THE_RESULT) for key in changed)
    result = None if asks_for_more or found.damaged else run.finished_result(config.trainer.steps)
    if result is not None and not _has_other_data(run, config, moved="data.root" in changed):
        return found, result
    if found.state is None and run.result.exists():
        raise UserError(
            f"{run.path} has finished and its checkpoints are gone, so it cannot go on or be tested again. "
            "Its result stays as it is. To train anew, choose another folder."
        )
    return found, None


def _has_other_data(run: RunFolder, config: RunConfig, *, moved: bool) -> bool:
    """For a finished run, whose figures must not be passed off as those of other data."""
    if (earlier := Inventory.read(run.read_inventory())) is None:
        if moved:
            print("This run does not record its data. Its result is that of the data it was trained on.")
        return False
    try:
        data = config.load_data()
    except UserError:
        if moved:
            raise
        return False  # The result still holds when the data has been tidied away.
    _, now = data_of_run(config, data, earlier, run.path)
    return now is not None and now.fingerprint != earlier.fingerprint


def _build(
    config: RunConfig,
    device: torch.device,
    processes: Processes,
    run: RunFolder,
    saved: dict[str, Any] | None,
) -> tuple[Job, Inventory | None]:
    if saved:
        config.follow(saved)
    earlier = Inventory.read((saved or {}).get("inventory"))
    with ExitStack() as paused:
        # The first optimiser imports PyTorch's compiler, whose many objects set off full collections.
        if gc.isenabled():
            paused.callback(gc.enable)
            gc.disable()
        data, inventory = data_of_run(config, config.load_data(), earlier, run.path)
        job = config.build(device, processes, data)
    if saved:
        _restore(job, config, saved, run)
    return job, inventory


def _restore(job: Job, config: RunConfig, saved: dict[str, Any], run: RunFolder) -> None:
    fresh = job.state_dict()
    if missing := sorted(fresh.keys() - saved.keys() - {"head"}):
        raise UserError(
            f"The checkpoint in {run.path} has no {' or '.join(missing)}, so it cannot be resumed. "
            f"To start a new run from its weights, use model.state_dict={run.path}."
        )
    stored = StoredRun(run, config, saved, {})
    stored.check_data_fits(fresh["data"])
    with stored.naming_misfits():
        job.load_state_dict(saved)
    if "kernel_plan" in saved and job.policy.route == "auto":
        adopt_plan(job.policy, saved["kernel_plan"], "of the checkpoint")
    old, new = saved["config"]["trainer"]["steps"], config.trainer.steps
    if old != new and config.optimizer.schedule != "constant":
        print(
            f"The {config.optimizer.schedule} schedule now spans {new} steps, not {old}, so the rate jumps."
        )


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
