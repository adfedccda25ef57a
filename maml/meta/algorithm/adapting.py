"""Which parameters the inner loop moves, and the values that they start from in each task."""

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from maml.errors import UserError
from maml.functional.objective import Objective
from maml.functional.weights import Tensors
from maml.validation import nearest_name, suggest

PARTS = ("all", "head", "body")
Adapt = str | Sequence[str]
# From the model and a task's support set to some of that task's starting weights, by name.
Start = Callable[[Any, Any], Tensors]


def check_adapt(key: str, adapt: Any) -> None:
    """Validate `adapt`. A lone word that is no pattern is taken for a misspelling of one of `PARTS`."""
    if isinstance(adapt, str):
        if adapt not in PARTS and not set(adapt) & set("*?[."):
            raise UserError(
                f"{key} cannot be {adapt!r}. {suggest(adapt, PARTS)} For parameters by name, give a list."
            )
    elif not (isinstance(adapt, Sequence) and adapt and all(isinstance(item, str) for item in adapt)):
        raise UserError(f"{key} must be all, head, body or a list of name patterns as text, not {adapt!r}.")


def choose_adapting(model: nn.Module, adapt: Adapt, head: Callable[[], str]) -> Tensors:
    """The trainable parameters that `adapt` picks, by name. `head` gives the head's name, if that matters."""
    trainable: Tensors = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if adapt == "all" or not trainable:
        return trainable
    check_adapt("adapt", adapt)
    if adapt in PARTS:
        in_head = set(map(id, model.get_submodule(head()).parameters()))
        return {name: p for name, p in trainable.items() if (id(p) in in_head) == (adapt == "head")}
    picked = set().union(
        *(_matching(model, pattern) for pattern in ([adapt] if isinstance(adapt, str) else adapt))
    )
    return {name: p for name, p in trainable.items() if id(p) in picked}


def _matching(model: nn.Module, pattern: str) -> set[int]:
    """The ids of the parameters that match `pattern`, by any of their names or by their layer's."""
    named = dict(model.named_parameters(remove_duplicate=False))
    found = [
        p for name, p in named.items() if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
    ]
    if not found:
        nearest = nearest_name(pattern, named)
        raise UserError(f"adapt has {pattern!r}, which matches no parameter. The nearest is {nearest!r}.")
    if not any(p.requires_grad for p in found):
        raise UserError(f"adapt has {pattern!r}, which matches only frozen parameters.")
    return set(map(id, found))


def check_start(start: Any) -> None:
    if start is not None and (isinstance(start, type) or not callable(start)):
        raise UserError(f"start must be a function of the model and a support set, not {start!r}.")


def starting_weights(start: Start) -> Objective:
    """An objective whose outputs are what `start` gives, checked against the model."""

    def run(model: nn.Module, batch: Any) -> tuple[Tensor, Tensors]:
        given, own = start(model, batch), dict(model.named_parameters())
        if not isinstance(given, Mapping):
            raise UserError(f"start must return a dict of weights by name, not a {type(given).__name__}.")
        for name, weight in given.items():
            if name not in own:
                raise UserError(
                    f"start returns {name!r}, which is not a parameter of the model. "
                    f"Did you mean {nearest_name(name, own)!r}?"
                )
            # An empty parameter only holds a place, for a weight of any shape.
            if not isinstance(weight, Tensor) or (own[name].numel() and weight.shape != own[name].shape):
                found = tuple(weight.shape) if isinstance(weight, Tensor) else type(weight).__name__
                raise UserError(
                    f"start must give {name} a tensor of shape {tuple(own[name].shape)}, not {found}."
                )
        return torch.zeros(()), {name: weight.to(own[name]) for name, weight in given.items()}

    return Objective(run)
