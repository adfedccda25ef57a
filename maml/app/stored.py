"""Open a run that was stored, perhaps by someone else. Nothing in it is executed unless it is trusted."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maml.app.checks import check_choice
from maml.app.config import check_config
from maml.app.schema.run import RunConfig
from maml.app.targets import targets_in
from maml.errors import UserError
from maml.training.checkpoint import load_checkpoint
from maml.training.run_folder import RunFolder


@dataclass(frozen=True)
class StoredRun:
    folder: RunFolder
    config: RunConfig
    #: The checkpoint.
    state: dict[str, Any]


def open_run(path: Path, *, checkpoint: str = "best", trust: bool = False) -> StoredRun:
    """``path`` is a run's folder, or one of its checkpoints."""
    check_choice("checkpoint", checkpoint, ("best", "last"))
    file = path if path.is_file() else _find_checkpoint(path, checkpoint)
    state = load_checkpoint(file)
    if not trust:
        _check_inert(state["config"], file)
    folder = file.parent.parent if file.parent.name == "checkpoints" else file.parent
    return StoredRun(RunFolder(folder), check_config(state["config"]), state)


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
