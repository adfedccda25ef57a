"""Max-pooling as a selection, alone and inside the batch norm that it is moved into."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck

from maml.ops.norm.batch_norm import Running, normalize
from maml.ops.norm.selections import add_selected, select, unselect
from tests.support.conv_case import LAYOUTS, random_tensor
from tests.support.derivatives import assert_matches_finite_differences, assert_near, derivative
from tests.support.dispatch import Recorder

# A size, and the arguments of the pool.
CASES = {
    "plain": ((2, 3, 4, 5), (2,)),
    "overlapping": ((2, 3, 4, 3), (3, 1, 1)),
    "dilated, rounded up": ((2, 3, 6, 4), (2, 2, 0, (2, 1), True)),
    "to one pixel": ((3, 3, 2, 2), (2,)),
    "one pixel": ((4, 3, 1, 1), (1,)),
    "one row": ((2, 3, 1, 4), ((1, 2),)),
    "one channel": ((2, 1, 4, 4), (2,)),
    "one sample": ((1, 3, 4, 4), (2,)),
}
SCALES = [(1.3, 0.6, 2.0), (-1.3, 0.6, -2.0)]
every_case = pytest.mark.parametrize("name", CASES)


def pool_of(name):
    return lambda x: F.max_pool2d_with_indices(x, *CASES[name][1])


def operands(name, layout="dense", scale=SCALES[1], dtype=torch.float64):
    size = CASES[name][0]
    tensors = random_tensor(size, 0, dtype, layout).add_(1), torch.tensor(scale[: size[1]], dtype=dtype)
    return [t.detach().requires_grad_() for t in (*tensors, random_tensor(size[1:2], 1, dtype))]


def ours(name):
    return lambda x, scale, shift: normalize(x, scale, shift, 1e-3, Running(), pool_of(name))


def definition(name):
    def function(x, scale, shift):
        centred = x - x.mean((0, 2, 3), keepdim=True)
        n = centred / (centred.square().mean((0, 2, 3), keepdim=True) + 1e-3).sqrt()
        return pool_of(name)((n * scale[:, None, None] + shift[:, None, None]).contiguous())[0]

    return function


def loss(function, layout="dense"):
    def value(*inputs):
        y = function(*inputs)
        return (random_tensor(y.shape, 9, layout=layout) * y.double().sin()).sum()

    return value


@every_case
def test_selection_and_its_adjoints_in_every_layout(name):
    x = operands(name)[0]
    y, indices = pool_of(name)(x)
    (expected,) = torch.autograd.grad(y, x, random_tensor(y.shape, 1))
    for layout, other in product(LAYOUTS, LAYOUTS):
        x, g = operands(name, layout)[0].detach(), random_tensor(y.shape, 1, layout=other)
        assert torch.equal(select(x, indices), y)
        assert_near([unselect(g, indices, x)], [expected], 1e-14)
        assert_near([x + expected], [add_selected(x, indices, g)], 1e-14)


@every_case
def test_three_orders_of_the_pooled_norm_match_the_definition(name):
    for scale, order in product([*SCALES, (0.0, -1.0, 1.0)], (1, 2, 3)):
        expected = derivative(loss(definition(name)), operands(name, scale=scale), order)
        for layout, gradient_layout, create_graph in product(LAYOUTS, LAYOUTS[:2], (False, True)):
            function, inputs = loss(ours(name), gradient_layout), operands(name, layout, scale)
            assert_near(derivative(function, inputs, order, create_graph=create_graph), expected, 1e-9)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("scale", SCALES, ids=str)
def test_the_pooled_norm_matches_finite_differences(scale, layout):
    function = ours("overlapping")
    assert_matches_finite_differences(loss(function), operands("overlapping", layout, scale), 3)
    for flags in filter(any, product((False, True), repeat=3)):
        inputs = [
            t.requires_grad_(f) for t, f in zip(operands("overlapping", layout, scale), flags, strict=True)
        ]
        assert gradcheck(function, inputs, fast_mode=True)
        assert gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_the_pooled_norm_under_torch_func(layout):
    def squashed(function):
        return lambda *inputs: function(*inputs).sin().sum()

    inputs = tuple(operands("plain", layout))
    expected = torch.autograd.functional.hessian(squashed(definition("plain")), inputs)[0]
    vectorised = torch.autograd.functional.hessian(squashed(ours("plain")), inputs, vectorize=True)[0]
    assert_near(vectorised, expected, 1e-10)
    assert_near([torch.func.hessian(squashed(ours("plain")))(*inputs)], expected[:1], 1e-10)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_pooled_norm_moves_running_statistics_as_stock_does(layout):
    x = operands("plain", layout)[0].detach()
    actual, expected = ([random_tensor((3,), seed).abs() for seed in (4, 5)] for _ in range(2))
    y = normalize(x, None, None, 1e-3, Running(*actual, 0.3), pool_of("plain"))
    stock = F.batch_norm(x.contiguous(), *expected, training=True, momentum=0.3, eps=1e-3)
    assert_near([y, *actual], [F.max_pool2d(stock, 2), *expected], 1e-13)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_float32_keeps_its_digits_when_the_mean_is_large(layout):
    x = random_tensor((16, 3, 28, 28), 0, torch.float32, layout).add_(30)
    inputs = [x.requires_grad_(), *operands("plain", dtype=torch.float32)[1:]]
    exact = [t.detach().double().requires_grad_() for t in inputs]
    assert_near(
        derivative(loss(ours("plain")), inputs, 2), derivative(loss(definition("plain")), exact, 2), 1e-3
    )


def test_two_derivatives_of_the_pooled_norm_never_spread_the_pooled_gradient():
    with Recorder() as recorder:
        derivative(loss(ours("plain")), operands("plain", "channels_last"), 2)
    assert "scatter_add_" in recorder.names()
    assert not {"var_mean", "scatter_add", "max_pool2d_with_indices_backward"} & set(recorder.names())
