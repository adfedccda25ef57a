"""Small images as volumes, against stock PyTorch in float64."""

from dataclasses import replace

import pytest
import torch

from maml import Policy
from maml.kernels import batch_last, routes
from tests.support.conv_case import ROUTES, ConvCase, random_tensor
from tests.support.conv_strategy import conv_cases, given, settings, st
from tests.support.derivatives import assert_near
from tests.support.dispatch import Recorder, has_onednn
from tests.support.kernel_calls import calls, check

KERNELS = (routes.BATCH_LAST, routes.BATCH_CHANNELS_LAST)
SMALL = ConvCase((12, 16, 7, 7), (16, 16, 5, 5), (2, 2), (2, 2), (1, 1))
TASKS = ConvCase((10, 64, 7, 7), (64, 16, 3, 3), (2, 2), (1, 1), (1, 1), 4, layouts=("channels_last",) * 3)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@settings(max_examples=60)
@given(case=conv_cases(sugar=False).filter(lambda case: len(case.stride) == 2), samples=st.integers(1, 15))
def test_any_shape_in_every_direction(dtype, case, samples):
    for arguments, expected in calls(replace(case, input=(samples, *case.input[1:])), dtype):
        for kernel in KERNELS:
            check(kernel.run, arguments, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", [SMALL, TASKS], ids=["plain", "grouped"])
def test_wide_layers(case, dtype):
    for arguments, expected in calls(case, dtype):
        assert batch_last.suits(arguments[0])
        for kernel in KERNELS:
            check(kernel.run, arguments, expected)


@pytest.mark.skipif(not has_onednn(), reason="the rule is for oneDNN")
@pytest.mark.parametrize(("case", "volumes"), [(SMALL, 2), (TASKS, 3)], ids=["plain", "grouped"])
def test_auto_starts_from_it_and_the_result_can_be_written_to(case, volumes):
    with Policy() as policy, Recorder() as recorder:
        actual = case.results(torch.float32)
    assert_near(actual, case.results(), 1e-5)
    assert recorder.filters().count((*case.weight, 1)) == volumes
    assert sum(row.reason == "rule: short rows of pixels" for row in policy.report().rows) == volumes
    with policy:
        operands = case.operands(torch.float32)
        y = case(*operands).relu_()
        for gradient in torch.autograd.grad(y.square().sum(), operands, create_graph=True):
            gradient.mul_(2)


@pytest.mark.parametrize("route", ROUTES)
def test_a_grouped_filter_with_an_unusual_stride_on_an_axis_of_size_one(route):
    """Stock PyTorch 2.14 misreads this one in float32."""
    x = random_tensor((2, 64, 7, 8), 0, layout="channels_last")
    w = random_tensor((64, 3, 16), 1)

    def run(x, w):
        x = x.detach().requires_grad_()
        y = torch.conv2d(x, w.transpose(1, 2)[..., None], groups=4)
        return y, *torch.autograd.grad(y.square().sum(), x)

    with Policy(route):
        actual = run(x.float(), w.float())
    assert_near(actual, run(x, w), 1e-5)
