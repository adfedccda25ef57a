"""Scores for any number of classes: from a stand-in learner with a known answer, and from features."""

import pytest
import torch
import torch.nn.functional as F

import maml
from maml.app.prediction.backtracking import AdaptSettings
from maml.app.prediction.discriminant import DiscriminantHead, left_out_labels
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


@pytest.mark.parametrize("seed", range(12))
def test_leaving_one_out_is_fitting_without_it(seed):
    generator = torch.Generator().manual_seed(seed)
    counts = torch.randint(1, 7, (2 + seed % 4,), generator=generator)
    labels = torch.arange(len(counts)).repeat_interleave(counts)
    features = torch.randn(len(labels), [1, 3, 40][seed % 3] + 1, generator=generator) + labels[:, None] / 3
    expected = []
    for left in range(len(labels)):
        kept = torch.arange(len(labels)) != left
        alone = counts[labels[left]] == 1
        expected.append(
            -1
            if alone
            else int(DiscriminantHead(features[kept], labels[kept])(features[left, None]).argmax())
        )
    assert left_out_labels(features, labels).tolist() == expected


def test_the_head_beats_the_nearest_centroid_and_favours_no_large_class():
    generator = torch.Generator().manual_seed(0)
    centres, spread = torch.randn(3, 20, generator=generator), torch.tensor([6.0] * 2 + [0.7] * 18)

    def draw(*counts):
        labels = torch.arange(3).repeat_interleave(torch.tensor(counts))
        return centres[labels] + spread * torch.randn(len(labels), 20, generator=generator), labels

    (x, y), (asked, answers) = draw(4, 8, 100), draw(300, 300, 300)
    nearest = torch.cdist(F.normalize(asked), torch.stack([F.normalize(x)[y == k].mean(0) for k in range(3)]))
    right = DiscriminantHead(x, y)(asked).argmax(1) == answers
    assert right.float().mean() > (nearest.argmin(1) == answers).float().mean() + 0.03
    assert right.view(3, -1).float().mean(1).min() > 0.85


@pytest.mark.parametrize("width", [2, 50])
def test_with_one_example_each_the_head_is_the_nearest_centroid(width):
    """Also for features that lie close together, and along a line."""
    x, asked = (5 + torch.randn(n, width, generator=torch.Generator().manual_seed(n)) / 20 for n in (6, 200))
    nearest = torch.cdist(F.normalize(asked.double()), F.normalize(x.double())).argmin(1)
    assert torch.equal(DiscriminantHead(x, torch.arange(6))(asked).argmax(1), nearest)
