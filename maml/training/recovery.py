"""Find the point from which an interrupted run goes on."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from maml.errors import UserError
from maml.training.checkpoint import DamagedCheckpoint, load_checkpoint
from maml.training.run_folder import RunFolder


@dataclass(frozen=True)
class Recovered:
    #: None if the run ended before its first checkpoint.
    file: Path | None = None
    state: dict[str, Any] | None = None
    damaged: list[Path] = field(default_factory=list)


def recover(folder: RunFolder) -> Recovered:
    """The newest whole checkpoint. Changes nothing.

    That may be ``best.pt``: going on from an older one would leave it holding weights from the future.
    """
    states, damaged = {}, []
    for file in folder.checkpoints:
        try:
            states[file] = load_checkpoint(file)
        except DamagedCheckpoint:
            damaged.append(file)
    if not states:
        if damaged:
            names = ", ".join(file.name for file in damaged)
            raise UserError(
                f"Every checkpoint of {folder.path} is damaged ({names}). Restore one from a copy."
            )
        return Recovered()
    newest = max(states, key=lambda file: states[file]["step"])
    state = states[newest]
    if folder.best not in states:  # The next validation picks another.
        state = {key: value for key, value in state.items() if key not in _OF_THE_BEST}
    return Recovered(newest, state, damaged)


_OF_THE_BEST = ("best_step", "best_score", "validated_step")
