"""Convolutions under `torch.func`, forward mode and autograd's batched gradients."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad, functional
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap

from maml import Policy
from tests.support.conv_case import EXAMPLES, ConvCase, random_tensor
from tests.support.derivatives import assert_near
from tests.support.dispatch import Recorder

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")

TINY = ConvCase((1, 2, 4), (2, 1, 2), (2,), (1,), (1,), groups=2)
POINT = random_tensor((14,), 0)
LAST = ConvCase((2, 4, 4, 3), (6, 2, 2, 2), (1, 1), (0, 0), (1, 1), 2, layouts=("channels_last",) * 3)


def loss(point):
    """Not linear in any operand, and with all three in one vector so that the mixed terms count."""
    x, w, bias = point.sin().split((8, 4, 2))
    return TINY(x.view(TINY.input), w.view(TINY.weight), bias).pow(3).sum()


def assert_as_stock(compute, route="native"):
    """Stock PyTorch is right for convolutions. The native route proves that none of them ran."""
    expected = compute()
    with Policy(route) as policy, Recorder() as recorder:
        actual = compute()
    assert_near(actual, expected, 1e-10)
    assert policy.report().rows
    assert route != "native" or not recorder.convolutions()
    return policy


def along(function):
    return lambda point: jvp(function, (point,), (POINT.cos(),))[1]


def against(function):
    return grad(lambda point: function(point).sin().sum())


def mapped(function):
    return lambda point: vmap(function)(torch.stack((point, point.cos())))


@pytest.mark.parametrize(
    "nest",
    list(itertools.product((along, against, mapped), repeat=3)),
    ids=lambda n: "-".join(t.__name__ for t in n),
)
def test_every_nesting_of_three_transforms(nest):
    function = nest[0](nest[1](nest[2](loss)))
    with Policy("native") as policy:
        actual = function(POINT)
    assert_near([actual], [function(POINT)], 1e-9)
    assert policy.report().rows


@pytest.mark.parametrize(
    "transform",
    [hessian, lambda f: jacfwd(jacfwd(f)), lambda f: jacrev(jacrev(f)), lambda f: jacrev(jacfwd(f))],
)
def test_hessians(transform):
    assert_as_stock(lambda: [transform(loss)(POINT)])


@pytest.mark.parametrize("case", [*EXAMPLES.values(), LAST], ids=[*EXAMPLES, "channels_last"])
@pytest.mark.parametrize("route", ["native", "cudnn"])
def test_vmap_over_any_operands_in_every_direction(case, route):
    def directions(x, w, dy):
        y, pull = vjp(case, x, w)
        return y, *pull(dy)

    x, w, _ = (t.detach() for t in case.operands())
    operands = (x, w, case.output_gradient(case(x, w)))
    for axes in itertools.product((None, 0), (None, 2), (None, 1)):
        if axes != (None,) * 3:
            pairs = list(zip(operands, axes, strict=True))
            with Policy(route):
                actual = vmap(directions, axes)(
                    *(t if a is None else torch.stack((t, t.cos()), a) for t, a in pairs)
                )
            slices = directions(*operands), directions(*(t if a is None else t.cos() for t, a in pairs))
            assert_near(actual, map(torch.stack, zip(*slices, strict=True)), 1e-10)


def test_the_policy_sees_the_folded_shape_once():
    x, w = random_tensor((5, 1, 2, 4), 0), random_tensor((5, 2, 1, 2), 1)
    (row,) = assert_as_stock(lambda: [vmap(lambda x, w: TINY(x, w).view(-1))(x, w)]).report().rows
    assert "1x10x4 * 10x1x2" in str(row.shape)
    assert row.calls == 1


def test_vmap_over_nothing():
    with Policy():
        assert vmap(TINY, (0, None))(torch.ones(0, 1, 2, 4), torch.ones(2, 1, 2)).shape == (0, 1, 2, 3)


def test_dual_tensors_forward_over_reverse_and_reverse_over_forward():
    def compute():
        point = POINT.clone().requires_grad_()
        with forward_ad.dual_level():
            value = loss(forward_ad.make_dual(point, POINT.cos()))
            (gradient,) = torch.autograd.grad(value, point, create_graph=True)
            slope, product = (forward_ad.unpack_dual(t).tangent for t in (value, gradient))
            with torch.no_grad():
                unrecorded = forward_ad.unpack_dual(loss(forward_ad.make_dual(POINT, POINT))).tangent
        return slope, product, unrecorded, *torch.autograd.grad(slope, point)

    assert_as_stock(compute)


@pytest.mark.parametrize("outer", ["reverse-mode", "forward-mode"])
def test_vectorized_hessian(outer):
    expected = functional.hessian(loss, POINT)
    with Policy("native") as policy:
        actual = functional.hessian(loss, POINT, vectorize=True, outer_jacobian_strategy=outer)
    assert_near([actual], [expected], 1e-10)
    assert policy.report().rows


@pytest.mark.parametrize("norm", [nn.Identity(), nn.BatchNorm1d(2).double()], ids=["alone", "batch norm"])
def test_batched_gradients_keep_their_graph(norm):
    def compute(batched):
        operands = TINY.operands()
        y, rows = norm(TINY(*operands)).sin(), random_tensor((3, 1, 2, 3), 5)
        if batched:
            gradients = torch.autograd.grad(y, operands, rows, create_graph=True, is_grads_batched=True)
        else:
            each = [torch.autograd.grad(y, operands, row, create_graph=True) for row in rows]
            gradients = [torch.stack(parts) for parts in zip(*each, strict=True)]
        return *gradients, *torch.autograd.grad(sum(g.pow(2).sum() for g in gradients), operands)

    with Policy("native"):
        actual = compute(True)
    assert_near(actual, compute(False), 1e-9)


@pytest.mark.parametrize("transform", [along, against, mapped])
def test_a_graph_made_outside_a_transform_and_walked_inside(transform):
    def compute():
        operands = TINY.operands()
        y = TINY(*operands)

        def pull(point):
            parts = torch.autograd.grad(y, operands, point[:6].view_as(y).sin(), create_graph=True)
            return torch.cat([part.flatten() for part in parts])

        return [transform(pull)(POINT)]

    assert_as_stock(compute)


def test_functionalize_is_left_to_stock_and_reported():
    with Policy() as policy:
        assert_near([torch.func.functionalize(loss)(POINT)], [loss(POINT)], 1e-12)
    assert "under functionalize" in str(policy.report())


@pytest.mark.parametrize(
    "norm",
    [
        nn.BatchNorm2d(4, track_running_stats=False),
        nn.LayerNorm((4, 3, 3)),
        nn.InstanceNorm2d(4, affine=True),
    ],
    ids=["batch", "layer", "instance"],
)
def test_vmap_of_a_maml_step_through_a_norm_matches_finite_differences(norm):
    model = nn.Sequential(nn.Conv2d(1, 4, 3, 2), norm, nn.Tanh(), nn.Flatten(), nn.Linear(36, 2)).double()
    start, direction = (
        {name: random_tensor(p.shape, seed + i) / 3 for i, (name, p) in enumerate(model.named_parameters())}
        for seed in (0, 10)
    )
    data = [random_tensor(size, seed) for seed, size in enumerate([(2, 3, 1, 8, 8), (2, 3, 2)] * 2)]

    def error(weights, x, y):
        return F.mse_loss(functional_call(model, weights, x), y)

    def task(weights, xs, ys, xq, yq):
        gradient = grad(error)(weights, xs, ys)
        return error({name: w - 0.5 * gradient[name] for name, w in weights.items()}, xq, yq)

    def looped(step):
        weights = {name: w + step * direction[name] for name, w in start.items()}
        return sum(task(weights, *one) for one in zip(*data, strict=True))

    expected = (looped(1e-6) - looped(-1e-6)) / 2e-6
    with Policy():
        losses = vmap(task, (None, 0, 0, 0, 0))({n: w.requires_grad_() for n, w in start.items()}, *data)
    losses.sum().backward()
    assert_near([sum((w.grad * direction[name]).sum() for name, w in start.items())], [expected], 1e-6)


@pytest.mark.parametrize("how", ["passed in", "captured"])
def test_running_statistics_under_grad_move_as_in_stock(how):
    def compute():
        x, w, _ = TINY.operands()
        statistics = torch.zeros(2).double(), torch.ones(2).double()

        def error(w, given):
            running = given if how == "passed in" else statistics
            return F.batch_norm(TINY(x, w), *running, training=True).sin().sum()

        return grad(error)(w, statistics), *statistics

    assert_as_stock(compute)
