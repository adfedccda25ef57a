"""The parameters that a matrix acts on, and vectors over them as dicts or as flat tensors."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from maml.errors import UserError
from maml.functional.weights import Rebindable, Tensors
from maml.trees import recordable
from maml.validation import nearest_name


class Space:
    """Flat vectors lie on the first parameter's device, in the widest dtype and at least in float32."""

    def __init__(self, parameters: Tensors) -> None:
        self.parameters = parameters
        self.sizes = [p.numel() for p in parameters.values()]
        self.size = sum(self.sizes)
        self.device = next(iter(parameters.values())).device
        self.dtype = reduce(torch.promote_types, (p.dtype for p in parameters.values()), torch.float32)
        self.bytes = self.size * self.dtype.itemsize

    def empty(self, count: int) -> Tensor:
        return torch.empty(count, self.size, dtype=self.dtype, device=self.device)

    def views(self, flat: Tensor) -> Tensors:
        parts = zip(self.parameters.items(), flat.split(self.sizes), strict=True)
        return {name: part.view(p.shape) for (name, p), part in parts}

    def like_parameters(self, vector: Tensors) -> Tensors:
        return {name: vector[name].to(p) for name, p in self.parameters.items()}

    def unflatten(self, flat: Tensor) -> Tensors:
        return self.like_parameters(self.views(flat))

    def write(self, vector: Tensors, flat: Tensor) -> None:
        for name, view in self.views(flat).items():
            view.copy_(vector[name])

    def stacked(self, vectors: list[Tensors]) -> Tensor:
        rows = self.empty(len(vectors))
        for vector, row in zip(vectors, rows, strict=True):
            self.write(vector, row)
        return rows


def select(model: Rebindable, patterns: Iterable[str] | None = None) -> Tensors:
    """The trainable parameters that a name, a module's name or a glob pattern picks, in the model's order."""
    if not model.trainable:
        raise UserError("The model has no parameter that requires grad, so it has no Hessian.")
    if patterns is None:
        return model.trainable
    everything = dict(model.model.named_parameters(remove_duplicate=False))
    picked: set[int] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise UserError(
                f"parameters must hold names or patterns such as '*.weight', not a {type(pattern).__name__}."
            )
        found = [
            p
            for name, p in everything.items()
            if name == pattern or name.startswith(f"{pattern}.") or fnmatchcase(name, pattern)
        ]
        if not found:
            nearest = nearest_name(pattern, model.trainable)
            raise UserError(f"No parameter matches {pattern!r}. Did you mean {nearest!r}?")
        if not any(p.requires_grad for p in found):
            raise UserError(f"{pattern!r} matches only frozen parameters. Call requires_grad_() on them.")
        picked.update(map(id, found))
    if not picked:
        raise UserError("parameters is empty. Leave it out to take every trainable parameter.")
    return {name: p for name, p in model.trainable.items() if id(p) in picked}


def checked(vector: Mapping[str, Tensor], model: Rebindable, parameters: Tensors) -> Tensors:
    """The user's vector with the dtypes and devices of `parameters`. Entries for frozen ones are dropped."""
    if not hasattr(vector, "keys"):
        raise UserError(
            f"The vector must be a dict keyed like model.named_parameters(), not a {type(vector).__name__}."
        )
    for name in vector:
        if name not in model.parameters:
            raise UserError(f"The vector names {name!r}, {_why_unknown(name, model)}")
        if name in model.trainable and name not in parameters:
            raise UserError(f"The vector names {name!r}, which is not among the chosen parameters.")
    if missing := [name for name in parameters if name not in vector]:
        raise UserError(f"The vector has no entry for {', '.join(missing)}. Give zeros to leave one out.")
    for name, parameter in parameters.items():
        entry = vector[name]
        if not isinstance(entry, Tensor):
            raise UserError(f"The vector's entry for {name} must be a tensor, not a {type(entry).__name__}.")
        if entry.shape != parameter.shape:
            raise UserError(
                f"The vector's entry for {name} has shape {tuple(entry.shape)}, "
                f"but the parameter has shape {tuple(parameter.shape)}."
            )
    return recordable({name: vector[name].detach().to(p) for name, p in parameters.items()})


def unstacked(vector: Any, parameters: Tensors) -> list[Tensors] | None:
    """The vectors in a dict whose entries all have one more axis, in front. None for anything else."""
    if not isinstance(vector, Mapping):
        return None
    for name, parameter in parameters.items():
        entry = vector.get(name)
        if not isinstance(entry, Tensor) or entry.ndim == 0 or entry.shape[1:] != parameter.shape:
            return None
    counts = {name: len(vector[name]) for name in parameters}
    if len(set(counts.values())) > 1 or 0 in counts.values():
        raise UserError(f"Every entry must stack the same number of vectors, 1 or more, not {counts}.")
    rows = range(max(counts.values()))
    return [{name: v[row] if name in counts else v for name, v in vector.items()} for row in rows]


def _why_unknown(name: str, model: Rebindable) -> str:
    tied = dict(model.model.named_parameters(remove_duplicate=False)).get(name)
    for first, parameter in model.parameters.items():
        if parameter is tied:
            return f"which is tied to {first!r}. Give it once, under that name."
    return f"which is not a parameter of the model. Did you mean {nearest_name(name, model.trainable)!r}?"
