"""The backward pass of a gradient of zeros is skipped, and nobody can tell."""

import pytest
import torch
from torch import nn

from maml import Policy
from tests.support.conv_case import LAYOUTS, random_tensor
from tests.support.derivatives import assert_near

SKIPPED = "skipped the backward pass of a gradient of zeros"


def penalty_gradients(activation):
    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 8, 3, padding=1), activation(), nn.Conv2d(8, 8, 3, padding=1), activation()]
    critic, x = nn.Sequential(*layers).double(), random_tensor((4, 2, 12, 12), 0).requires_grad_()
    (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
    # Without allow_unused: the biases and the input must still count as used.
    return torch.autograd.grad(slope.square().sum(), [x, *critic.parameters()])


@pytest.mark.parametrize(("activation", "skips"), [(nn.ReLU, True), (nn.LeakyReLU, True), (nn.Tanh, False)])
def test_a_penalty_takes_four_passes_and_not_six(activation, skips):
    with Policy() as policy:
        actual = penalty_gradients(activation)
    for ours, stock in zip(actual, penalty_gradients(activation), strict=True):
        torch.testing.assert_close(ours, stock, rtol=1e-10, atol=1e-12)
    assert sum(row.calls for row in policy.report().rows) == 2 * (4 if skips else 6)
    assert (SKIPPED in str(policy.report())) == skips


def test_zeros_that_can_be_differentiated_keep_their_graph():
    """The double-backward trick for a Jacobian-vector product starts from such zeros."""
    x, w = random_tensor((4, 2, 20, 20), 0).requires_grad_(), random_tensor((8, 2, 3, 3), 1)
    v = random_tensor(x.shape, 2)
    with Policy():
        y = torch.conv2d(x, w)
        zeros = torch.zeros_like(y, requires_grad=True)
        (back,) = torch.autograd.grad(y, x, zeros, create_graph=True)
        assert_near(torch.autograd.grad(back, zeros, v), [torch.conv2d(v, w)], 1e-12)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("value", [1e-300, -1e-300, float("nan"), float("inf")])
def test_one_element_anywhere_counts(layout, value):
    def is_skipped(gradient):
        w = torch.ones(8, 1, 1, 1, dtype=torch.float64, requires_grad=True)
        with Policy() as policy:
            torch.conv2d(w.new_ones(3, 1, 15, 16), w).backward(gradient)
        return SKIPPED in str(policy.report())

    gradient = random_tensor((3, 8, 15, 16), 0, layout=layout).zero_()
    assert is_skipped(gradient)
    for place in ((0, 0, 0, 0), (1, 3, 7, 2), (2, 7, 14, 15)):
        gradient[place] = value
        assert not is_skipped(gradient)
        gradient[place] = 0
    assert not is_skipped(torch.tensor(value, dtype=torch.float64).expand_as(gradient))
