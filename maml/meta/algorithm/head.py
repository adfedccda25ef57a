"""A model's last layer, and running it apart from the body before it."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from maml.errors import UserError
from maml.functional.objective import Loss, Objective, call, evaluate
from maml.functional.weights import Rebindable, layer_of
from maml.meta.algorithm.output_layer import announce, layer_by_structure, layer_by_trial, whole_head
from maml.randomness import RandomState, torch_streams
from maml.torch_private import version
from maml.trees import map_tensors
from maml.validation import nearest_name

# The `head` of a stored run that records no name. See `checked_head`.
DECLARED_LAST = "(declared last)"


def find_head(rebindable: Rebindable, loss_fn: Loss, batches: Iterable[Any]) -> str:
    """The name of the layer that produces the output for these support sets."""
    model = rebindable.model
    if (layer := layer_by_structure(model)) is not None:
        return whole_head(layer)
    head = whole_head(layer_by_trial(model, loss_fn, batches, "", partial(rebindable.run, {}, {}))[0])
    announce(model, head)
    return head


def checked_head(model: nn.Module, name: str) -> str:
    """Validate a head's name. `DECLARED_LAST` means the module called "head", or else the last layer."""
    modules = {path: module for path, module in model.named_modules() if list(module.parameters())}
    if name == DECLARED_LAST:
        owners = [path for path, module in modules.items() if list(module.parameters(False))]
        return "head" if "head" in modules else layer_of(owners[-1] if owners else "")
    if name not in modules:
        nearest = nearest_name(name, filter(None, modules))
        raise UserError(f"head is {name!r}, which is no layer with weights. Did you mean {nearest!r}?")
    return name


def declared_layer(model: nn.Module, head: str) -> str:
    """The last layer that the module `head` declares."""
    return f"{head}.{checked_head(model.get_submodule(head), DECLARED_LAST)}".strip(".")


def why_not_last(model: nn.Module, head: nn.Module, inputs: Any) -> str | None:
    """Why the body cannot run apart from `head`, or None if one call of `head` gives the model's output."""
    rebindable, own = Rebindable(model), list(head.parameters())
    weights = {
        name: p.detach().clone().requires_grad_(any(p is weight for weight in own))
        for name, p in rebindable.parameters.items()
    }
    inputs = map_tensors(lambda tensor: tensor.detach().clone(), inputs)
    with RandomState(torch_streams(own)), torch.enable_grad():
        output, calls = rebindable.trial(weights, inputs, partial(_watching, head, model, inputs))
    if len(calls) != 1:
        return f"the head is called {len(calls)} times"
    args, kwargs, result, writes = calls[0]
    if not isinstance(output, Tensor) or output is not result or version(output) != writes:
        return "the model's output is not the head's"
    if kwargs or not all(isinstance(arg, Tensor) for arg in args):
        return "the head takes other arguments than tensors"
    return "the body uses the head's weights" if any(arg.requires_grad for arg in args) else None


def features_of(head: nn.Module) -> Objective:
    """An objective whose outputs are the head's arguments."""

    def features(model: nn.Module, batch: Any) -> tuple[Tensor, Any]:
        _, calls = _watching(head, model, batch[0])
        if len(calls) != 1:
            raise UserError(f"The head is called {len(calls)} times, not once. Set head to the last layer.")
        return torch.zeros(()), calls[0][0]

    return Objective(features)


def loss_of_head(head: nn.Module, loss_fn: Loss) -> Objective:
    return Objective(lambda model, batch: evaluate(head, loss_fn, batch))


def _watching(head: nn.Module, model: nn.Module, inputs: Any) -> tuple[Any, list[tuple[Any, Any, Any, int]]]:
    """The model's output, and each call of `head`: its arguments and keywords, its result, and the count of
    writes to that result."""
    given: list[tuple[Any, Any]] = []
    calls: list[tuple[Any, Any, Any, int]] = []

    def before(module: nn.Module, args: Any, kwargs: Any) -> None:
        # Copies, as the head's first layer may work in place.
        given.append((map_tensors(Tensor.clone, args), kwargs))

    def after(module: nn.Module, args: Any, result: Any) -> None:
        calls.append((*given.pop(), result, version(result) if isinstance(result, Tensor) else 0))

    with (
        head.register_forward_pre_hook(before, prepend=True, with_kwargs=True),
        head.register_forward_hook(after),
    ):
        return call(model, inputs), calls
