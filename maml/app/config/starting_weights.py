"""``model.state_dict``: the weights that training starts from."""

import pickle
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maml.data.sampling.episodes import TaskSet, trial_batch
from maml.errors import UserError
from maml.meta.algorithm.output_layer import is_inside, layer_by_trial
from maml.models.pretrained import Pretrained
from maml.training.jobs.learner_state import check_backbone
from maml.training.storage.checkpoint import load_checkpoint
from maml.training.storage.run_folder import RunFolder
from maml.trees import upload

# What DataParallel and torch.compile put before every name.
_WRAPPERS = ("module.", "_orig_mod.")


def load_starting_weights(
    model: nn.Module, path: Path, outputs: int, tasks: TaskSet | None = None
) -> dict[str, Any] | None:
    """Load every tensor, or say which do not fit. Only the head may be absent or of another size.

    A call on one of the ``tasks`` finds the head.
    If the weights are a run's, this gives what its checkpoint says of its data.
    """
    own, (saved, data) = model.state_dict(), _read(path, model)
    while not saved.keys() & own.keys() and all(name.startswith(_WRAPPERS) for name in saved):
        saved = {name.partition(".")[2]: value for name, value in saved.items()}
    kind = "these networks" if type(model) is nn.ModuleDict else type(model).__name__
    if isinstance(model, Pretrained):  # Such a run holds only its changes to the backbone.
        saved = model.backbone.state_dict(prefix="backbone.") | saved
    head = _head_names(model, outputs, tasks)
    resized = [
        f"{name} is {tuple(saved[name].shape)} there and {tuple(own[name].shape)} here"
        for name in head
        if isinstance(saved.get(name), Tensor) and saved[name].shape != own[name].shape
    ]
    skipped = head if resized or not saved.keys() & set(head) else []
    try:
        model.load_state_dict(saved | {name: own[name] for name in skipped})
    except RuntimeError as error:
        faults = "".join(f"  {textwrap.shorten(line, 300)}\n" for line in str(error).splitlines()[1:5])
        raise UserError(
            f"model.state_dict={path} does not fit {kind}.\n{faults}"
            "Choose the model and the arguments that the file was saved with."
        ) from error
    note = f", but for the head, which starts afresh: {resized[0] if resized else 'the file has none'}"
    print(f"Starting from the weights in {path}{note if skipped else ''}.", flush=True)
    return data


def _read(path: Path, model: nn.Module) -> tuple[dict[str, Any], dict[str, Any] | None]:
    file = RunFolder(path).best if path.is_dir() else path
    advice = "Give a run, or a file written by torch.save(model.state_dict(), FILE)."
    try:
        content = torch.load(file, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError, NotADirectoryError) as error:
        raise UserError(f"model.state_dict: cannot read {file}: {error.strerror}. {advice}") from error
    except (pickle.PickleError, EOFError, OSError, RuntimeError, LookupError, TypeError, ValueError) as error:
        raise UserError(
            f"model.state_dict: {file} is damaged, or holds more than tensors and plain values, as a "
            f"whole pickled model does. {advice}"
        ) from error
    if isinstance(content, dict):
        data = None
        if {"format_version", "step", "config"} <= content.keys():
            content = load_checkpoint(file)  # A run's own, so its checksums and its format are checked.
            check_backbone(model, content)
            data = content.get("data")
        for state in (*(content.get(key) for key in ("model", "state_dict", "model_state_dict")), content):
            if isinstance(state, dict) and any(isinstance(value, Tensor) for value in state.values()):
                return {str(name): value for name, value in state.items()}, data
    raise UserError(f"model.state_dict: {file} holds no state dict. {advice}")


def _head_names(model: nn.Module, outputs: int, tasks: TaskSet | None) -> list[str]:
    """The parameters of the layer whose weight has a row for each output. A call decides between several."""
    names = dict(model.named_parameters())
    sized = [name for name, weight in names.items() if weight.ndim > 1 and len(weight) == outputs]
    if len(sized) > 1 and tasks is not None:
        batch = upload(trial_batch(tasks), names[sized[0]].device)
        with suppress(UserError):  # Of several heads, the last may start afresh.
            layer, _ = layer_by_trial(model, F.mse_loss, [batch])
            sized = [name for name in sized if is_inside(name, layer)] or sized
    return [name for name in names if sized and name.rpartition(".")[0] == sized[-1].rpartition(".")[0]]
