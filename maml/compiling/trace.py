"""Record one call as a `Trace`: its program, its guard, and the effects that a replay must reproduce."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from maml import torch_private
from maml.compiling.guard import Guard, describe, grad_of, ties
from maml.compiling.program import Program, Run
from maml.compiling.python_state import GuardedState
from maml.compiling.python_tracer import PythonTracer, located
from maml.compiling.recorder import Recorder
from maml.compiling.structure import classes_in, notes_in, objects_in, put_together, take_apart
from maml.functional.python_state import version_of
from maml.randomness import RandomState, foreign_streams
from maml.trees import Structure

# The guard checks every tensor that the call could reach. With more unused ones, a replay would not pay.
_SPARE_TENSORS, _SPARE_TENSORS_PER_OPERATOR = 2000, 4


class _Met(NamedTuple):
    """A tensor as the call found it."""

    tensor: Tensor
    description: Any
    requires_grad: bool
    grad: Tensor | None
    address: int
    version: int


class Branch(NamedTuple):
    """An `if` on a mask. It is checked before a replay, as the wrong way may hit a fatal GPU assertion."""

    condition: Run
    #: For each of the condition's inputs, its place among the guard's tensors, or the tensor itself.
    sources: list[Any]
    taken: bool


@dataclass
class Trace:
    program: Program
    guard: Guard
    modules: list[nn.Module]
    #: For each input of the program, its place among the guard's tensors, or the thing itself.
    sources: list[Any]
    #: For each input, whether the function holds it from call to call: it is no argument and no `.grad`.
    held: list[bool]
    form: Structure
    #: The outputs are the result's tensors, then one for each of `stores`, then one for each assumption.
    results: int
    #: Where each stored output goes: the `.grad` of the guard's tensor at a place, or a container's key.
    stores: list[int | tuple[Any, Any]]
    assumed: list[bool]
    answers: list[bool]
    #: Places whose `.grad` is cleared, whose `requires_grad` is set, and whose writes autograd must learn of.
    cleared: list[int]
    flagged: list[tuple[int, bool]]
    touched: list[int]
    #: Flags that the call sets, such as a module's mode: a container, a key and the value.
    switches: list[tuple[Any, Any, bool]]
    #: Whether the function could catch an error that an operator raises for other values.
    catches: bool
    branches: list[Branch]

    def inputs(self, tensors: list[Any]) -> list[Any]:
        return _picked(tensors, self.sources)

    def takes_same_branches(self, tensors: list[Any]) -> bool:
        return all(bool(b.condition(*_picked(tensors, b.sources))[0]) is b.taken for b in self.branches)

    def holds(self, outputs: Sequence[Tensor]) -> bool:
        """Whether each flag of `guard_value` has the value in this replay that it had when recorded."""
        return list(map(bool, outputs[self.results + len(self.stores) :])) == self.assumed

    def finish(self, tensors: list[Any], outputs: Sequence[Tensor]) -> Any:
        """Apply the effects outside the program, such as setting `.grad`, and build the call's result."""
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


def _picked(tensors: list[Any], sources: list[Any]) -> list[Any]:
    return [tensors[source] if type(source) is int else source for source in sources]


def _same_constant(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, torch.Generator):
        return torch_private.generator_identity(ours) == torch_private.generator_identity(theirs)
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
        return ours.shape == theirs.shape and bool(((ours == theirs) | (ours != ours)).all())
    return type(ours) is type(theirs)


class Recording:
    """A recording in progress. Make one call within `watching`, then ask for its `trace`."""

    def __init__(self, function: Callable[..., Any], form: Structure, arguments: list[Tensor]) -> None:
        self._arguments, self._met, self._hooks = arguments, dict[int, _Met](), ExitStack()
        self.recorder = Recorder(self._meet)
        #: Why this call cannot be replayed though the next may be, as a first call often sets things up.
        #: It completes "It ...".
        self.unrepeatable: str | None = None
        self._state = GuardedState(self._meet, self.refuse)
        self._tracer = PythonTracer(self._state, self.refuse, notes_in(form))
        #: What the program's inputs and outputs stood for in this call.
        self.inputs: list[Any] = []
        self.outputs: list[Tensor] = []
        self._state.explore("the function", function)
        self._state.explore("a global hook", torch_private.global_hooks())
        for value in (*objects_in(form), *classes_in(form), *arguments):
            self._state.explore("an argument", value)

    def refuse(self, reason: str) -> None:
        self.unrepeatable = self.unrepeatable or located(reason)

    @contextmanager
    def watching(self) -> Iterator[None]:
        foreign = RandomState(foreign_streams())
        with self._hooks, self._tracer.tracing(), self.recorder:
            yield
        if foreign.has_moved():
            self.refuse("draws random numbers from Python or NumPy")

    def _meet(self, tensor: Tensor) -> None:
        if id(tensor) in self._met:
            return
        with torch_private.unintercepted():
            grad, description = grad_of(tensor), describe(tensor)
            self._met[id(tensor)] = _Met(tensor, description, tensor.requires_grad, grad, *_marks(tensor))
            if tensor.grad_fn is not None:
                reason = "differentiates through a graph that was built before the call"
                hook = tensor.grad_fn.register_prehook(lambda _: self.recorder.refuse(reason))
                self._hooks.callback(hook.remove)
        if grad is not None:
            self._meet(grad)

    def trace(self, result: Any) -> Trace | None:
        """The finished trace, or None if the recorder has an obstacle or the call is `unrepeatable`."""
        recorder = self.recorder
        form = take_apart(result, self.outputs, self._state.knows)
        results = len(self.outputs)
        for found in objects_in(form):
            if not self._state.knows(found):
                recorder.refuse(
                    f"returns a {type(found).__name__}, not tensors in tuples, dicts or dataclasses"
                )
        if recorder.obstacle or self.unrepeatable:
            return None
        self._state.read_holders({key for key in self._met if not self._state.knows(self._met[key].tensor)})
        entries, switches = self._changed_entries()
        guard, tensors = self._guard()
        places = {id(tensor): place for place, tensor in reversed(list(enumerate(tensors)))}
        met = [(places[key], was) for key, was in self._met.items()]
        regraded = [(place, now) for place, was in met if (now := grad_of(was.tensor)) is not was.grad]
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
            self.refuse("changes a tensor's .data")
        spare = _SPARE_TENSORS + _SPARE_TENSORS_PER_OPERATOR * len(recorder.steps)
        if len(self._met) > len(recorder.inputs) + spare:
            self.refuse(f"can reach {len(self._met):,} tensors, too many to check in every call")
        outputs = [*map(recorder.value_of, self.outputs), *(flag for flag, _ in recorder.assumptions)]
        if recorder.obstacle or self.unrepeatable:
            return None

        def sources_of(program: Program) -> list[Any]:
            return [places.get(id(thing), thing) for thing in map(recorder.inputs.get, program.inputs)]

        # The branches are built first, as `tidied` renumbers the values.
        branches = [Branch(part.as_function(), sources_of(part), taken) for part, taken in recorder.branches]
        program = Program(list(recorder.inputs), recorder.steps, outputs).tidied()
        self.inputs, sources = [recorder.inputs[value] for value in program.inputs], sources_of(program)
        held = range(len(self._arguments), len(tensors) // 2)
        return Trace(
            program,
            guard,
            self._state.modules,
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
            self._tracer.catches,
            branches,
        )

    def _changed_entries(self) -> tuple[list[tuple[Any, Tensor]], list[tuple[Any, Any, bool]]]:
        """The tensors and the flags that the call has stored in place of others."""
        tensors, flags = [], []
        for change in self._state.changes():
            if change.target and isinstance(change.before, Tensor) and isinstance(change.after, Tensor):
                tensors.append((change.target, change.after))
            elif change.target and type(change.before) is bool and type(change.after) is bool:
                flags.append((*change.target, change.after))
            else:
                self.refuse(f"changes `{change.name}` in each call, which a replay would not")
        return tensors, flags

    def _guard(self) -> tuple[Guard, list[Any]]:
        """The guard, and the tensors that it would have gathered before the call."""
        guard, held = Guard.of(self._state, self._tracer.getters)
        for tensor in held:
            self._meet(tensor)
        tensors: list[Any] = [*self._arguments, *held]
        placed = {*map(id, tensors), *(id(was.grad) for was in self._met.values())}
        guard.fixed = [was.tensor for key, was in self._met.items() if key not in placed]
        tensors += guard.fixed
        tensors += [self._met[id(tensor)].grad for tensor in tensors]
        guard.ties = ties(tensors)
        once = (tensors[place] for place in dict.fromkeys(guard.ties))
        guard.descriptions = [None if t is None else self._met[id(t)].description for t in once]
        return guard, tensors


def _marks(tensor: Tensor) -> tuple[int, int]:
    """The address and the version counter of a plain dense tensor. Zeros for any other."""
    if len(describe(tensor) or ()) == 2 or type(tensor) not in (Tensor, nn.Parameter):
        return 0, 0
    return tensor.data_ptr(), version_of(tensor)
