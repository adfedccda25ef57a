"""Closed-form batch norm. Stock has no third derivative, so finite differences are the oracle."""

import copy
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import gradcheck, gradgradcheck

from maml import Policy
from tests.support.conv_case import LAYOUTS, random_tensor
from tests.support.derivatives import assert_matches_finite_differences, assert_near, derivative
from tests.support.dispatch import Recorder

SIZES = [(6, 3), (3, 2, 4), (3, 4, 3, 2), (1, 3, 3, 2), (5, 3, 1, 1), (3, 1, 2, 3), (2, 2, 2, 1, 3)]
AFFINE = [(), ("weight",), ("bias",), ("weight", "bias")]


def operands(size, affine=AFFINE[-1], layout="dense", dtype=torch.float64, parameter_dtype=None):
    x = random_tensor(size, 0, dtype, layout).add_(1)
    others = (random_tensor(size[1:2], 1 + i, parameter_dtype or dtype, layout) for i in range(len(affine)))
    return [t.detach().requires_grad_() for t in (x, *others)]


def norm(affine=AFFINE[-1]):
    return lambda x, *rest: F.batch_norm(x, None, None, training=True, **dict(zip(affine, rest, strict=True)))


def loss(affine=AFFINE[-1], layout="dense"):
    def function(*inputs):
        y = norm(affine)(*inputs)
        return (random_tensor(y.shape, 9, layout=layout) * y.double().sin()).sum()

    return function


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_three_orders_match_finite_differences(size):
    for affine, layout in product(AFFINE, LAYOUTS[:2]):
        inputs = operands(size, affine, layout)
        with Policy():
            y = norm(affine)(*inputs)
            for order in (1, 2, 3):
                assert_matches_finite_differences(loss(affine), inputs, order)
        assert_near([y], [norm(affine)(*(t.contiguous() for t in inputs))], 1e-12)


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_both_forms_of_the_second_derivative_in_every_layout(size):
    expected = derivative(loss(), operands(size), 2)
    for layout, gradient_layout, create_graph in product(LAYOUTS, LAYOUTS, (False, True)):
        with Policy():
            inputs = operands(size, layout=layout)
            actual = derivative(loss(layout=gradient_layout), inputs, 2, create_graph=create_graph)
        assert_near(actual, expected, 1e-10)


@pytest.mark.parametrize("trainable", [flags for flags in product((False, True), repeat=3) if any(flags)])
def test_gradcheck_with_any_inputs_frozen(trainable):
    inputs = [t.requires_grad_(flag) for t, flag in zip(operands((3, 2, 2)), trainable, strict=True)]
    with Policy():
        assert gradcheck(norm(), inputs, fast_mode=True)
        assert gradgradcheck(norm(), inputs, fast_mode=True)


def test_the_second_derivative_takes_the_fused_form_and_is_reported():
    with Policy() as policy, Recorder() as recorder:
        derivative(loss(), operands(SIZES[2]), 2)
    assert "var_mean" not in recorder.names()
    assert "addcmul_" in recorder.names()
    assert [(note.subject, note.calls) for note in policy.report().notes] == [("batch_norm", 1)]


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize(
    ("dtype", "parameter_dtype", "tolerance"),
    [(torch.float32, None, 1e-4), (torch.bfloat16, torch.float32, 6e-2), (torch.bfloat16, None, 6e-2)],
    ids=["float32", "mixed", "bfloat16"],
)
def test_lower_precision_at_second_and_third_order(layout, dtype, parameter_dtype, tolerance):
    for order, affine in product((2, 3), (AFFINE[0], AFFINE[-1])):
        inputs = operands((8, 4, 5, 5), affine, layout, dtype, parameter_dtype)
        with Policy():
            expected = derivative(loss(affine), [t.detach().double().requires_grad_() for t in inputs], order)
            actual = derivative(loss(affine), inputs, order)
        assert [t.dtype for t in actual] == [t.dtype for t in inputs]
        assert_near(actual, expected, tolerance)


@pytest.mark.parametrize("settings", [{}, {"momentum": None}, {"affine": False}], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_running_statistics_and_layout_are_those_of_stock(settings, layout):
    stock = nn.BatchNorm2d(4, **settings)
    ours = copy.deepcopy(stock)
    for seed, training in enumerate((True, True, False)):
        x = random_tensor(SIZES[2], seed, torch.float32, layout).requires_grad_()
        with Policy():
            y = ours.train(training)(x)
        expected = stock.train(training)(x)
        assert y.stride() == expected.stride()
        assert_near([y], [expected], 1e-6)
        assert_near(*(torch.autograd.grad(t.relu_().pow(3).sum(), x) for t in (y, expected)), 1e-5)
        assert_near(ours.buffers(), stock.buffers(), 0)


def test_the_aten_spelling_has_a_third_derivative_too():
    def function(x, weight, bias):
        return torch.batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5, False).sin().sum()

    with Policy():
        assert_matches_finite_differences(function, operands(SIZES[1]), 3)


def test_gradients_can_be_changed_in_place():
    def penalty(*inputs):
        gradients = torch.autograd.grad(loss()(*inputs), inputs, create_graph=True)
        return sum(g.mul_(0.5).pow(2).sum() for g in gradients)

    with Policy():
        assert_matches_finite_differences(penalty, operands(SIZES[2]), 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda: F.batch_norm(torch.ones(1, 3), None, None, training=True),
        lambda: F.batch_norm(torch.ones(2, 3), None, None, torch.ones(2), training=True),
        lambda: F.batch_norm(torch.ones(2, 3), None, None, torch.ones(3).double(), training=True),
        lambda: F.batch_norm(torch.ones(2, 3), None, None),
    ],
    ids=["one value per channel", "weight size", "weight dtype", "no statistics"],
)
def test_a_mistake_gets_pytorchs_own_error(call):
    with pytest.raises((RuntimeError, ValueError)) as expected:
        call()
    with Policy(), pytest.raises(expected.type) as actual:
        call()
    assert str(actual.value) == str(expected.value)


def test_an_empty_batch_leaves_the_statistics_alone():
    layer = nn.BatchNorm2d(3)
    with Policy():
        assert layer(torch.ones(0, 3, 2, 2)).shape == (0, 3, 2, 2)
    assert_near((layer.running_mean, layer.running_var), (torch.zeros(3), torch.ones(3)), 0)
