"""A kernel that needs comparison reaches no result untested. A stand-in back end plays Triton's part."""

import types
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

import maml
from tests.support.refusing import new_backend, refusing
from tests.support.tuner import RECURS, deterministic_run, tuning_time

pytestmark = pytest.mark.filterwarnings("error::maml.PolicyWarning")


@pytest.fixture
def backend():
    with new_backend() as state:
        yield state


def convolve(policy, times=3, scale=1, device="cpu", step=F.conv2d):
    generator = torch.Generator().manual_seed(0)
    x, w = (
        torch.randn(size, generator=generator).double().to(device) for size in ((2, 3, 6, 6), (4, 3, 3, 3))
    )
    with policy:
        results = [step(scale * x, w) for _ in range(times)]
    torch.testing.assert_close(results, [F.conv2d(scale * x, w)] * times)
    return Counter({row.kernel: row.calls for row in policy.report().rows})


def off_in_one_corner(result):
    result[-1, -1, -1, -1] = 7
    return result


POLICIES = {
    "forced": lambda: maml.Policy("native"),
    "deterministic": deterministic_run,
}


@pytest.mark.parametrize("policy", POLICIES)
def test_a_right_kernel_is_compared_once_and_draws_from_no_stream(policy, backend):
    before = torch.get_rng_state()
    assert convolve(POLICIES[policy]()) == {"New": 3}
    assert backend.runs == 4
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("policy", [*POLICIES, "measured"])
@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (off_in_one_corner, "it differs from the vendor kernel"),
        (lambda result: result.fill_(torch.nan), "it differs"),
        (lambda result: 1 / 0, r"it failed \(division by zero"),
    ],
)
def test_a_wrong_kernel_is_dropped_with_a_warning(policy, spoil, fault, backend):
    backend.spoil, make = spoil, POLICIES.get(policy, maml.Policy)
    with pytest.warns(maml.PolicyWarning, match=f"dropped the new kernel, as {fault}"):
        assert "New" not in convolve(make(), RECURS + 1)
    assert backend.runs == 1


def test_a_comparison_that_lacks_memory_is_tried_ever_more_seldom(backend):
    def lacking(result):
        raise torch.OutOfMemoryError("out of memory")

    backend.spoil = lacking
    assert "New" not in convolve(maml.Policy("native"), 20)
    assert backend.runs == 6


def test_zeros_do_not_hide_a_fault(backend):
    backend.spoil = lambda result: 2 * result
    with pytest.warns(maml.PolicyWarning, match="dropped"):
        convolve(maml.Policy("native"), scale=0)


def test_another_precision_is_compared_anew(backend):
    backend.words, policy = "New, rounded", maml.Policy("native")
    convolve(policy)
    backend.words, backend.spoil = "New, exact", off_in_one_corner
    with pytest.warns(maml.PolicyWarning, match="dropped"):
        convolve(policy)


def test_an_operand_at_an_odd_address_is_compared_at_one(backend):
    def shifted(x, w):
        return F.conv2d(torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x), w)

    backend.spoil = lambda result: result + bool(backend.operand.data_ptr() % 16)
    policy = maml.Policy("native")
    assert convolve(policy) == {"New": 3}
    with pytest.warns(maml.PolicyWarning, match="dropped"):
        convolve(policy, step=shifted)


def test_a_one_off_call_does_not_try_it(backend):
    convolve(maml.Policy())
    assert backend.runs == 0


def test_it_rescues_a_call_that_all_whole_kernels_refuse(backend):
    def is_whole(shape, direction):
        return shape.input[0] == 2 and shape.input[2] == 6

    with (
        refusing("CUDNN_STATUS_NOT_SUPPORTED", is_whole, ("cudnn", "contiguous", "patches")),
        pytest.warns(maml.PolicyWarning, match=r"so the native route \(New\) ran it"),
    ):
        assert convolve(maml.Policy()) == {"New": 3}


@pytest.mark.cuda
@pytest.mark.parametrize("compiled", [False, True])
def test_on_a_gpu_events_decide_and_for_a_compiled_step_they_time_a_graph(compiled, backend, monkeypatch):
    """The new kernel's work takes a tenth of the others' on the clock of these events."""
    graphs, state = {}, types.SimpleNamespace(replays=0, streams=set())
    begin, end, record = (
        torch.cuda.CUDAGraph.capture_begin,
        torch.cuda.CUDAGraph.capture_end,
        torch.cuda.Event.record,
    )

    def capture_begin(graph, *args, **kwargs):
        graphs[id(graph)] = -backend.runs
        state.streams.add(torch.cuda.current_stream().stream_id)
        begin(graph, *args, **kwargs)

    def capture_end(graph):
        end(graph)
        graphs[id(graph)] += backend.runs

    def replay(graph):
        state.replays += 1
        backend.runs += graphs[id(graph)]

    def recording(event, *args):
        event.runs = backend.runs
        record(event, *args)

    for name, function in (
        ("capture_begin", capture_begin),
        ("capture_end", capture_end),
        ("replay", replay),
    ):
        monkeypatch.setattr(torch.cuda.CUDAGraph, name, function)
    monkeypatch.setattr(torch.cuda.Event, "record", recording)
    monkeypatch.setattr(torch.cuda.Stream, "query", lambda stream: False)  # The device is the limit.
    monkeypatch.setattr(
        torch.cuda.Event, "elapsed_time", lambda first, last: 1 if last.runs > first.runs else 10
    )
    step = maml.compile(F.conv2d, backend="graph") if compiled else F.conv2d
    with tuning_time(float("inf")):
        assert convolve(maml.Policy(), RECURS + 1, device="cuda", step=step)["New"] > 0
    assert (state.replays > 0, max(graphs.values(), default=0)) == (compiled, 10 * compiled)
    assert len(state.streams) == compiled  # Each stream would cost a cuBLAS workspace.
