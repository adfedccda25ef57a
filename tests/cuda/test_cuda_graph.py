"""Which functions get a CUDA graph, and what one that cannot have it leaves behind."""

import threading
from functools import partial

import pytest
import torch
from torch import nn

import maml
from maml.compiling import cuda_graph
from maml.compiling.program import Layout, Program, Step, Value
from maml.compiling.waits import refusing_waits
from maml.cuda_graphs import capture, own_stream, warm_up
from tests.support.replays import assert_like_eager, remarks, replays
from tests.support.waits import counting_waits

pytestmark = pytest.mark.cuda


def scenario(function, wrap):
    """`function` gets a matrix on the GPU, one on the host, and a counter on the host."""
    model = nn.Module()
    model.register_buffer("count", torch.ones(()))
    step = wrap(lambda x, host: function(x, host, model.count))
    return model, lambda index: step(torch.randn(3, 3).cuda(), torch.randn(3, 3))


def like_eager(function, **options):
    return assert_like_eager(partial(scenario, function), backend="auto", tolerance=1e-6, **options)


def assigned(x, host, count):
    x = x.clone()
    x[0, 0], x[1], x[[2], [1]] = 5.0, host[0], count.cuda()
    return x


FROM_THE_HOST = {
    "an argument": lambda x, host, count: x + host.cuda(),
    "nothing else": lambda x, host, count: host.to("cuda", torch.float64),
    "views": lambda x, host, count: (
        x @ host.T.cuda(),
        x + host[1:2].expand(3, 3).cuda(),
        host[:, ::2].cuda(),
    ),
    "literals": lambda x, host, count: (
        x * torch.tensor([1.0, 2, 3], device="cuda") + torch.tensor(2.0).cuda()
    ),
    "a number": lambda x, host, count: (
        x * host.sum(),
        x / host[0, 0],
        torch.where(x > host[1, 1], x, count),
    ),
    "a number that changes on the way": lambda x, host, count: (x * count, x * count.add_(1), x + count),
    "random numbers": lambda x, host, count: x + torch.rand(3).cuda(),
    "pinned memory": lambda x, host, count: host.pin_memory().to("cuda", non_blocking=True),
    "indices": lambda x, host, count: (x[[2, 0]], x[host.argmax(0)]),
    "assignments": assigned,
}


@pytest.mark.parametrize("name", FROM_THE_HOST)
def test_what_comes_from_the_host_is_uploaded_before_each_replay(name, working_graphs):
    assert replays(like_eager(FROM_THE_HOST[name]), "a CUDA graph") == 4


def test_uploads_do_not_wait(working_graphs):
    step, x = maml.compile(lambda x, host: x * host.sum() + host.cuda()), torch.ones(2, device="cuda")
    with maml.Policy() as policy:
        step(x, torch.ones(2)), step(x, torch.ones(2))
        with counting_waits() as waits:
            result = step(x, torch.tensor([2.0, 3.0]))
    assert (result.tolist(), waits, replays(policy, "a CUDA graph")) == ([7, 8], [], 1)


@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (lambda x, host, count: x.cpu() + host, "aten::_to_copy"),
        (lambda x, host, count: count.copy_(x.sum()) * 2, "aten::copy_"),
        (lambda x, host, count: x.index_put_((x > 0,), count), "aten::index_put_"),
        # On the GPU, this number would overflow.
        (lambda x, host, count: (x / 1024).half() * (count * 2**17), "aten::mul"),
    ],
)
def test_other_moves_between_devices_keep_the_cleaned_graph(function, operator):
    policy = like_eager(function)
    assert f"moves tensors between devices in {operator}" in next(iter(remarks(policy, "made")))
    assert replays(policy, "a cleaned graph") == 4


def test_a_written_input_that_shares_memory_keeps_the_cleaned_graph():
    step, x = maml.compile(lambda whole, part: whole.add_(1)[1:] + part), torch.zeros(3, device="cuda")
    with maml.Policy() as policy:
        assert [step(x, x[1:]).tolist() for _ in range(3)] == [[2, 2], [4, 4], [6, 6]]
    assert "shares memory" in next(iter(remarks(policy, "made")))
    assert replays(policy, "a cleaned graph") == 1


def assert_unharmed(stream):
    assert torch.cuda.current_stream() == stream
    assert not torch.cuda.is_current_stream_capturing()
    assert torch.randn(3, device="cuda").isfinite().all()


def eigenvalues(x, host, count):
    return torch.linalg.eigvalsh(x @ x.T) + torch.rand(3, device="cuda")


@pytest.mark.parametrize("mode", [0, 1])
@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (lambda x, host, count: x.masked_fill(x > 0, x.sum()), "aten::masked_fill"),
        pytest.param(eigenvalues, "aten::_linalg_eigh", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.filterwarnings("ignore:called a synchronizing", "ignore:Synchronization debug mode")
def test_an_operator_that_waits_is_found_before_the_capture(function, operator, mode, monkeypatch):
    monkeypatch.setattr(cuda_graph, "capture", lambda *args: pytest.fail("It began a capture."))
    stream = torch.cuda.current_stream()
    torch.cuda.set_sync_debug_mode(mode)
    try:
        policy = like_eager(function, warns=f"{operator} waits for the device")
        assert torch.cuda.get_sync_debug_mode() == mode
    finally:
        torch.cuda.set_sync_debug_mode(0)
    assert replays(policy, "a cleaned graph") == 4
    assert_unharmed(stream)


def test_another_thread_may_wait_during_the_warm_up():
    one, read = torch.ones((), device="cuda"), []

    def double(x):
        thread = threading.Thread(target=lambda: read.append(one.item()))
        thread.start()
        thread.join()
        return 2 * x

    library = torch.library.Library("maml_test", "DEF")
    library.define("double(Tensor x) -> Tensor")
    library.impl("double", double, "CUDA")
    layout = Layout.of(one)
    x, y = Value(0, layout), Value(1, layout)
    refusing_waits(Program([x], [Step(torch.ops.maml_test.double.default, (x,), {}, y)], [y]))(one)
    assert read == [1]


FAILED = "is replayed as a cleaned graph, as making a CUDA graph raised"


def test_a_failed_capture_is_followed_by_one_that_ends_well(monkeypatch):
    end, ended = torch.cuda.CUDAGraph.capture_end, []

    def failing_once(graph):
        end(graph)
        ended.append(torch.cuda.current_stream())
        if len(ended) == 1:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", failing_once)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert replays(like_eager(lambda x, host, count: x.sin(), warns=FAILED), "a cleaned graph") == 4
        assert_unharmed(stream)
    assert len(ended) == 2


@pytest.mark.gpu
def test_a_capture_that_really_fails_leaves_the_stream_and_the_generator(monkeypatch):
    monkeypatch.setattr("maml.compiling.waits._refusing_to_wait", lambda operator: operator)
    stream = torch.cuda.current_stream()
    assert replays(like_eager(eigenvalues, warns=FAILED), "a cleaned graph") == 4
    assert_unharmed(stream)
    assert replays(like_eager(lambda x, host, count: x + torch.rand_like(x)), "a CUDA graph") == 4


@pytest.mark.parametrize("gain", [1, 1e-4])
def test_a_float16_penalty(gain, working_graphs):
    def penalised(wrap):
        critic = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1)).cuda()
        critic[2].weight.data *= gain

        @wrap
        def step(x):
            critic.zero_grad()
            with torch.autocast("cuda", torch.float16):
                penalty, norms = maml.gradient_penalty(critic, x, -x, return_norms=True)
            penalty.backward()
            return norms

        return critic, lambda index: step(torch.randn(4, 2).cuda())

    assert replays(assert_like_eager(penalised, backend="auto"), "a CUDA graph") == 3


def test_no_graph_is_captured_on_a_stream_of_a_live_one():
    """Deleting it would free the cuBLAS workspace that the live one writes to."""
    x, used = torch.ones(2, 2, device="cuda"), []

    def run():
        used.append(torch.cuda.current_stream().cuda_stream)
        return x @ x

    branch, live = own_stream(), capture(run, warm_up(run))
    taken = {branch.cuda_stream, used.pop()}
    used.clear()
    for _ in range(33):  # PyTorch has 32 streams to hand out.
        capture(run, warm_up(run))
    assert len(taken) == 2
    assert taken.isdisjoint(used)
    assert len(set(used)) < 33  # A deleted graph's stream is free again.
    live[1]()


def test_a_stream_is_free_again_once_it_is_dropped():
    held = own_stream()
    others = {own_stream().cuda_stream for _ in range(300)}  # More than all the pools hold.
    assert held.cuda_stream not in others
