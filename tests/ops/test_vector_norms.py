"""A zero vector adds nothing to a norm's derivatives, where stock PyTorch gives NaN."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.meta_oracle import Wired
from tests.support.substituted import (
    assert_clients,
    assert_like_stock,
    assert_like_stock_in_every_precision,
    assert_same_error,
    assert_third_order,
    assert_transforms,
    leaves,
)

ALIVE = torch.tensor([1, 0, 1]).view(3, 1, 1)
NORMS = {
    "method": lambda x: x.norm(2, dim=1),
    "function": lambda x: torch.norm(x, dim=(1, 2), keepdim=True),
    "whole": lambda x: x[1].norm() + x.norm(),
    "cubic": lambda x: torch.linalg.vector_norm(x.transpose(0, 1), 3, -1),
    "linalg": lambda x: torch.linalg.norm(x, "fro", (1, 2)),
    "normalize": lambda x: F.normalize(x.mT, dim=-1),
    "cosine": lambda x: F.cosine_similarity(x, x[0].cos(), -1),
}


@pytest.mark.parametrize("case", NORMS)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_like_stock_and_right_to_third_order(case):
    def function(x):
        return NORMS[case](x * ALIVE)

    inputs = leaves((3, 2, 4))
    assert_like_stock(function, inputs, "cosine_similarity" if case == "cosine" else "norm")
    assert_like_stock_in_every_precision(function, inputs)
    assert_third_order(function, inputs)
    assert_transforms(function, inputs)


@pytest.mark.parametrize("order", [1, 2, -2, "nuc", torch.inf])
def test_matrix_norms_are_stocks(order):
    assert_like_stock(lambda x: torch.linalg.norm(x, order), leaves((3, 4)))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.norm(dim=2),
        lambda x: x.norm(dim=(1, 1)),
        lambda x: torch.linalg.vector_norm(x, "fro"),
        lambda x: F.normalize(x[0]),
        lambda x: F.cosine_similarity(x, x.T),
    ],
)
def test_bad_input_gets_stocks_error(call):
    assert_same_error(call, *leaves((3, 4)))


def test_meta_learning_with_a_blank_example():
    torch.manual_seed(0)
    unit = Wired(lambda _, x: F.normalize(x))
    model = nn.Sequential(nn.Linear(3, 4, bias=False), unit, nn.Linear(4, 2)).double()
    x, y = (t.detach() for t in leaves((2, 6, 3), (2, 6, 2)))
    x[0, 0] = 0
    assert_clients(model, (x[:, :3], y[:, :3]), (x[:, 3:], y[:, 3:]), "norm")
