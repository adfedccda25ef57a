"""ReLU and leaky ReLU that leave out their second derivative."""

import pytest
import torch
import torch.nn.functional as F

from maml.ops.norm.selections import rectify
from tests.support.conv_case import LAYOUTS, random_tensor
from tests.support.derivatives import assert_matches_finite_differences, assert_near, derivative
from tests.support.dispatch import Recorder

pytestmark = [
    pytest.mark.parametrize("slope", [0, 0.2, 3]),
    pytest.mark.parametrize("overwrite", [False, True]),
]


def stock(x, slope):
    return F.leaky_relu(x, slope) if slope else F.relu(x)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_three_orders(slope, overwrite, layout):
    def function(x):
        return rectify(x.sin(), slope, overwrite=overwrite).cos().sum()

    inputs = [random_tensor((2, 3, 2, 2), 0, layout=layout).detach().requires_grad_()]
    for order in (1, 2, 3):
        assert_matches_finite_differences(function, inputs, order)
        expected = derivative(lambda x: stock(x.sin(), slope).cos().sum(), inputs, order)
        assert_near(derivative(function, inputs, order), expected, 1e-13)


def test_zeros_and_values_that_are_not_finite_are_treated_as_by_stock(slope, overwrite):
    x = torch.tensor([0.0, -0.0, torch.nan, torch.inf, -torch.inf, -1.0], requires_grad=True)
    given = x.clone()
    y, expected = rectify(given, slope, overwrite=overwrite), stock(x, slope)
    assert (y is given) == overwrite
    pairs = [(t, *torch.autograd.grad(t.sum(), x)) for t in (y, expected)]
    torch.testing.assert_close(*pairs, rtol=0, atol=0, equal_nan=True)


def test_the_second_derivative_fills_no_zeros(slope, overwrite):
    def fills(function):
        with Recorder() as recorder:
            derivative(lambda x: function(x.sin()).cos().sum(), [torch.randn(5, requires_grad=True)], 2)
        return recorder.names().count("zeros_like")

    assert fills(lambda x: rectify(x, slope, overwrite=overwrite)) == 0 < fills(lambda x: stock(x, slope))
