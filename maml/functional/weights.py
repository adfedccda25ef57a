"""Run an unmodified module with other weights, and leave it as it was."""

# The inner functions are made anew for every pass, and their annotations would be too.
from __future__ import annotations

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
from maml.functional.python_state import Place, PythonState
from maml.policy import recomputation
from maml.policy.held_state import BufferCopies, HeldState, revisit
from maml.policy.library_call import forget_cached_weights
from maml.policy.module_state import ABSENT, WHOLE, Edit, Snapshot, read, undoing, with_edits, with_tensors
from maml.policy.policy import note
from maml.trees import map_tensors

Tensors = dict[str, Tensor]
T = TypeVar("T")

_HALF = (torch.bfloat16, torch.float16)


def widened(tensor: Tensor) -> Tensor:
    """In float32 if it is in half precision, where a small step or term would round away."""
    return tensor.float() if tensor.dtype in _HALF else tensor


def _uncached(fn: Callable[[], T]) -> T:
    """For a call with other weights: it must neither find the model's own in a cache, nor leave any there."""
    forget_cached_weights()
    return undoing(forget_cached_weights, fn)


class Rebindable:
    """A module whose parameters and buffers can be replaced for the length of one call.

    Tensors go by their first name, as in `named_parameters()`, so tied ones stay tied. Every call starts
    from the model's own plain attributes, unless this is a copy `for_task`.
    """

    def __init__(self, model: nn.Module, edits: Sequence[Edit] = ()) -> None:
        """`edits` of the modules' attributes also hold in every call."""
        if not isinstance(model, nn.Module):
            raise UserError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
        self.model, self._edits = model, edits
        self.state, self._carries = PythonState(), False
        self.parameters: Tensors = dict(model.named_parameters())
        self.buffers: Tensors = dict(model.named_buffers())
        for name, tensor in self.parameters.items():
            if nn.parameter.is_lazy(tensor):
                raise UserError(f"The lazy parameter {name} has no shape yet. Call the model once first.")
        self.trainable = {name: p for name, p in self.parameters.items() if p.requires_grad}
        #: The dtype of each parameter that is in half precision.
        self.narrow = {name: p.dtype for name, p in self.parameters.items() if p.dtype in _HALF}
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
        self._rnns = [module for module in self._modules.values() if isinstance(module, nn.RNNBase)]
        # Compiled code has no second derivative, and the policy cannot see into it.
        self._uncompiled = {
            name: attributes
            for name, module in self._modules.items()
            if (attributes := torch_private.uncompiled_attributes(module))
        }

    def for_task(self) -> Rebindable:
        """A copy that starts in this one's `state`, and keeps what each call stores for its next."""
        task = object.__new__(type(self))
        vars(task).update(vars(self), state=self.state.fork(), _carries=True)
        return task

    def owner(self, name: str) -> nn.Module:
        return self._modules[name.rpartition(".")[0]]

    def copy_buffers(self) -> Tensors:
        return torch_private.copies(self.buffers)

    def run(self, parameters: Tensors, buffers: Tensors, fn: Callable[[], T]) -> T:
        """Call `fn` while the model holds these tensors. `buffers` follows what the model does to them.

        Whatever else the call stores on the modules is taken back: weights made by spectral norm, caches,
        the mode. A `widened` parameter is cast back for the call. The caller must be `library_call` the model.
        """
        parameters = parameters | {
            name: parameters[name].to(dtype)
            for name, dtype in self.narrow.items()
            if name in parameters and parameters[name].dtype == torch.float32
        }
        given, modules = parameters | buffers, list(self._modules.values())
        edits: list[Edit] = [(table, key, given[name]) for table, key, name in self._places if name in given]
        edits += self._edits
        lists = [(vars(rnn), *entry) for rnn in self._rnns for entry in torch_private.rnn_lists(rnn).items()]
        edits += lists
        for name, attributes in self._uncompiled.items():
            edits += [(vars(self._modules[name]), *entry) for entry in attributes.items()]
            note(f"torch.compile of {name or 'the model'}", "ran uncompiled")
        first, calls = torch_private.next_node_number(), recomputation.function_calls()

        def call() -> T:
            with self._following_checkpoints():
                return _uncached(fn)

        def finish(result: T, changes: list[Edit]) -> T:
            if calls != recomputation.function_calls():
                bind_functions(result, first, modules, edits + changes)
            for table, key, name in self._places if changes else ():
                if name in buffers and (now := read(table, key)) is not given[name] and now is not ABSENT:
                    buffers[name] = now
            # The model may return a list that it also holds, and which is about to be put back.
            refilled = {id(table) for table, key, _ in changes if key is WHOLE}
            if refilled and refilled & Snapshot((), [result]).places():
                return map_tensors(lambda tensor: tensor, result)  # type: ignore[no-any-return]
            return result

        def given_anew() -> set[Place]:
            places = {(id(table), key) for table, key, _ in (*self._places, *edits)}
            return places | {(id(weights), WHOLE) for _, _, weights in lists}

        state = self.state if self._carries else self.state.fork()
        return with_edits(edits, partial(state.run, modules, (), call, finish, given_anew))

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
            thread = threading.get_ident()
            return lambda fn: revisit(held, thread, partial(_uncached, fn), traceless=True)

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
    memo: dict[int, Any] = {}
    for entry in Snapshot(list(model.modules())).plain_tensors():
        with_tensors(entry, lambda tensor: memo.setdefault(id(tensor), tensor.detach().clone()))
    return copy.deepcopy(model, memo)
