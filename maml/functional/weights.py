"""Run an unmodified module with other weights, and leave it as it was."""

import copy
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from maml import torch_private
from maml.errors import UserError
from maml.functional.functions import bind_functions
from maml.policy import recomputation
from maml.policy.custody import ABSENT, Edit, Snapshot, read, undoing, write
from maml.policy.held_state import BufferCopies, HeldState, revisit
from maml.policy.policy import note

Tensors = dict[str, Tensor]
T = TypeVar("T")


class Rebindable:
    """A module whose parameters and buffers can be replaced for the length of one call.

    Tensors go by their first name, as in `named_parameters()`, so tied ones stay tied. Every call starts
    from the model's own plain attributes: state that must last from call to call belongs in a buffer.
    """

    def __init__(self, model: nn.Module, edits: Sequence[Edit] = ()) -> None:
        """`edits` of the modules' attributes also hold in every call."""
        if not isinstance(model, nn.Module):
            raise UserError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
        self.model, self._edits = model, edits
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
        return undoing(own.restore, partial(self._run, own, parameters | buffers, buffers, fn))

    def _run(self, own: Snapshot, given: Tensors, buffers: Tensors, fn: Callable[[], T]) -> T:
        modules = list(self._modules.values())
        write((table, key, given[name]) for table, key, name in self._places if name in given)
        write(self._edits)
        for module in modules:
            vars(module).update(torch_private.rnn_lists(module))
        for name, attributes in self._uncompiled.items():
            vars(self._modules[name]).update(attributes)
            note(f"torch.compile of {name or 'the model'}", "ran uncompiled")
        first, calls = torch_private.next_node_number(), recomputation.function_calls()
        with self._following_checkpoints():
            result = fn()
        if calls != recomputation.function_calls():
            bind_functions(result, first, modules, Snapshot(modules).changes_since(own))
        for table, key, name in self._places:
            if name in buffers and (now := read(table, key)) is not given[name] and now is not ABSENT:
                buffers[name] = now
        return result

    @contextmanager
    def _following_checkpoints(self) -> Iterator[None]:
        """Have each checkpoint recompute its block on the model as the block first found it."""
        differentiable, mapped = torch.is_grad_enabled(), torch_private.transforms_active()
        copies: BufferCopies = {}

        def capture(reentrant: Any) -> recomputation.Replay:
            if reentrant is not None:
                if differentiable:
                    raise recomputation.reentrant_error(reentrant, self._modules)
                return operator.call
            if mapped:  # The recomputation would run after the transform has ended.
                raise UserError("the model uses activation checkpointing, which cannot be recomputed in vmap")
            held = [HeldState(module, copies) for module in self._modules.values()]
            return partial(revisit, held, threading.get_ident(), traceless=True)

        guard: AbstractContextManager[Any] = nullcontext()
        if not torch_private.checkpoints_visible():
            guard = torch.autograd.graph.disable_saved_tensors_hooks(
                "With this version of PyTorch, fast weights cannot follow activation checkpointing."
            )
        recomputation.enter(capture, self._modules.values())
        try:
            with guard:
                yield
        finally:
            recomputation.leave()


def copy_module(model: nn.Module) -> nn.Module:
    # The old weight_norm keeps a tensor with a graph as an attribute, which deepcopy refuses.
    held = (value for module in model.modules() for value in vars(module).values())
    memo = {id(value): value.detach().clone() for value in held if isinstance(value, Tensor)}
    return copy.deepcopy(model, memo)
