"""Attention keeps stock's results and gains derivatives of any order."""

import math
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maml
from tests.support.derivatives import assert_near
from tests.support.meta_oracle import Wired, assert_batched, mse
from tests.support.substituted import (
    assert_clients,
    assert_like_stock,
    assert_like_stock_in_every_precision,
    assert_penalty,
    assert_same_error,
    assert_slope,
    assert_third_order,
    assert_transforms,
    leaves,
    noted,
    seeded,
)

NAME = "scaled_dot_product_attention"
attention = F.scaled_dot_product_attention
QKV = [(2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 4)]
SEES = torch.tensor([[1, 0, 1, 1, 0], [0, 1, 1, 0, 1], [1, 1, 0, 0, 0]]).bool()
ONE_BLIND = SEES & torch.tensor([[True], [False], [True]])


def additive(sees, low=-math.inf):
    return lambda q, k, v: attention(q, k, v, torch.zeros(3, 5, dtype=q.dtype).masked_fill(~sees, low))


CASES = {
    "plain": (attention, QKV),
    "scale": (partial(attention, scale=0.7), QKV),
    "causal": (partial(attention, is_causal=True), QKV),
    "boolean mask": (partial(attention, attn_mask=SEES), QKV),
    "padding mask": (partial(attention, attn_mask=SEES[:2, None, None]), QKV),
    "additive mask": (additive(SEES), QKV),
    "learnt mask": (attention, [*QKV, (2, 3, 5)]),
    "fully masked row": (partial(attention, attn_mask=ONE_BLIND), QKV),
    "row of -inf": (additive(ONE_BLIND), QKV),
    "grouped queries": (partial(attention, enable_gqa=True), [(2, 4, 3, 4), *QKV[1:]]),
    "no heads": (attention, [(2, 3, 4), (2, 5, 4), (2, 5, 2)]),
    "no batch": (attention, [(3, 4), (5, 4), (5, 4)]),
    "broadcast keys": (attention, [QKV[0], (2, 1, 5, 4), (2, 1, 5, 4)]),
    "heads last": (lambda *qkv: attention(*(t.transpose(1, 2) for t in qkv)), [(2, 3, 2, 4)] * 3),
    "packed": (lambda qkv: attention(*qkv.permute(2, 0, 3, 1, 4)), [(2, 5, 3, 2, 4)]),
    "dropout": (partial(attention, dropout_p=0.4), QKV),
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("case", CASES)
def test_like_stock_and_right_to_third_order(case):
    function, shapes = CASES[case]
    assert_like_stock(function, leaves(*shapes), NAME)
    assert_like_stock_in_every_precision(function, leaves(*shapes))
    assert_third_order(function, leaves(*shapes))


@pytest.mark.parametrize("case", ["causal", "learnt mask", "fully masked row"])
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_under_transforms(case):
    function, shapes = CASES[case]
    assert_transforms(function, leaves(*shapes))


@pytest.mark.parametrize("variant", ["causal_upper_left", "causal_lower_right"])
def test_causal_bias_objects(variant):
    from torch.nn.attention import bias

    function = partial(attention, attn_mask=getattr(bias, variant)(3, 5))
    assert_like_stock(function, leaves(*QKV), NAME)
    assert_third_order(function, leaves(*QKV))


def test_the_fused_kernel_stays_where_no_gradient_is_needed():
    inputs = leaves(*QKV, dtype=torch.float32)
    with torch.no_grad(), maml.Policy() as policy:
        output = attention(*inputs)
    assert torch.equal(output, attention(*inputs))
    assert "stock kernel" in policy.report().notes[0].remark


@pytest.mark.parametrize(
    "call",
    [
        lambda q, k, v: attention(q, k[..., :3], v),
        lambda q, k, v: attention(q, k.float(), v),
        lambda q, k, v: attention(q, k, v, SEES[:, :4]),
        lambda q, k, v: attention(q, k, v, SEES.long()),
        lambda q, k, v: attention(q[0], k[0], v[0], SEES, is_causal=True),
        lambda q, k, v: attention(q.repeat(1, 2, 1, 1), k, v),
        lambda q, k, v: attention(q[:, :1].repeat(1, 3, 1, 1), k, v, enable_gqa=True),
        lambda q, k, v: attention(q, k, v, dropout_p=1.5),
    ],
)
def test_bad_input_gets_stocks_error(call):
    assert_same_error(call, *leaves(*QKV))


PADDING = torch.tensor([[False, False, True], [False, False, False]])
FUTURE = torch.ones(3, 3).triu(1).bool()


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(
    ("settings", "masks"),
    [
        ({"dropout": 0.3}, {"key_padding_mask": PADDING}),
        ({"add_bias_kv": True, "add_zero_attn": True}, {"attn_mask": FUTURE.expand(4, 3, 3)}),
        ({"bias": False}, {"attn_mask": FUTURE, "is_causal": True}),
        ({}, {"attn_mask": FUTURE, "key_padding_mask": PADDING}),
    ],
)
def test_multi_head_attention(settings, masks, need_weights):
    layer = nn.MultiheadAttention(4, 2, batch_first=True, dtype=torch.float64, **settings)

    def function(x, memory):
        return layer(x, memory, memory, need_weights=need_weights, **masks)[0]

    inputs = leaves((2, 3, 4), (2, 3, 4))
    assert_like_stock(function, inputs, None if need_weights else NAME)
    assert_third_order(function, inputs)


def encoder(**settings):
    layer = nn.TransformerEncoderLayer(4, 2, 6, activation="gelu", batch_first=True, **settings)
    return nn.TransformerEncoder(layer, 1, enable_nested_tensor=not settings.get("norm_first"))


def padded(self, x):
    """The padding differs from task to task."""
    padding = (x[..., 0] > 0) & (torch.arange(3) == 2)
    return self.core(self.embed(x), src_key_padding_mask=padding)[:, 0].tanh()


def decoded(self, x):
    return self.core(self.embed(x), x, tgt_mask=FUTURE, tgt_is_causal=True)[:, -1].tanh()


MODELS = {
    "train": (padded, lambda: encoder(dropout=0.0, norm_first=True)),
    "eval": (padded, lambda: encoder().eval()),
    "frozen": (padded, lambda: encoder().eval().requires_grad_(False)),
    "decoder": (decoded, lambda: nn.TransformerDecoderLayer(4, 2, 6, 0.0, "gelu", batch_first=True)),
}


@pytest.mark.parametrize("case", MODELS)
def test_transformers_in_the_librarys_functions(case):
    wiring, core = MODELS[case]
    model = Wired(wiring, embed=nn.Linear(4, 4), core=core()).double()
    x, y = (t.detach() for t in leaves((2, 4, 3, 4), (2, 4, 4)))
    assert_clients(model, (x[:, :2], y[:, :2]), (x[:, 2:], y[:, 2:]), NAME)
    assert_penalty(model, x[0])


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_frozen_layer_has_forward_mode():
    layer = encoder().layers[0].double().eval().requires_grad_(False)
    assert_transforms(layer, leaves((2, 3, 4)))


def test_a_transformer_draws_stocks_dropout_masks():
    model = encoder(dropout=0.3).double()
    assert_like_stock(model, leaves((2, 3, 4)), NAME)
    assert_third_order(model, leaves((2, 3, 4)))


def test_a_transformer_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert_like_stock(encoder(dropout=0.0), leaves((2, 3, 4), dtype=torch.float32), NAME, at_least=2e-2)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_inference_warns_that_padded_positions_are_not_cleared():
    model, x = encoder().eval(), torch.randn(2, 3, 4)
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=PADDING)
        with maml.Policy(), pytest.warns(maml.PolicyWarning, match="padded positions"):
            actual = model(x, src_key_padding_mask=PADDING)
        with maml.Policy() as policy, warnings.catch_warnings():
            warnings.simplefilter("error")
            model(x, src_key_padding_mask=torch.zeros_like(PADDING))
    assert "TransformerEncoder" not in noted(policy)
    assert not expected[PADDING].any()
    assert_near([actual[~PADDING]], [expected[~PADDING]], 1e-5)


def test_batched_tasks_draw_their_own_dropout_masks():
    model = Wired(padded, embed=nn.Linear(4, 4), core=encoder(dropout=0.3)).double()
    twins = tuple(torch.stack([t.detach()] * 2) for t in leaves((2, 3, 4), (2, 4)))

    def run(model):
        return seeded(partial(maml.meta_backward, model, mse, twins, twins, lr=0.05))

    with maml.Policy() as policy:
        losses = run(model).losses
    assert_batched(policy)
    assert losses[0] != losses[1]
    assert_slope(model, lambda m: run(m).loss, [p.grad.clone() for p in model.parameters()])


@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_a_trace_holds_for_other_shapes():
    model, x = nn.Sequential(encoder(dropout=0.0), nn.BatchNorm1d(3)), torch.randn(5, 3, 4)
    with maml.Policy():
        traced = torch.jit.trace(model, x[:2])
    torch.testing.assert_close(traced(x), model(x))
