"""One recorded call: when it holds for another, and how to have that call's effects without making it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, compress, count
from operator import call, is_not
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from maml import torch_private
from maml.compiling.program import Program
from maml.compiling.recorder import Recorder
from maml.compiling.structure import Form, notes_in, objects_in, put_together, take_apart
from maml.compiling.surroundings import Surroundings, Table, is_same
from maml.randomness import RandomState, foreign_streams


def describe(tensor: Any) -> tuple[Any, ...] | None:
    """All about a tensor, but for its values, that a call may depend on."""
    if not isinstance(tensor, Tensor):
        return None
    if tensor.layout is not torch.strided or tensor.is_nested or nn.parameter.is_lazy(tensor):
        return type(tensor), tensor.layout
    graph = tensor.requires_grad and (tensor.is_leaf, torch_private.hooks_of(tensor))
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, graph, tensor.is_conj(), type(tensor)


def _grad_of(tensor: Any) -> Tensor | None:
    return tensor.grad if isinstance(tensor, Tensor) and tensor.is_leaf else None


def _ties(things: Iterable[Any]) -> list[int]:
    """For each, the place where it first appears."""
    first: dict[int, int] = {}
    return list(map(first.setdefault, map(id, things), count()))


class _Met(NamedTuple):
    """A tensor as the call found it."""

    tensor: Tensor
    description: Any
    requires_grad: bool
    grad: Tensor | None
    address: int
    version: int


@dataclass
class Guard:
    """Whether things stand as they did before a recorded call. Tensors may be others of the same kind."""

    readers: list[Callable[[], Iterable[Any]]]
    names: list[str]
    #: For each value that the readers give, whether it was a tensor, and whether not. Then those others.
    is_tensor: list[bool]
    is_other: list[bool]
    others: list[Any]
    #: Tensors that the call read from places that cannot change, or that the search did not reach.
    fixed: list[Tensor]
    descriptions: list[Any] = field(default_factory=list)
    ties: list[int] = field(default_factory=list)

    def gather(self, arguments: list[Tensor]) -> list[Any] | str:
        """The arguments, the other tensors, and then the `.grad` of each. Or else what has changed."""
        values = list(chain.from_iterable(map(call, self.readers)))
        others = list(compress(values, self.is_other))
        for place in compress(count(), map(is_not, others, self.others)):
            if not is_same(others[place], self.others[place]):
                return f"`{self.names[place]}`"
        tensors = [*arguments, *compress(values, self.is_tensor), *self.fixed]
        tensors += list(map(_grad_of, tensors))
        if _ties(tensors) != self.ties or list(map(describe, self._each_once(tensors))) != self.descriptions:
            return "the shape, dtype, strides, requires_grad or .grad of a tensor"
        return tensors

    def _each_once(self, tensors: list[Any]) -> Iterable[Any]:
        return map(tensors.__getitem__, dict.fromkeys(self.ties))


@dataclass
class Trace:
    program: Program
    guard: Guard
    modules: list[nn.Module]
    #: For each input of the program, its place among the guard's tensors, or the thing itself.
    sources: list[Any]
    #: And whether the function holds it from call to call: it is neither an argument nor a `.grad`.
    held: list[bool]
    form: Form
    #: The outputs are the result's tensors, then one for each of `stores`, then one for each assumption.
    results: int
    #: A place among the guard's tensors, whose `.grad` is set, or a container and a key.
    stores: list[int | tuple[Any, Any]]
    assumed: list[bool]
    answers: list[bool]
    #: Places whose `.grad` is cleared, whose `requires_grad` is set, and whose writes autograd must learn of.
    cleared: list[int]
    flagged: list[tuple[int, bool]]
    touched: list[int]
    #: Flags that the call sets, such as a module's mode: a container, a key and the value.
    switches: list[tuple[Any, Any, bool]]

    def inputs(self, tensors: list[Any]) -> list[Any]:
        return [tensors[source] if type(source) is int else source for source in self.sources]

    def holds(self, outputs: Sequence[Tensor]) -> bool:
        """Whether the shortcuts that the recorded call took were open to the replay too."""
        return list(map(bool, outputs[self.results + len(self.stores) :])) == self.assumed

    def finish(self, tensors: list[Any], outputs: Sequence[Tensor]) -> Any:
        """Have the effects that the program itself does not have, and give the call's result."""
        for place, flag in self.flagged:
            tensors[place].requires_grad_(flag)
        for place in self.cleared:
            tensors[place].grad = None
        for store, output in zip(self.stores, outputs[self.results :], strict=False):
            if isinstance(store, int):
                tensors[store].grad = output
            else:
                store[0][store[1]] = output
        for container, key, value in self.switches:
            container[key] = value
        torch.autograd.graph.increment_version([tensors[place] for place in self.touched])
        return put_together(self.form, iter(outputs))

    def repeats(self, other: "Trace") -> bool:
        """Whether both calls ran the same operators, with the same numbers from Python."""
        return (
            self.form == other.form
            and repr(self.program) == repr(other.program)
            and all(map(_same_constant, self.sources, other.sources))
        )


def _same_constant(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, torch.Generator):
        return torch_private.generator_identity(ours) == torch_private.generator_identity(theirs)
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
        return ours.shape == theirs.shape and bool(((ours == theirs) | (ours != ours)).all())
    return type(ours) is type(theirs)


class Recording:
    """Make one call within `watching`, then ask for its `trace`."""

    def __init__(self, function: Callable[..., Any], form: Form, arguments: list[Tensor]) -> None:
        self._arguments, self._met, self._hooks = arguments, dict[int, _Met](), ExitStack()
        self.recorder = Recorder(self._meet)
        self._surroundings = Surroundings(self._meet, self.recorder.refuse, notes_in(form))
        #: Python state that the call changed in a way that no replay can. A first call may be setting up.
        self.changed: str | None = None
        #: What the program's inputs and outputs stood for in this call.
        self.inputs: list[Any] = []
        self.outputs: list[Tensor] = []
        for value in (function, *objects_in(form), *arguments):
            self._surroundings.explore("an argument", value)

    @contextmanager
    def watching(self) -> Iterator[None]:
        foreign = RandomState(foreign_streams())
        with self._hooks, self._surroundings.following(), self.recorder:
            yield
        if foreign.has_moved():
            self.recorder.refuse("draws random numbers from Python or NumPy")

    def _meet(self, tensor: Tensor) -> None:
        if id(tensor) in self._met:
            return
        with torch_private.unintercepted():
            grad, description = _grad_of(tensor), describe(tensor)
            self._met[id(tensor)] = _Met(tensor, description, tensor.requires_grad, grad, *_marks(tensor))
            if tensor.grad_fn is not None:
                reason = "differentiates through a graph that was built before the call"
                hook = tensor.grad_fn.register_prehook(lambda _: self.recorder.refuse(reason))
                self._hooks.callback(hook.remove)
        if grad is not None:
            self._meet(grad)

    def trace(self, result: Any) -> Trace | None:
        """None if the recorder has an obstacle, or if something has `changed`."""
        recorder = self.recorder
        form = take_apart(result, self.outputs, self._surroundings.knows)
        results = len(self.outputs)
        for found in objects_in(form):
            if not self._surroundings.knows(found):
                recorder.refuse(
                    f"returns a {type(found).__name__}, not tensors in tuples, dicts or dataclasses"
                )
        entries, switches = self._changed_entries()
        guard, tensors = self._guard()
        places = {id(tensor): place for place, tensor in reversed(list(enumerate(tensors)))}
        met = [(places[key], was) for key, was in self._met.items()]
        regraded = [(place, now) for place, was in met if (now := _grad_of(was.tensor)) is not was.grad]
        stores: list[tuple[Any, Tensor]] = [
            *entries,
            *((p, grad) for p, grad in regraded if grad is not None),
        ]
        self.outputs += [tensor for _, tensor in stores]
        for tensor in self.outputs:
            if (
                tensor.grad_fn is not None
                and id(tensor) not in self._met
                and not torch_private.is_spent(tensor)
            ):
                recorder.refuse(
                    "returns or stores a tensor that can still be differentiated. "
                    "Call backward() inside it, or detach() that tensor"
                )
        if any(_marks(was.tensor)[0] != was.address for _, was in met):
            self.changed = self.changed or "a tensor's .data"
        outputs = [*map(recorder.value_of, self.outputs), *(flag for flag, _ in recorder.assumptions)]
        if recorder.obstacle or self.changed:
            return None
        program = Program(list(recorder.inputs), recorder.steps, outputs).tidied()
        self.inputs = [recorder.inputs[value] for value in program.inputs]
        sources: list[Any] = [places.get(id(thing), thing) for thing in self.inputs]
        held = range(len(self._arguments), len(tensors) // 2)
        return Trace(
            program,
            guard,
            self._surroundings.modules,
            sources,
            [type(source) is not int or source in held for source in sources],
            form,
            results,
            [store for store, _ in stores],
            [value for _, value in recorder.assumptions],
            recorder.answers,
            [place for place, grad in regraded if grad is None],
            [(p, not was.requires_grad) for p, was in met if was.tensor.requires_grad != was.requires_grad],
            [place for place, was in met if _marks(was.tensor)[1] != was.version],
            switches,
        )

    def _changed_entries(self) -> tuple[list[tuple[Any, Tensor]], list[tuple[Any, Any, bool]]]:
        """The tensors and the flags that the call has stored in place of others."""
        tensors, flags = [], []
        for table, key, before, after in self._surroundings.changes():
            target = _target(table, key)
            if target and isinstance(before, Tensor) and isinstance(after, Tensor):
                tensors.append((target, after))
            elif target and type(before) is bool and type(after) is bool:
                flags.append((*target, after))
            else:
                self.changed = self.changed or f"`{table.name(key)}`"
        return tensors, flags

    def _guard(self) -> tuple[Guard, list[Any]]:
        """With the tensors that it would have gathered before the call."""
        # Most containers are a module's empty tables of hooks, and one reader takes all their lengths.
        empty = [table for table in self._surroundings.tables if table.label and len(table.before) == 1]
        full = [table for table in self._surroundings.tables if len(table.before) > bool(table.label)]
        tables = [*full, *empty]
        values = [value for table in tables for value in table.before.values()]
        names = [table.name(key) for table in tables for key in table.before]
        is_tensor = [isinstance(value, Tensor) for value in values]
        is_other = [not flag for flag in is_tensor]
        tensors: list[Any] = [*self._arguments, *compress(values, is_tensor)]
        placed = {*map(id, tensors), *(id(was.grad) for was in self._met.values())}
        fixed = [was.tensor for key, was in self._met.items() if key not in placed]
        tensors += fixed
        tensors += [self._met[id(tensor)].grad for tensor in tensors]
        readers = [table.reader() for table in full]
        readers.append(partial(map, len, [table.container for table in empty]))
        others = list(compress(values, is_other))
        guard = Guard(readers, list(compress(names, is_other)), is_tensor, is_other, others, fixed)
        guard.ties = _ties(tensors)
        once = (tensors[place] for place in dict.fromkeys(guard.ties))
        guard.descriptions = [None if t is None else self._met[id(t)].description for t in once]
        return guard, tensors


def _marks(tensor: Tensor) -> tuple[int, int]:
    """Its address, and its count of writes."""
    if len(describe(tensor) or ()) == 2 or type(tensor) not in (Tensor, nn.Parameter):
        return 0, 0
    return tensor.data_ptr(), 0 if tensor.is_inference() else torch_private.version(tensor)


def _target(table: Table, key: Any) -> tuple[Any, Any] | None:
    """The container and key under which to store an entry of `table`, if it can be stored."""
    container = table.container
    if table.label is None:
        return (container, key) if hasattr(container, "__setitem__") else None
    # The entries are the length, the items and, of a dict, the values.
    size = table.before[0]
    if isinstance(container, dict):
        return (container, table.before[key - size]) if key > size else None
    return (container, key - 1) if isinstance(container, list) else None
