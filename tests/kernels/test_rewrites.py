"""The two rewrites of a shape that the native kernels rest on."""

from dataclasses import replace
from itertools import product

import torch

from maml.kernels import definition, patches
from maml.kernels.shape import DIRECTIONS, mirrored, untransposed
from tests.support.conv_case import ConvCase, random_tensor
from tests.support.conv_strategy import conv_cases, given, settings, st
from tests.support.derivatives import assert_near
from tests.support.dispatch import Recorder
from tests.support.kernel_calls import calls, check

LAST = ("channels_last",) * 3
ONE_PIXEL = ConvCase((1, 32, 1, 1), (2, 16, 3, 3), (1, 1), (1, 1), (1, 1), 2, layouts=LAST)


def check_against_the_definition(run, case, dtype=torch.float64):
    for arguments, expected in calls(case, dtype):
        check(run, arguments, expected)
        shape, direction, a, b, _ = arguments
        result = run(shape, direction, a, b, None)
        for index in zip(*((0, size // 2, size - 1) for size in result.shape), strict=True):
            total = definition.terms(shape, direction, a, b, index).sum()
            assert_near([result[index]], [total], 1e-12 if dtype == torch.float64 else 1e-4)


def test_dropping_dead_taps_keeps_every_live_one_and_the_output_size():
    dropped = 0
    for size, kernel, stride, padding, dilation in product(
        (1, 2, 3), (1, 2, 3, 5), (1, 2, 3), range(6), (1, 2, 3)
    ):
        out = (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
        if out < 1:
            continue
        case = ConvCase((1, 1, size), (1, 1, kernel), (stride,), (padding,), (dilation,))
        live, (_, _, taps) = patches.without_dead_taps(case.shape((1, 1, out), torch.float64))

        def meetings(kernel, padding, first, stride=stride, dilation=dilation, size=size, out=out):
            places = ((o, k, o * stride - padding + k * dilation) for o in range(out) for k in range(kernel))
            return {(o, first + k, pixel) for o, k, pixel in places if 0 <= pixel < size}

        assert meetings(*live.kernel, *live.padding, taps.start) == meetings(kernel, padding, 0)
        assert (live.output, live.kernel) == ((1, 1, out), (taps.stop - taps.start,))
        dropped += live.kernel != (kernel,)
    assert dropped > 50


@st.composite
def tiny_images(draw):
    """Kernels that reach past the image on both sides."""
    case = draw(conv_cases(sugar=False))
    padding = tuple(
        d * (k - 1) // 2 + (0 if case.transposed else 1)
        for d, k in zip(case.dilation, case.weight[2:], strict=True)
    )
    return replace(case, input=(*case.input[:2], *(1 + n % 2 for n in case.input[2:])), padding=padding)


@settings(max_examples=80)
@given(case=tiny_images())
def test_patches_on_tiny_images(case):
    check_against_the_definition(patches.convolve, case)


def test_a_single_pixel_meets_a_single_tap():
    for arguments, expected in calls(ONE_PIXEL, torch.float64):
        with Recorder() as recorder:
            check(patches.convolve, arguments, expected)
        (product_,) = [call for call in recorder.calls if call.name == "bmm"]
        assert max(size for matrix in product_.args for size in matrix.shape) == 16


@settings(max_examples=40)
@given(case=conv_cases(sugar=False))
def test_a_mirrored_convolution_does_the_same_work(case):
    for (shape, direction, a, b, bias), expected in calls(replace(case, bias=False), torch.float64):
        plain, plain_direction, a, b = untransposed(shape, direction, a, b)
        assert (plain, plain_direction) == mirrored(shape, direction) == mirrored(plain, plain_direction)
        assert not plain.transposed
        assert bias is None
        # The form is linear in each of x, w and y, so each direction is a gradient of it.
        sizes = (plain.input, plain.weight, plain.output)
        x, w, y = (random_tensor(size, 0).requires_grad_() for size in sizes)
        x, w, y, wanted = dict(zip(DIRECTIONS, [(a, b, y, y), (x, b, a, x), (a, w, b, w)], strict=True))[
            plain_direction
        ]
        full = ConvCase(plain.input, plain.weight, plain.stride, plain.padding, plain.dilation, plain.groups)(
            x, w
        )
        form = (full[tuple(map(slice, plain.output))] * y).sum()
        assert_near(torch.autograd.grad(form, wanted), [expected], 1e-12)
