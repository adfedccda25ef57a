"""Inner steps that run again on the way back give the gradient of those that were taken."""

import random
from copy import deepcopy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import maml
from maml.meta.engine import schedule
from maml.meta.engine.memory import BatchPlan
from tests.support.meta_oracle import (
    TOLERANCE,
    Wired,
    assert_batched,
    check_finite_differences,
    check_meta_backward,
    mse,
    reference,
    regression_tasks,
    snapshot,
    trainable,
)

SHAPE, STEPS = (2, 4, 4), 3
LOOP = {"steps": STEPS, "lr": 0.1}


def network(*middle):
    return nn.Sequential(nn.Conv2d(2, 3, 3), *middle, nn.Tanh(), nn.Flatten(), nn.Linear(12, 2))


def remarks(policy, topic="memory"):
    return [note.remark for note in policy.report().notes if note.subject.startswith(topic)]


@pytest.fixture
def sets(_seeded_float64):
    return regression_tasks(SHAPE, 4)


@pytest.fixture
def keep(monkeypatch):
    """Batch two tasks, and keep the graphs of this many steps."""
    return lambda kept: monkeypatch.setattr(schedule, "choose_plan", lambda *_: BatchPlan(2, kept))


@pytest.fixture(params=[0, 2])
def check(request, keep):
    def check(*arguments, **options):
        keep(request.param)
        _, policy = check_meta_backward(*arguments, **(LOOP | options))
        assert remarks(policy) == [f"recomputed {STEPS - request.param} of {STEPS} inner steps"]

    return check


def with_spectral_norm(wrap):
    return nn.Sequential(wrap(nn.Conv2d(2, 3, 3)), nn.Tanh(), nn.Flatten(), wrap(nn.Linear(12, 2)))


def with_tied_unused_and_frozen():
    shared = nn.Conv2d(3, 3, 1)
    model = network(shared, nn.Tanh(), shared, nn.Conv2d(3, 3, 1).requires_grad_(False))
    model.unused = nn.Parameter(torch.ones(2))
    return model


def reading_its_statistics(self, x):
    self.centre.add_(x.detach().mean(0))
    return self.net(x - self.centre)


MODELS = {
    "batch norm": lambda: network(nn.BatchNorm2d(3)),
    "batch norm in eval mode": lambda: network(nn.BatchNorm2d(3)).eval(),
    "spectral norm": lambda: with_spectral_norm(parametrizations.spectral_norm),
    "old spectral norm": lambda: with_spectral_norm(nn.utils.spectral_norm),
    "tied, unused and frozen": with_tied_unused_and_frozen,
    "statistics that are read": lambda: Wired(
        reading_its_statistics, net=network(), centre=nn.Buffer(torch.zeros(SHAPE))
    ),
}


@pytest.mark.filterwarnings("ignore:tasks of")
@pytest.mark.parametrize("name", MODELS)
def test_models(check, sets, name):
    model = MODELS[name]()
    before = snapshot(model)
    check(model, mse, *sets, batched="spectral" not in name)
    assert snapshot(model) == before


def test_an_unbatchable_model(check, sets):
    model = Wired(lambda self, x: self.net(x if x.sum() > 0 else -x), net=network(nn.BatchNorm2d(3)))
    with pytest.warns(maml.PolicyWarning, match="one at a time"):
        check(model, mse, *sets, batched=False)


@pytest.mark.filterwarnings("ignore:tasks of")
def test_a_sparse_embedding(check):
    model = nn.Sequential(nn.Embedding(7, 3, sparse=True), nn.Tanh(), nn.Linear(3, 2))
    sets = [(torch.randint(7, (3, 4)), torch.randn(3, 4, 2)) for _ in range(2)]
    check(model, mse, *sets, batched=False)


def test_learnt_rates_inputs_and_a_losss_own_parameters(check, sets):
    model, encoder, head = network(nn.BatchNorm2d(3)), nn.Conv3d(4, 4, 1), nn.Linear(2, 2)
    log_rate, log_scale = (torch.tensor(-2.0, requires_grad=True) for _ in range(2))
    rates = {name: log_rate.exp() for name, _ in model.named_parameters()}
    rates |= {"0.bias": 0, "1.bias": torch.full((3,), 0.1, requires_grad=True)}
    (x, y), (queries, targets) = sets
    scale = log_scale.exp()
    leaves = [log_rate, log_scale, rates["1.bias"], y.requires_grad_(), queries.requires_grad_()]
    check(
        model,
        lambda output, y: mse(head(output) + scale, y),
        (encoder(x), y),
        (queries, targets),
        lr=rates,
        leaves=[*leaves, *encoder.parameters(), *head.parameters()],
    )


@pytest.mark.parametrize("route", ["auto", "stock"])
def test_running_statistics_move_once(keep, sets, route):
    model = network(nn.BatchNorm2d(3))
    copies = [deepcopy(model) for _ in sets[0][0]]
    for copy, x in zip(copies, sets[0][0], strict=True):
        copy(x)
    keep(0)
    with maml.Policy(route):
        maml.meta_backward(model, mse, *sets, **LOOP, update_buffers=True)
    assert model[1].num_batches_tracked == 1
    expected = torch.stack([copy[1].running_var for copy in copies]).mean(0)
    torch.testing.assert_close(model[1].running_var, expected, **TOLERANCE)


def noisy(draw):
    return Wired(lambda self, x: self.net(x * (1 + draw(x))), net=network())


def seeded_run(model, sets, generator, route="auto"):
    torch.manual_seed(1)
    generator.manual_seed(2)
    model.zero_grad()
    with maml.Policy(route) as policy:
        loss = maml.meta_backward(model, mse, *sets, **LOOP).loss
    streams = torch.get_rng_state(), generator.get_state()
    return policy, (loss, [p.grad for p in trainable(model)], streams)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:tasks of")
@pytest.mark.parametrize("route", ["auto", "stock"])
@pytest.mark.parametrize("kind", ["dropout", "checkpointed dropout", "own generator", "global by name"])
def test_random_draws_are_replayed_and_the_streams_end_where_they_would_have(keep, sets, kind, route):
    generator = torch.Generator()
    model = {
        "dropout": network(nn.Dropout(0.3)),
        "checkpointed dropout": Wired(
            lambda self, x: checkpoint(self.net, x, use_reentrant=False),
            net=network(nn.BatchNorm2d(3), nn.Dropout(0.3)),
        ),
        "own generator": noisy(lambda x: torch.rand(x.shape, generator=generator)),
        "global by name": noisy(
            lambda x: torch.rand(x.shape) - torch.rand(x.shape, generator=torch.default_generator)
        ),
    }[kind]
    keep(STEPS)
    _, expected = seeded_run(model, sets, generator, route)
    keep(1)
    policy, actual = seeded_run(model, sets, generator, route)
    assert remarks(policy) == ["recomputed 2 of 3 inner steps"]
    torch.testing.assert_close(actual, expected, **TOLERANCE)
    if route == "auto" and kind != "checkpointed dropout":
        assert_batched(policy)

    def loss():
        torch.manual_seed(1)
        generator.manual_seed(2)
        with maml.Policy(route):
            return maml.meta_backward(deepcopy(model), mse, *sets, **LOOP).loss

    check_finite_differences(loss, trainable(model))


@pytest.mark.filterwarnings("ignore:memory of.*one task alone")
@pytest.mark.parametrize(("dtype", "size"), [(torch.float64, 1), (torch.float32, 1e-4)])
@pytest.mark.parametrize("source", ["python", "numpy", "numpy generator"])
def test_draws_that_cannot_be_replayed_keep_every_graph(sets, source, dtype, size):
    own, drawn = np.random.default_rng(0), []
    draw = {"python": random.random, "numpy": np.random.rand, "numpy generator": own.random}[source]
    model = noisy(lambda x: (drawn.append(size * draw()), drawn[-1])[1]).to(dtype)
    sets = [tuple(tensor.to(dtype) for tensor in pair) for pair in sets]
    with maml.Policy() as policy, pytest.warns(maml.PolicyWarning, match="kept every inner step's graph"):
        maml.meta_backward(model, mse, *sets, **LOOP, memory_budget=1)
    assert not any(remark.startswith("recomputed") for remark in remarks(policy))

    passes = 4 * (STEPS + 1)
    counted = iter(drawn[-passes:])
    twin = Wired(lambda self, x: self.net(x * (1 + next(counted))), net=model.net)
    expected = torch.autograd.grad(reference(twin, mse, *sets, **LOOP)[0].mean(), trainable(twin))
    torch.testing.assert_close([p.grad for p in trainable(model)], list(expected))

    drawn.clear()
    maml.meta_backward(model, mse, *sets, **LOOP, memory_budget=1)
    assert len(drawn) == passes


def test_another_kernels_rounding_is_not_taken_for_noise(keep, sets):
    model, calls = network(), []

    def rounding_differently_later(output, targets):
        calls.append(None)
        return mse(output, targets) * (1 + 1e-13 * (len(calls) > 4))

    keep(0)
    with maml.Policy() as policy:
        maml.meta_backward(model, rounding_differently_later, *sets, **LOOP)
    assert remarks(policy) == ["recomputed 3 of 3 inner steps"]
    # The trial, two batches, and the two passes that tell rounding from noise.
    assert len(calls) == 2 + 2 * (2 * STEPS + 1) + 2


def test_a_buffer_that_carries_a_graph_keeps_every_graph(keep, sets):
    def wiring(self, x):
        output = self.net(x) + self.memory
        self.memory = output.mean(0)
        return output

    keep(0)
    model = Wired(wiring, net=network(), memory=nn.Buffer(torch.zeros(2)))
    with pytest.warns(maml.PolicyWarning, match="carries a graph"):
        check_meta_backward(model, mse, *sets, **LOOP)


def test_a_model_that_writes_to_its_inputs_finds_them_as_given_in_every_pass(keep, sets):
    net, given = network(), deepcopy(sets)
    twin = Wired(lambda self, x: self.net(x / 2), net=net)
    expected = torch.autograd.grad(reference(twin, mse, *sets, **LOOP)[0].mean(), trainable(net))
    keep(1)
    with maml.Policy() as policy:
        maml.meta_backward(Wired(lambda self, x: self.net(x.div_(2)), net=net), mse, *sets, **LOOP)
    assert remarks(policy) == ["recomputed 2 of 3 inner steps"]
    torch.testing.assert_close([p.grad for p in trainable(net)], list(expected), **TOLERANCE)
    torch.testing.assert_close(sets, given, rtol=0, atol=0)


@pytest.mark.parametrize("route", ["auto", "stock"])
def test_under_autocast(keep, sets, route):
    model, gradients = network(nn.BatchNorm2d(3), nn.Dropout(0.3)).float(), []
    sets = [tuple(tensor.float() for tensor in pair) for pair in sets]
    for kept in (STEPS, 0):
        keep(kept)
        with torch.autocast("cpu", torch.bfloat16):
            policy, (_, gradient, _) = seeded_run(model, sets, torch.Generator(), route)
            assert torch.is_autocast_cache_enabled()
        gradients.append(torch.cat([part.flatten() for part in gradient]))
    assert remarks(policy) == ["recomputed 3 of 3 inner steps"]
    assert F.mse_loss(*gradients) < 0.05**2 * gradients[0].square().mean()
