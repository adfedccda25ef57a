"""A replay is compared with the eager call before it is used, and checked again later."""

import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maml
from maml.compiling import backends, signature
from tests.support.refusing import watching
from tests.support.replays import assert_like_eager, recordings, remarks, replays


def spoil_result(run, *inputs):
    first, *rest = run(*inputs)
    return 1.1 * first, *rest


def spoil_gradient(run, *inputs):
    *rest, last = run(*inputs)
    return *rest, 1.5 * last


def skip_writes(run, *inputs):
    return run(*(tensor.clone() for tensor in inputs))


def do_nothing(run, *inputs):
    return [torch.zeros_like(output) for output in skip_writes(run, *inputs)]


def draw_more(run, *inputs):
    return (run(*inputs), torch.rand(1))[0]


def spoil_replays(monkeypatch, fault):
    def faulty(program, right=backends.as_graph):
        run = right(program)
        return lambda *inputs: fault(run, *inputs)

    monkeypatch.setattr(backends, "as_graph", faulty)


@pytest.mark.parametrize(
    "fault", [spoil_result, spoil_gradient, skip_writes, do_nothing, draw_more, lambda run, *_: 1 / 0]
)
def test_a_replay_that_differs_is_dropped_and_leaves_no_trace(fault, monkeypatch):
    def scenario(wrap):
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(0.1))

        @wrap
        def step(x):
            (loss := model(x).exp().sum()).backward()
            return loss

        return model, lambda index: (model.zero_grad(), step(torch.randn(8, 2)))

    spoil_replays(monkeypatch, fault)
    assert not replays(assert_like_eager(scenario, warns="when it was replayed as a cleaned graph"))


@pytest.fixture
def noisy_convolutions():
    """As on a GPU whose sums do not repeat, each convolution errs a little."""
    generator = torch.Generator().manual_seed(0)

    def disturb(result):
        return result + 0.03 * result.std() * torch.randn(result.shape, generator=generator)

    with watching(["contiguous"], spoil=disturb):
        yield


def train_with_adam(seed, name, calls=6):
    """Adam's first steps move each weight by nearly the rate, however small its gradient is."""
    torch.manual_seed(seed)
    layers = nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 1)
    learner = maml.MetaLearner(nn.Sequential(*layers), name, inner_lr=0.05, inner_steps=2)
    optimizer = torch.optim.Adam(learner.parameters(), fused=True)

    @maml.compile
    def step(support, query):
        optimizer.zero_grad()
        loss = learner.backward(F.mse_loss, support, query).loss
        optimizer.step()
        return loss

    with maml.Policy("contiguous") as policy:
        for _ in range(calls):
            step(*[(torch.randn(2, 5, 1, 4, 4), torch.randn(2, 5, 1)) for _ in range(2)])
    return policy


@pytest.mark.filterwarnings("error::maml.PolicyWarning")
@pytest.mark.parametrize(("seed", "name"), [*enumerate(["maml", "reptile", "meta_curvature", "meta_sgd"])])
def test_a_right_step_is_replayed_though_its_sums_do_not_repeat(seed, name, noisy_convolutions):
    assert replays(train_with_adam(seed, name)) >= 2


@pytest.mark.parametrize("fault", [do_nothing, skip_writes])
def test_under_that_noise_an_idle_replay_is_still_caught(fault, noisy_convolutions, monkeypatch):
    spoil_replays(monkeypatch, fault)
    with pytest.warns(maml.PolicyWarning, match="gave another result"):
        assert not replays(train_with_adam(0, "maml"))


@pytest.mark.filterwarnings("error::maml.PolicyWarning")
def test_a_kernel_that_changes_between_the_call_and_its_replay_costs_one_more_comparison():
    calls = itertools.count()
    changing = watching(["contiguous"], spoil=lambda result: result * (1.2 if next(calls) < 2 else 1))
    step, x = maml.compile(lambda x: F.conv1d(x, x)), torch.ones(1, 1, 1, requires_grad=True)
    with changing, maml.Policy("contiguous") as policy, torch.no_grad():
        assert [step(x).item() for _ in range(5)][2:] == [1] * 3
    assert replays(policy) == 2


@pytest.fixture
def checks_at_once(monkeypatch):
    monkeypatch.setattr(signature, "FIRST_CHECK", 4)
    monkeypatch.setattr(signature, "_TIME_PER_CHECK", 0)


def test_checks_come_at_doubling_intervals_and_change_no_result(checks_at_once):
    def scenario(wrap):
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout()).double()
        step = wrap(lambda x: model(x).exp().sum().backward())
        return model, lambda index: step(torch.randn(8, 2).double())

    policy = assert_like_eager(scenario, calls=40)
    assert (replays(policy), *remarks(policy, "checked").values()) == (37, 4)


def test_no_check_is_made_before_its_time_is_repaid(monkeypatch):
    monkeypatch.setattr(signature, "perf_counter", lambda: 0.0)
    square = maml.compile(torch.square)
    with maml.Policy() as policy:
        for _ in range(200):
            square(torch.ones(1))
    assert (replays(policy), remarks(policy, "checked")) == (198, {})


@pytest.mark.parametrize("patched", [lambda x, **_: 3 * x, lambda x, **_: x * torch.tensor(3.0)])
def test_a_check_finds_what_the_guard_cannot_see(patched, checks_at_once, monkeypatch):
    """PyTorch's own code reads this global, and is trusted to depend on nothing of the kind."""
    home = torch.nn.modules.activation
    monkeypatch.setattr(home, "F", type("Functions", (), {"relu": lambda x, **_: x * torch.tensor(2.0)}))
    step, x = maml.compile(nn.ReLU()), torch.ones(())
    with maml.Policy() as policy, warnings.catch_warnings(record=True, action="always") as caught:
        results = [step(x).item() for _ in range(8)]
        home.F.relu = patched
        results += [step(x).item() for _ in range(6)]
    assert results == [2] * 10 + [3] * 4
    (warning,) = caught
    assert "in call 11 than its recording does, so its replays since call 7 may" in str(warning.message)
    assert (recordings(policy), replays(policy)) == (2, 10)
