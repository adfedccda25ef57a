"""Every kernel in every direction, against stock PyTorch in float64."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch

from maml import Policy
from maml.kernels import patches, routes, vendor
from maml.kernels.pieces import count_positions, in_pieces
from tests.support.conv_case import EXAMPLES, PLAIN, ROUTES, ConvCase
from tests.support.conv_strategy import conv_cases, given, settings, st
from tests.support.derivatives import assert_near
from tests.support.dispatch import Recorder, has_onednn, onednn_convolutions
from tests.support.kernel_calls import calls, check

needs_onednn = pytest.mark.skipif(not has_onednn(), reason="needs oneDNN")


def check_every_kernel(case, dtype, device="cpu"):
    for arguments, expected in calls(case, dtype, device):
        kernels = routes.kernels_for(arguments[0])
        assert {kernel.route for kernel in kernels} == {"cudnn", "contiguous", "native"}
        for kernel in kernels:
            check(kernel.run, arguments, expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@settings(max_examples=80)
@given(case=conv_cases(sugar=False))
def test_every_kernel_in_every_direction(dtype, case):
    check_every_kernel(case, dtype)


@pytest.mark.parametrize("name", EXAMPLES)
def test_every_kernel_in_bfloat16(name):
    check_every_kernel(EXAMPLES[name], torch.bfloat16)


@settings(max_examples=60)
@given(case=conv_cases(sugar=False), cuts=st.integers(2, 12))
def test_the_native_kernel_in_pieces(case, cuts):
    for arguments, expected in calls(case, torch.float64):
        total = count_positions(arguments[0])
        limit, sizes = max(1, total // cuts), []

        def piece(shape, *rest, sizes=sizes):
            sizes.append(count_positions(shape))
            return patches.convolve_piece(shape, *rest)

        check(lambda *rest, limit=limit: in_pieces(piece, limit, *rest), arguments, expected)
        assert max(sizes) <= limit
        assert sum(sizes) >= total


def test_native_scratch_memory_is_bounded():
    limit = 8 * 2**10
    for arguments, expected in calls(PLAIN, torch.float64):
        with patch.object(patches, "SCRATCH_BYTES", limit), Recorder() as recorder:
            check(patches.convolve, arguments, expected)
        products = [call.args for call in recorder.calls if call.name == "bmm"]
        assert len(products) > 4
        assert max(matrix.nbytes for pair in products for matrix in pair) <= limit


def test_many_half_precision_pieces_add_up():
    shape = ConvCase((600, 1, 1), (1, 1, 1), (1,), (0,), (1,)).shape((600, 1, 1), torch.bfloat16)
    ones = torch.ones(shape.input, dtype=torch.bfloat16)
    # In bfloat16, 256 + 1 is 256.
    assert in_pieces(patches.convolve_piece, 1, shape, "weight_gradient", ones, ones, None).item() == 600


SMALL = {
    "1d": ConvCase((1, 2, 5), (3, 2, 2), (1,), (0,), (1,)),
    "2d": ConvCase((1, 2, 5, 5), (3, 2, 3, 3), (1, 1), (1, 1), (1, 1)),
    "3d": ConvCase((1, 2, 3, 3, 3), (3, 2, 2, 2, 2), (1, 1, 1), (0, 0, 0), (1, 1, 1)),
    "transposed": ConvCase((1, 2, 4, 4), (2, 3, 3, 3), (2, 2), (1, 1), (1, 1), output_padding=(1, 1)),
}


@needs_onednn
@pytest.mark.parametrize("case", [PLAIN, *SMALL.values()], ids=["unforced", *SMALL])
def test_onednn_runs_even_on_shapes_that_aten_keeps_from_it(case, capfd):
    kinds = ("forward", "backward_data", "backward_weights")
    for (arguments, expected), kind in zip(calls(case, torch.float32), kinds, strict=True):
        with Recorder() as recorder:
            ran = onednn_convolutions(partial(check, vendor.as_given, arguments, expected), capfd)
        assert ran == [kind]
        assert ("to_mkldnn" in recorder.names()) == (case is not PLAIN)
        assert vendor.library(arguments[0]) == "oneDNN"


@needs_onednn
def test_float64_is_said_to_run_on_aten(capfd):
    arguments, _ = calls(PLAIN, torch.float64)[0]
    assert not onednn_convolutions(partial(vendor.as_given, *arguments), capfd)
    assert vendor.library(arguments[0]) == "ATen Slow2d"


@needs_onednn
def test_onednn_is_not_forced_on_a_user_who_disabled_it(capfd):
    arguments, _ = calls(SMALL["2d"], torch.float32)[0]
    torch.backends.mkldnn.enabled = False
    try:
        assert not onednn_convolutions(partial(vendor.as_given, *arguments), capfd)
        assert vendor.library(arguments[0]).startswith("ATen")
    finally:
        torch.backends.mkldnn.enabled = True


@pytest.mark.parametrize(
    ("kernel", "layout"),
    [
        (routes.VENDOR, None),
        (routes.CHANNELS_FIRST, torch.contiguous_format),
        (routes.CHANNELS_LAST, torch.channels_last),
    ],
    ids=["as given", "channels first", "channels last"],
)
def test_only_the_contiguous_route_copies(kernel, layout):
    for arguments, _ in calls(PLAIN, torch.float64):
        with Recorder() as recorder:
            kernel.run(*arguments)
        (call,) = recorder.convolutions()
        seen = [t for t in call.args if isinstance(t, torch.Tensor) and t.ndim == 4]
        shared = {t.data_ptr() for t in seen} & {t.data_ptr() for t in arguments[2:4]}
        assert len(shared) == (2 if layout is None else 0)
        assert layout is None or all(t.is_contiguous(memory_format=layout) for t in seen)


@settings(max_examples=15)
@given(case=conv_cases(sugar=False))
def test_every_last_resort_is_right(case):
    for arguments, expected in calls(case, torch.float32):
        for kernel in routes.kernels_in_pieces(arguments[0]):
            check(kernel.run, arguments, expected)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_a_layout_whose_weight_gradient_raises_in_stock_pytorch(route, dtype):
    dense = ConvCase((2, 16, 5, 5), (1, 16, 3, 1), (3, 3), (2, 0), (1, 1))
    with Policy(route):
        actual = replace(dense, layouts=("channels_last", "reversed", "dense")).results(dtype)
    assert_near(actual, dense.results(), 1e-5)


@pytest.mark.parametrize(("channels", "copied"), [(4, True), (16, False)])
def test_onednn_never_gets_the_strided_1x1_shapes_on_which_it_overruns_its_buffer(channels, copied):
    case = ConvCase(
        (2, channels, 12, 4), (3, channels, 1, 1), (2, 2), (0, 0), (1, 1), layouts=("channels_last",) * 3
    )
    for arguments, expected in calls(case, torch.float32):
        with Recorder() as recorder:
            check(vendor.as_given, arguments, expected)
        (call,) = recorder.convolutions()
        assert (call.args[0].is_mkldnn or call.args[0].is_contiguous()) == copied
