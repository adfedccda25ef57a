"""A recorded call as a flat list of operators, and the FX graph that runs it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from maml.torch_private import facts_of, is_operator
from maml.trees import map_instances

_aten = torch.ops.aten

# Takes a program's inputs, and gives its outputs.
Run = Callable[..., Sequence[Tensor]]


class Layout(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    #: Whether it is a lazily conjugated or negated view.
    lazy: bool

    @classmethod
    def of(cls, t: Tensor) -> "Layout":
        return cls(
            tuple(t.shape), t.stride(), int(t.storage_offset()), t.dtype, t.device, t.is_conj() or t.is_neg()
        )

    def empty(self) -> Tensor:
        return torch.empty_strided(self.size, self.stride, dtype=self.dtype, device=self.device)


@dataclass(eq=False)
class Value:
    """A tensor of the program. A value whose layout is None stands for a random generator."""

    number: int
    layout: Layout | None
    #: The value whose memory this one is a view of.
    base: "Value | None" = None

    @property
    def root(self) -> "Value":
        return self.base or self

    @property
    def elements(self) -> int:
        return prod(self.layout.size) if self.layout else 0

    def __repr__(self) -> str:
        return f"%{self.number}"


@dataclass(frozen=True)
class Step:
    #: An ATen operator, or a function of the library's that is called whole, such as a routed convolution.
    operator: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: A value, or a list of them in which None stands for anything that is no new tensor.
    result: Any
    writes: tuple[Value, ...] = field(default=(), repr=False)
    #: Whether the step must run even if nothing reads its result: it draws random numbers, or may raise.
    lasting: bool = field(default=False, repr=False)

    @cached_property
    def reads(self) -> list[Value]:
        return values_in([*self.args, *self.kwargs.values()])

    @cached_property
    def makes(self) -> list[Value]:
        return values_in(self.result)

    @property
    def is_view(self) -> bool:
        return any(value.base for value in self.makes)

    @property
    def devices(self) -> set[torch.device]:
        return {value.layout.device for value in (*self.reads, *self.makes) if value.layout}

    @property
    def name(self) -> str:
        return facts_of(self.operator).name if is_operator(self.operator) else self.operator.__name__

    def reading(self, others: dict[Value, Value]) -> "Step":
        """The step with each value that it reads exchanged for its entry in `others`, if it has one."""
        if others.keys().isdisjoint(self.reads):
            return self
        args, kwargs = map_instances(lambda value: others.get(value, value), (self.args, self.kwargs), Value)
        return replace(self, args=args, kwargs=kwargs)


@dataclass(frozen=True)
class Program:
    inputs: list[Value]
    steps: list[Step]
    outputs: list[Value]

    @cached_property
    def written(self) -> list[int]:
        """The places of the inputs that the program writes to."""
        roots = {value.root for step in self.steps for value in step.writes}
        return [place for place, value in enumerate(self.inputs) if value in roots]

    @cached_property
    def streams(self) -> list[int | torch.device]:
        """The random streams that the program may use: devices, and the places of generator inputs."""
        generators = [place for place, value in enumerate(self.inputs) if value.layout is None]
        drawing = (value for step in self.steps if step.lasting for value in (*step.makes, *step.writes))
        devices = {torch.device("cpu"), *(value.layout.device for value in drawing if value.layout)}
        return [*devices - {torch.device("meta")}, *generators]

    def cleaned(self) -> "Program":
        """The program without dead code: steps that no output, write to an input or random draw needs."""
        needed, memory = set(self.outputs), {*self.inputs, *(value.root for value in self.outputs)}
        kept = []
        for step in reversed(self.steps):
            if (
                step.lasting
                or not needed.isdisjoint(step.makes)
                or any(v.root in memory for v in step.writes)
            ):
                kept.append(step)
                needed.update(step.reads)
                memory.update(value.root for value in step.reads)
        return replace(self, steps=kept[::-1])

    def slice(self) -> "Program":
        """Only the steps that the outputs depend on, without the program's other effects."""
        steps = [replace(step, lasting=False) for step in self.steps]
        steps = Program([], steps, self.outputs).cleaned().steps
        read = {*self.outputs, *(value for step in steps for value in step.reads)}
        return Program([value for value in self.inputs if value in read], steps, self.outputs)

    def tidied(self) -> "Program":
        """The cleaned program without unused inputs, renumbered so that equal work has an equal `repr`."""
        steps = self.cleaned().steps
        values = dict.fromkeys([*(v for step in steps for v in (*step.reads, *step.makes)), *self.outputs])
        for number, value in enumerate(values):
            value.number = number
        inputs = set(self.inputs)
        return Program([value for value in values if value in inputs], steps, self.outputs)

    def with_fewer_views(self) -> "Program":
        """The program with each chain of views merged. Over half of a batched step's operators are views."""
        known: dict[tuple[Value, Layout | None], Value] = {}
        same: dict[Value, Value] = {}
        steps, inputs, outputs = [], set(self.inputs), set(self.outputs)
        for step in self.steps:
            step, view = step.reading(same), step.result
            if isinstance(view, Value) and (base := view.base) and base.layout and (layout := view.layout):
                known.setdefault((base, base.layout), base)
                # An output must be a tensor of its own, as `parameter.detach()` is.
                if (base, layout) in known and view not in outputs:
                    same[view] = known[base, layout]
                    continue
                known[base, layout] = view
                # An input's offset may differ from call to call, and a view keeps it if none is given.
                moved = layout.offset != base.layout.offset
                if layout[3:] == base.layout[3:] and not (moved and base in inputs):
                    geometry = (list(layout.size), list(layout.stride), *[layout.offset] * moved)
                    step = Step(_aten.as_strided.default, (base, *geometry), {}, view)
            steps.append(step)
        return replace(self, steps=steps).cleaned()

    def as_graph(
        self,
        callee: Callable[[Any], Any] = lambda operator: operator,
        library: Callable[[Step], Callable[..., Any]] | None = None,
    ) -> fx.GraphModule:
        """An FX graph from the inputs to a tuple of outputs.

        It calls `callee(op)` for each ATen operator, and `library(step)` with the tensors of any other step.
        """
        graph = fx.Graph()
        nodes = {value: graph.placeholder(f"input_{place}") for place, value in enumerate(self.inputs)}
        for step in self.steps:
            if is_operator(step.operator):
                args, kwargs = map_instances(nodes.__getitem__, (step.args, step.kwargs), Value)
                node = graph.call_function(callee(step.operator), args, kwargs)
            else:
                function = (library or on_tensors)(step)
                node = graph.call_function(function, tuple(nodes[value] for value in step.reads))
            _name_results(graph, node, step.result, nodes)
        graph.output(tuple(nodes[value] for value in self.outputs))
        return fx.GraphModule(torch.nn.Module(), graph)

    def as_function(self) -> Run:
        """The quickest way to run the operators as they are."""
        quicker = {_aten.as_strided.default: torch.as_strided}
        return self.with_fewer_views().as_graph(lambda op: quicker.get(op, op)).forward  # type: ignore[no-any-return]


class Accesses:
    """Tracks the steps that read and write each piece of memory, to tell which must keep their order."""

    def __init__(self) -> None:
        self._writer: dict[Hashable, int] = {}
        self._readers: defaultdict[Hashable, list[int]] = defaultdict(list)

    def add(self, place: int, read: set[Hashable], written: set[Hashable]) -> set[int]:
        """Note the next step, and return the places of the earlier ones that it must follow."""
        before = {self._writer[name] for name in read | written if name in self._writer}
        for name in written:
            before.update(self._readers.pop(name, ()))
            self._writer[name] = place
        for name in read - written:
            self._readers[name].append(place)
        return before


def values_in(tree: Any) -> list[Value]:
    found: list[Value] = []
    map_instances(found.append, tree, Value)
    return found


def _name_results(graph: fx.Graph, node: fx.Node, result: Any, nodes: dict[Value, fx.Node]) -> None:
    if isinstance(result, Value):
        nodes[result] = node
    elif result is not None:
        for place, part in enumerate(result):
            if part is not None:
                _name_results(graph, graph.call_function(getitem, (node, place)), part, nodes)


def on_tensors(step: Step) -> Callable[..., Any]:
    """A library step as a function of its tensors alone, as FX cannot write other objects out as source."""
    function, given = step.operator, step.args

    def library_step(*tensors: Tensor) -> Any:
        supply = iter(tensors)
        return function(*[next(supply) if type(argument) is Value else argument for argument in given])

    return library_step
