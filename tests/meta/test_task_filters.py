"""Filters that start alike in all tasks, and what a model may do to them, against the per-task loop."""

import pytest
import torch
from torch import nn

import maml
from tests.support.meta_oracle import Wired, check_meta_backward, mse, regression_tasks


def network(*middle):
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 16, 3, padding=1), nn.Tanh(), *middle, nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, 2)).double()


def twice(model, x):
    return model.conv(model.conv(x).tanh()).tanh()


def clipping(model, x):
    with torch.no_grad():
        model.conv.weight.clamp_(-1, 1)
    return model.conv(x)


MIDDLES = {
    "strided": lambda: (nn.Conv2d(16, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()),
    "biased, then in place": lambda: (
        nn.Conv2d(16, 16, (2, 3), (1, 2), dilation=(2, 1)),
        nn.ELU(inplace=True),
    ),
    "unbiased, then in place": lambda: (nn.Conv2d(16, 16, 1, bias=False), nn.ELU(inplace=True)),
    "reflecting": lambda: (nn.Conv2d(16, 16, 3, padding=1, padding_mode="reflect"), nn.Tanh()),
    "used twice": lambda: (Wired(twice, conv=nn.Conv2d(16, 16, 3)),),
}


def tasks(count=8):
    return regression_tasks((2, 6, 6), tasks=count)


@pytest.mark.parametrize(
    "settings", [{"steps": 0}, {"steps": 1}, {"steps": 2}, {"first_order": True}], ids=str
)
@pytest.mark.parametrize("middle", MIDDLES)
def test_the_meta_gradient_is_that_of_the_loop(middle, settings):
    check_meta_backward(network(*MIDDLES[middle]()), mse, *tasks(), **settings)


def test_with_weight_decay_and_a_learnt_rate():
    def decayed(model, batch):
        outputs = model(batch[0])
        return mse(outputs, batch[1]) + 0.1 * sum(p.pow(4).sum() for p in model.parameters()), outputs

    lr = torch.tensor(0.1, dtype=torch.float64, requires_grad=True)
    check_meta_backward(network(*MIDDLES["strided"]()), maml.Objective(decayed), *tasks(), lr=lr, leaves=[lr])


def test_a_model_that_writes_to_its_filters_is_still_batched():
    check_meta_backward(network(Wired(clipping, conv=nn.Conv2d(16, 16, 3))), mse, *tasks())


def test_a_model_that_starts_to_write_after_it_was_measured_is_still_batched():
    model = network(Wired(twice, conv=nn.Conv2d(16, 16, 3)))
    maml.meta_backward(model, mse, *tasks())
    model[2].wiring = clipping
    check_meta_backward(model, mse, *tasks())
