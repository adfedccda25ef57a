"""Run an unmodified module with other weights, and leave it as it was."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from maml import torch_private
from maml.errors import UserError
from maml.policy import recomputation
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
        # One path per attribute: `functional_call` restores a shared module wrongly if given two.
        self._paths = [
            (f"model.{path}", names[id(tensor)])
            for prefix, module in self._modules.items()
            for members in (module.named_parameters, module.named_buffers)
            for path, tensor in members(prefix, recurse=False, remove_duplicate=False)
        ]
        self._caller = _Caller(model)
        # Compiled code has no second derivative, and the policy cannot see into it.
        self._uncompiled = {
            name: attributes
            for name, module in self._modules.items()
            if (attributes := torch_private.uncompiled_attributes(module))
        }

    def owner(self, name: str) -> nn.Module:
        return self._modules[name.rpartition(".")[0]]

    def copy_buffers(self) -> Tensors:
        return {name: buffer.clone() for name, buffer in self.buffers.items()}

    def run(self, parameters: Tensors, buffers: Tensors, fn: Callable[[], T]) -> T:
        """Call `fn` while the model holds these tensors. `buffers` follows what the model does to them."""
        given = parameters | buffers
        bound = {path: given[name] for path, name in self._paths if name in given}
        with self._keeping_attributes(), self._following_checkpoints():
            for name, attributes in self._uncompiled.items():
                vars(self._modules[name]).update(attributes)
                chooser_of(Policy.current()).note(f"torch.compile of {name or 'the model'}", "ran uncompiled")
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
        buffers = (torch_private.tensor_tables(module)[1] for module in self._modules.values())
        tables += [table for table in buffers if isinstance(table, dict)]
        before = [table.copy() for table in tables]
        # An RNN writes its weights into lists of its own.
        for table in (vars(m) for m in self._modules.values() if isinstance(m, nn.RNNBase)):
            table.update({key: value.copy() for key, value in table.items() if type(value) is list})
        try:
            yield
        finally:
            _restore(tables, before)

    @contextmanager
    def _following_checkpoints(self) -> Iterator[None]:
        """Have each checkpoint recompute its block on the model as the block first found it."""
        differentiable, mapped = torch.is_grad_enabled(), torch_private.transforms_active()
        copies: _Copies = {}

        def capture(reentrant: Any) -> recomputation.Replay:
            if reentrant is not None:
                if differentiable:
                    raise recomputation.reentrant_error(reentrant, self._modules)
                return nullcontext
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
                yield
        finally:
            recomputation.leave()


# By a buffer's id: the buffer, its count of writes, and its copy.
_Copies = dict[int, tuple[Tensor, int, Tensor]]


class _Moment:
    """The attributes, parameters and buffer values that some modules hold just now."""

    def __init__(self, modules: list[nn.Module], copies: _Copies) -> None:
        parameters, buffer_tables = zip(*map(torch_private.tensor_tables, modules), strict=True)
        self._tables = [*buffer_tables, *parameters, *map(vars, modules)]
        self._contents = [dict(table.items()) for table in self._tables]
        buffers = (b for table in self._contents[: len(modules)] for b in table.values() if b is not None)
        with torch.enable_grad():
            self._values = {id(buffer): _copy(buffer, copies) for buffer in buffers}

    @contextmanager
    def revisit(self) -> Iterator[None]:
        """Hold them again. The buffers are throwaway copies, so the real ones move only once."""
        now = [dict(table.items()) for table in self._tables]
        fresh = {key: value.clone() for key, value in self._values.items()}
        then = [{key: fresh.get(id(v), v) for key, v in table.items()} for table in self._contents]
        try:
            _restore(self._tables, then)
            yield
        finally:
            _restore(self._tables, now)


def _copy(buffer: Tensor, copies: _Copies) -> Tensor:
    """Blocks share one copy of a constant mask. Batch norm writes its vectors without counting."""
    if buffer.ndim < 2 or buffer.is_inference():
        return buffer.clone()
    writes = torch_private.version(buffer)
    if id(buffer) not in copies or copies[id(buffer)][1] != writes:
        copies[id(buffer)] = buffer, writes, buffer.clone()
    return copies[id(buffer)][2]


def _restore(tables: list[Any], contents: list[dict[str, Any]]) -> None:
    for table, saved in zip(tables, contents, strict=True):
        if isinstance(table, dict):
            table.update(saved)
            if len(table) > len(saved):
                for key in table.keys() - saved.keys():
                    del table[key]
        else:  # A scripted module's table has fixed keys.
            for key, value in saved.items():
                table[key] = value


class _Caller(nn.Module):
    """`functional_call` runs a module's `forward`; this one's runs any function."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, fn: Callable[[], Any]) -> Any:
        return fn()
