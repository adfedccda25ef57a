"""PyTorch's convolution functions keep their signatures, their errors and their edge cases."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from maml import Policy
from tests.support.conv_case import EXAMPLES, PLAIN, ROUTES, random_tensor
from tests.support.derivatives import assert_near, derivative
from tests.support.dispatch import has_onednn

X, W, B = (t.detach() for t in PLAIN.operands())
WT = random_tensor((4, 6, 3, 3), 5)

SPELLINGS = {
    "keywords": lambda: F.conv2d(weight=W, input=X, dilation=2, bias=B),
    "one-element lists": lambda: F.conv2d(X, W, None, [2], [1], [1]),
    "numpy integers": lambda: F.conv2d(X, W[:, :2], None, np.int64(2), (np.int32(1), 0), groups=np.int64(2)),
    "tensor integers": lambda: F.conv2d(X, W, stride=torch.tensor(2), groups=torch.tensor(1)),
    "transposed keywords": lambda: F.conv_transpose2d(X, WT, B, dilation=2, output_padding=1),
    "general": lambda: torch.convolution(X, W, B, [2, 1], [1, 0], [1, 2], False, [0, 0], 1),
    "general transposed": lambda: torch.convolution(X, WT, B, [2, 1], [1, 0], [1, 2], True, [1, 0], 1),
    "expanded": lambda: F.conv2d(X[:1, :1].expand_as(X), W[:1].expand_as(W), B[:1].expand_as(B)),
    "conjugate": lambda: F.conv2d((X + 2j).conj(), (W + 1j).conj()),
}
MISTAKES = {
    "channels": lambda: F.conv2d(X[:, :3], W),
    "unbatched channels": lambda: F.conv2d(X[0, :3], W),
    "rank": lambda: F.conv2d(X[0, 0], W),
    "rank with even same": lambda: F.conv2d(X[0, 0, 0], W[..., :2, :2], padding="same"),
    "weight rank": lambda: F.conv2d(X, W[0]),
    "kernel too large": lambda: F.conv2d(X[..., :2], W),
    "groups": lambda: F.conv2d(X, W[:, :1], groups=4),
    "no groups": lambda: F.conv2d(X, W, groups=0),
    "stride": lambda: F.conv2d(X, W, stride=0),
    "strides": lambda: F.conv2d(X, W, stride=(1, 1, 1)),
    "negative padding": lambda: F.conv2d(X, W, padding=-1),
    "padding word": lambda: F.conv2d(X, W, padding="full"),
    "strided same": lambda: F.conv2d(X, W, stride=2, padding="same"),
    "output padding": lambda: F.conv_transpose2d(X, WT, output_padding=1),
    "bias size": lambda: F.conv2d(X, W, B[:1]),
    "bias dtype": lambda: F.conv2d(X, W, B.float()),
    "weight dtype": lambda: F.conv2d(X, W.float()),
}


@pytest.mark.parametrize("call", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_is_intercepted(call):
    for route in ROUTES:
        with Policy(route) as policy:
            result = call()
        assert_near([result], [call()], 1e-12)
        assert policy.report().rows


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("call", MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_gets_pytorchs_own_error(call):
    with pytest.raises(RuntimeError) as expected:
        call()
    with Policy() as policy, pytest.raises(RuntimeError) as actual:
        call()
    assert str(actual.value) == str(expected.value)
    assert not policy.report().rows


@pytest.mark.parametrize("route", ROUTES)
def test_an_empty_batch_gives_zero_gradients(route):
    with Policy(route):
        y, dx, dw, dbias = replace(PLAIN, input=(0, 4, 9, 8)).results()
    assert (y.shape, dx.shape) == ((0, 6, 9, 8), (0, 4, 9, 8))
    assert_near((dw, dbias), (0 * W, 0 * B), 0)


def test_integers_are_left_to_stock():
    with Policy("native"):
        result = F.conv2d(X.long(), W.long())
    assert torch.equal(result, F.conv2d(X.long(), W.long()))


@pytest.mark.skipif(not has_onednn(), reason="needs oneDNN")
def test_tensors_in_onednns_own_layout_are_left_to_stock():
    with Policy("native"):
        result = F.conv2d(X.float().to_mkldnn(), W.float())
    assert_near([result.to_dense()], [F.conv2d(X, W)], 1e-5)


@pytest.mark.parametrize("route", ROUTES)
def test_a_strided_bias_on_a_small_shape(route):
    bias = random_tensor((6,), 2, torch.float32, "sliced")
    with Policy(route):
        result = F.conv2d(X[:1].float(), W.float(), bias)
    assert_near([result], [F.conv2d(X[:1], W, B)], 1e-5)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_channels_last_model_stays_channels_last(route, dtype):
    with Policy(route):
        results = replace(PLAIN, layouts=("dense", "channels_last", "dense")).results(dtype)
    assert all(t.is_contiguous(memory_format=torch.channels_last) for t in results[:3])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ["plain", "transposed"])
def test_autocast_at_second_order(route, name):
    case = EXAMPLES[name]
    with Policy(route) as policy, torch.autocast("cpu", torch.bfloat16):
        assert case(*case.operands(torch.float32)).dtype == torch.bfloat16
        result = derivative(lambda *t: case(*t).float().pow(2).mean(), case.operands(torch.float32), 2)
    assert {t.dtype for t in result} == {torch.float32}
    assert all("bfloat16" in row.shape for row in policy.report().rows)
    assert_near(result, derivative(lambda *t: case(*t).pow(2).mean(), case.operands(), 2), 3e-2)


@pytest.mark.parametrize("route", ROUTES)
def test_autocast_around_the_backward_pass_alone_casts_nothing(route):
    operands = PLAIN.operands(torch.float32)
    with Policy(route):
        y = PLAIN(*operands)
    with torch.autocast("cpu", torch.bfloat16):
        gradients = torch.autograd.grad(y, operands, PLAIN.output_gradient(y))
    assert_near(gradients, PLAIN.results()[1:], 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_autocast_casts_what_stock_casts(dtype):
    def dtypes():
        x, w = X.to(dtype), W.to(dtype)
        with torch.autocast("cpu", torch.bfloat16):
            return F.conv2d(x, w).dtype, torch.convolution(x, w, None, [1], [0], [1], False, [0], 1).dtype

    with Policy():
        actual = dtypes()
    assert actual == dtypes()
