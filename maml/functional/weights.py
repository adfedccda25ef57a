"""Run an unmodified module with other weights, and leave it as it was."""

import copy
import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from maml import torch_private
from maml.errors import UserError
from maml.functional.functions import bind_functions
from maml.functional.python_state import Pass, PythonState, without_trace
from maml.policy import recomputation
from maml.policy.library_call import forget_cached_weights
from maml.policy.policy import note
from maml.state.edits import ABSENT, WHOLE, Edit, T, read, retry_undo, undoing, with_tensors
from maml.state.module_state import ModuleState
from maml.trees import map_tensors

Tensors = dict[str, Tensor]
# By a buffer's id: the buffer, its version, and its copy.
_Copies = dict[int, tuple[Tensor, int, Tensor]]
# A module's table, a key in it, and that tensor with its full name first.
_Entry = tuple[Any, str, str, Tensor]

_HALF = (torch.bfloat16, torch.float16)
_NO_CHECKPOINTS = "With this version of PyTorch, fast weights cannot follow activation checkpointing."
_refusing_checkpoints = partial(torch.autograd.graph.disable_saved_tensors_hooks, _NO_CHECKPOINTS)


def widened(tensor: Tensor) -> Tensor:
    """`tensor` in float32 if it is in half precision, where a small step or term would round away."""
    return tensor.float() if tensor.dtype in _HALF else tensor


def layer_of(path: str) -> str:
    """The layer that a module belongs to. A parametrised layer keeps its weights in modules below it."""
    return f".{path}".partition(".parametrizations.")[0].removeprefix(".")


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
        self._modules = torch_private.named_modules(model)
        tables = list(map(torch_private.tensor_tables, self._modules.values()))
        own, held = (_entries(self._modules, [pair[kind] for pair in tables]) for kind in (0, 1))
        self.parameters = _named(model, nn.Module.named_parameters, own)
        self.buffers = _named(model, nn.Module.named_buffers, held)
        for name, tensor in self.parameters.items():
            if nn.parameter.is_lazy(tensor):
                raise UserError(f"The lazy parameter {name} has no shape yet. Call the model once first.")
        with torch_private.unintercepted():
            self.trainable = {name: p for name, p in self.parameters.items() if p.requires_grad}
            #: The dtype of each parameter that is in half precision.
            self.narrow = {name: p.dtype for name, p in self.parameters.items() if p.dtype in _HALF}
        names = {id(tensor): name for name, tensor in (self.parameters | self.buffers).items()}
        # Every entry of the modules' tables that holds one of those tensors, with the tensor's name.
        self._places = [(table, key, names[id(t)]) for table, key, _, t in own + held if id(t) in names]
        self._rnns = [module for module in self._modules.values() if isinstance(module, nn.RNNBase)]
        # Compiled code has no second derivative, and the policy cannot see into it.
        self._uncompiled = {
            name: attributes
            for name, module in self._modules.items()
            if (attributes := torch_private.uncompiled_attributes(module))
        }

    def for_task(self) -> "Rebindable":
        """A copy that starts from this one's `state`, and carries what each call stores to the next."""
        task = object.__new__(type(self))
        vars(task).update(vars(self), state=self.state.fork(), _carries=True)
        return task

    def owner(self, name: str) -> nn.Module:
        return self._modules[name.rpartition(".")[0]]

    def copy_buffers(self) -> Tensors:
        return torch_private.copies(self.buffers)

    def run(self, parameters: Tensors, buffers: Tensors, fn: Callable[..., T], *args: Any) -> T:
        """Call `fn(*args)` while the model holds these tensors. `buffers` gets any buffer that it replaces.

        Whatever else the call stores on the modules is taken back: weights made by spectral norm, caches,
        the mode. A `widened` parameter is cast back for the call. Use it in a `library_call`.
        """
        given, modules = parameters | buffers, self._modules.values()
        for name, dtype in self.narrow.items():
            if name in parameters and parameters[name].dtype == torch.float32:
                given[name] = parameters[name].to(dtype)
        edits, skipped = self._edits_for(given)
        current = Pass(self.state if self._carries else self.state.fork(), modules, (), edits, skipped)
        first, calls = torch_private.next_node_number(), recomputation.function_calls()
        capture = partial(self._capture, torch.is_grad_enabled(), torch_private.transforms_active(), {})
        recomputation.enter(capture, modules)
        try:  # As in `undoing`, which is written out so that the model is called from here.
            try:
                current.begin()
                # Autocast and `parametrize` must neither reuse the model's own weights nor keep these.
                forget_cached_weights()
                with nullcontext() if torch_private.checkpoints_visible() else _refusing_checkpoints():
                    result = fn(*args)
                changes = current.end()
                if calls != recomputation.function_calls():
                    bind_functions(result, first, list(modules), edits + changes)
                return self._collect(result, changes, given, buffers) if changes else result
            finally:
                current.undo()
        except BaseException:
            retry_undo(current.undo)
            raise
        finally:
            recomputation.leave()
            forget_cached_weights()

    def trial(self, parameters: Tensors, batch: Any, fn: Callable[[], T]) -> T:
        """`run` on copies of the buffers, which also takes back what `fn` stores in the batch's objects."""
        return self.run(parameters, self.copy_buffers(), without_trace, batch, fn)

    def _edits_for(self, given: Tensors) -> tuple[list[Edit], list[Edit]]:
        """The edits that give the model these tensors, and the further places that hold no Python state."""
        edits: list[Edit] = [(table, key, given[name]) for table, key, name in self._places if name in given]
        skipped: list[Edit] = [*self._places]
        for rnn in self._rnns:
            for key, weights in torch_private.rnn_lists(rnn).items():
                edits.append((vars(rnn), key, weights))
                skipped.append((weights, WHOLE, None))
        edits += self._edits
        for name, attributes in self._uncompiled.items():
            edits += [(vars(self._modules[name]), *entry) for entry in attributes.items()]
            note(f"torch.compile of {name or 'the model'}", "ran uncompiled")
        return edits, skipped

    def _collect(self, result: T, changes: list[Edit], given: Tensors, buffers: Tensors) -> T:
        """Before `changes` are undone, take any new buffers from the model, and make `result` safe."""
        for table, key, name in self._places:
            if name in buffers and (now := read(table, key)) is not given[name] and now is not ABSENT:
                buffers[name] = now
        # The model may return a list that it also holds, and which is about to be put back.
        refilled = {id(table) for table, key, _ in changes if key is WHOLE}
        if refilled and refilled & ModuleState((), [result]).table_ids():
            result = map_tensors(lambda tensor: tensor, result)
        return result

    def _capture(
        self, differentiable: bool, mapped: bool, copies: _Copies, reentrant: Any
    ) -> recomputation.Replay:
        """Have the checkpoint that is starting recompute its block on the model as it is now."""
        if reentrant is not None:
            if differentiable:
                raise recomputation.reentrant_error(reentrant, self._modules)
            return operator.call
        if mapped:  # The recomputation would run after the transform has ended.
            raise UserError("the model uses activation checkpointing, which cannot be recomputed in vmap")
        modules = self._modules.values()
        with torch.enable_grad():
            state = ModuleState(modules, copy=lambda _, buffer: _copy(buffer, copies))

        def recompute(fn: Callable[[], T]) -> T:
            forget_cached_weights()
            return undoing(forget_cached_weights, partial(ModuleState(modules).restoring, fn))

        return lambda fn: state.rewinding(partial(recompute, fn))


def _entries(modules: Iterable[str], tables: list[Any]) -> list[_Entry]:
    return [
        (table, key, f"{module}.{key}" if module else key, tensor)
        for module, table in zip(modules, tables, strict=True)
        if table
        for key, tensor in table.items()
        if tensor is not None
    ]


def _named(model: nn.Module, stock: Any, entries: list[_Entry]) -> Tensors:
    """What the method `stock` lists for `model`. Unless the model overrides it, that is in `entries`."""
    method = getattr(model, stock.__name__)
    if getattr(method, "__func__", None) is not stock:
        return dict(method())
    first: dict[int, str] = {}
    return {name: tensor for _, _, name, tensor in entries if first.setdefault(id(tensor), name) is name}


def _copy(buffer: Tensor, copies: _Copies) -> Tensor:
    """Checkpoints share one copy of a constant mask, but not of a vector: batch norm bumps no version."""
    if buffer.ndim < 2 or buffer.is_inference():
        return buffer.clone()
    version = torch_private.version(buffer)
    if id(buffer) not in copies or copies[id(buffer)][1] != version:
        copies[id(buffer)] = buffer, version, buffer.clone()
    return copies[id(buffer)][2]


def copy_module(model: nn.Module, shared: Iterable[Tensor] = ()) -> nn.Module:
    """A deep copy, whose parameters share their memory with those of the model's that are in `shared`."""
    memo: dict[int, Any] = {id(parameter): _alias(parameter) for parameter in shared}
    # The old weight_norm keeps a tensor with a graph as an attribute, which deepcopy refuses.
    for entry in ModuleState(list(model.modules())).plain_tensors():
        with_tensors(entry, lambda tensor: memo.setdefault(id(tensor), tensor.detach().clone()))
    return copy.deepcopy(model, memo)


def _alias(parameter: Tensor) -> Tensor:
    """Another object on the same memory, so that `to` or `requires_grad_` on one leaves the other alone."""
    alias = parameter.detach()
    alias = alias if type(alias) is type(parameter) else alias.as_subclass(type(parameter))
    vars(alias).update(vars(parameter))
    return alias
