"""Smaller inner steps where a run's own would raise the support loss."""

import pytest
import torch
import torch.nn.functional as F

import maml
from maml.app.prediction.backtracking import AdaptSettings, Backtracking


def adapted_weight(x, **settings):
    """One step on (w x - x)^2 from w = 0, which gives 2 lr x^2 under SGD. The loss rises beyond w = 2."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    learner = maml.MetaLearner(model, **({"inner_lr": 0.1, "inner_steps": 1} | settings))
    before = learner.recipe, [value.tolist() for value in learner.parameters()]
    adapt = Backtracking(learner, AdaptSettings(1, "support"))
    adapted = adapt(F.mse_loss, (torch.tensor([[x]]), torch.tensor([[x]])))
    assert (learner.recipe, [value.tolist() for value in learner.parameters()]) == before
    return adapted.params["weight"].item()


@pytest.mark.parametrize("learn_lr", ["none", "layer_step"])
@pytest.mark.parametrize(("x", "wanted"), [(1.0, 0.2), (3.0, 1.8), (4.0, 3.2 / 2), (10.0, 20 / 16)])
def test_the_rate_is_halved_until_the_loss_does_not_rise(caplog, learn_lr, x, wanted):
    assert adapted_weight(x, learn_lr=learn_lr) == pytest.approx(wanted)
    assert ("raised its loss" in caplog.text) == (x > 3)


def test_adams_steps_shrink_too():
    assert adapted_weight(1.0, inner_optimizer="adam", inner_lr=5.0) == pytest.approx(1.25)


def test_a_hopeless_task_is_refused():
    with pytest.raises(maml.UserError, match="diverged, even with much smaller steps"):
        adapted_weight(1e6)
