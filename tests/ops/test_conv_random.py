"""Values, layouts and derivatives of random convolutions, on every route."""

import pytest
import torch
from torch._prims_common import suggest_memory_format
from torch.autograd import gradcheck, gradgradcheck

from maml import Policy
from tests.support.conv_case import KERNEL_ROUTES
from tests.support.conv_strategy import conv_cases, given, settings
from tests.support.derivatives import assert_matches_finite_differences, assert_near, derivative

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def under(policy, case):
    def call(*operands):
        with policy:
            return case(*operands)

    return call


def assert_ran(policy):
    assert {row.route for row in policy.report().rows} == {policy.route}


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5)], ids=str)
@settings(max_examples=120)
@given(case=conv_cases())
def test_values_and_views_are_those_of_stock(dtype, tolerance, case):
    expected, stock = case.results(), case.results(dtype)
    for route in KERNEL_ROUTES:
        with Policy(route) as policy:
            results = case.results(dtype)
        assert_ran(policy)
        assert_near(results, expected, tolerance)
        for result, reference in zip(results, stock, strict=True):
            assert result.dtype == dtype
            if reference.is_contiguous():
                assert result.view(-1).numel() == reference.numel()
        # The next layer takes its layout from these strides, even from those of axes of size one.
        if suggest_memory_format(stock[0]) == torch.contiguous_format:
            assert suggest_memory_format(results[0]) == torch.contiguous_format


@pytest.mark.parametrize("route", KERNEL_ROUTES)
@settings(max_examples=20)
@given(case=conv_cases())
def test_derivatives_through_third_order_match_finite_differences(route, case):
    policy = Policy(route)
    call, operands = under(policy, case), case.operands()
    assert gradcheck(call, operands, fast_mode=True)
    assert gradgradcheck(call, operands, fast_mode=True)
    assert_matches_finite_differences(lambda *t: (call(*t) / 4).sin().sum(), operands, 3)
    assert_ran(policy)


@pytest.mark.parametrize("route", KERNEL_ROUTES)
@settings(max_examples=20)
@given(case=conv_cases())
def test_third_order_in_float32_matches_float64(route, case):
    call = under(Policy(route), case)
    # Not stock, which raises at third order for some transposed layers. The test above vouches for this.
    reference = under(Policy("native"), case)
    expected = derivative(lambda *t: reference(*t).pow(3).mean(), case.operands(), 3)
    assert_near(
        derivative(lambda *t: call(*t).pow(3).mean(), case.operands(torch.float32), 3), expected, 1e-4
    )


@settings(max_examples=25)
@given(case=conv_cases())
def test_complex_numbers(case):
    expected = case.results(torch.complex128)
    for route in KERNEL_ROUTES:
        with Policy(route) as policy:
            assert_near(case.results(torch.complex128), expected, 1e-12)
        assert_ran(policy)
