"""The inner loop's ways of launching fewer kernels are taken, and leave the meta-gradient as it is."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maml
from maml.policy.layer import Layer
from tests.support.dispatch import Recorder
from tests.support.meta_oracle import Wired, assert_batched, check_meta_backward

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def network(device):
    """It has a vector that no pass uses, and one that each pass writes to."""

    def wiring(m, x):
        with torch.no_grad():
            m.first[1].weight.mul_(0.9)
        return m.head(m.second(m.first(x)).flatten(1))

    first, second = (nn.Sequential(nn.Conv2d(n, 4, 3), nn.BatchNorm2d(4), nn.ReLU()) for n in (1, 4))
    unused = nn.Parameter(torch.ones(4))
    return Wired(wiring, first=first, second=second, head=nn.Linear(16, 3), unused=unused).to(device)


def tasks(device):
    return [(torch.randn(3, 4, 1, 6, 6).to(device), torch.randint(3, (3, 4)).to(device)) for _ in range(2)]


def operators(model, sets, steps):
    with Recorder() as recorder:
        maml.meta_backward(model, F.cross_entropy, *sets, steps=steps, tasks_per_batch=3)
    return Counter(recorder.names())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("first_order", [False, True])
def test_weights_that_move_together_get_their_own_rates_and_gradients(first_order, device):
    model = network(device)
    model.wiring = lambda m, x: m.head(m.second(m.first(x)).flatten(1))
    rates = {name: 0.1 if "first" in name else 0.2 for name, _ in model.named_parameters()}
    check_meta_backward(model, F.cross_entropy, *tasks(device), steps=2, lr=rates, first_order=first_order)


@pytest.mark.cuda
def test_a_layer_may_write_to_a_vector_that_was_stacked():
    model, sets = network("cuda"), tasks("cuda")
    with maml.Policy() as policy:
        batched = maml.meta_backward(model, F.cross_entropy, *sets, tasks_per_batch=3)
    assert_batched(policy)
    single = maml.meta_backward(model, F.cross_entropy, *sets, tasks_per_batch=1)
    torch.testing.assert_close(batched.losses, single.losses)


@pytest.mark.parametrize("device", DEVICES)
def test_a_gpu_moves_the_weights_in_one_call_a_step(device):
    two, one = (operators(network(device), tasks(device), steps) for steps in (2, 1))
    assert (two - one)["_foreach_add"] == (device == "cuda")
    assert (two - one)["nll_loss_forward"] == 1
    assert not two["gather"]


@pytest.mark.parametrize("device", DEVICES)
def test_a_second_order_term_asks_for_both_its_convolutions_at_once(device, monkeypatch):
    paired, run = [], Layer.run

    def watched(layer, direction, a, b, bias=None, pair=None):
        paired.extend([layer.shape.weight[1]] if pair else [])
        return run(layer, direction, a, b, bias, pair)

    monkeypatch.setattr(Layer, "run", watched)
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Conv2d(2, 3, 4), nn.Flatten()).to(device)
    check_meta_backward(model, F.cross_entropy, *tasks(device))
    assert paired == [2]


def test_a_task_whose_labels_are_all_ignored_spoils_no_other():
    (x, y), query = tasks("cpu")
    y[0] = -100
    model = nn.Sequential(nn.Flatten(), nn.Linear(36, 3))
    batched, single = (
        maml.meta_backward(model, F.cross_entropy, (x, y), query, tasks_per_batch=n) for n in (3, 1)
    )
    torch.testing.assert_close(batched.losses, single.losses)
