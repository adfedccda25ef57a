"""Rewrite a program to launch fewer kernels, with every result the same bit for bit.

A step that repeats an earlier one is dropped, and so is a cast that undoes another. On a GPU, where a small
kernel takes longer to launch than to run, independent copies, sums and products become one `foreach` call.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import torch

from maml.compiling.program import Accesses, Layout, Program, Step, Value
from maml.torch_private import foreach_operators, is_operator
from maml.trees import map_instances

_aten = torch.ops.aten
_HALF = (torch.float16, torch.bfloat16)

# A result that serves twice stays in memory in between, so it may have only this many elements.
_LARGEST_REUSED = 2**12
# A larger tensor has a launch of its own, which costs little beside its work.
_LARGEST_GROUPED = 2**21
# A step moves past at most this many elements of other such steps, which bounds the memory that waits.
_REACH = 2**24
# A smaller step counts as this many elements, which bounds the number of steps that wait.
_SMALLEST_COUNTED = 2**15


def with_fewer_launches(program: Program) -> Program:
    return _grouped(_without_repeats(_without_round_trips(program.with_fewer_views())))


def _memory(program: Program) -> Callable[[Value], Hashable]:
    """A function that names a value's memory. All inputs have one name, as they may overlap."""
    inputs = set(program.inputs)
    return lambda value: "inputs" if value.root in inputs else value.root


def _allocates(step: Step) -> bool:
    return step.name.startswith(("aten::empty", "aten::new_empty"))


def _unshared(program: Program) -> set[Hashable]:
    """The memory that is written to or handed to the caller, which no other result may stand for."""
    written = (value for step in program.steps for value in step.writes)
    return set(map(_memory(program), (*written, *program.outputs)))


def _substituted(step: Step, same: dict[Value, Value]) -> Step:
    """The step on the values that `same` puts in place of others. Its views of those are added to `same`."""
    for view in step.makes:
        if view.base in same:
            same[view] = replace(view, base=same[view.base].root)
    return replace(step.reading(same), result=map_instances(lambda v: same.get(v, v), step.result, Value))


def _without_round_trips(program: Program) -> Program:
    """The program with a view in place of each cast from float32 back to half precision, as autocast has."""
    memory, unshared = _memory(program), _unshared(program) | {"inputs"}
    narrow: dict[Value, Value] = {}  # For each widened tensor, the memory that it was cast from.
    same: dict[Value, Value] = {}
    steps = []
    for recorded in program.steps:
        step, made = _substituted(recorded, same), recorded.result
        if _is_plain_cast(step) and unshared.isdisjoint(map(memory, (made, *step.reads))):
            source, layout = step.reads[0], made.layout
            if source.layout and source.layout.dtype in _HALF and layout.dtype is torch.float32:
                narrow[made] = source.root
            elif (base := narrow.get(source.root)) and base.layout and base.layout.dtype is layout.dtype:
                same[made] = replace(made, base=base)
                geometry = list(layout.size), list(layout.stride)
                step = Step(_aten.as_strided.default, (base, *geometry), {}, same[made])
        steps.append(step)
    return replace(program, steps=steps).cleaned() if same else program


def _is_plain_cast(step: Step) -> bool:
    """Whether the step changes only the dtype, so that each element keeps its place in memory."""
    if step.operator is not _aten._to_copy.default:
        return False
    source, target = step.reads[0], step.result.layout
    before, root = source.layout, source.root.layout
    if not (before and root) or root.offset or root.lazy or before.dtype is not root.dtype:
        return False
    return bool(before._replace(dtype=target.dtype) == target)


def _without_repeats(program: Program) -> Program:
    """The program without the small steps whose result an earlier step has given."""
    memory = _memory(program)
    own = _unshared(program)
    versions: Counter[Hashable] = Counter()
    known: dict[Hashable, Value] = {}
    same: dict[Value, Value] = {}
    steps = []
    for recorded in program.steps:
        step, made = _substituted(recorded, same), recorded.result
        versions.update(memory(value) for value in step.writes)
        if _is_reusable(step) and memory(made) not in own:
            # `repr` tells 1 from 1.0, and 0.0 from -0.0.
            read = (*step.reads, *(versions[memory(value)] for value in recorded.reads))
            first = known.setdefault((step.operator, repr((step.args, step.kwargs)), made.layout, read), made)
            if first is not made:
                same[made] = same.get(first, first)
                continue
        steps.append(step)
    return replace(program, steps=steps)


def _is_reusable(step: Step) -> bool:
    if step.lasting or step.writes or not isinstance(step.result, Value) or _allocates(step):
        return False
    is_aten = is_operator(step.operator) and step.name.startswith("aten::")
    return is_aten and step.result.elements <= _LARGEST_REUSED


class _Member(NamedTuple):
    """A step as one element of a `foreach` call. Steps of equal `call` can share one."""

    #: The operator, its `alpha` if it has one, the dtype and the device.
    call: tuple[Any, float | None, torch.dtype, torch.device]
    operands: tuple[Value | float, ...]


def _as_member(step: Step) -> _Member | None:
    """Only steps that round at most once are members, as they give the same bits in any kernel."""
    foreach, operator, operands = foreach_operators(), step.operator, step.args
    if foreach is None:
        return None
    alpha = None
    if operator in (_aten.add.Tensor, _aten.sub.Tensor) and step.kwargs.get("alpha", 1) in (0, 1, -1):
        many, alpha = foreach.add, step.kwargs.get("alpha", 1) * (1 if operator is _aten.add.Tensor else -1.0)
    elif operator is _aten.clone.default:
        many, operands = foreach.scale, (operands[0], 1)
    elif operator in (_aten.mul.Tensor, _aten.mul.Scalar):
        many = foreach.multiply if isinstance(operands[1], Value) else foreach.scale
    elif operator is _aten.copy_.default:
        many, operands = foreach.copy_, operands[:2]
    else:
        return None
    tensors = operands[:1] if many is foreach.scale else operands
    if not all(isinstance(tensor, Value) and tensor.layout for tensor in tensors):
        return None
    first, target = tensors[0].layout, (step.makes or step.writes)[0].layout
    assert target is not None
    if first.device.type != "cuda" or first.dtype not in (torch.float32, torch.float64):
        return None
    # One pair with unequal strides makes `foreach` launch for each. Results take the first list's strides.
    alike = all(_lies_like(tensor.layout, first) for tensor in tensors) and _is_dense(first)
    if not (alike and target == first._replace(offset=target.offset if step.writes else 0, lazy=False)):
        return None
    if not 0 < prod(first.size) <= _LARGEST_GROUPED:
        return None
    return _Member((many, alpha, first.dtype, first.device), operands)


def _lies_like(ours: Layout, theirs: Layout) -> bool:
    if ours.lazy or (ours.size, ours.dtype, ours.device) != (theirs.size, theirs.dtype, theirs.device):
        return False
    return all(n == 1 or a == b for n, a, b in zip(ours.size, ours.stride, theirs.stride, strict=True))


def _is_dense(layout: Layout) -> bool:
    extent = 1
    for stride, size in sorted(zip(layout.stride, layout.size, strict=True)):
        if size != 1 and stride != extent:
            return False
        extent *= size
    return True


def _dependencies(program: Program) -> list[set[int]]:
    """For each step, the places of the earlier steps that must run before it."""
    memory, accesses, found = _memory(program), Accesses(), []
    maker: dict[Value, int] = {}
    for place, step in enumerate(program.steps):
        read = set() if step.is_view else {memory(value) for value in step.reads}
        before = accesses.add(place, read, {memory(value) for value in step.writes})
        found.append(before | {maker[value] for value in step.reads if value in maker})
        maker.update(dict.fromkeys(step.makes, place))
    return found


def _grouped(program: Program) -> Program:
    """The program with each member put off until it is needed, and then run with all that are ready.

    Views and allocations launch nothing, and move with the members. Every other step keeps its order.
    """
    steps = program.steps
    members = {place: member for place, step in enumerate(steps) if (member := _as_member(step))}
    if not members:
        return program
    missing = _dependencies(program)
    # What a member copies into is allocated as early as the member can run.
    targets = {value.root for place in members for value in steps[place].writes}
    free = [step.is_view or (_allocates(step) and step.result in targets) for step in steps]
    users: list[list[int]] = [[] for _ in steps]
    for place, before in enumerate(missing):
        for earlier in before:
            users[earlier].append(place)
    counted = (
        max(steps[place].reads[0].elements, _SMALLEST_COUNTED) if place in members else 0
        for place in range(len(steps))
    )
    position = list(accumulate(counted))
    ready: defaultdict[Hashable, set[int]] = defaultdict(set)
    ordered: list[Step] = []
    done: set[int] = set()
    seen = overdue = 0

    def offer(places: list[int]) -> None:
        """Run the free steps among these that miss nothing, and note the members."""
        while places:
            if (place := places.pop()) < seen and not missing[place] and place not in done:
                if free[place]:
                    places += run(steps[place], [place])
                elif place in members:
                    ready[members[place].call].add(place)

    def run(step: Step, places: list[int]) -> list[int]:
        ordered.append(step)
        done.update(places)
        for place in places:
            for user in users[place]:
                missing[user].discard(place)
        return [user for place in places for user in users[place]]

    def finish(goal: int) -> None:
        while goal not in done:
            place = goal
            while missing[place]:
                place = min(missing[place])
            group = sorted(ready.pop(members[place].call)) if place in members else [place]
            step = _foreach([steps[p] for p in group], [members[p] for p in group]) if group[1:] else None
            offer(run(step or steps[place], group))

    for place in range(len(steps)):
        while seen < len(steps) and position[seen] <= position[place] + _REACH:
            seen += 1
            offer([seen - 1])
        while position[overdue] < position[place] - _REACH:
            finish(overdue)
            overdue += 1
        if not (free[place] or place in members):
            finish(place)
    for place in range(overdue, len(steps)):
        finish(place)
    return replace(program, steps=ordered)


def _foreach(steps: list[Step], members: list[_Member]) -> Step:
    operator, alpha, *_ = members[0].call
    lists = tuple(map(list, zip(*(member.operands for member in members), strict=True)))
    writes = tuple(value for step in steps for value in step.writes)
    results = None if writes else [step.result for step in steps]
    return Step(operator, lists, {} if alpha is None else {"alpha": alpha}, results, writes)
