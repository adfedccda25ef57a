"""Any order that the assignment of streams permits gives the bits of the recorded order."""

import random
from collections import defaultdict
from dataclasses import replace

import pytest
import torch

from maml import torch_private
from maml.compiling import streams
from maml.compiling.launches import with_fewer_launches
from maml.compiling.program import Program
from maml.compiling.recorder import Recorder

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def library_step(a, b):
    return (a @ b).tanh(), None, a.cos() - b


STEPS = [
    *[lambda a, b: a + b, lambda a, b: a * b.tanh(), lambda a, b: a.sin()] * 2,
    lambda a, b: a.T,
    lambda a, b: a + b.unbind()[1],
    lambda a, b: a.sort().values,
    lambda a, b: a * torch.rand_like(a),
    lambda a, b: a.clone().bernoulli_(0.5),
    lambda a, b: a.copy_(b * 0.5),
    lambda a, b: a.add_(b.sin()),
    lambda a, b: (a[1:].mul_(0.5), a)[1],
    lambda a, b: torch.mul(b.sin(), 2, out=a),
    lambda a, b: torch.empty_like(a).copy_(b),
    lambda a, b: torch.batch_norm(a.sin(), None, None, b[0], b[1], True, 0.1, 0.1, False),
    lambda a, b: sum(torch_private.as_one_step(library_step, a, b)[::2]),
]


def recorded(function, inputs):
    with Recorder(lambda tensor: None) as recorder:
        given = list(map(recorder.value_of, inputs))
        outputs = function(*inputs)
    return Program(given, recorder.steps, list(map(recorder.value_of, outputs))).cleaned()


def arguments(device):
    torch.manual_seed(0)
    return [torch.randn(3, 3, dtype=torch.float64, device=device) for _ in range(4)]


def generated(seed, device):
    rng = random.Random(seed)
    plan = [(rng.choice(STEPS), rng.randrange(n), rng.randrange(n)) for n in range(4, 60)]

    def function(*inputs):
        values = list(inputs)
        for step, a, b in plan:
            values.append(step(values[a], values[b]))
        return [*(value.cos() for value in values[::2]), values[-1].T]

    inputs = arguments(device)
    expected = function(*inputs), inputs
    return with_fewer_launches(recorded(function, arguments(device))), expected


def in_some_order(program, launches, inputs, pick):
    """Run as a GPU may: `pick` chooses among the streams' next steps, of those whose waits are over.

    A tensor is overwritten once its stream has passed the step that frees it, as the allocator may do.
    """
    queues, done = defaultdict(list), set()
    for place, launch in launches.items():
        queues[launch.stream].append(place)
    tensors = dict(zip(program.inputs, inputs, strict=True))
    views = {value: step for step in program.steps if step.is_view for value in step.makes}

    def make(values):
        for value in values:
            if value not in tensors:
                make(views[value].reads)
                streams.run_step(views[value], tensors)

    while ready := [q[0] for q in queues.values() if q and done.issuperset(launches[q[0]].after)]:
        place = pick(ready)
        done.add(queues[launches[place].stream].pop(0))
        make(program.steps[place].reads)
        streams.run_step(program.steps[place], tensors)
        for value in launches[place].frees:
            tensors[value].untyped_storage().fill_(255)
    assert done == launches.keys()
    make(program.outputs)
    return [tensors[value] for value in program.outputs], inputs


def adversaries(launches):
    """The latest step first, each stream as far behind or ahead as it can be, and some random orders."""
    yield max
    for stream in range(streams.STREAMS):
        for extreme in (min, max):
            yield lambda ready, s=stream, f=extreme: f(ready, key=lambda p: (launches[p].stream == s, p))
    yield from (random.Random(seed).choice for seed in range(2))


def keeps_its_bits(program, launches, expected, device):
    for pick in adversaries(launches):
        found = in_some_order(program, launches, arguments(device), pick)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(8))
def test_generated_programs_keep_their_bits_in_adversarial_orders(seed, device):
    program, expected = generated(seed, device)
    launches = streams.assign_streams(program, 2 + seed % 3)
    assert len({launch.stream for launch in launches.values()}) == 2 + seed % 3
    assert any(launch.frees for launch in launches.values())
    keeps_its_bits(program, launches, expected, device)


def test_the_orders_show_missing_waits_and_memory_that_is_freed_early():
    program, expected = generated(0, "cpu")
    launches = streams.assign_streams(program)
    with pytest.raises((AssertionError, KeyError)):
        keeps_its_bits(program, {p: replace(old, after=[]) for p, old in launches.items()}, expected, "cpu")

    # Free each tensor after its last use on the host, as Python would.
    kept = {value.root for value in (*program.inputs, *program.outputs)}
    last = {v.root: p for p in launches for v in program.steps[p].reads if v.root not in kept}
    early = {p: replace(old, frees=[v for v in last if last[v] == p]) for p, old in launches.items()}
    with pytest.raises(AssertionError, match="not equal"):
        keeps_its_bits(program, early, expected, "cpu")


def test_chains_get_a_stream_each_and_hold_two_tensors():
    def chains(*xs):
        for _ in range(10):
            xs = [x.sin() for x in xs]
        return xs

    program = recorded(chains, arguments("cpu"))
    launches = streams.assign_streams(program)
    assert [(launch.stream, launch.after) for launch in launches.values()] == [(n, []) for n in range(4)] * 10
    assert streams.bytes_needed(program, launches) == 4 * 2 * 9 * 8


def test_a_view_that_is_not_declared_is_refused():
    inputs = arguments("cpu")
    program = recorded(lambda a, *_: [torch_private.as_one_step(torch.t, a)], inputs)
    with pytest.raises(RuntimeError, match="whether it returns a view"):
        streams.run_step(program.steps[0], dict(zip(program.inputs, inputs, strict=True)))


@pytest.mark.cuda
@pytest.mark.parametrize("seed", range(4))
def test_generated_programs_keep_their_bits_on_the_devices_streams(seed):
    program, expected = generated(seed, "cuda")
    run, inputs = streams.on_streams(program, streams.assign_streams(program)), arguments("cuda")
    torch.testing.assert_close((run(*inputs), inputs), expected, rtol=0, atol=0, equal_nan=True)
