"""Run an unmodified module with other weights, and leave it as it was."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from maml.errors import UserError

Tensors = dict[str, Tensor]
T = TypeVar("T")


class Rebindable:
    """A module whose parameters and buffers can be replaced for the length of one call.

    Tensors go by their first name, as in `named_parameters()`, so tied ones stay tied.
    """

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise UserError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
        self.model = model
        self.parameters: Tensors = dict(model.named_parameters())
        self.buffers: Tensors = dict(model.named_buffers())
        for name, tensor in self.parameters.items():
            if nn.parameter.is_lazy(tensor):
                raise UserError(f"The lazy parameter {name} has no shape yet. Call the model once first.")
        self.trainable = {name: p for name, p in self.parameters.items() if p.requires_grad}
        self._modules = dict(model.named_modules())
        names = {id(tensor): name for name, tensor in (self.parameters | self.buffers).items()}
        # One path per attribute: `functional_call` restores a shared module wrongly if given two.
        self._paths = [
            (f"model.{path}", names[id(tensor)])
            for prefix, module in self._modules.items()
            for members in (module.named_parameters, module.named_buffers)
            for path, tensor in members(prefix, recurse=False, remove_duplicate=False)
        ]
        self._caller = _Caller(model)

    def owner(self, name: str) -> nn.Module:
        return self._modules[name.rpartition(".")[0]]

    def copy_buffers(self) -> Tensors:
        return {name: buffer.clone() for name, buffer in self.buffers.items()}

    def run(self, parameters: Tensors, buffers: Tensors, fn: Callable[[], T]) -> T:
        """Call `fn` while the model holds these tensors. `buffers` follows what the model does to them."""
        given = parameters | buffers
        bound = {path: given[name] for path, name in self._paths if name in given}
        with self._keeping_attributes():
            result: T = torch.func.functional_call(self._caller, bound, (fn,), tie_weights=False)
        for path, name in self._paths:
            if name in buffers and bound[path] is not given[name]:
                buffers[name] = bound[path]
        return result

    @contextmanager
    def _keeping_attributes(self) -> Iterator[None]:
        """Undo what a call stores on the modules: weights made by spectral norm, caches, the mode."""
        tables = [vars(module) for module in self._modules.values()]
        # `functional_call` restores only the buffers it replaced, not one that was None or is new.
        tables += [table["_buffers"] for table in tables if isinstance(table.get("_buffers"), dict)]
        before = [table.copy() for table in tables]
        # An RNN also writes a weight that a hook assigns (weight norm, weight dropout) into a list.
        for table in (vars(m) for m in self._modules.values() if isinstance(m, nn.RNNBase)):
            table.update({key: value.copy() for key, value in table.items() if type(value) is list})
        try:
            yield
        finally:
            for table, saved in zip(tables, before, strict=True):
                table.update(saved)
                if len(table) > len(saved):
                    for key in table.keys() - saved.keys():
                        del table[key]


class _Caller(nn.Module):
    """`functional_call` runs a module's `forward`; this one's runs any function."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, fn: Callable[[], Any]) -> Any:
        return fn()
