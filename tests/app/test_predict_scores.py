"""Scores for any number of classes, from a stand-in learner whose right answer is known."""

import pytest
import torch

import maml
from maml.app.prediction.backtracking import AdaptSettings
from maml.app.prediction.scores import Adapting


def oracle(ways, rounds, calls):
    """Inputs are their own true scores. It finds each class's output from the loss, as adapting does."""

    def adapt(loss_fn, batch):
        inputs, targets = batch
        logits = torch.zeros(len(inputs), ways, requires_grad=True)
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(loss_fn(logits, targets), logits)
        calls.append(gradient)
        assert torch.equal(gradient.argmin(dim=1), targets), "a label is the output that stands for it"

        def adapted(queries):
            assert len(queries) <= 4
            logits = torch.full((len(queries), ways), 99.0)
            logits[:, gradient.argmin(dim=1)] = queries[:, inputs.argmax(dim=1)] + len(calls)
            return logits

        return adapted

    adapt.learner = maml.MetaLearner(torch.nn.Linear(1, ways))
    adapt.settings = AdaptSettings(rounds=rounds, batch_size=4)
    return adapt


@pytest.mark.parametrize("rounds", [1, 3])
@pytest.mark.parametrize(("classes", "ways"), [(2, 5), (5, 5), (6, 5), (9, 5), (23, 5), (3, 2), (8, 2)])
def test_groups_that_agree_give_the_true_scores(classes, ways, rounds):
    generator = torch.Generator().manual_seed(0)
    labels, queries = torch.arange(classes).repeat(2)[1:], torch.randn(11, classes, generator=generator)
    support = torch.eye(classes)[labels], labels
    logits = Adapting(oracle(ways, rounds, []), support, ways, None, seed=0).score(queries)
    torch.testing.assert_close(logits.float(), queries - queries.mean(dim=1, keepdim=True), atol=1e-4, rtol=0)


def test_each_class_weighs_the_same_in_the_loss():
    labels, calls = torch.tensor([0, 0, 0, 0, 1, 2, 2]), []
    Adapting(oracle(3, 1, calls), (torch.eye(3)[labels], labels), 3, None, seed=0).score(torch.eye(3))
    by_class = torch.zeros(3, 3).index_add(0, labels, calls[0])
    torch.testing.assert_close(by_class, (1 / 3 - torch.eye(3)) / 3)
