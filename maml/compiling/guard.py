"""Check, before each replay, that tensors and Python state are as the recorded call found them."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, compress, count
from operator import call, is_not
from typing import Any

import torch
from torch import Tensor, nn

from maml import torch_private
from maml.compiling.python_state import Contents, GuardedState
from maml.compiling.structure import is_constant, is_same, take_apart
from maml.state.edits import ABSENT


def describe(tensor: Any) -> tuple[Any, ...] | None:
    """The metadata of a tensor that a call may depend on. None for what is no tensor."""
    if not isinstance(tensor, Tensor):
        return None
    if tensor.layout is not torch.strided or tensor.is_nested or nn.parameter.is_lazy(tensor):
        return type(tensor), tensor.layout
    graph = tensor.requires_grad and (tensor.is_leaf, torch_private.hooks_of(tensor))
    attributes = tensor.__dict__ and _identities(tensor.__dict__)
    layout = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
    return layout, graph, tensor.is_conj(), type(tensor), attributes or None


def _identities(attributes: dict[str, Any]) -> Any:
    tensors: list[Tensor] = []
    return take_apart(attributes, tensors, lambda value: True), tuple(map(id, tensors))


def grad_of(tensor: Any) -> Tensor | None:
    return tensor.grad if isinstance(tensor, Tensor) and tensor.is_leaf else None


def ties(things: Iterable[Any]) -> list[int]:
    """For each thing, the place where it first appears."""
    first: dict[int, int] = {}
    return list(map(first.setdefault, map(id, things), count()))


@dataclass
class Guard:
    """Checks that all is as before the recorded call. A tensor may be another with equal metadata."""

    readers: list[Callable[[], Iterable[Any]]]
    #: For each value that the readers give, whether it was a tensor, and whether not.
    is_tensor: list[bool]
    is_other: list[bool]
    #: The values that were no tensors, and their names.
    others: list[Any]
    names: list[str]
    #: Tensors that the call read from places that cannot change, such as a tuple.
    fixed: list[Tensor] = field(default_factory=list)
    descriptions: list[Any] = field(default_factory=list)
    ties: list[int] = field(default_factory=list)
    #: The places of the distinct tensors and of the missing gradients, and a quick check that they still fit.
    _shortcut: tuple[list[int], list[int], Callable[[list[Any]], bool]] | None = None

    @classmethod
    def of(cls, state: GuardedState, getters: Iterable[Any]) -> tuple["Guard", list[Tensor]]:
        """A guard of the Python state, and the tensors that this state held before the call."""
        readers: list[Callable[[], Iterable[Any]]] = []
        named: list[tuple[str, Any]] = []
        # Namespaces of one type are read by one `map`, which runs no Python: a large model has thousands.
        for kind, group in _grouped(state.entries, lambda entries: type(entries.namespace)):
            namespaces = [entries.namespace for entries in group for _ in entries.before]
            keys = [key for entries in group for key in entries.before]
            readers.append(partial(map, kind.get, namespaces, keys, [ABSENT] * len(keys)))
            named += [item for entries in group for item in entries.before.items()]
        for read, group in _grouped(state.contents, lambda held: len if _is_empty(held) else held.read):
            owners = [held.owner for held in group]
            readers.append(partial(map, len, owners) if read is len else partial(_read_each, read, owners))
            named += [(held.label, value) for held in group for value in held.before]
        readers.append(partial(iter, [ABSENT]))  # A sentinel, which shifts if the last container grows.
        named.append(("a container", ABSENT))
        for getter in getters:
            with suppress(TypeError, RuntimeError):  # A getter that needs arguments is not guarded.
                if is_constant(value := getter()):
                    readers.append(partial(map, call, [getter]))
                    named.append((getter.__name__, value))
        is_tensor = [issubclass(type(value), Tensor) for _, value in named]
        is_other = [not flag for flag in is_tensor]
        names, values = [name for name, _ in named], [value for _, value in named]
        others = list(compress(values, is_other))
        guard = cls(readers, is_tensor, is_other, others, list(compress(names, is_other)))
        return guard, list(compress(values, is_tensor))

    def gather(self, arguments: list[Tensor]) -> list[Any] | str:
        """The arguments, the other tensors, and the `.grad` of each. If the guard fails, what has changed."""
        values = list(chain.from_iterable(map(call, self.readers)))
        others = list(compress(values, self.is_other))
        for place in compress(count(), map(is_not, others, self.others)):
            if not is_same(others[place], self.others[place]):
                return f"`{self.names[place]}`"
        tensors = [*arguments, *compress(values, self.is_tensor), *self.fixed]
        tensors += list(map(grad_of, tensors))
        if ties(tensors) != self.ties or not self._fit(tensors):
            return "the shape, dtype, strides, requires_grad or .grad of a tensor"
        return tensors

    def _fit(self, tensors: list[Any]) -> bool:
        """Whether the tensors fit their descriptions. Those that first did serve to check others in C++."""
        if self._shortcut:
            present, absent, are_alike = self._shortcut
            if all(tensors[p] is None for p in absent) and are_alike(list(map(tensors.__getitem__, present))):
                return True
        places = dict.fromkeys(self.ties)
        if [describe(tensors[place]) for place in places] != self.descriptions:
            return False
        if self._shortcut is None:
            present = [place for place in places if tensors[place] is not None]
            absent = [place for place in places if tensors[place] is None]
            self._shortcut = present, absent, torch_private.metadata_check([tensors[p] for p in present])
        return True


def _grouped(things: Iterable[Any], key: Callable[[Any], Any]) -> Iterable[tuple[Any, list[Any]]]:
    groups = defaultdict(list)
    for thing in things:
        groups[key(thing)].append(thing)
    return groups.items()


def _read_each(read: Callable[[Any], Iterable[Any]], owners: list[Any]) -> Iterable[Any]:
    return chain.from_iterable(map(read, owners))


def _is_empty(held: Contents) -> bool:
    """Whether a container was empty, so that its length is guard enough. Most are modules' hook tables."""
    return (
        type(held.owner) in (dict, OrderedDict, list, set)
        and held.read is not tuple
        and len(held.before) == 1
    )


def shares_memory(inputs: Sequence[Any], extents: Sequence[int], written: Sequence[int]) -> bool:
    """Whether an input that is written to overlaps another. `extents` are the inputs' lengths in bytes."""
    writes = set(written)
    spans = sorted([(inputs[p].data_ptr(), size, p in writes) for p, size in enumerate(extents) if size])
    end_of_any = end_of_written = 0
    for start, size, is_written in spans:
        if start < (end_of_any if is_written else end_of_written):
            return True
        if (end := start + size) > end_of_any:
            end_of_any = end
        if is_written:  # It overlaps no earlier one, so it ends last.
            end_of_written = end
    return False
