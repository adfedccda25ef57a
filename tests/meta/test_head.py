"""The head is the layer that produces the output, wherever it is declared."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maml


class Model(nn.Module):
    """Its last declared layer is in the body."""

    def __init__(self, end=lambda m, h: m.out(h), **more):
        super().__init__()
        self.out, self.end = nn.Linear(4, 3), end
        for name, part in more.items():
            setattr(self, name, part)
        self.body = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.LayerNorm(4))

    def forward(self, x):
        return self.end(self, self.body(x))


def sets():
    return [(torch.randn(2, 3, 2), torch.arange(3).expand(2, 3)) for _ in range(2)]


def one_task():
    return torch.randn(3, 2), torch.arange(3)


def first_loss(outputs, labels):
    return F.cross_entropy(outputs[0] if isinstance(outputs, tuple) else outputs, labels)


def moved(model, fast):
    changed = (name for name, p in model.named_parameters() if not torch.equal(p, fast.params[name]))
    return {name.rpartition(".")[0] for name in changed}


MODELS = {
    "declared first": Model,
    "temperature": lambda: Model(lambda m, h: m.out(h) * m.scale, scale=nn.Parameter(torch.ones(()))),
    "norm after it": lambda: Model(lambda m, h: m.norm(m.out(h)), norm=nn.LayerNorm(3)),
    "in place": lambda: Model(lambda m, h: m.out(h[None]).tanh_()[0]),
    "never called": lambda: Model(lambda m, h: F.normalize(h) @ F.normalize(m.out.weight).T),
    "with features": lambda: Model(lambda m, h: (m.out(h), h)),
    "unused layer": lambda: Model(spare=nn.Linear(4, 3)),
    "another called head": lambda: Model(lambda m, h: m.out(m.head(h)), head=nn.Linear(4, 4)),
}


@pytest.mark.parametrize("kind", MODELS)
def test_the_output_layer_adapts(kind):
    model, batch = MODELS[kind](), one_task()
    learner = maml.MetaLearner(model, "anil")
    assert moved(model, learner.adapt(first_loss, batch)) == {"out"}
    assert learner.head == "out"
    assert moved(model, maml.adapt(model, first_loss, batch, adapt="head")) == {"out"}
    body = moved(model, maml.adapt(model, first_loss, batch, adapt="body"))
    assert "out" not in body
    assert "body.2" in body


@pytest.mark.parametrize("algorithm", ["anil", "boil", "protonet", "proto_maml"])
def test_a_found_head_gives_the_gradient_of_a_named_one(algorithm, caplog):
    found, tasks = Model(), sets()
    named = copy.deepcopy(found)
    with caplog.at_level(logging.INFO, "maml"):
        maml.MetaLearner(found, algorithm).backward(F.cross_entropy, *tasks)
    maml.MetaLearner(named, algorithm, head="out").backward(F.cross_entropy, *tasks)
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (found, named)))
    assert "The head of Model is 'out'." in caplog.text


def test_an_objective_may_call_the_parts():
    model, tasks = Model(), sets()
    loss = maml.Objective(lambda m, batch: F.cross_entropy(m.out(m.body(batch[0])), batch[1]))
    losses = [maml.meta_evaluate(model, loss, *tasks, adapt=adapt).losses for adapt in ("head", ["out"])]
    torch.testing.assert_close(*losses)


def test_a_frozen_body_is_no_obstacle_and_the_trial_leaves_no_trace():
    model = Model(lambda m, h: m.out(F.dropout(m.norm(h))), norm=nn.BatchNorm1d(4))
    model.body.requires_grad_(False)
    batch, state, results = one_task(), copy.deepcopy(model.state_dict()), []
    for head in (None, "out"):
        torch.manual_seed(0)
        results.append(maml.adapt(model, F.cross_entropy, batch, adapt=[head] if head else "head").params)
    torch.testing.assert_close(*results)
    assert moved(model, maml.MetaLearner(model, "anil").adapt(F.cross_entropy, batch)) == {"out"}
    torch.testing.assert_close(model.state_dict(), state)


def test_a_module_called_head_stays_whole():
    model = Model(lambda m, h: m.head(h), head=nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3)))
    assert moved(model, maml.adapt(model, F.cross_entropy, one_task(), adapt="head")) == {"head.0", "head.1"}


@pytest.mark.parametrize(
    ("end", "words"),
    [
        (lambda m, h: m.out(h) + m.other(h), "'other' and 'out'"),
        (lambda m, h: (m.out(h), m.other(h)), "'other' and 'out'"),
        (lambda m, h: h @ m.matrix, "matrix.*no layer of their own"),
    ],
)
def test_an_unclear_head_is_asked_for(end, words):
    model = Model(end, other=nn.Linear(4, 3), matrix=nn.Parameter(torch.ones(4, 3)))
    with pytest.raises(maml.UserError, match=f"{words}.*head=NAME"):
        maml.MetaLearner(model, "anil").backward(first_loss, *sets())


def test_a_head_that_depends_on_the_task_is_asked_for():
    model = Model(lambda m, h: m.out(h) if len(h) == 3 else m.other(h), other=nn.Linear(4, 3))
    tasks = [one_task(), (torch.randn(2, 2), torch.arange(2))]
    with pytest.raises(maml.UserError, match="'other' and 'out'"):
        maml.meta_backward(model, F.cross_entropy, tasks, tasks, adapt="head")
    learner = maml.MetaLearner(model, "anil")
    learner.adapt(F.cross_entropy, tasks[0])
    with pytest.raises(maml.UserError, match="now comes from 'other'"):
        learner.adapt(F.cross_entropy, tasks[1])


def test_rates_that_were_made_for_another_layer_are_refused():
    with pytest.raises(maml.UserError, match=r"The head is 'out'.*head=NAME"):
        maml.MetaLearner(Model(), "meta_sgd", adapt="head").backward(F.cross_entropy, *sets())


@pytest.mark.parametrize("functional", [False, True])
def test_by_default_no_query_affects_another(functional):
    def end(m, h):
        return m.out(F.batch_norm(h, None, None, training=True) if functional else m.norm(h))

    model = Model(end, **({} if functional else {"norm": nn.BatchNorm1d(4)}))
    support, (x, y) = sets()
    few, task = (x[:, :2], y[:, :2]), (support[0][0], support[1][0])
    alone = maml.MetaLearner(model).evaluate(F.cross_entropy, support, (x, y)).outputs
    learner = maml.MetaLearner(model)
    torch.testing.assert_close(
        learner.adapt(F.cross_entropy, task)(x[0, :1]), alone[0, :1], atol=1e-3, rtol=0
    )
    torch.testing.assert_close(learner.evaluate(F.cross_entropy, support, few).outputs, alone[:, :2])
    together = learner.evaluate(F.cross_entropy, support, (x, y), batch_norm="transductive").outputs
    assert not torch.allclose(together, alone, atol=1e-2)
