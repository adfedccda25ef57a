"""Which backend a program gets, and Inductor's code against the eager call."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maml
from maml import torch_private
from maml.compiling import compiled
from maml.compiling.optimizers import written_out
from tests.support.replays import assert_like_eager, remarks, replays


def chain(x, length=50):
    for _ in range(length):
        x = x.sin()
    return x


def made(function, x):
    step = maml.compile(function)
    with maml.Policy() as policy:
        results = [step(x) for _ in range(3)]
    torch.testing.assert_close(results[2], results[0])
    assert replays(policy, "a cleaned graph") == 1
    (remark,) = remarks(policy, "made")
    return remark


@pytest.mark.parametrize(
    ("function", "size", "reason"),
    [
        (torch.sin, (2,), "does not pay for 1 operators"),
        (chain, (2**18,), "large tensors"),
        (lambda x: chain(F.conv1d(x, x)), (2, 2, 2), "convolutions"),
    ],
)
def test_inductor_is_left_out_where_it_does_not_pay(function, size, reason):
    assert reason in made(function, torch.randn(size))


def test_nor_is_it_used_in_deterministic_mode_or_without_a_compiler(monkeypatch):
    torch.use_deterministic_algorithms(True)
    try:
        assert "deterministic mode" in made(chain, torch.randn(2))
    finally:
        torch.use_deterministic_algorithms(False)
    monkeypatch.setattr(torch_private, "has_cpp_compiler", lambda: False)
    step = maml.compile(chain)
    with maml.Policy() as policy:
        for _ in range(55):
            step(torch.ones(2))
    assert "no C++ compiler" in next(iter(remarks(policy, "kept")))
    assert replays(policy, "a cleaned graph") == 52


@pytest.fixture
def builds(monkeypatch):
    """The inputs of each Inductor build, whose code is the graph itself."""
    found = []
    monkeypatch.setattr(torch_private, "has_cpp_compiler", lambda: True)
    monkeypatch.setattr(torch_private, "run_inductor", lambda graph, inputs, _: found.append(inputs) or graph)
    return found


def test_inductor_builds_only_for_a_signature_that_has_recurred(builds, monkeypatch):
    monkeypatch.setattr(compiled, "REPLAYS_FOR_INDUCTOR", 100)
    step = maml.compile(chain)

    def built_after(sizes):
        for size in sizes:
            torch.testing.assert_close(step(torch.ones(size)), chain(torch.ones(size)))
        return [len(inputs[0]) for inputs in builds]

    with maml.Policy() as policy:
        assert built_after([1, 2, 3] * 5) == []
        assert built_after([1] * 55) == [1]
        assert built_after([2] * 55) == [1]
        assert built_after([2, 3] * 50) == [1, 2]
    assert replays(policy, "Inductor") > 0


@pytest.mark.parametrize(
    ("build", "fault"),
    [
        (lambda *_: 1 / 0, "making Inductor's code raised ZeroDivisionError"),
        (lambda *_: lambda x: [x], "another result when it was replayed as Inductor's code"),
    ],
)
def test_if_inductor_fails_the_cleaned_graph_goes_on(build, fault, builds, monkeypatch, capsys):
    monkeypatch.setattr(torch_private, "run_inductor", build)
    step, x = maml.compile(chain), torch.ones(2)
    with maml.Policy() as policy, pytest.warns(maml.PolicyWarning, match=fault):
        assert all(torch.equal(step(x), chain(x)) for _ in range(60))
    assert replays(policy, "a cleaned graph") == replays(policy) >= 55
    assert capsys.readouterr().err.count("Compiling chain with Inductor") == 1


def test_dead_operators_and_chains_of_views_do_not_run():
    def function(x):
        x.exp()
        return (x + 1).view(2, 3).T.unsqueeze(0).detach().transpose(1, 2)[0].reshape(6).sum()

    step, x = maml.compile(function), torch.randn(6)
    step(x), step(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = step(x)
    assert result == function(x)
    assert [event.name for event in profile.events() if event.cpu_parent is None] == [
        "aten::add",
        "aten::sum",
    ]


FUSED = {
    "adam": lambda p, lr: torch.optim.Adam(p, lr, (0.5, 0.9), weight_decay=0.1, fused=True),
    "adamw": lambda p, lr: torch.optim.AdamW(p, lr, weight_decay=0.1, fused=True),
    "sgd": lambda p, lr: torch.optim.SGD(p, lr, weight_decay=0.1, fused=True),
    "momentum": lambda p, lr: torch.optim.SGD(p, lr, 0.9, dampening=0.2, fused=True),
    "nesterov": lambda p, lr: torch.optim.SGD(p, lr, 0.9, nesterov=True, fused=True),
}


@pytest.mark.parametrize("name", FUSED)
def test_a_fused_optimizer_written_out_takes_the_same_steps(name):
    rewritten = []

    class WritingOut(torch_private.RecordingMode):
        def run(self, operator, args, kwargs):
            rewritten.append(written_out(operator) is not operator)
            return written_out(operator)(*args, **kwargs)

    def train(mode):
        generator = torch.Generator().manual_seed(0)
        weights = [torch.randn(size, dtype=torch.float64, generator=generator) for size in ((), (1,), (3, 7))]
        optimizer = FUSED[name](weights, torch.tensor(0.1, dtype=torch.float64))
        for failed in (0.0, 0.0, 1.0, 0.0):
            for weight in weights:
                weight.grad = torch.randn(weight.shape, dtype=torch.float64, generator=generator)
            optimizer.found_inf = torch.tensor(failed)
            with mode():
                optimizer.step()
        return weights, optimizer.state_dict()["state"]

    torch.testing.assert_close(train(WritingOut), train(torch.no_grad), rtol=1e-12, atol=1e-12)
    assert sum(rewritten) == 4


@pytest.mark.slow
def test_inductors_code_has_the_eager_effects_and_is_cached(tmp_path, monkeypatch):
    if not torch_private.has_cpp_compiler():
        pytest.skip("needs a C++ compiler")
    from torch._dynamo.utils import counters

    def scenario(wrap):
        layers = nn.Linear(2, 5), nn.BatchNorm1d(5), nn.Dropout(0.2), nn.Tanh(), nn.Linear(5, 1)
        model = nn.Sequential(*layers).double()
        optimizer = torch.optim.Adam(model.parameters(), torch.tensor(0.01), eps=1e-3, fused=True)

        @wrap
        def step(support, query):
            result = maml.meta_backward(model, F.mse_loss, support, query, lr=0.1, update_buffers=True)
            optimizer.step()
            return result

        def call(index):
            model.zero_grad()
            return step(*[[torch.randn(3, 4, n).double() for n in (2, 1)] for _ in range(2)])

        return model, call

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiled, "STEADY_REPLAYS_FOR_INDUCTOR", 1)
    for hits in (0, 1):
        before = counters["inductor"]["fxgraph_cache_hit"]
        assert replays(assert_like_eager(scenario, calls=8, backend="auto", tolerance=1e-9), "Inductor") == 3
        assert counters["inductor"]["fxgraph_cache_hit"] - before == hits
