"""The norms keep stock's results, and are right at third order and with forward mode innermost."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrizations

import maml
from tests.support.substituted import (
    assert_clients,
    assert_like_stock,
    assert_like_stock_in_every_precision,
    assert_penalty,
    assert_same_error,
    assert_third_order,
    assert_transforms,
    leaves,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(weight_norm|torch.jit.script).*deprecated")
IMAGES = (2, 3, 4, 2)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def weight_normed(dim):
    layer = parametrizations.weight_norm(nn.Conv1d(2, 3, 4), dim=dim).parametrizations.weight
    shapes = [layer.original0.shape, layer.original1.shape]
    return (lambda g, v: functional_call(layer, {"original0": g, "original1": v}, ())), shapes


CASES = {
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (4, 2), w, b), [IMAGES, (4, 2), (4, 2)]),
    "layer_norm bare": (lambda x: F.layer_norm(x, [5], eps=0.1), [(5,)]),
    "layer_norm transposed": (lambda x, w: F.layer_norm(x.mT, (4,), w), [IMAGES, (4,)]),
    "layer_norm aten": (lambda x, b: torch.native_layer_norm(x, (4,), None, b, 1e-3)[0], [(3, 4), (4,)]),
    "instance_norm": (lambda x, w, b: F.instance_norm(x, weight=w, bias=b), [IMAGES, (3,), (3,)]),
    "instance_norm channels last": (lambda x: F.instance_norm(channels_last(x)), [IMAGES]),
    "batch_norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), [IMAGES, (3,), (3,)]),
    "batch_norm channels last": (
        lambda x: F.batch_norm(channels_last(x), None, None, training=True),
        [IMAGES],
    ),
    "batch_norm keywords": (
        lambda x: torch.native_batch_norm(x, None, None, None, None, eps=0.1, momentum=0.2, training=True)[0],
        [IMAGES],
    ),
    "batch_norm exported": (
        lambda x: torch.ops.aten._native_batch_norm_legit.no_stats(x, None, None, True, 0.1, 1e-3)[0],
        [IMAGES],
    ),
    **{f"weight_norm {dim}": weight_normed(dim) for dim in (0, 1, 2, -2, None)},
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("case", CASES)
def test_like_stock_and_right_to_third_order(case):
    function, shapes = CASES[case]
    assert_like_stock(function, leaves(*shapes), case.split()[0])
    assert_like_stock_in_every_precision(function, leaves(*shapes))
    assert_third_order(function, leaves(*shapes))
    assert_transforms(function, leaves(*shapes))


@pytest.mark.parametrize(
    "layer", [nn.LayerNorm(2), nn.InstanceNorm2d(3, affine=True), nn.BatchNorm2d(3)], ids=str
)
def test_half_precision_input_with_float32_weights(layer):
    with torch.autocast("cpu", torch.bfloat16):
        assert_like_stock(lambda x: layer(x).relu_(), leaves(IMAGES, dtype=torch.bfloat16))


@pytest.mark.parametrize("kind", [nn.InstanceNorm2d, nn.BatchNorm2d])
def test_running_statistics_move_as_in_stock(kind):
    stock = kind(3, affine=True, track_running_stats=True, momentum=0.3).double()
    ours, (x,) = deepcopy(stock), leaves(IMAGES)
    stock(x)
    with maml.Policy():
        ours(x)
    assert stock.running_mean.any()
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


@pytest.mark.parametrize(
    "call",
    [
        lambda x: F.layer_norm(x, (3,)),
        lambda x: F.layer_norm(x, (2,), x.new_ones(3)),
        lambda x: F.layer_norm(x, (2,), torch.ones(2)),
        lambda x: F.instance_norm(x[:, :, :1, :1]),
        lambda x: F.instance_norm(x, weight=x.new_ones(2)),
        lambda x: F.batch_norm(x[:1, :, :1, :1], None, None, training=True),
        lambda x: F.batch_norm(x, None, None, torch.ones(3), training=True),
    ],
)
def test_bad_input_gets_stocks_error(call):
    assert_same_error(call, *leaves(IMAGES))


LAYERS = {
    "layer_norm": lambda: nn.LayerNorm((3, 4)),
    "instance_norm": lambda: nn.InstanceNorm1d(3, affine=True),
    "instance_norm tracking": lambda: nn.InstanceNorm1d(3, track_running_stats=True),
    "batch_norm": lambda: nn.BatchNorm1d(3),
    "weight_norm": lambda: parametrizations.weight_norm(nn.Conv1d(3, 3, 1)),
    "weight_norm hook": lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
}


@pytest.mark.parametrize("case", LAYERS)
def test_in_the_librarys_functions(case):
    model = nn.Sequential(nn.Linear(2, 4), LAYERS[case](), nn.Tanh(), nn.Flatten(), nn.Linear(12, 2)).double()
    x, y = (t.detach() for t in leaves((2, 6, 3, 2), (2, 6, 2)))
    assert_clients(model, (x[:, :3], y[:, :3]), (x[:, 3:], y[:, 3:]), case.split()[0])
    if case != "batch_norm":  # It couples a critic's samples.
        assert_penalty(model, x[0])
