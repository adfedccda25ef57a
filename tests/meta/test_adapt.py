import pytest
import torch
from torch import nn

import maml
from tests.support.meta_oracle import (
    TOLERANCE,
    check_finite_differences,
    mse,
    reference,
    snapshot,
    trainable,
)


@pytest.fixture
def model(_seeded_float64):
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    second.weight = first.weight
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), first, nn.Tanh(), second)
    model[1].bias.requires_grad_(False)
    model.unused = nn.Parameter(torch.ones(1))
    return model


@pytest.fixture
def sets(model):
    return [(torch.randn(5, 1, 3, 3), torch.randn(5, 2)) for _ in range(2)]


@pytest.mark.parametrize("first_order", [False, True])
@pytest.mark.parametrize("steps", [0, 3])
def test_matches_the_written_out_loop(model, sets, steps, first_order):
    support, (x, y) = sets
    lr, before = torch.tensor(0.1, requires_grad=True), snapshot(model)
    leaves = [*trainable(model), lr, support[0].requires_grad_()]
    settings = {"steps": steps, "lr": lr, "first_order": first_order}
    losses = [
        mse(maml.adapt(model, mse, support, **settings)(x), y),
        reference(model, mse, [support], [(x, y)], **settings)[0][0],
    ]
    ours, theirs = ((loss, torch.autograd.grad(loss, leaves, materialize_grads=True)) for loss in losses)
    torch.testing.assert_close(ours, theirs, **TOLERANCE)
    assert snapshot(model) == before
    assert all(leaf.grad is None for leaf in leaves)


def test_matches_finite_differences_through_the_policy(model, sets):
    def query_loss():
        return mse(maml.adapt(model, mse, sets[0], steps=2, lr=0.1)(sets[1][0]), sets[1][1])

    with maml.Policy() as policy:
        query_loss().backward()
    assert len({row.direction for row in policy.report().rows}) > 1
    check_finite_differences(query_loss, [p for p in trainable(model) if p is not model.unused])


def test_params_are_named_like_the_models(model, sets):
    fast = maml.adapt(model, mse, sets[0])
    assert list(fast.params) == [name for name, _ in model.named_parameters()]
    assert fast.params["1.bias"] is model[1].bias
    assert fast.params["unused"] is model.unused
    assert not torch.equal(fast.params["3.weight"], model[3].weight)


def test_eval_mode_uses_the_tasks_own_statistics(model, sets):
    fast = maml.adapt(model, mse, sets[0], lr=0)
    model(sets[0][0])
    expected = model.eval()(sets[1][0])
    model[1].reset_running_stats()
    torch.testing.assert_close(fast(sets[1][0]), expected, **TOLERANCE)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_adapts_without_a_graph_when_gradients_are_off(model, sets, mode):
    expected = maml.adapt(model, mse, sets[0], steps=2, lr=0.1)(sets[1][0])
    with mode():
        fast = maml.adapt(model, mse, tuple(t.clone() for t in sets[0]), steps=2, lr=torch.tensor(0.1))
        torch.testing.assert_close(fast(sets[1][0]), expected, **TOLERANCE)
    assert not any(p.requires_grad for p in fast.params.values())


def test_an_error_leaves_the_model_as_it_was(model, sets):
    before = snapshot(model)
    with pytest.raises(ZeroDivisionError):
        maml.adapt(model, lambda output, targets: 1 / 0, sets[0])
    assert snapshot(model) == before
