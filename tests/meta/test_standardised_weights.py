"""`F.batch_norm` of a weight mixes no queries, so it does not count as batch norm."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maml


def normalised(x):
    return F.batch_norm(x, None, None, training=True)


class Standardised(nn.Module):
    def __init__(self, wiring, *, with_layer=False):
        super().__init__()
        self.wiring, self.norm = wiring, nn.BatchNorm1d(3) if with_layer else nn.Identity()
        self.weight, self.mask = nn.Parameter(torch.randn(3, 3)), torch.ones(3, 3).tril()
        self.register_buffer("scratch", torch.zeros(5, 3))

    def forward(self, x):
        return self.wiring(self, self.norm(x))


def through_a_view(m, x):
    copy = m.weight.new_zeros(5, 3)
    copy[:, :2].add_(x[:, :2])
    return normalised(copy) @ m.weight


def through_a_buffer(m, x):
    m.scratch[:] = x
    return normalised(m.scratch) @ m.weight


OF_WEIGHTS = {
    "reshaped": lambda m, x: x @ normalised(m.weight.reshape(1, 3, -1))[0],
    "computed": lambda m, x: x @ normalised(torch.cat([m.weight * m.mask, torch.eye(3)]).type_as(x))[:3],
}
OF_DATA = {
    "input": lambda m, x: normalised(x @ m.weight),
    "one long sample": lambda m, x: normalised(x.T[None])[0].T @ m.weight,
    "weight first": lambda m, x: normalised((m.weight @ x.T).T),
    "view": through_a_view,
    "buffer": through_a_buffer,
    "list": lambda m, x: normalised(torch.tensor(x.tolist())) @ m.weight,
}


@pytest.mark.parametrize("mode", ["frozen", "running", "support", "transductive"])
@pytest.mark.parametrize("wiring", OF_WEIGHTS)
def test_standardised_weights_work_in_every_mode(wiring, mode):
    model, (support, query) = Standardised(OF_WEIGHTS[wiring], with_layer=True), torch.randn(2, 2, 2, 5, 3)
    learner = maml.MetaLearner(model, batch_norm=mode, inner_lr=0.01)
    outputs = learner.evaluate(F.mse_loss, tuple(support), tuple(query)).outputs
    module = learner.adapt(F.mse_loss, tuple(support[:, 0])).to_module()
    torch.testing.assert_close(outputs[0], torch.cat([module(x[None]) for x in query[0, 0]]))


@pytest.mark.parametrize("wiring", OF_DATA)
def test_statistics_of_the_queries_are_still_refused(wiring):
    x = torch.randn(5, 3)
    fast = maml.MetaLearner(Standardised(OF_DATA[wiring]), batch_norm="frozen").adapt(F.mse_loss, (x, x))
    with pytest.raises(maml.UserError, match="also calls batch_norm itself"):
        fast(x)


def test_the_convolution_of_nfnet_is_evaluated_with_frozen_statistics():
    layers = pytest.importorskip("timm.layers")
    model = nn.Sequential(layers.ScaledStdConv2d(1, 2, 3, padding=0), nn.Flatten())
    tasks = torch.randn(2, 4, 1, 3, 3), torch.randn(2, 4, 2)
    scores = maml.MetaLearner(model, batch_norm="frozen").evaluate(F.mse_loss, tasks, tasks, steps=1)
    torch.testing.assert_close(scores.losses, maml.meta_evaluate(model, F.mse_loss, tasks, tasks).losses)
