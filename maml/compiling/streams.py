"""Run a program's independent steps on several streams, so that a CUDA graph runs them side by side.

The host still launches the steps in their order, so every kernel gets the same operands and random numbers.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from maml.compiling.program import Accesses, Program, Run, Step, Value
from maml.cuda_graphs import own_stream
from maml.torch_private import is_operator
from maml.trees import map_instances

STREAMS = 4
# The libraries behind these keep plans or workspaces that no schema shows, and a user's operator may too.
_STATEFUL = re.compile(r"^(?!aten::)|rnn|fft|linalg_(?!vector_norm)|cholesky|solve")


@dataclass
class Launch:
    """Where a step runs. A view launches nothing, and has none."""

    stream: int
    #: The places of the steps on other streams that it waits for.
    after: list[int]
    #: The tensors whose memory may be reused once it is launched.
    frees: list[Value] = field(default_factory=list)


def assign_streams(program: Program, count: int = STREAMS) -> dict[int, Launch]:
    """A launch for the place of each step that is no view. No written input may overlap another input."""
    launches: dict[int, Launch] = {}
    # For each stream, the latest step of every stream that it is known to follow. Likewise for each step.
    follows = [[-1] * count for _ in range(count)]
    followed: dict[int, list[int]] = {}
    for place, before in _dependencies(program).items():
        # A step continues the stream of its latest dependency, or else takes the one that has idled longest.
        last = [follows[stream][stream] for stream in range(count)]
        stream = last.index(max(before.intersection(last), default=min(last)))
        launches[place] = launch = Launch(stream, [])
        for earlier in sorted(before, reverse=True):
            if follows[stream][launches[earlier].stream] < earlier:
                launch.after.append(earlier)
                follows[stream] = list(map(max, follows[stream], followed[earlier]))
        follows[stream][stream] = place
        followed[place] = follows[stream].copy()
    _add_frees(program, launches, followed)
    return launches


def _add_frees(program: Program, launches: dict[int, Launch], followed: dict[int, list[int]]) -> None:
    """Hold each tensor until the stream that made it follows all of its users.

    The allocator hands a freed block to the next step on that stream, and knows of no other stream.
    """
    users: defaultdict[Value, list[int]] = defaultdict(list)
    for place, step in enumerate(program.steps):
        for value in (*step.reads, *step.makes):
            users[value.root].append(place)
    on_stream = defaultdict(list)
    for place, launch in launches.items():
        on_stream[launch.stream].append(place)

    def follows_users(value: Value, place: int) -> bool:
        launched = (user for user in users[value] if user in launches)
        return users[value][-1] <= place and all(followed[place][launches[u].stream] >= u for u in launched)

    outputs = {value.root for value in program.outputs}
    for place, launch in launches.items():
        places = on_stream[launch.stream]
        for value in program.steps[place].makes:
            first = bisect_left(places, True, key=partial(follows_users, value))
            if first < len(places) and value not in outputs:
                launches[places[first]].frees.append(value)


def _dependencies(program: Program) -> dict[int, set[int]]:
    """For each step that is no view, the earlier ones that must have finished. Views count as their base."""
    accesses, found = Accesses(), {}
    for place, step in enumerate(program.steps):
        if step.is_view:
            continue
        written: set[Hashable] = {value.root for value in (*step.writes, *step.makes)}
        if step.lasting or (is_operator(step.operator) and _STATEFUL.search(step.name)):
            written.add("hidden state")
        found[place] = accesses.add(place, {value.root for value in step.reads}, written)
    return found


def bytes_needed(program: Program, launches: dict[int, Launch]) -> int:
    """The memory of the steps' results. Streams share no blocks, so their peaks add up."""
    live, peak = defaultdict[int, int](int), defaultdict[int, int](int)
    for place, launch in launches.items():
        live[launch.stream] += sum(map(_bytes, program.steps[place].makes))
        peak[launch.stream] = max(peak[launch.stream], live[launch.stream])
        live[launch.stream] -= sum(map(_bytes, launch.frees))
    return sum(peak.values())


def _bytes(value: Value) -> int:
    return value.elements * value.layout.dtype.itemsize if value.layout else 0


def on_streams(program: Program, launches: dict[int, Launch]) -> Run:
    """The program as a function that forks from the current stream, and joins it again."""
    streams = [own_stream() for _ in range(1 + max(launch.stream for launch in launches.values()))]
    awaited = {place for launch in launches.values() for place in launch.after}
    views = defaultdict(list)
    for step in program.steps:
        for value in step.makes:
            views[value.root].append(value)

    def run(*inputs: Tensor) -> list[Tensor]:
        tensors, events = dict(zip(program.inputs, inputs, strict=True)), dict[int, torch.cuda.Event]()
        home = torch.cuda.current_stream()
        for stream in streams:
            stream.wait_stream(home)
        try:
            for place, step in enumerate(program.steps):
                if (launch := launches.get(place)) is None:
                    run_step(step, tensors)
                    continue
                stream = streams[launch.stream]
                for earlier in launch.after:
                    stream.wait_event(events[earlier])
                with torch.cuda.stream(stream):
                    run_step(step, tensors)
                if place in awaited:
                    events[place] = stream.record_event()
                for value in launch.frees:
                    for view in views[value]:
                        del tensors[view]
        finally:  # A capture can end only once every stream has joined.
            for stream in streams:
                home.wait_stream(stream)
        return [tensors[value] for value in program.outputs]

    return run


def run_step(step: Step, tensors: dict[Value, Tensor]) -> None:
    """Add the step's results to `tensors`. Raises if they share other memory than the schema says."""
    args, kwargs = map_instances(tensors.__getitem__, (step.args, step.kwargs), Value)
    _store(step.result, step.operator(*args, **kwargs), tensors)
    read = {tensors[value].untyped_storage().data_ptr() for value in step.reads}
    for value in step.makes:
        if value.elements and (tensors[value].untyped_storage().data_ptr() in read) != bool(value.base):
            raise RuntimeError(f"the schema of {step.name} does not say whether it returns a view")


def _store(values: Any, result: Any, tensors: dict[Value, Tensor]) -> None:
    if isinstance(values, Value):
        tensors[values] = result
    elif values is not None:
        for part, tensor in zip(values, result, strict=True):
            _store(part, tensor, tensors)
