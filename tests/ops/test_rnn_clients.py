"""Recurrent layers in meta-training, Hessian-vector products and the gradient penalty."""

from copy import deepcopy
from io import BytesIO

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import maml
from maml import Policy
from tests.support.conv_case import random_tensor
from tests.support.derivatives import assert_near
from tests.support.dispatch import Recorder
from tests.support.meta_oracle import (
    Wired,
    assert_batched,
    check_meta_backward,
    mse,
    per_task,
    reference,
    snapshot,
)
from tests.support.rnn_case import (
    CELLS,
    DEEP,
    KINDS,
    LENGTHS,
    Reader,
    reading_tasks,
    remarks,
    results,
    seeded,
)


@pytest.mark.parametrize("kind", KINDS)
def test_meta_training_is_batched(kind):
    model = seeded(Reader(kind, **DEEP)).eval()
    model(reading_tasks()[0][0][0])
    before = snapshot(model)
    with Policy():
        maml.meta_backward(model, mse, *reading_tasks(), steps=1, lr=0.1)
    assert snapshot(model) == before
    check_meta_backward(model, mse, *reading_tasks(), steps=1, lr=0.1)


@pytest.mark.parametrize("kind", CELLS)
def test_meta_training_of_a_cell_is_batched(kind):
    def unroll(self, x):
        state = None
        for step in x.unbind(1):
            state = self.cell(step, state)
        return results(state)[0][:, :2]

    cell, settings = CELLS[kind]
    check_meta_backward(seeded(Wired(unroll, cell=cell(3, 4, **settings))), mse, *reading_tasks(), steps=2)


def test_batched_tasks_draw_their_own_dropout_masks():
    model = seeded(Reader("lstm", **DEEP))
    equal_tasks = [tuple(t[:1].expand_as(t) for t in batch) for batch in reading_tasks()]
    with Policy() as policy:
        losses = maml.meta_backward(model, mse, *equal_tasks, steps=1, lr=0.1).losses
    assert_batched(policy)
    assert len(set(losses.tolist())) == 3


@pytest.mark.filterwarnings("ignore::maml.PolicyWarning")
@pytest.mark.parametrize("same_lengths", [True, False])
def test_meta_training_on_packed_sequences(same_lengths):
    def read(self, x, lengths):
        lengths = [3, 1, 4, 2][: len(x)] if same_lengths else lengths
        return self.rnn(pack_padded_sequence(x, lengths, True, enforce_sorted=False))[1][0][-1, :, :2]

    lengths = torch.tensor([[4, 1, 2, 2], [1, 3, 3, 4], [2, 2, 1, 1]])
    support, query = (((x, lengths[:, : x.shape[1]]), y) for x, y in reading_tasks())
    model = seeded(Wired(read, rnn=nn.LSTM(3, 4, bidirectional=True)))
    _, policy = check_meta_backward(model, mse, support, query, steps=2, batched=same_lengths)
    assert any("lengths of packed sequences" in remark for remark in remarks(policy)) != same_lengths


@pytest.mark.parametrize("kind", KINDS)
def test_meta_training_under_autocast(kind):
    exact = seeded(Reader(kind, **DEEP)).eval()
    with torch.no_grad():
        for parameter in exact.parameters():
            parameter.mul_(0.5)  # Larger weights amplify bfloat16's rounding in an ungated layer.
    model = deepcopy(exact).float()
    reference(exact, mse, *reading_tasks(), steps=2, lr=0.1)[0].mean().backward()
    with Policy() as policy, torch.autocast("cpu", torch.bfloat16), Recorder() as recorder:
        maml.meta_backward(model, mse, *reading_tasks(torch.float32), steps=2, lr=0.1)
    assert_batched(policy)
    assert {call.args[-1].dtype for call in recorder.calls if call.name.endswith("mm")} == {torch.bfloat16}
    actual, expected = (torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (model, exact))
    assert (actual - expected).norm() < 0.05 * expected.norm()


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
def test_a_weight_that_a_hook_assigns_does_not_stay_in_the_model():
    model, (support, query) = seeded(Reader("lstm")), reading_tasks()
    nn.utils.weight_norm(model.rnn, "weight_hh_l0")
    before = list(model.rnn._flat_weights)
    with Policy() as policy:
        maml.meta_backward(model, mse, support, query, steps=1, lr=0.1)
    assert_batched(policy)
    assert list(map(id, model.rnn._flat_weights)) == list(map(id, before))
    torch.save(model, BytesIO())


@pytest.mark.parametrize("kind", KINDS)
def test_fast_weights_in_eval_mode(kind):
    model = seeded(Reader(kind, **DEEP)).eval()
    support, query = (per_task(batches)[0] for batches in reading_tasks())
    losses, _ = reference(model, mse, [support], [query], steps=2, lr=0.1)
    expected = torch.autograd.grad(losses[0], list(model.parameters()))
    before = snapshot(model)
    fast = maml.adapt(model, mse, support, steps=2, lr=0.1)
    assert_near(torch.autograd.grad(mse(fast(query[0]), query[1]), list(model.parameters())), expected, 1e-11)
    assert snapshot(model) == before


@pytest.mark.filterwarnings("ignore:LSTM with projections is not supported")
@pytest.mark.parametrize("kind", KINDS)
def test_hessian_vector_product_on_a_packed_batch(kind):
    layer, settings = KINDS[kind]
    model = seeded(layer(3, 4, **settings, **DEEP)).eval()
    x = pack_padded_sequence(random_tensor((4, 4, 3), 0), LENGTHS, enforce_sorted=False)
    vector = {name: random_tensor(p.shape, i) for i, (name, p) in enumerate(model.named_parameters())}

    def loss(output, _):
        return sum(t.sin().mean() for t in results(output))

    def gradients(shift):
        moved = {name: p + shift * vector[name] for name, p in model.named_parameters()}
        output = torch.func.functional_call(deepcopy(model), moved, (x,))
        return torch.autograd.grad(loss(output, None), list(moved.values()))

    expected = [(a - b) / 2e-6 for a, b in zip(gradients(1e-6), gradients(-1e-6), strict=True)]
    with Policy() as policy:
        actual = maml.hvp(model, loss, (x, None), vector)
    assert_near(list(actual.values()), expected, 1e-7)
    assert remarks(policy) == ["time loop: a gradient of any order may be asked for"]


def test_gradient_penalty_of_a_recurrent_critic():
    critic = seeded(Wired(lambda self, x: self.rnn(x)[1][0, :, 0], rnn=nn.GRU(3, 4, batch_first=True)))
    x = random_tensor((4, 3, 3), 0).requires_grad_()
    (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
    expected = (slope.flatten(1).norm(dim=1) - 1).square().mean()
    with Policy() as policy:
        actual = maml.gradient_penalty(critic, x.detach(), x.detach())
    weights = list(critic.parameters())
    assert_near(*([p, *torch.autograd.grad(p, weights)] for p in (actual, expected)), 1e-11)
    assert remarks(policy) == ["time loop: a gradient of any order may be asked for"]


def test_padded_sequences_with_each_tasks_own_lengths_stay_batched():
    def read(self, x, lengths):
        return self.rnn(x)[0].gather(1, (lengths - 1).view(-1, 1, 1).expand(-1, 1, 2)).squeeze(1)

    lengths = torch.tensor([[4, 1, 2, 2], [1, 3, 3, 4], [2, 2, 1, 1]])
    support, query = (((x, lengths[:, : x.shape[1]]), y) for x, y in reading_tasks())
    check_meta_backward(seeded(Wired(read, rnn=nn.GRU(3, 4, batch_first=True))), mse, support, query, steps=2)
