import copy
import math

import pytest
import torch
from torch import nn, optim

from maml.training.buffers import SavedBuffers
from maml.training.updates import Checks, NonFinite, Rates, Updater


@pytest.mark.parametrize(
    ("schedule", "scheduler"),
    [
        ("constant", lambda optimizer: optim.lr_scheduler.ConstantLR(optimizer, 1.0)),
        ("cosine", lambda optimizer: optim.lr_scheduler.CosineAnnealingLR(optimizer, 20, 0.05)),
        ("linear", lambda optimizer: optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, 20)),
    ],
)
def test_rates_are_those_of_pytorchs_schedulers(schedule, scheduler):
    optimizer = optim.SGD([torch.zeros(1)], 0.5)
    theirs, ours = scheduler(optimizer), Rates(0.5, schedule, 20, final=0.05)
    for step in range(1, 21):
        assert ours.at(step) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


def test_warm_up_comes_before_the_decay():
    rates = Rates(1.0, "linear", steps=6, warmup_steps=2)
    assert [rates.at(step) for step in range(1, 7)] == [0.5, 1.0, 1.0, 0.75, 0.5, 0.25]


@pytest.mark.parametrize(
    ("limits", "expected"), [({}, [3, 4]), ({"clip_norm": 1.0}, [0.6, 0.8]), ({"clip_value": 3.5}, [3, 3.5])]
)
def test_an_update_clips_and_reports_the_norm_before_that(limits, expected):
    weight = torch.zeros(2, requires_grad=True)
    weight.grad = torch.tensor([3.0, 4.0])
    updater = Updater(optim.SGD([weight], 9.0), Rates(2.0), **limits)
    assert updater.apply(2.0, {}, SavedBuffers(), Checks()) == ({}, 5)
    assert (-weight / 2).tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("loss", "gradient", "variance", "message"),
    [
        (math.inf, 1.0, 1.0, "the loss is inf"),
        (1.0, math.nan, 1.0, "the gradient's norm is nan"),
        (1.0, math.inf, 1.0, "the gradient's norm is inf"),  # Which clipping by value would hide.
        (1.0, 1e30, 1.0, "the gradient's norm is inf"),
        (1.0, 1.0, math.inf, "a running statistic or other buffer is not finite"),
    ],
)
def test_an_update_that_is_not_finite_leaves_no_trace(loss, gradient, variance, message):
    norm = nn.BatchNorm1d(2)
    norm.register_buffer("mask", torch.tensor(-math.inf))
    norm.register_buffer("grown", torch.zeros(0))
    norm.register_buffer("late", None)
    updater = Updater(optim.Adam(norm.parameters()), Rates(0.1), clip_value=1.0)
    buffers = SavedBuffers(norm)
    norm(torch.eye(2)).sum().backward()
    updater.apply(0.1, {"loss": torch.tensor(1.0)}, buffers, Checks())
    before, mask = copy.deepcopy((norm.state_dict(), updater.optimizer.state_dict())), norm.mask

    buffers = SavedBuffers(norm)
    norm(3 * torch.eye(2))
    norm.mask, norm.late = torch.tensor(0.0), torch.ones(1)
    norm.grown.resize_(3).zero_()
    norm.running_var[0] = variance
    norm.weight.grad.fill_(gradient)
    with pytest.raises(NonFinite, match=f"^{message}$"):
        updater.apply(0.1, {"loss": torch.tensor(loss)}, buffers, Checks())
    torch.testing.assert_close((norm.state_dict(), updater.optimizer.state_dict()), before, rtol=0, atol=0)
    assert norm.mask is mask
