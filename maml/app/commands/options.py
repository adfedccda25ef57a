"""The arguments of the commands that open a stored run."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

import torch

from maml.app.config.arguments import key_of, read_arguments
from maml.app.config.device import choose_device
from maml.app.config.schema.run import RunConfig
from maml.app.prediction.backtracking import AdaptSettings
from maml.app.runs.stored import StoredRun, open_run
from maml.errors import UserError
from maml.models.backbone import DEFAULT_BACKBONE

_OF_A_RUN = ("steps", "rounds", "batch_norm", "checkpoint", "trust")


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    run: Path
    output: Path | None = None
    checkpoint: str = "best"
    device: str = "auto"
    trust: bool = False

    def open(self, overrides: Sequence[str] = ()) -> StoredRun:
        return open_run(self.run, overrides, checkpoint=self.checkpoint, trust=self.trust)


@dataclass(frozen=True, kw_only=True)
class AdaptOptions(RunOptions, AdaptSettings):
    """Those of ``maml predict`` and ``maml export``, which take a backbone in place of a run too."""

    run: Path | None = None  # type: ignore[assignment]
    model: str | None = None
    support: Path

    @property
    def backbone(self) -> str:
        return self.model or DEFAULT_BACKBONE

    @property
    def settings(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(AdaptSettings)}

    def open_if_named(self, arguments: Sequence[str], overrides: Sequence[str]) -> StoredRun | None:
        if self.run is None:
            for key in (key_of(word) for word in arguments if word in overrides or key_of(word) in _OF_A_RUN):
                raise UserError(f"{key} needs run=RUN. A backbone alone is not trained, and has no config.")
            if self.model and (Path(self.model).expanduser() / "checkpoints").is_dir():
                raise UserError(f"{self.model} is a run. Write run={self.model}.")
            return None
        if self.model is not None:
            raise UserError("Give run or model, not both. If the run's backbone has moved, set model.id.")
        if "algorithm.batch_norm" in map(key_of, overrides):
            raise UserError("algorithm.batch_norm is the mode of the run's training. Set batch_norm.")
        stored = self.open(overrides)
        stored.say_what_was_replaced(["policy.plan"])
        return stored


T = TypeVar("T", bound=RunOptions)


def read_options(kind: type[T], arguments: Sequence[str]) -> tuple[T, list[str], torch.device]:
    """The command's options, the other arguments, which override the run's config, and the device."""
    names = {field.name for field in fields(kind)}
    # Where a command has the option tasks, this word is likelier to be a slip.
    config_keys = {field.name for field in fields(RunConfig)} - {"task"}

    def is_own(word: str) -> bool:
        key, equals, _ = word.lstrip("+").partition("=")
        misspelt = "." not in key and key not in config_keys and get_close_matches(key, names, cutoff=0.75)
        return bool(key in names or not equals or misspelt)

    options = read_arguments(kind, [word for word in arguments if is_own(word)])
    return options, [word for word in arguments if not is_own(word)], choose_device(options.device)
