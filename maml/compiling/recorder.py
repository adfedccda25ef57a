"""Write down the operators of a call while it really runs.

`make_fx` does much the same, but patches `nn.Module` for every thread and stops the call at the first value
that it cannot follow. Here the call always runs to its end, once, so a failed recording costs nothing.
"""

from collections.abc import Callable
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from maml.compiling.program import Layout, Program, Step, Value, values_in
from maml.compiling.python_tracer import located
from maml.torch_private import RecordingMode, facts_of, generator_identity, is_control_flow, is_operator
from maml.trees import map_instances

_aten = torch.ops.aten
_PLAIN = (Tensor, nn.Parameter)
# These operators size their results by values, but lack the tag `dynamic_output_shape`.
_UNTAGGED = {"aten::_pack_padded_sequence", "aten::_nested_tensor_from_mask_left_aligned"}
_READS_VALUE = "reads a tensor's value in Python, as item(), float() and `if tensor` do"


class Recorder(RecordingMode):
    """Records each operator. `meet` is called with each tensor from outside, before its first use."""

    def __init__(self, meet: Callable[[Tensor], None]) -> None:
        super().__init__()
        self.steps: list[Step] = []
        #: The tensors and generators that the call read and did not make.
        self.inputs: dict[Value, Tensor | torch.Generator] = {}
        #: The result of each `guard_value` and each branch, and the guarded flags with their required values.
        self.answers: list[bool] = []
        self.assumptions: list[tuple[Value, bool]] = []
        #: For each branch on a mask, the program that computes its condition, and the way that was taken.
        self.branches: list[tuple[Program, bool]] = []
        #: Why the call cannot be replayed. It completes "It ...".
        self.obstacle: str | None = None
        self._meet, self._numbers = meet, count()
        self._values = WeakIdKeyDictionary()
        # Values that were computed from floating-point or random ones.
        self._inexact: set[Value] = set()
        self._generators: dict[int, Value] = {}

    def refuse(self, reason: str) -> None:
        self.obstacle = self.obstacle or located(reason)

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.obstacle or getattr(operator, "namespace", None) == "profiler":
            return operator(*args, **kwargs)
        if operator is _aten.lift_fresh.default:
            self._add_literal(args[0])
            return operator(*args, **kwargs)
        given, keywords = map_instances(self.value_of, (args, kwargs), (Tensor, torch.Generator))
        try:
            result = operator(*args, **kwargs)
        except Exception:  # If the call catches this, its control flow depends on the operator's error.
            self.refuse(f"catches an error of {getattr(operator, '__name__', 'an operator')}")
            raise
        if getattr(operator, "__name__", "") == "_local_scalar_dense.default" and self._is_mask(given[0]):
            self._add_branch(given[0], result)
        elif is_operator(operator):
            self._add_operator(operator, given, keywords, result)
        elif is_control_flow(operator):
            self.refuse(f"calls the control-flow operator {operator.name()}")
        else:
            self.steps.append(Step(operator, given, keywords, self._new(result)))
        return result

    def add_guard(self, flag: Tensor, value: bool, answer: bool) -> None:
        self.answers.append(answer)
        if answer:
            self.assumptions.append((self.value_of(flag), value))

    def value_of(self, thing: Tensor | torch.Generator) -> Value:
        if isinstance(thing, torch.Generator):
            if (key := generator_identity(thing)) not in self._generators:
                self._generators[key] = Value(next(self._numbers), None)
                self.inputs[self._generators[key]] = thing
            return self._generators[key]
        if thing not in self._values:
            self._meet(thing)
            self.inputs[self._new(thing)] = thing
        return self._values[thing]  # type: ignore[no-any-return]

    def _new(self, result: Any, base: Value | None = None, writes: tuple[Value, ...] = ()) -> Any:
        """A value for each new tensor of a result. None stands for anything else, as for one of `writes`."""
        if isinstance(result, (tuple, list)):
            return [self._new(part, base, writes) for part in result]
        if not isinstance(result, Tensor):
            return None
        if writes and (written := self._values.get(result)) in writes:
            if written.layout is not None and written.layout != Layout.of(result):
                self.refuse("resizes a tensor that it passes as out=")
            return None
        plain = type(result) in _PLAIN and result.layout == torch.strided
        if not (plain := plain and not (result.is_nested or result.is_quantized)):
            kind = (
                type(result).__name__ if type(result) not in _PLAIN else "sparse, nested or quantised tensor"
            )
            self.refuse(f"computes with a {kind}")
        self._values[result] = value = Value(next(self._numbers), Layout.of(result) if plain else None, base)
        return value

    def _add_literal(self, tensor: Tensor) -> None:
        """Record a tensor made from Python data. Each replay gets a copy, which it may write to or return."""
        kept = tensor.clone()
        literal = self._new(kept)
        self.inputs[literal] = kept
        self.steps.append(Step(_aten.clone.default, (literal,), {}, self._new(tensor)))

    def _add_operator(
        self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> None:
        facts, tags = facts_of(operator), operator.tags
        named = dict(zip(facts.arguments, args, strict=False)) | kwargs
        if reason := self._unrepeatable(operator, named):
            self.refuse(reason)
        elif torch.Tag.inplace_view in tags:
            # An in-place view is recorded as a new one, as the old value may stand for other tensors too.
            view = self._new(result, args[0].root)
            geometry = (list(result.shape), list(result.stride()), result.storage_offset())
            self.steps.append(Step(_aten.as_strided.default, (args[0], *geometry), {}, view))
        else:
            written = [name for _, name in facts.writes]
            if "backward" not in facts.name and named.get("training", True):
                written += ["running_mean", "running_var"]  # Batch norm's schemas omit these writes.
            writes = tuple(values_in([named.get(name) for name in written]))
            lasting = torch.Tag.nondeterministic_seeded in tags or (result is None and not writes)
            made = self._new(result, args[0].root if facts.is_view and not writes else None, writes)
            step = Step(operator, args, kwargs, made, writes, lasting)
            self.steps.append(step)
            if lasting or not all(map(self._is_exact, step.reads)):
                self._inexact.update(value.root for value in (*step.makes, *writes))

    def _add_branch(self, flag: Value, answer: bool) -> None:
        condition = Program(list(self.inputs), self.steps, [flag]).slice()
        if condition.written:
            self.refuse(_READS_VALUE)
        self.answers.append(answer)
        self.branches.append((condition, answer))

    def _is_mask(self, flag: Value) -> bool:
        """Whether `if flag` asks about a mask or whole numbers, as `if attention_mask.all()` does.

        Such an answer seldom changes, so it is checked before each replay. One that follows from weights or
        random numbers would keep changing.
        """
        return self._is_exact(flag) and flag.layout is not None and flag.layout.dtype is torch.bool

    def _is_exact(self, value: Value) -> bool:
        return not (
            value.layout is None or value.layout.dtype.is_floating_point or value.root in self._inexact
        )

    def _unrepeatable(self, operator: Any, named: dict[str, Any]) -> str | None:
        name, tags = facts_of(operator).name, operator.tags
        if torch.Tag.data_dependent_output in tags:
            return _READS_VALUE
        if name == "aten::index":
            masks = (torch.bool, torch.uint8)
            if any(index.layout and index.layout.dtype in masks for index in values_in(named["indices"])):
                return "selects by a mask, so that a shape depends on values (torch.where does not)"
        elif (
            torch.Tag.dynamic_output_shape in tags and named.get("output_size") is None
        ) or name in _UNTAGGED:
            return f"calls {name}, whose result's shape depends on values"
        if "c10d" in name:
            return "talks to other processes"
        if torch.Tag.inplace_view in tags or (name == "aten::as_strided" and "storage_offset" in named):
            foreign = named["self"].root in self.inputs
            if foreign or name in ("aten::resize_", "aten::resize_as_", "aten::set_"):
                return f"rearranges a tensor's memory with {name}"
        return None
