import pytest
import torch
from torch import optim

from maml.training.saved_buffers import SavedBuffers
from maml.training.updates import Rates, Updater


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
    assert Updater(optim.SGD([weight], 9.0), Rates(2.0), **limits).apply(1, {}, SavedBuffers()) == ({}, 5)
    assert (-weight / 2).tolist() == pytest.approx(expected)
