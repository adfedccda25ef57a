"""The checkpoint format: one dict of CPU tensors and plain values."""

import copy
from pathlib import Path
from typing import Any

import torch

from maml.atomic import atomic_write
from maml.errors import UserError

FORMAT_VERSION = 1


def save_checkpoint(path: Path, state: dict[str, Any]) -> None:
    """Write ``state``. If that fails or is interrupted, the earlier file at ``path`` stays whole."""
    with atomic_write(path) as file:
        torch.save({"format_version": FORMAT_VERSION, **_on_cpu(state)}, file)


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Read a checkpoint without executing anything in it."""
    state: dict[str, Any] = torch.load(path, weights_only=True)
    if state["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} has checkpoint format {state['format_version']}, and this version of maml-trainer "
            f"reads up to {FORMAT_VERSION}. Upgrade maml-trainer."
        )
    return state


def _on_cpu(value: Any) -> Any:
    """So that a run from a GPU loads anywhere, without ``map_location``."""
    if isinstance(value, torch.Tensor):
        return value.cpu()
    if isinstance(value, dict):
        moved = copy.copy(value)  # Keeps the layer versions that a state dict has as an attribute.
        moved.update((key, _on_cpu(item)) for key, item in value.items())
        return moved
    if isinstance(value, list | tuple):
        return type(value)(_on_cpu(item) for item in value)
    return value
