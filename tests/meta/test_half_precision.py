"""A model in half precision takes the steps that its float32 copy takes."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import maml


def case(dtype, tasks=2):
    torch.manual_seed(0)
    half = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)).to(dtype)
    x, y = torch.randn(tasks, 16, 16).to(dtype), 1 + torch.randn(tasks, 16, 1).to(dtype)
    return (half, (x, y)), (copy.deepcopy(half).float(), (x.float(), y.float()))


def assert_alike(found, expected, share=0.05):
    assert (found.float() - expected).norm() < share * expected.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("rule", ["sgd", "adam"])
def test_small_steps_add_up(dtype, rule):
    moves = []
    for model, (x, y) in case(dtype):
        fast = maml.adapt(
            model, mse_loss, (x[0], y[0]), steps=10, lr=2e-5, optimizer=maml.InnerOptimizer(rule)
        )
        moves.append(fast.params["0.weight"] - model[0].weight)
        assert torch.equal(fast.to_module()(x[1]), fast(x[1]))
        mse_loss(fast(x[1]), y[1]).backward()
        assert model[0].weight.grad.isfinite().all()
    assert_alike(*moves)


@pytest.mark.parametrize("tasks_per_batch", [1, 2])
@pytest.mark.parametrize("algorithm", ["maml", "reptile", "imaml", "anil", "meta_sgd", "meta_curvature"])
def test_every_estimator(algorithm, tasks_per_batch):
    gradients = []
    for model, batch in case(torch.bfloat16):
        learner = maml.MetaLearner(model, algorithm, inner_steps=3, inner_lr=1e-4)
        learner.backward(mse_loss, batch, batch, tasks_per_batch=tasks_per_batch)
        gradients.append(model[0].weight.grad)
    assert_alike(*gradients)


@pytest.mark.filterwarnings("ignore:.*more than memory_budget")
def test_steps_that_are_run_again_with_a_rule_in_half_precision():
    class Scaled(nn.Linear):
        def init(self, params):
            return None

        def update(self, grads, state, params):
            return {name: self(g[..., None])[..., 0] for name, g in grads.items()}, state

    gradients = []
    for model, batch in case(torch.bfloat16):
        rule = Scaled(1, 1, bias=False, dtype=batch[0].dtype)
        nn.init.ones_(rule.weight)
        maml.meta_backward(model, mse_loss, batch, batch, steps=3, lr=0.01, optimizer=rule, memory_budget=1)
        gradients.append(rule.weight.grad)
    assert_alike(*gradients)


def test_many_batches_of_tasks_add_up():
    gradients = []
    for model, batch in case(torch.bfloat16, tasks=1):
        batch = tuple(part.expand(150, -1, -1) for part in batch)
        maml.meta_backward(model, mse_loss, batch, batch, steps=0, tasks_per_batch=1)
        gradients.append(model[0].weight.grad)
    assert_alike(*gradients, share=0.015)
