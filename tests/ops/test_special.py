"""Special functions where stock PyTorch's higher derivatives are NaN or noise."""

import math

import pytest
import torch
from torch.func import grad, jvp

import maml
from tests.support.derivatives import assert_near
from tests.support.substituted import (
    assert_like_stock,
    assert_like_stock_in_every_precision,
    assert_same_error,
    assert_third_order,
    assert_transforms,
    leaves,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:There is a performance drop")
TAPS = torch.tensor([0, 1e-9, 0.1, 2], dtype=torch.float64)
GAPS = torch.tensor([0, -1500, 1500, -math.inf], dtype=torch.float64)


def derivatives(function, at, dtype):
    """Three by reverse mode, and then the second by forward mode."""
    x = torch.tensor(at, dtype=dtype, requires_grad=True)
    one = torch.ones_like(x)
    with maml.Policy():
        found = [function(x)]
        for _ in range(3):
            found += torch.autograd.grad(found[-1], x, create_graph=True)
        found.append(jvp(lambda t: jvp(function, (t,), (one,))[1], (x.detach(),), (one,))[1])
        found.append(grad(lambda t: jvp(function, (t,), (one,))[1])(x.detach()))
    return [value.item() for value in found[1:]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("at", [0.0, 1e-30, -1e-6, 1e-4])
def test_sinc_near_zero(at, dtype):
    second = -(math.pi**2) / 3 + math.pi**4 * at**2 / 10
    expected = [-(math.pi**2) * at / 3, second, math.pi**4 * at / 5, second, second]
    assert derivatives(torch.sinc, at, dtype) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("at", [0.0, 1e-7])
def test_bessel_functions_near_zero(at):
    expected = [at / 2, 1 / 2, 3 * at / 8, 1 / 2, 1 / 2]
    assert derivatives(torch.i0, at, torch.float64) == pytest.approx(expected)
    expected = [1 / 2, 3 * at / 8, 3 / 8, 3 * at / 8, 3 * at / 8]
    assert derivatives(torch.special.i1, at, torch.float64) == pytest.approx(expected)


@pytest.mark.parametrize("function", [torch.logaddexp, torch.Tensor.logaddexp2])
@pytest.mark.parametrize(("other", "slope"), [(200.0, 0), (-200.0, 1), (-math.inf, 1)])
def test_logaddexp_at_a_wide_gap(function, other, slope):
    found = derivatives(lambda x: function(x, other=torch.tensor(other)), 0.5, torch.float32)
    assert found == pytest.approx([slope, 0, 0, 0, 0])


def test_logaddexp_at_a_tie_and_of_two_masked_entries():
    found = derivatives(lambda x: torch.logaddexp(x, torch.tensor(0.5)), 0.5, torch.float64)
    assert found == pytest.approx([1 / 2, 1 / 4, 0, 1 / 4, 1 / 4])
    found = derivatives(lambda x: (x - math.inf).logaddexp(x - math.inf).logaddexp(x), 0.5, torch.float64)
    assert found == [1, 0, 0, 0, 0]


CASES = {
    "logaddexp": (lambda a, b: torch.logaddexp(a, b + GAPS.to(b)) - GAPS.relu().to(b), [(3, 1), (4,)]),
    "logaddexp2": (lambda a, b: torch.ops.aten.logaddexp2.default(a, b), [(3, 4), ()]),
    "logcumsumexp complex": (lambda x: torch.complex(x, x.cos()).logcumsumexp(axis=1).real * 1, [(2, 3)]),
    "sinc": (lambda x: torch.special.sinc(input=x * TAPS.to(x)), [(3, 4)]),
    "sinc in place": (lambda x: (x.mT * 1).sinc_(), [(3, 4)]),
    "i0": (lambda x: (x * TAPS.to(x)).i0(), [(3, 4)]),
    "i1": (lambda x: torch.special.i1(x * TAPS.to(x)), [(3, 4)]),
}


@pytest.mark.parametrize("case", CASES)
def test_like_stock_and_right_to_third_order(case):
    function, shapes = CASES[case]
    assert_like_stock(function, leaves(*shapes), case.split()[0], at_least=1e-9)
    assert_third_order(function, leaves(*shapes))
    assert_transforms(function, leaves(*shapes))


def test_values_dtypes_and_errors_are_stocks():
    assert_like_stock_in_every_precision(torch.logaddexp, leaves((3, 4), (4,)))
    x, wide = torch.tensor([0, 0.3, math.inf, math.nan], requires_grad=True), TAPS[1]
    for call in (x.sinc, lambda: x.logaddexp(wide), lambda: x.logaddexp(TAPS), lambda: wide.logaddexp(x)):
        with maml.Policy():
            ours = call()
        torch.testing.assert_close(ours, call(), rtol=0, atol=0, equal_nan=True)
    assert_same_error(torch.logaddexp, x, x[:3])
    assert_same_error(x.sinc_)
    assert_same_error(lambda: torch.sinc(x, out=torch.empty(4)))


def test_forward_mode_of_cumprod_at_zeros():
    (x,) = leaves((2, 5))
    zeros = torch.tensor([1, 0, 1, 0, 1]) * x.detach() - x.detach()
    assert_transforms(lambda x: (x + zeros).cumprod(-1), [x])
    with maml.Policy():
        tangent = jvp(lambda t: t.clone().cumprod_(dim=0), (torch.tensor([2.0, 0, 3]),), (torch.ones(3),))[1]
    assert_near([tangent], [torch.tensor([1.0, 2, 6])], 0)


def test_gamma_samples_keep_their_gradient_and_refuse_a_second():
    def sampled(concentration, scale):
        torch.manual_seed(0)
        return (torch.distributions.Gamma(concentration, 1.0).rsample() * scale).sum()

    concentration, scale = torch.tensor([2.0, 3], requires_grad=True), torch.tensor(2.0, requires_grad=True)
    (expected,) = torch.autograd.grad(sampled(concentration, scale), concentration)
    with maml.Policy():
        (slope,) = torch.autograd.grad(sampled(concentration, scale), concentration, create_graph=True)
        assert torch.equal(slope, expected)
        assert_near(torch.autograd.grad(slope.sum(), scale, retain_graph=True), [expected.sum() / 2], 1e-6)
        with pytest.raises(maml.UserError, match=r"Gamma\.rsample.*first_order=True"):
            slope.sum().backward()
        with pytest.raises(maml.UserError, match=r"Gamma\.rsample"):
            jvp(lambda c: sampled(c, scale), (expected,), (expected,))
