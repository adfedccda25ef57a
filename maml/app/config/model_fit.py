"""Try a model on a few real examples, so that one that does not fit the data stops before training."""

import traceback
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from maml.data.sampling.episodes import TaskSet, trial_batch
from maml.errors import UserError
from maml.functional.objective import call, logits_of
from maml.functional.python_state import without_trace
from maml.functional.weights import Rebindable
from maml.gan.pair import in_eval_mode
from maml.kernels.refusals import is_out_of_memory
from maml.trees import map_tensors, upload

_TORCH, _PACKAGE = Path(torch.__file__).parent, Path(__file__).parents[2]

# How much is known to be asked of a model. A user's loss may take any outputs, and an Objective or a user's
# algorithm may call the model in any way.
Fit = Literal["outputs", "inputs", "nothing"]


def check_fit(model: nn.Module, tasks: TaskSet, device: torch.device, fit: Fit = "outputs") -> None:
    """This also gives lazy layers their shapes. Nothing else in the model changes."""
    if fit == "nothing" and not has_lazy_layers(model):
        return
    batch = upload(trial_batch(tasks), device)
    if not (isinstance(batch, tuple | list) and len(batch) == 2):
        raise UserError(
            f"A set of {tasks.label} is not a pair (inputs, targets), so its loss must be a maml.Objective, "
            "and the model can have no lazy layer."
        )
    # Batch norm refuses one example, and training will say so better.
    inputs, targets = map_tensors(lambda t: torch.cat([t, t]) if t.shape[:1] == (1,) else t, batch)
    name = type(model).__name__
    try:
        output = logits_of(_try(model, inputs))
    except UserError:
        raise
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
        if is_out_of_memory(error):
            raise
        advice = "Change the model's arguments"
        if getattr(inputs, "ndim", 0) == 4:
            advice += ", or the images' size or channels where the data has data.size and data.channels"
        shapes = map_tensors(lambda tensor: f"a {tensor.dtype} batch of shape {tuple(tensor.shape)}", inputs)
        given = f"the inputs of {tasks.label}, {shapes}"
        frames = traceback.extract_tb(error.__traceback__)
        # Unless one of PyTorch's layers refused its input, the fault is the model's and needs its traceback.
        if _TORCH not in Path(frames[-1].filename).parents:
            error.add_note(f"{name} was being tried on {given}.")
            raise
        own = [frame for frame in frames if not {_TORCH, _PACKAGE} & {*Path(frame.filename).parents}]
        place = f"at {(own or frames)[-1].filename}, line {(own or frames)[-1].lineno}"
        raise UserError(
            f"{name} cannot take {given}:\n  {type(error).__name__}: {error}\n  {place}\n{advice}."
        ) from error

    if fit != "outputs":
        return
    wanted = (len(targets), tasks.outputs) if tasks.classification else tuple(targets.shape)
    if not isinstance(output, Tensor):
        raise UserError(
            f"{name} returns a {type(output).__name__}, and the loss needs one tensor of shape {wanted}. "
            "Wrap the model in a module that returns that tensor, or has it under the key 'logits'."
        )
    if output.shape != wanted:
        key = "data.ways" if int(targets.max()) + 1 == tasks.outputs else "data.train_ways"
        reason = f"{key} is {tasks.outputs}" if tasks.classification else "that is the targets' shape"
        raise UserError(
            f"{name} gives an output of shape {tuple(output.shape)} for {len(targets)} examples, and it must "
            f"be {wanted}, as {reason}. Set the argument that sizes its last layer, as in "
            f"+model.num_classes={tasks.outputs}."
        )


def has_lazy_layers(model: nn.Module) -> bool:
    return any(isinstance(module, nn.modules.lazy.LazyModuleMixin) for module in model.modules())


@torch.no_grad()
def _try(model: nn.Module, inputs: Any) -> object:
    shape_lazy_layers(model, inputs)
    rebindable = Rebindable(model)
    return rebindable.run(
        {}, rebindable.copy_buffers(), lambda: without_trace(inputs, lambda: call(model, inputs))
    )


@torch.no_grad()
def shape_lazy_layers(model: nn.Module, inputs: Any) -> None:
    if has_lazy_layers(model):
        with in_eval_mode(model):
            call(model, inputs)
