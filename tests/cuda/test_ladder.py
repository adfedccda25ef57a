"""A CUDA graph gives way to one on several streams or with Inductor's code, if that is right and faster."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maml
from maml import torch_private
from maml.compiling import backends, compiled, signature, streams
from maml.training.precision import deterministic_algorithms
from tests.support.replays import remarks, replays, state_of

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("working_graphs")]

STREAMS, INDUCTOR = "a CUDA graph on several streams", "a CUDA graph with Inductor's code"


@pytest.fixture
def times(monkeypatch):
    """Races still run, and then give the candidate this share of the present time."""
    race, shares = signature.Signature.race, {STREAMS: 0.5, INDUCTOR: 0.5}

    def rigged(self, *args):
        assert min(race(self, *args)) > 0
        return 1.0, shares[self.ladder[0].name]

    monkeypatch.setattr(signature.Signature, "race", rigged)
    monkeypatch.setattr(compiled, "STEADY_REPLAYS_FOR_INDUCTOR", 2)
    return shares


@pytest.fixture
def unfused(monkeypatch):
    """Inductor's code is the graph that it was given."""
    monkeypatch.setattr(torch_private, "has_triton", lambda: True)
    monkeypatch.setattr(torch_private, "run_inductor", lambda graph, *_: graph)


def trained(wrap, policy, convolutions=False, dropout=0.0):
    torch.manual_seed(0)
    first = [nn.Conv2d(1, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU(), nn.Conv2d(2, 1, 1)] * convolutions
    layers = *first, nn.Flatten(), nn.Linear(4, 5), nn.Dropout(dropout), nn.Tanh(), nn.Linear(5, 1)
    model = nn.Sequential(*layers).to("cuda", torch.float64)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=True)

    @wrap
    def step(support, query, scale):
        optimizer.zero_grad()
        loss = maml.meta_backward(model, F.mse_loss, support, query, lr=0.1).loss
        optimizer.step()
        return loss * scale

    losses = []
    with policy:
        for _ in range(9):
            model.zero_grad()
            sets = [[torch.randn(3, 4, *n).double().cuda() for n in ((1, 2, 2), (1,))] for _ in range(2)]
            losses.append(step(*sets, torch.rand(())))
    return losses, state_of(model), torch.cuda.get_rng_state()


def like_eager(tolerance=1e-9, deterministic=False, **options):
    expected = trained(lambda step: step, maml.Policy("cudnn"), **options)
    found = trained(maml.compile, policy := maml.Policy("cudnn", deterministic=deterministic), **options)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
    return policy


def used(policy):
    return [remark.removeprefix("replayed ") for remark in remarks(policy, "replayed")]


@pytest.mark.parametrize(
    ("shares", "expected"),
    [
        ((0.5, 0.5), [STREAMS, INDUCTOR]),
        ((0.5, 1.0), [STREAMS]),
        ((2.0, 0.5), ["a CUDA graph", INDUCTOR]),
        ((0.99, 1.0), ["a CUDA graph"]),
    ],
)
def test_a_backend_is_kept_only_if_it_is_faster(shares, expected, times, unfused):
    times[STREAMS], times[INDUCTOR] = shares
    policy = like_eager()
    assert used(policy) == expected
    assert sum(" ms against " in remark for remark in remarks(policy, "")) == 2


@pytest.mark.parametrize(("delay", "expected"), [(600.0, [STREAMS]), (0.0, [STREAMS, INDUCTOR])])
def test_beside_convolutions_inductor_waits_longer(delay, expected, times, unfused, monkeypatch):
    monkeypatch.setattr(backends, "_SECONDS_TO_REPAY", delay)
    assert used(like_eager(convolutions=True)) == expected


@pytest.mark.parametrize("by_policy", [True, False])
def test_a_deterministic_run_keeps_the_plain_graph(by_policy, times, unfused):
    with deterministic_algorithms(not by_policy):
        policy = like_eager(tolerance=0, deterministic=by_policy)
    assert used(policy) == ["a CUDA graph"]
    (made,) = remarks(policy, "made")
    assert "deterministic" in made


def out_of_memory(*args):
    raise torch.OutOfMemoryError("CUDA out of memory.")


def doubling(run):
    return lambda *inputs: [2 * output for output in run(*inputs)]


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "reason"),
    [
        (streams, "run_step", out_of_memory, "raised OutOfMemoryError"),
        (streams, "on_streams", lambda program, _: doubling(program.as_function()), "another result"),
        (backends, "_free_bytes", lambda: 1000, "too much of the free memory"),
    ],
)
def test_if_streams_fail_the_ladder_goes_on(owner, name, replacement, reason, times, unfused, monkeypatch):
    monkeypatch.setattr(owner, name, replacement)
    stream, policy = torch.cuda.current_stream(), like_eager()
    assert used(policy) == ["a CUDA graph", INDUCTOR]
    assert [reason in remark for remark in remarks(policy, "kept a CUDA graph, as")] == [True]
    assert torch.cuda.current_stream() == stream


@pytest.mark.parametrize(
    ("name", "replacement", "reason"),
    [
        ("has_triton", lambda: False, "no Triton"),
        ("run_inductor", lambda *_: 1 / 0, "raised ZeroDivisionError"),
        ("run_inductor", lambda *_: out_of_memory, "raised OutOfMemoryError"),
        ("run_inductor", lambda graph, *_: doubling(graph), "another result"),
    ],
)
def test_if_inductor_fails_the_graph_goes_on(name, replacement, reason, times, unfused, monkeypatch):
    monkeypatch.setattr(torch_private, name, replacement)
    policy = like_eager()
    assert used(policy) == [STREAMS]
    assert [reason in remark for remark in remarks(policy, f"kept {STREAMS}, as")] == [True]


@pytest.mark.gpu
@pytest.mark.parametrize("convolutions", [False, True])
def test_real_streams_and_inductors_kernels_have_the_eager_effects(convolutions, times, monkeypatch):
    monkeypatch.setattr(backends, "_SECONDS_TO_REPAY", 0.0)
    policy = like_eager(convolutions=convolutions, dropout=0.2)
    assert used(policy) == [STREAMS, INDUCTOR], remarks(policy, "")


@pytest.mark.gpu
def test_many_replays_on_several_streams_give_the_same_bits(times):
    torch.manual_seed(0)
    layers = [layer for _ in range(6) for layer in (nn.Linear(256, 256), nn.Tanh())]
    model, sets = nn.Sequential(*layers).cuda(), [tuple(torch.randn(2, 8, 64, 256).cuda()) for _ in range(2)]

    def gradients(support, query):
        model.zero_grad()
        maml.meta_backward(model, F.mse_loss, support, query, lr=0.1, steps=2)
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    step = compiled.Compiled(gradients, inductor=False, cuda_graph=True)
    with maml.Policy() as policy:
        results = [step(*sets) for _ in range(200)][5:]
    assert replays(policy, STREAMS) > 190
    assert all(torch.equal(result, results[0]) for result in results)
