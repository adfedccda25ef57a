"""No result depends on a cache of old weights, or on what the caller later writes to its tensors."""

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import maml


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def adapt(model, x, y):
    mse_loss(maml.adapt(model, mse_loss, (x[0], y[0]), steps=2)(x[1]), y[1]).backward()
    return model[2].weight.grad


def meta_backward(model, x, y):
    maml.meta_backward(model, mse_loss, (x, y), (y, x), steps=2)
    return model[2].weight.grad


def hvp(model, x, y):
    vector = {name: torch.ones_like(p) for name, p in model.named_parameters()}
    return maml.hvp(model, mse_loss, (x[0], y[0]), vector)["2.weight"]


def penalty(model, x, y):
    return maml.gradient_penalty(lambda x: model(x).sum(1), x[0], kind="r1")


def compiled(model, x, y):
    return maml.compile(lambda x: model(x).detach())(x)


@pytest.mark.parametrize("cache", [parametrize.cached, lambda: torch.autocast("cpu", torch.bfloat16)])
@pytest.mark.parametrize(
    ("run", "kind"),
    [
        *((run, nn.Sequential) for run in (adapt, meta_backward, hvp, penalty, compiled)),
        (adapt, Checkpointed),
    ],
)
def test_no_cache_serves_old_weights(cache, run, kind):
    results = []
    for stale in (False, True):
        torch.manual_seed(0)
        model, (x, y) = kind(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), torch.randn(2, 2, 5, 4)
        parametrize.register_parametrization(model[0], "weight", nn.Tanh())
        with cache() if stale or cache is not parametrize.cached else torch.enable_grad():
            if stale:
                model(x)
            for parameter in model.parameters():
                parameter.detach().mul_(2)
            results += [run(model, x, y), model[0].weight]
    torch.testing.assert_close(results[2:], results[:2])


@pytest.mark.parametrize("per_step", [False, True])
@pytest.mark.parametrize("by_learner", [False, True])
def test_an_adapted_model_keeps_its_own_support_set(by_learner, per_step):
    results = []
    for refill in (False, True):
        torch.manual_seed(0)
        model, (x, y, query) = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(3, 6, 4)
        x, y = x.clone(), y.clone()
        batch = maml.PerStep([(x, y)] * 2) if per_step else (x, y)
        if by_learner:
            fast = maml.MetaLearner(model, batch_norm="support").adapt(mse_loss, batch, steps=2)
        else:
            fast = maml.adapt(model, mse_loss, batch, steps=2)
        if refill:
            x.mul_(3).add_(2), y.zero_()
        outputs = fast(query)
        slope = None if by_learner else torch.autograd.grad(outputs.sin().sum(), model[0].weight)
        results.append((outputs, fast.to_module().eval()(query), slope))
    torch.testing.assert_close(*results)
