"""A steady replay checks its tensors in C++, and misses nothing that the descriptions would show."""

import pytest
import torch
from torch import nn

import maml
from maml.compiling import guard
from tests.support.replays import replays


def with_attribute(x):
    x.scale = 2
    return x


def with_hook(x):
    x.register_hook(torch.neg)
    return x


def with_gradient(x):
    x.grad = torch.ones_like(x)
    return x


CHANGES = {
    "nothing": lambda x: x,
    "strides": lambda x: x.detach().T.requires_grad_(),
    "dtype": lambda x: x.detach().double().requires_grad_(),
    "requires_grad": lambda x: x.detach(),
    "no leaf": lambda x: x.clone(),
    "class": nn.Parameter,
    "attribute": with_attribute,
    "hook": with_hook,
    "gradient": with_gradient,
}


@pytest.mark.parametrize("name", CHANGES)
def test_only_a_tensor_that_differs_is_described(name, monkeypatch):
    step, described, describe = maml.compile(lambda x: x.detach() * 2, backend="graph"), [], guard.describe
    with maml.Policy() as policy:
        for _ in range(3):
            step(torch.randn(2, 2, requires_grad=True))
        monkeypatch.setattr(guard, "describe", lambda tensor: described.append(tensor) or describe(tensor))
        x = CHANGES[name](torch.randn(2, 2, requires_grad=True))
        assert torch.equal(step(x), 2 * x)
    assert (replays(policy), bool(described)) == ((2, False) if name == "nothing" else (1, True))
