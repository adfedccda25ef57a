"""The arguments that ``maml predict`` and ``maml export`` share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from maml.app.config.arguments import key_of, read_arguments, rename_keys
from maml.app.config.overrides import split_overrides
from maml.app.prediction.trained_run import PredictSizes
from maml.app.runs.stored import StoredRun, open_run
from maml.errors import UserError
from maml.models.backbone import DEFAULT_BACKBONE

# These keys shape what the run has learnt. Here they can only mean how to adapt.
_SYNONYMS = {"algorithm.inner_steps": "steps", "algorithm.batch_norm": "batch_norm"}
_OF_A_RUN = ("steps", "rounds", "batch_norm", "checkpoint", "trust")


@dataclass(frozen=True, kw_only=True)
class AdaptOptions(PredictSizes):
    run: Path | None = None
    model: str | None = None
    support: Path
    batch_norm: str | None = None
    checkpoint: str = "best"
    device: str = "auto"
    trust: bool = False

    @property
    def backbone(self) -> str:
        return self.model or DEFAULT_BACKBONE


T = TypeVar("T", bound=AdaptOptions)


def read_options(kind: type[T], arguments: Sequence[str]) -> tuple[T, StoredRun | None]:
    """With the run that they name, if any."""
    has_run = "run" in map(key_of, arguments)
    renamed = rename_keys(arguments, _SYNONYMS | ({} if has_run else {"model.id": "model"}))
    own, overrides = split_overrides(kind, renamed)
    options = read_arguments(kind, own)
    if options.run is None:
        if unused := [key for key in map(key_of, own) if key in _OF_A_RUN] + list(map(key_of, overrides)):
            raise UserError(f"{unused[0]} needs run=RUN. A backbone alone is not trained, and has no config.")
        if options.model and (Path(options.model).expanduser() / "checkpoints").is_dir():
            raise UserError(f"{options.model} is a run. Write run={options.model}.")
        return options, None
    if options.model is not None:
        raise UserError("Give run or model, not both. If the run's backbone has moved, set model.id.")
    stored = open_run(options.run, overrides, checkpoint=options.checkpoint, trust=options.trust)
    if note := stored.replaced.get("policy.plan"):
        print(note)
    return options, stored
