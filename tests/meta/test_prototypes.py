"""ProtoNet and Proto-MAML against their definitions, and frozen statistics against a plain loop."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

import maml
from maml import MetaLearner, PolicyWarning, UserError
from tests.support.meta_oracle import (
    TOLERANCE,
    assert_batched,
    check_finite_differences,
    mse,
    reference,
    regression_tasks,
    snapshot,
)


def network(outputs=3):
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(), nn.Linear(12, outputs)
    model = nn.Sequential(*layers)
    model[1].running_mean.normal_()
    model[1].running_var.uniform_(0.5, 2)
    return model


def tasks():
    """With unequal shots, in no order."""
    support = torch.tensor([[0, 1, 2, 1, 1], [2, 2, 0, 1, 0], [1, 0, 2, 2, 2]])
    return (torch.randn(3, 5, 2, 4, 4), support), (torch.randn(3, 4, 2, 4, 4), torch.randint(3, (3, 4)))


def by_definition(model, support, query, steps, rate, first_order):
    body, losses = copy.deepcopy(model[:-1]), []
    for x, y, asked, answers in zip(*support, *query, strict=True):
        weights = dict(model[:-1].named_parameters())
        features = functional_call(body, weights, x)
        centres = torch.stack([features[y == label].mean(0) for label in range(3)])
        if not steps:
            distances = (functional_call(body, weights, asked)[:, None] - centres).square().sum(-1)
            losses.append(F.cross_entropy(-distances, answers))
            continue
        fast = [*(w.clone() for w in weights.values()), (2 * centres).clone(), -centres.square().sum(1)]

        def loss(fast, x, y, names=tuple(weights)):
            features = functional_call(body, dict(zip(names, fast[:-2], strict=True)), x)
            return F.cross_entropy(F.linear(features, *fast[-2:]), y)

        for _ in range(steps):
            slopes = torch.autograd.grad(
                loss(fast, x, y), fast, create_graph=not first_order, retain_graph=True
            )
            fast = [w - rate * slope for w, slope in zip(fast, slopes, strict=True)]
        losses.append(loss(fast, asked, answers))
    return torch.stack(losses)


@pytest.mark.filterwarnings("ignore:.*memory_budget")
@pytest.mark.parametrize("limits", [{}, {"tasks_per_batch": 1}, {"memory_budget": 1}], ids=str)
@pytest.mark.parametrize("outputs", [3, 7])
@pytest.mark.parametrize(("steps", "first_order"), [(0, False), (2, False), (2, True)])
def test_the_losses_and_the_gradient_are_those_of_the_definition(steps, first_order, outputs, limits):
    model, sets = network(outputs), tasks()
    losses = by_definition(model, *sets, steps, 0.1, first_order)
    body = list(model[:-1].parameters())
    expected = torch.autograd.grad(losses.mean(), body)
    settings = {"inner_steps": steps, "inner_lr": 0.1, "first_order": first_order}
    learner = MetaLearner(model, "proto_maml", **settings) if steps else MetaLearner(model, "protonet")
    with maml.Policy() as policy:
        result = learner.backward(F.cross_entropy, *sets, **limits)
    if not limits:
        assert_batched(policy)
    torch.testing.assert_close(result.losses, losses, **TOLERANCE)
    torch.testing.assert_close(tuple(p.grad for p in body), expected, **TOLERANCE)
    assert result.outputs.argmax(-1).max() < 3


@pytest.mark.parametrize("batch_norm", ["transductive", "support", "frozen"])
@pytest.mark.parametrize("algorithm", ["protonet", "proto_maml"])
def test_adapt_equals_evaluate_whose_slope_is_the_gradient(algorithm, batch_norm):
    model, (support, query) = network(), tasks()
    learner, before = MetaLearner(model, algorithm, batch_norm=batch_norm), snapshot(model)
    fast = learner.adapt(F.cross_entropy, (support[0][1], support[1][1]))
    outputs = learner.evaluate(F.cross_entropy, support, query).outputs
    torch.testing.assert_close(fast(query[0][1]), outputs[1], **TOLERANCE)
    assert snapshot(model) == before
    learner.loss(F.cross_entropy, support, query).backward()
    body = list(model[:-1].parameters())
    check_finite_differences(
        lambda: learner.evaluate(F.cross_entropy, support, query, batch_norm=batch_norm).loss, body
    )


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: MetaLearner(network()[:-1], "proto_maml").evaluate(F.cross_entropy, *tasks()), "Sequential"),
        (lambda: MetaLearner(network(), "anil", head="none"), "head=none needs prototypes"),
        (lambda: MetaLearner(network(), learn_temperature=True), "learn_temperature needs prototypes"),
        (lambda: MetaLearner(nn.Linear(2, 2, bias=False), "protonet"), "with a bias"),
        (lambda: MetaLearner(network(), "protonet", start=dict), "must be a function"),
        (lambda: MetaLearner(network(), "protonet", start=lambda m, b: {}), "takes the place of prototypes"),
        (lambda: MetaLearner(network(), "reptile", prototypes=True), "prototypes needs estimator=unrolled"),
        (lambda: MetaLearner(network(), inner_steps=0), "inner_steps must be at least 1"),
        (lambda: MetaLearner(network(), "protonet", learn_lr="layer"), "learn_lr needs inner_steps"),
        (lambda: MetaLearner(network(2), "protonet").evaluate(F.cross_entropy, *tasks()), "from 0 to 1 at"),
        (
            lambda: MetaLearner(network(2), "protonet").backward(mse, *regression_tasks((2, 4, 4))),
            "class number",
        ),
        (
            lambda: MetaLearner(nn.BatchNorm1d(2, track_running_stats=False), batch_norm="frozen"),
            "needs running statistics",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:.*not batched")
def test_what_cannot_work_is_refused(attempt, message):
    with pytest.raises(UserError, match=message):
        attempt()


@pytest.mark.filterwarnings("error::maml.PolicyWarning")
@pytest.mark.parametrize("training", [False, True])
def test_frozen_statistics_are_the_layers_own_and_never_move(training):
    model, sets = network(2), regression_tasks((2, 4, 4))
    losses, _ = reference(model.eval(), mse, *sets, steps=2, lr=0.1)
    expected, statistics = (
        torch.autograd.grad(losses.mean(), list(model.parameters())),
        copy.deepcopy(model[1]),
    )
    learner = MetaLearner(model.train(training), batch_norm="frozen", inner_steps=2, inner_lr=0.1)
    with maml.Policy() as policy:
        learner.backward(mse, *sets)
    assert_batched(policy)
    torch.testing.assert_close(tuple(p.grad for p in model.parameters()), expected, **TOLERANCE)
    torch.testing.assert_close(learner.evaluate(mse, *sets, steps=2).losses, losses, **TOLERANCE)
    torch.testing.assert_close(list(model.buffers()), list(statistics.buffers()), rtol=0, atol=0)
    assert model[1].training == training


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["transductive", "support", "running"])
@pytest.mark.parametrize("freeze", [nn.Module.eval, lambda layer: layer.requires_grad_(False)])
def test_a_mode_that_overrides_frozen_statistics_warns(mode, freeze):
    model, sets = network(2), regression_tasks((2, 4, 4))
    with warnings.catch_warnings(action="error"):
        learner = MetaLearner(model, batch_norm=mode)
        learner.backward(mse, *sets)
        learner.eval().evaluate(mse, *sets)
    freeze(learner.train().model[1])
    for call in (lambda: learner.backward(mse, *sets), lambda: MetaLearner(model, batch_norm=mode)):
        with pytest.warns(
            PolicyWarning, match=f"batch_norm={mode} overrides .* such as 1.*batch_norm=frozen"
        ):
            call()
