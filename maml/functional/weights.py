"""Run an unmodified module with other weights, and leave it as it was."""

import operator
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from maml import torch_private
from maml.errors import UserError
from maml.policy import recomputation
from maml.policy.custody import ABSENT, Snapshot, Turn, read, write
from maml.policy.functions import bind_functions
from maml.policy.policy import Policy, chooser_of

Tensors = dict[str, Tensor]
T = TypeVar("T")


class Rebindable:
    """A module whose parameters and buffers can be replaced for the length of one call.

    Tensors go by their first name, as in `named_parameters()`, so tied ones stay tied. Every call starts
    from the model's own plain attributes: state that must last from call to call belongs in a buffer.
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
        # Every entry of the modules' tables that holds one of those tensors, with the tensor's name.
        self._places = [
            (table, key, names[id(tensor)])
            for module in self._modules.values()
            for table in torch_private.tensor_tables(module)
            for key, tensor in table.items()
            if id(tensor) in names
        ]
        # Compiled code has no second derivative, and the policy cannot see into it.
        self._uncompiled = {
            name: attributes
            for name, module in self._modules.items()
            if (attributes := torch_private.uncompiled_attributes(module))
        }

    def owner(self, name: str) -> nn.Module:
        return self._modules[name.rpartition(".")[0]]

    def copy_buffers(self) -> Tensors:
        return torch_private.copies(self.buffers)

    def run(self, parameters: Tensors, buffers: Tensors, fn: Callable[[], T]) -> T:
        """Call `fn` while the model holds these tensors. `buffers` follows what the model does to them.

        Whatever else the call stores on the modules is taken back: weights made by spectral norm, caches,
        the mode. The caller must be `borrowing` the model.
        """
        own = Snapshot(self._modules.values())
        return own.keep(partial(self._run, own, parameters | buffers, buffers, fn))

    def _run(self, own: Snapshot, given: Tensors, buffers: Tensors, fn: Callable[[], T]) -> T:
        modules = list(self._modules.values())
        write((table, key, given[name]) for table, key, name in self._places if name in given)
        # An RNN writes its weights into lists of its own.
        for table in (vars(module) for module in modules if isinstance(module, nn.RNNBase)):
            table.update({key: value.copy() for key, value in table.items() if type(value) is list})
        for name, attributes in self._uncompiled.items():
            vars(self._modules[name]).update(attributes)
            chooser_of(Policy.current()).note(f"torch.compile of {name or 'the model'}", "ran uncompiled")
        first, calls = torch_private.next_node_number(), recomputation.function_calls()
        result = self._following_checkpoints(fn)
        if calls != recomputation.function_calls():
            bind_functions(result, first, modules, Snapshot(modules).changes_since(own))
        for table, key, name in self._places:
            if name in buffers and (now := read(table, key)) is not given[name] and now is not ABSENT:
                buffers[name] = now
        return result

    def _following_checkpoints(self, fn: Callable[[], T]) -> T:
        """Have each checkpoint recompute its block on the model as the block first found it."""
        differentiable, mapped = torch.is_grad_enabled(), torch_private.transforms_active()
        copies: _Copies = {}

        def capture(reentrant: Any) -> recomputation.Replay:
            if reentrant is not None:
                if differentiable:
                    raise recomputation.reentrant_error(reentrant, self._modules)
                return operator.call
            if mapped:  # The recomputation would run after the transform has ended.
                raise UserError("the model uses activation checkpointing, which cannot be recomputed in vmap")
            return _Moment(list(self._modules.values()), copies).revisit

        guard: AbstractContextManager[Any] = nullcontext()
        if not torch_private.checkpoints_visible():
            guard = torch.autograd.graph.disable_saved_tensors_hooks(
                "With this version of PyTorch, fast weights cannot follow activation checkpointing."
            )
        recomputation.enter(capture, self._modules.values())
        try:
            with guard:
                return fn()
        finally:
            recomputation.leave()


# By a buffer's id: the buffer, its count of writes, and its copy.
_Copies = dict[int, tuple[Tensor, int, Tensor]]


class _Moment:
    """The attributes, parameters and buffer values that some modules hold just now."""

    def __init__(self, modules: list[nn.Module], copies: _Copies) -> None:
        self._modules, self._then, self._thread = modules, Snapshot(modules), threading.get_ident()
        tables = (torch_private.tensor_tables(module)[1] for module in modules)
        with torch.enable_grad():
            self._buffers = [
                (t, key, b, _copy(b, copies)) for t in tables for key, b in t.items() if b is not None
            ]

    def revisit(self, fn: Callable[[], T]) -> T:
        """Call `fn` as they were then. The buffers are throwaway copies, so the real ones move only once."""

        def as_then() -> T:
            fresh = {id(buffer): value.clone() for _, _, buffer, value in self._buffers}
            self._then.restore()
            write((table, key, fresh[id(buffer)]) for table, key, buffer, _ in self._buffers)
            return fn()

        with Turn(self._modules, self._thread):
            return Snapshot(self._modules).keep(as_then)


def _copy(buffer: Tensor, copies: _Copies) -> Tensor:
    """Blocks share one copy of a constant mask. Batch norm writes its vectors without counting."""
    if buffer.ndim < 2 or buffer.is_inference():
        return buffer.clone()
    writes = torch_private.version(buffer)
    if id(buffer) not in copies or copies[id(buffer)][1] != writes:
        copies[id(buffer)] = buffer, writes, buffer.clone()
    return copies[id(buffer)][2]
