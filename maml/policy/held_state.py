"""Remember which tensors some modules hold as a checkpoint starts, and hand them back for its recomputation.

Users swap weights in many ways: `functional_call`, writing to `_parameters`, plain attributes. All of
them show in the modules' tables. Only what has changed since is touched, and only for the recomputation.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from maml import torch_private
from maml.policy.module_state import ABSENT, Edit, Snapshot, Turn, read, with_edits

T = TypeVar("T")

# The search from a block to its modules must not wander through a data set.
_MOST_STEPS, _MOST_ITEMS = 5, 256


def modules_behind(starts: Iterable[Any]) -> list[nn.Module]:
    """The modules that these functions and values refer to, with all their submodules."""
    found: set[nn.Module] = set()
    for module in objects_behind(starts, nn.Module):
        list(module.named_modules(found))  # This fills `found`.
    return [module for module in found if not torch_private.is_sharded(module)]


def objects_behind(starts: Iterable[Any], kind: type[T]) -> list[T]:
    """The objects of this kind that are a few references away from `starts`, with no module on the way."""
    found, level, seen = [], list(starts), set[int]()
    for _ in range(_MOST_STEPS):
        fresh = {id(value): value for value in level if id(value) not in seen}
        seen.update(fresh)
        level = []
        for value in fresh.values():
            if isinstance(value, kind):
                found.append(value)
            else:
                level += _references(value)
    return found


def _references(value: Any) -> Iterable[Any]:
    if isinstance(value, (Tensor, nn.Module, type, ModuleType)):
        return ()
    if isinstance(value, MethodType):
        return [value.__self__] if isinstance(value.__self__, nn.Module) else [value.__self__, value.__func__]
    if isinstance(value, partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, FunctionType):
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        return *named, *map(_contents, value.__closure__ or ()), *(value.__defaults__ or ())
    if isinstance(value, (list, tuple, dict)):
        return () if len(value) > _MOST_ITEMS else value.values() if isinstance(value, dict) else value
    return vars(value).values() if type(value).__dictoffset__ else ()


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has not been assigned yet.
        return None


# By a buffer's id: the buffer, its count of writes, and its copy.
BufferCopies = dict[int, tuple[Tensor, int, Tensor]]


class HeldState:
    """What one module holds just now: its weights and mode, or given `copies`, every attribute and buffer.

    The library's own passes need everything, as they take all their changes back before the recomputation.
    """

    def __init__(self, module: nn.Module, copies: BufferCopies | None = None) -> None:
        self.module, self._training = module, module.training
        self._parameters, self._buffers = (dict(t.items()) for t in torch_private.tensor_tables(module))
        self._lists = torch_private.rnn_lists(module)
        self._sources = [(source, source.copy()) for source in torch_private.higher_weights(module)]
        self._everything = None if copies is None else vars(module).copy()
        self._nested = None if copies is None else Snapshot([module])
        if copies is None:
            self._plain = {key: _loosely(v) for key, v in vars(module).items() if isinstance(v, Tensor)}
            # Batch and spectral norm write vectors as they train. Larger buffers are masks and tables.
            buffers = self._buffers.values() if module.training else ()
            self._values = {id(b): b.detach().clone() for b in buffers if _is_plain_vector(b)}
        else:
            self._plain = {}
            with torch.enable_grad():
                self._values = {id(b): _copy(b, copies) for b in self._buffers.values() if b is not None}

    def swapped(self) -> bool:
        """Whether the module's parameters are other tensors by now."""
        if self._sources:  # Such a module holds nothing but fast weights.
            return True
        now = dict(torch_private.tensor_tables(self.module)[0].items())
        return any(now.get(key) is not value for key, value in self._parameters.items()) or any(
            key in now for key in self._plain
        )

    def edits(self, fresh: dict[int, Tensor]) -> list[Edit]:
        """What makes the module hold it again. Buffers get throwaway copies, kept in `fresh` by their ids."""
        attributes = dict.fromkeys((*self._parameters, *self._buffers), ABSENT)
        if self._everything is not None:
            attributes |= dict.fromkeys(vars(self.module), ABSENT) | self._everything
        attributes |= {key: value for key, held in self._plain.items() if (value := held()) is not None}
        attributes |= {key: value.copy() for key, value in self._lists.items()}
        if self.module.training != self._training:
            attributes["training"] = self._training
        fresh |= {key: value.clone() for key, value in self._values.items() if key not in fresh}
        buffers = {key: fresh.get(id(buffer), buffer) for key, buffer in self._buffers.items()}
        tables = vars(self.module), *torch_private.tensor_tables(self.module)
        edits = [] if self._nested is None else self._nested.reversals(nested=True)
        edits += [(source, slice(None), contents) for source, contents in self._sources]
        return edits + [
            (table, key, value)
            for table, contents in zip(tables, (attributes, self._parameters, buffers), strict=True)
            for key, value in contents.items()
            if read(table, key) is not value
        ]


def revisit(held: list[HeldState], thread: int, fn: Callable[[], T], *, traceless: bool = False) -> T:
    """Call `fn` while the modules hold what they held in `thread`. `traceless` undoes what it stores."""
    modules, fresh = [state.module for state in held], dict[int, Tensor]()
    with Turn(modules, thread):
        edited = partial(with_edits, [edit for state in held for edit in state.edits(fresh)], fn)
        return Snapshot(modules if traceless else ()).keep(edited)


def _copy(buffer: Tensor, copies: BufferCopies) -> Tensor:
    """Blocks share one copy of a constant mask. Batch norm writes its vectors without counting."""
    if buffer.ndim < 2 or buffer.is_inference():
        return buffer.clone()
    writes = torch_private.version(buffer)
    if id(buffer) not in copies or copies[id(buffer)][1] != writes:
        copies[id(buffer)] = buffer, writes, buffer.clone()
    return copies[id(buffer)][2]


def _is_plain_vector(buffer: Tensor | None) -> bool:
    return not (buffer is None or nn.parameter.is_lazy(buffer) or buffer.requires_grad or buffer.ndim > 1)


def _loosely(tensor: Tensor) -> Callable[[], Tensor | None]:
    """Keep a plain attribute only while some graph uses it.

    It may be a fast weight, or the last step's activation, which would keep every earlier step alive.
    """
    if tensor.grad_fn is None or torch_private.transforms_active():
        return lambda: tensor
    stand_ins = tensor.grad_fn.metadata.setdefault("maml stand-ins", {})  # type: ignore[attr-defined]
    if tensor.output_nr not in stand_ins:
        stand_ins[tensor.output_nr] = tensor.detach().requires_grad_()
    itself, stand_in = weakref.ref(tensor), weakref.ref(stand_ins[tensor.output_nr])
    return lambda: stand_in() if itself() is None else itself()
