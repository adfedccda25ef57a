"""`embedding_bag` keeps stock's results and gains derivatives of any order."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maml
from maml import UserError
from tests.support.derivatives import derivative
from tests.support.meta_oracle import Wired
from tests.support.substituted import (
    assert_clients,
    assert_like_stock,
    assert_like_stock_in_every_precision,
    assert_same_error,
    assert_third_order,
    assert_transforms,
    curved,
    leaves,
)

TABLE = (5, 3)
TOKENS = torch.tensor([1, 2, 4, 4, 0, 2, 2, 3])
OFFSETS = torch.tensor([0, 3, 3, 5, 7])  # The second bag is empty, and the fourth holds only token 2.
BAGS = {
    "rows": {"input": TOKENS.view(2, 4)},
    "offsets": {"input": TOKENS, "offsets": OFFSETS},
    "int32": {"input": TOKENS.int(), "offsets": OFFSETS.int()},
    "last offset": {"input": TOKENS, "offsets": torch.tensor([0, 3, 8, 8]), "include_last_offset": True},
    "padding": {"input": TOKENS, "offsets": OFFSETS, "padding_idx": -3},
}


@pytest.mark.parametrize("bags", BAGS)
@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
@pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:There is a performance drop")
def test_like_stock_and_right_to_third_order(mode, bags):
    def function(weight, factors=None):
        reduction = mode if factors is None else "sum"
        return F.embedding_bag(weight=weight, mode=reduction, per_sample_weights=factors, **BAGS[bags])

    inputs = leaves(TABLE, BAGS[bags]["input"].shape) if mode == "weighted" else leaves(TABLE)
    assert_like_stock(function, inputs, "embedding_bag")
    assert_third_order(function, inputs)
    if bags == "padding":
        assert_like_stock_in_every_precision(function, inputs)
        assert_transforms(function, inputs)


def test_of_equal_maxima_the_first_gets_the_gradient():
    table = torch.ones(TABLE, dtype=torch.float64, requires_grad=True)
    assert_like_stock(lambda w: F.embedding_bag(TOKENS, w, OFFSETS, mode="max"), [table], "embedding_bag")


def test_a_sparse_table_keeps_its_sparse_gradient():
    function = partial(F.embedding_bag, TOKENS, offsets=OFFSETS, sparse=True, padding_idx=2)
    assert_like_stock(function, leaves(TABLE), "embedding_bag")


def test_max_norm_rescales_the_table_as_in_stock():
    (ours,), (stock,) = leaves(TABLE), leaves(TABLE)
    with maml.Policy():
        actual = F.embedding_bag(TOKENS, ours, OFFSETS, max_norm=0.5)
    torch.testing.assert_close(actual, F.embedding_bag(TOKENS, stock, OFFSETS, max_norm=0.5))
    torch.testing.assert_close(ours, stock)


@pytest.mark.parametrize(
    "call",
    [
        lambda w: F.embedding_bag(TOKENS + 1, w, OFFSETS),
        lambda w: F.embedding_bag(TOKENS, w, OFFSETS + 1),
        lambda w: F.embedding_bag(TOKENS, w),
        lambda w: F.embedding_bag(TOKENS, w, OFFSETS, mode="min"),
        lambda w: F.embedding_bag(TOKENS, w, OFFSETS, per_sample_weights=w.new_ones(8)),
        lambda w: F.embedding_bag(TOKENS, w, OFFSETS, mode="sum", per_sample_weights=torch.ones(8)),
    ],
)
def test_bad_input_gets_stocks_error(call):
    assert_same_error(call, *leaves(TABLE))


@pytest.mark.parametrize("look_up", [F.embedding, F.embedding_bag])
def test_scaling_by_frequency_refuses_only_the_second_derivative(look_up):
    function = partial(look_up, TOKENS.view(2, 4), scale_grad_by_freq=True)
    assert_like_stock(function, leaves(TABLE), look_up.__name__)
    with (
        maml.Policy(),
        pytest.raises(UserError, match=rf"{look_up.__name__} with .*scale_grad_by_freq=False"),
    ):
        derivative(curved(function), leaves(TABLE), 2)


def ragged(self, tokens):
    """The bags' bounds differ from task to task."""
    offsets = 4 * torch.arange(len(tokens)) - tokens[:, 0] % 2 * (torch.arange(len(tokens)) > 0)
    factors = self.factors(tokens).flatten() if self.bag.mode == "sum" else None
    return self.head(self.bag(tokens.flatten(), offsets, factors).tanh())


@pytest.mark.parametrize(
    "settings", [{"mode": "sum"}, {"padding_idx": 1}, {"mode": "max"}, {"sparse": True}], ids=str
)
def test_in_the_librarys_functions(settings):
    torch.manual_seed(0)
    bag = nn.EmbeddingBag(*TABLE, **settings)
    model = Wired(ragged, bag=bag, factors=nn.Embedding(5, 1), head=nn.Linear(3, 2)).double()
    support, query = ((torch.randint(5, (2, 3, 4)), torch.randn(2, 3, 2).double()) for _ in range(2))
    assert_clients(model, support, query, "embedding_bag")
