"""Heads that take no gradient step, against loops written by hand: R2-D2, and ProtoNet without a head."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maml
from maml import MetaLearner
from tests.support.meta_oracle import TOLERANCE, assert_batched, snapshot
from tests.support.replays import replays
from tests.support.ridge import Ridge


def tasks(ways=3):
    labels = torch.stack([torch.randperm(7) % ways for _ in range(4)])
    return (torch.randn(4, 7, 6), labels), (torch.randn(4, 5, 6), torch.randint(ways, (4, 5)))


def body():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh())


def by_hand(logits, support, query, parameters):
    """The tasks' losses, and the gradient of their mean."""
    sets = zip(*support, *query, strict=True)
    losses = torch.stack([F.cross_entropy(logits(x, y, asked), answers) for x, y, asked, answers in sets])
    return losses, torch.autograd.grad(losses.mean(), parameters)


def ridge_logits(learner):
    features, ridge = learner.model[:-1], learner.learnt.start

    def logits(x, y, asked):
        known = features(x)  # In the space of the features, where `Ridge` solves in that of the examples.
        inverse = (known.T @ known + ridge.log_penalty.exp() * torch.eye(8)).inverse()
        return ridge.scale * features(asked) @ inverse @ known.T @ torch.eye(3)[y]

    return logits


def prototype_logits(learner, features=None):
    features = features or learner.model

    def logits(x, y, asked):
        known = features(x).flatten(1)
        centres = torch.stack([known[y == label].mean(0) for label in range(y.max() + 1)])
        distances = (features(asked).flatten(1)[:, None] - centres).square().sum(-1)
        return -distances / learner.learnt.start.log_temperature.exp()

    return logits


def r2d2():
    learner = MetaLearner(nn.Sequential(*body(), nn.Linear(8, 3, bias=False)), start=Ridge(), inner_steps=0)
    return learner, ridge_logits(learner), [*learner.model[:-1].parameters(), *learner.learnt.parameters()]


def protonet(model=None, **settings):
    learner = MetaLearner(model or body(), "protonet", learn_temperature=True, **settings)
    nn.init.constant_(learner.learnt.start.log_temperature, 0.7)
    return learner, prototype_logits(learner), list(learner.parameters())


def protonet_with_head():
    learner = protonet(nn.Sequential(*body(), nn.Linear(8, 5), nn.LogSoftmax(1)))[0]
    features = learner.model[:-2]
    return (
        learner,
        prototype_logits(learner, features),
        [*features.parameters(), *learner.learnt.parameters()],
    )


@pytest.mark.parametrize("limits", [{}, {"tasks_per_batch": 1}], ids=str)
@pytest.mark.parametrize("make", [r2d2, protonet, protonet_with_head])
def test_the_gradient_is_that_of_a_loop_by_hand(make, limits):
    (learner, logits, parameters), sets = make(), tasks()
    losses, expected = by_hand(logits, *sets, parameters)
    with maml.Policy() as policy:
        result = learner.backward(F.cross_entropy, *sets, **limits)
    if not limits:
        assert_batched(policy)
    assert result.losses.dtype == torch.float64
    torch.testing.assert_close(result.losses, losses, **TOLERANCE)
    torch.testing.assert_close(tuple(p.grad for p in parameters), expected, **TOLERANCE)
    tested = learner.evaluate(F.cross_entropy, *sets, batch_norm="transductive")
    torch.testing.assert_close(tested.step_losses, losses[None], **TOLERANCE)


@pytest.mark.filterwarnings("error::maml.PolicyWarning")
@pytest.mark.parametrize(("make", "ways"), [(r2d2, [3] * 5), (protonet, [3, 3, 3, 3, 3, 4, 2, 3])])
def test_so_is_a_compiled_one_also_when_the_number_of_classes_changes(make, ways):
    learner, logits, parameters = make()
    compiled = maml.compile(lambda *sets: learner.backward(F.cross_entropy, *sets).losses)
    policy = maml.Policy()
    for count in ways:
        sets = tasks(count)
        losses, expected = by_hand(logits, *sets, parameters)
        learner.zero_grad()
        with policy:
            torch.testing.assert_close(compiled(*sets), losses, **TOLERANCE)
        torch.testing.assert_close(tuple(p.grad for p in parameters), expected, **TOLERANCE)
        with torch.no_grad():
            for parameter in parameters:
                parameter -= 0.1 * parameter.grad
    assert replays(policy) >= 2


class Embedding(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.layer, self.finish = nn.Linear(6, 8), finish

    def forward(self, x):
        return self.finish(self.layer(x))


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (lambda: nn.Sequential(nn.Linear(6, 8), nn.ReLU()), {}),
        (lambda: nn.Sequential(nn.Linear(6, 64), nn.LayerNorm(64)), {}),
        (lambda: nn.Sequential(nn.Unflatten(1, (1, 6)), nn.Conv1d(1, 2, 3)), {}),
        (lambda: Embedding(F.normalize), {}),
        (lambda: Embedding(lambda h: h + h.flip(1).sin()), {}),
        (lambda: nn.Sequential(nn.Linear(6, 2)), {"head": "none"}),
    ],
)
def test_protonet_takes_whatever_gives_features(model, settings):
    (learner, logits, parameters), sets = protonet(model(), **settings), tasks()
    losses, expected = by_hand(logits, *sets, parameters)
    before = snapshot(learner.model)
    result = learner.backward(F.cross_entropy, *sets)
    assert (learner.head, result.outputs.shape) == ("none", (4, 5, 3))
    torch.testing.assert_close(result.losses, losses, **TOLERANCE)
    torch.testing.assert_close(tuple(p.grad for p in parameters), expected, **TOLERANCE)
    learner.zero_grad()
    assert snapshot(learner.model) == before


@pytest.mark.parametrize("batch_norm", ["support", "running", "frozen"])
def test_a_backbone_adapts_and_exports_as_it_would_with_a_head(batch_norm):
    settings, (support, query) = {"batch_norm": batch_norm, "norms_per_step": True}, tasks()
    bare = protonet(**settings)[0]
    headed = protonet(nn.Sequential(*copy.deepcopy(bare.model), nn.Linear(8, 3)), **settings)[0]
    for learner in (bare, headed):
        learner.backward(F.cross_entropy, support, query)
        torch.optim.SGD(learner.parameters(), lr=0.1).step()
    restored = MetaLearner(body(), "protonet", learn_temperature=True, **settings)
    restored.load_state_dict(bare.state_dict())
    expected = headed.evaluate(F.cross_entropy, support, query).outputs[0]
    fast = restored.adapt(F.cross_entropy, (support[0][0], support[1][0]))
    for model in (fast, fast.to_module()):
        torch.testing.assert_close(model(query[0][0]), expected, **TOLERANCE)


def test_without_a_temperature_nothing_is_stored_besides_the_model():
    assert not MetaLearner(body(), "protonet").learnt.state_dict()


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:FutureWarning", "ignore::DeprecationWarning")
def test_scripted_dropout_does_not_make_features_of_logits():
    model = nn.Sequential(*body(), nn.Linear(8, 3), torch.jit.script(nn.Dropout(0.5)))
    learner = MetaLearner(model, "protonet")
    learner.evaluate(F.cross_entropy, *tasks())
    assert learner.head == "3"
