"""Activations, distances, losses, sampling and unpooling: stock's results, and derivatives of any order."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maml
from tests.support.derivatives import assert_near, derivative
from tests.support.meta_oracle import Wired
from tests.support.substituted import (
    assert_clients,
    assert_like_stock,
    assert_like_stock_in_every_precision,
    assert_penalty,
    assert_same_error,
    assert_third_order,
    assert_transforms,
    curved,
    leaves,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:There is a performance drop")
LABELS = torch.tensor([2, 0, 3])
LABEL_SETS = torch.tensor([[3, 0, -1, 1], [1, -1, 0, 0], [0, 1, 2, 3]])
TEXTS = torch.tensor([[1, 1, 2], [2, 0, 0]])


def ctc(scores, targets=TEXTS, lengths=(3, 1), **settings):
    return F.ctc_loss(scores.log_softmax(-1), targets, (6, 4), lengths, **settings)


def sampled(mode, padding, align_corners):
    return partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=align_corners)


CASES = {
    "hardsigmoid": (lambda x: F.hardsigmoid(3 * x), [(3, 4)]),
    "hardsigmoid in place": (lambda x: F.hardsigmoid(3 * x.mT, inplace=True), [(3, 4)]),
    "mish": (F.mish, [(3, 4)]),
    "mish in place, large": (
        lambda x: F.mish(x + 800 * LABEL_SETS[0], inplace=True) - 800 * LABEL_SETS[0].relu(),
        [(3, 4)],
    ),
    "logcumsumexp": (lambda x: x.logcumsumexp(1)[:, 1:4], [(2, 5, 2)]),
    "logcumsumexp masked": (
        lambda x: torch.logcumsumexp(x.masked_fill(LABEL_SETS == 1, -math.inf), dim=-1)[:, 1:],
        [(3, 4)],
    ),
    "glu": (F.glu, [(3, 4)]),
    "rrelu": (F.rrelu, [(3, 4)]),
    **{f"cdist {p}": (partial(torch.cdist, p=p), [(2, 3, 4), (5, 4)]) for p in (1, 2, 3, math.inf)},
    "cdist by product": (torch.cdist, [(26, 3), (2, 3)]),
    "cdist to itself": (lambda x: torch.cdist(x, x), [(3, 4)]),
    "pdist": (F.pdist, [(4, 3)]),
    "multi_margin": (lambda x: F.multi_margin_loss(x, LABELS), [(3, 4)]),
    "multi_margin weighted": (
        lambda x: F.multi_margin_loss(x, LABELS, 2, 0.7, torch.arange(4).to(x), reduction="none"),
        [(3, 4)],
    ),
    "multilabel_margin": (lambda x: F.multilabel_margin_loss(x, LABEL_SETS), [(3, 4)]),
    "soft_margin": (lambda x: F.soft_margin_loss(x, LABEL_SETS.sign().to(x)), [(3, 4)]),
    "huber": (partial(F.huber_loss, delta=0.8), [(3, 4), (3, 4)]),
    "ctc": (ctc, [(6, 2, 3)]),
    "ctc concatenated": (
        partial(ctc, targets=torch.tensor([1, 1, 0, 0]), blank=2, reduction="none"),
        [(6, 2, 3)],
    ),
    "ctc impossible": (partial(ctc, targets=TEXTS * 0 + 1, lengths=(2, 3), zero_infinity=True), [(6, 2, 3)]),
    "grid_sample": (sampled("bilinear", "zeros", False), [(2, 2, 3, 4), (2, 3, 2, 2)]),
    "grid_sample bicubic": (sampled("bicubic", "reflection", True), [(1, 2, 3, 4), (1, 3, 2, 2)]),
    "grid_sample volume": (sampled("bilinear", "border", True), [(1, 2, 2, 3, 4), (1, 2, 2, 2, 3)]),
    "max_unpool": (lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), [(1, 2, 4, 4)]),
}


@pytest.mark.parametrize("case", CASES)
def test_like_stock_and_right_to_third_order(case):
    function, shapes = CASES[case]
    # Stock's gradient of hardsigmoid uses 1/6 in single precision.
    assert_like_stock(function, leaves(*shapes), at_least=1e-7 if "hardsigmoid" in case else 0)
    # Stock rounds the cubic weights to the dtype of the input.
    assert_like_stock_in_every_precision(function, leaves(*shapes), rounding=0.15 if "bicubic" in case else 0)
    assert_third_order(function, leaves(*shapes))
    assert_transforms(function, leaves(*shapes))


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [False, True])
def test_the_written_out_sampler_is_stocks(mode, padding, align_corners):
    # Forward mode brings in the formula on every version of PyTorch.
    with torch.autograd.forward_ad.dual_level():
        assert_like_stock(
            sampled(mode, padding, align_corners), leaves((2, 2, 3, 4), (2, 5, 4, 2)), "grid_sample"
        )


def test_hardsigmoid_has_stocks_slope_at_its_corners():
    corners = torch.tensor([-3.0, 3.0], dtype=torch.float64, requires_grad=True)
    assert_like_stock(F.hardsigmoid, [corners], "hardsigmoid")


def test_unpooling_overlapping_windows():
    def function(x):
        return F.max_unpool1d(*F.max_pool1d(x, 3, 1, return_indices=True), 3, 1)

    assert_like_stock(function, leaves((1, 2, 6)), "max_unpool1d", gradients=False)
    assert_third_order(function, leaves((1, 2, 6)))


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this PyTorch lacks the operator")
def test_chunked_cross_entropy_is_unchunked_with_a_warning():
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=2)
    inputs = leaves((3, 2), (4, 2))
    expected = derivative(curved(lambda x, w: F.cross_entropy(x @ w.T, LABELS)), inputs, 3)
    with maml.Policy(), pytest.warns(maml.PolicyWarning, match="linear_cross_entropy: options are ignored"):
        actual = derivative(
            curved(partial(F.linear_cross_entropy, target=LABELS, options=options)), inputs, 3
        )
    assert_near(actual, expected, 1e-12)


def test_ctc_is_right_for_scores_that_are_not_normalised():
    assert_third_order(lambda x: F.ctc_loss(x, TEXTS, (6, 4), (3, 1)), leaves((6, 2, 3)))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.cdist(x, x[:, :2]),
        lambda x: torch.cdist(x, x, p=-1),
        lambda x: F.pdist(x[0]),
        lambda x: F.multi_margin_loss(x, LABELS + 1),
        lambda x: F.multi_margin_loss(x, LABELS, reduction="most"),
        lambda x: F.ctc_loss(x.view(2, 2, 3), TEXTS, (6, 4), (3, 1)),
        lambda x: F.grid_sample(x[None, None], x[None, None], align_corners=True),
        lambda x: F.max_unpool1d(x, LABEL_SETS + 20, 2),
    ],
)
def test_bad_input_gets_stocks_error(call):
    assert_same_error(call, *leaves((3, 4)))


def scaled_by_ctc(_, x):
    frames, ones = x.view(-1, 3, 2).transpose(0, 1).log_softmax(2), torch.ones(len(x), dtype=torch.long)
    return x * F.ctc_loss(frames, ones[:, None], 3 * ones, ones, reduction="none")[:, None]


LAYERS = {
    "hardsigmoid": lambda: nn.Hardsigmoid(inplace=True),
    "cdist": lambda: Wired(
        lambda self, x: torch.cdist(x, self.centres), centres=nn.Parameter(torch.randn(6, 6))
    ),
    "ctc_loss": lambda: Wired(scaled_by_ctc),
}


@pytest.mark.parametrize("case", LAYERS)
def test_in_the_librarys_functions(case):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 6), LAYERS[case](), nn.Tanh(), nn.Linear(6, 2)).double()
    x, y = (t.detach() for t in leaves((2, 6, 3), (2, 6, 2)))
    assert_clients(model, (x[:, :3], y[:, :3]), (x[:, 3:], y[:, 3:]), case)
    assert_penalty(model, x[0])
