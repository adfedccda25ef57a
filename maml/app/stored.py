"""Open a run that was stored, perhaps by someone else. Nothing in it is executed unless it is trusted."""

import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from maml.app.config import check_config
from maml.app.device import choose_device
from maml.app.overrides import apply_overrides
from maml.app.schema.meta import MetaConfig
from maml.app.schema.run import RunConfig
from maml.app.targets import targets_in
from maml.choices import check_choice
from maml.errors import UserError
from maml.training.checkpoint import load_checkpoint
from maml.training.job import Job
from maml.training.run_folder import RunFolder


@dataclass(frozen=True)
class StoredRun:
    folder: RunFolder
    #: With the overrides. The run's own is in ``state``.
    config: RunConfig
    #: The checkpoint.
    state: dict[str, Any]
    #: By key, a sentence on each stored value that this machine cannot use, and that was replaced.
    replaced: dict[str, str]

    def restore(self, device: torch.device) -> Job:
        """The job as the checkpoint left it. This loads the data."""
        job = self.config.build(device)
        with self.naming_misfits():
            job.load_state_dict(self.state)
        return job

    @contextmanager
    def naming_misfits(self) -> Iterator[None]:
        """Goes around loading the weights."""
        try:
            yield
        except RuntimeError as error:
            heading, *faults = str(error).splitlines()
            if "state_dict" not in heading or not faults:
                raise
            data = self.state.get("data", {})
            shape = f", {tuple(data['input_shape'])}" if "input_shape" in data else ""
            raise UserError(
                f"The weights in {self.folder.path} do not fit the model: {faults[0].strip()} "
                "Leave out overrides that change the model's shape, and use data of the run's own shape"
                f"{shape}."
            ) from error


def open_run(
    path: Path, overrides: Sequence[str] = (), *, checkpoint: str = "best", trust: bool = False
) -> StoredRun:
    """``path`` is a run's folder, or one of its checkpoints. ``overrides`` are ``KEY=VALUE`` arguments."""
    check_choice("checkpoint", checkpoint, ("best", "last"))
    file = path if path.is_file() else _find_checkpoint(path, checkpoint)
    state = _read(file)
    if not trust:
        _check_inert(state["config"], file)
    # Checked first, which gives an older run the keys that have been added since.
    stored = check_config(state["config"])
    unusable = _replace_unusable(stored)
    if isinstance(stored, MetaConfig):  # The checkpoint's weights replace those that the run started from.
        stored.model.state_dict = None
    config = _overridden(stored, overrides, state) if overrides else stored
    given = {argument.lstrip("+").partition("=")[0] for argument in overrides}
    replaced = {key: sentence for key, sentence in unusable.items() if key not in given}
    folder = file.parent.parent if file.parent.name == "checkpoints" else file.parent
    return StoredRun(RunFolder(folder), config, state, replaced)


def _overridden(stored: RunConfig, overrides: Sequence[str], state: dict[str, Any]) -> RunConfig:
    """Refuses an override that the checkpoint's values would undo."""
    image_format = state.get("data", {}).get("image_format") or {}
    config = check_config(apply_overrides(asdict(stored), overrides, image_format))
    if isinstance(config, MetaConfig) and isinstance(stored, MetaConfig):
        if config.model.state_dict is not None:
            raise UserError(
                "model.state_dict starts a new run. For other weights, give their checkpoint as run=."
            )
        has_rates = any(name.startswith("rates.") for name in state.get("algorithm", ()))
        if has_rates and config.algorithm.inner_lr != stored.algorithm.inner_lr:
            raise UserError(
                "This run learnt its inner rates, so algorithm.inner_lr would change nothing. Leave it out."
            )
    return config


def _read(file: Path) -> dict[str, Any]:
    problem = (
        f"{file} is not a checkpoint of a run, or it is damaged. Give the run's folder, or a whole copy."
    )
    try:
        state = load_checkpoint(file)
    except UserError:
        raise
    except PermissionError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error
    except (pickle.PickleError, EOFError, OSError, RuntimeError, LookupError, TypeError, ValueError) as error:
        raise UserError(problem) from error
    if not isinstance(state.get("config"), dict):
        raise UserError(problem)
    return state


def _replace_unusable(config: RunConfig) -> dict[str, str]:
    """Give their defaults to the keys that name what only the run's own machine had."""
    replaced = {}
    try:
        choose_device(config.device)
    except UserError:
        replaced["device"] = f"The run's device, {config.device}, is not here. Using device=auto."
        config.device = "auto"
    if (plan := config.policy.plan) is not None:
        file = os.path.expanduser(plan)
        if not (os.path.isfile(file) and os.access(file, os.R_OK)):
            replaced["policy.plan"] = f"The run's kernel plan, {plan}, is not here. Going on without it."
            config.policy.plan = None
    return replaced


def _find_checkpoint(path: Path, checkpoint: str) -> Path:
    folder = RunFolder(path)
    wanted, other = (folder.best, folder.last) if checkpoint == "best" else (folder.last, folder.best)
    if wanted.is_file():
        return wanted
    if other.is_file():
        raise UserError(f"{path} has no {wanted.name} yet. Use checkpoint={other.stem}.")
    if not path.is_dir():
        raise UserError(f"There is no run at {path}. Give the folder that training printed at its start.")
    inside = sorted(found.parents[1] for found in path.glob("*/checkpoints/*.pt"))
    advice = (
        f"Did you mean {inside[-1]}?" if inside else "Give the folder that training printed at its start."
    )
    raise UserError(f"{path} holds no checkpoint. {advice}")


def _check_inert(config: Any, file: Path) -> None:
    advice = "If you know where the run comes from, add trust=true."
    for key, spec in targets_in(config):
        raise UserError(f"Loading {file} would import and call {spec['_target_']!r}, for {key}. {advice}")
    for text in _texts(config):
        if "${" in text:
            raise UserError(f"Loading {file} would evaluate the interpolation {text!r}. {advice}")


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value
