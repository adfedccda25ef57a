"""The checkpoint format, one dict of CPU tensors and plain values, and finding the newest whole one.

A checkpoint has these keys:

- format_version: 1. Later releases read every earlier format.
- model: a state dict. A GAN's keys start with "generator." (the averaged one) and "critic.".
- backbone: the id, revision and sha256 of a pretrained backbone.
- head: the name of the model's head, if the algorithm needs one.
- algorithm, learner, optimizer: learnt rates, curvature and norms; a subclass's state; the outer optimiser.
- unaveraged_generator, generator_optimizer, critic_optimizer: the rest of a GAN.
- step, validated_step, best_step, best_score, skipped_steps, skipped_in_a_row, seconds_in_steps: progress.
- config, choices, working_folder: every key, each group's choice, and where relative paths start.
- data: shapes and preprocessing, so that predicting and sampling need no data.
- inventory: the data's fingerprint, its splits, and the classes that were trained_earlier. A run that has
  none gains one when it is resumed.
- kernel_plan: the kernels that were chosen by timing.
"""

import copy
import io
import os
import pickle
import shutil
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from maml.atomic import atomic_write
from maml.errors import UserError
from maml.training.storage.run_folder import RunFolder

FORMAT_VERSION = 1
_OF_THE_BEST = ("best_step", "best_score", "validated_step")


class DamagedCheckpoint(UserError):
    """The file is cut short, changed, or no checkpoint at all."""


def save_checkpoint(path: Path, state: dict[str, Any], *, keep_as: Path | None = None) -> None:
    """Write ``state``. If that fails or is interrupted, the earlier file at ``path`` stays whole.

    Once it has worked, the earlier file is at ``keep_as``.
    """
    check_storable(state)
    # Through memory: writing to a full disk itself, PyTorch hides the cause behind a RuntimeError.
    content, had_checksums = io.BytesIO(), torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        torch.save({"format_version": FORMAT_VERSION, **_on_cpu(state)}, content)
    finally:
        torch.serialization.set_crc32_options(had_checksums)
    with _keeping(path, keep_as), atomic_write(path) as file:
        file.write(content.getbuffer())


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Read a checkpoint without executing anything in it."""
    damaged = DamagedCheckpoint(f"{path} is not a checkpoint of a run, or it is damaged.")
    try:
        content = io.BytesIO(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        # torch.load looks at no checksum, and would return changed weights.
        changed = zipfile.ZipFile(content).testzip()
        content.seek(0)
        state = None if changed else torch.load(content, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # Bad bytes make the unpickler raise nearly anything.
        raise damaged from error
    if not isinstance(state, dict) or not isinstance(state.get("format_version"), int):
        raise damaged
    if state["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} has checkpoint format {state['format_version']}, and this version of maml-trainer "
            f"reads up to {FORMAT_VERSION}. Upgrade maml-trainer."
        )
    if not isinstance(state.get("config"), dict) or not isinstance(state.get("step"), int):
        raise damaged
    return state


def check_storable(value: Any, name: str = "") -> None:
    """Refuse what PyTorch would write and never read back, which would lose the run."""
    if type(value) in (dict, OrderedDict, list, tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            for part in (key, item):
                check_storable(part, f"{name}.{key}".lstrip("."))
    elif type(value) not in (torch.Tensor, str, int, float, bool, type(None)):
        content = io.BytesIO()
        try:
            torch.save(value, content)
            torch.load(io.BytesIO(content.getvalue()), map_location="cpu", weights_only=True)
        except (pickle.PickleError, TypeError, AttributeError) as error:
            raise UserError(
                f"A checkpoint cannot hold {name}, of type {type(value).__name__}: it is read with "
                "weights_only=True. Make it a tensor, a number, a str, or a list or dict of those."
            ) from error


def non_finite_entries(value: Any, name: str = "") -> set[str]:
    """The dotted names of the tensors in a state that hold a NaN or an infinity."""
    if isinstance(value, torch.Tensor):
        values = value.to_dense()
        can_overflow = values.is_floating_point() or values.is_complex()
        return {name} if can_overflow and not values.isfinite().all() else set()
    if not isinstance(value, dict | list | tuple):
        return set()
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {found for key, item in items for found in non_finite_entries(item, f"{name}.{key}".lstrip("."))}


@contextmanager
def _keeping(path: Path, keep_as: Path | None) -> Iterator[None]:
    """A second name, not a move, so that ``path`` exists at every moment."""
    if keep_as is None or not path.exists():
        yield
        return
    spare = keep_as.with_name(f".{keep_as.name}.part")
    try:
        spare.unlink(missing_ok=True)
        try:
            os.link(path, spare)
        except OSError:  # Some file systems have no hard links.
            shutil.copyfile(path, spare)
        yield
        spare.replace(keep_as)
    finally:
        spare.unlink(missing_ok=True)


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


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A nested config or state by dotted keys, as the command line spells them."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat
