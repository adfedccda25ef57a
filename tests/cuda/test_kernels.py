import json
import random
from unittest.mock import patch

import pytest
import torch
from torch import nn

import maml
from maml.kernels import patches, routes
from maml.kernels.pieces import count_positions
from tests.support.conv_case import PLAIN, ConvCase, random_case
from tests.support.derivatives import assert_near
from tests.support.dispatch import Recorder
from tests.support.kernel_calls import calls, check
from tests.support.refusing import refusing
from tests.support.tuner import RECURS

pytestmark = pytest.mark.cuda


def outer_products(recorder):
    return [args for name, args in recorder.calls if name == "bmm" and args[0].shape[2] == 1]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_every_kernel_in_every_direction(dtype):
    tried = set()
    for seed in range(40):
        case = random_case(random.Random(seed), sugar=False)
        print(case)
        for arguments, expected in calls(case, dtype, "cuda"):
            # The Triton kernels have tests of their own.
            for kernel in (kernel for kernel in routes.kernels_for(arguments[0]) if not kernel.compiled):
                with Recorder() as recorder:
                    check(kernel.run, arguments, expected)
                assert not outer_products(recorder)  # They would need Triton, and so a C compiler.
                tried.add(kernel.name)
    assert tried == {"vendor", "channels-first", "channels-last", "patches"}


def test_every_last_resort():
    for arguments, expected in calls(PLAIN, torch.float64, "cuda"):
        kernels = list(routes.kernels_in_pieces(arguments[0]))[:6]
        assert {kernel.route for kernel in kernels} == {"cudnn", "native"}
        for kernel in kernels:
            check(kernel.run, arguments, expected)


def test_the_native_kernels_tiles_follow_the_devices_memory():
    case = ConvCase((5, 128, 42, 42), (128, 32, 3, 3), (1, 1), (1, 1), (1, 1), groups=4)
    on_cpu, on_cuda = (case.shape(case.input, torch.float32, device) for device in ("cpu", "cuda"))
    assert (
        patches.positions_that_fit(on_cpu) < count_positions(on_cuda) <= patches.positions_that_fit(on_cuda)
    )


def test_patches_are_timed_against_cudnn_for_per_task_filters(tmp_path):
    layer = nn.Conv2d(32, 32, 3, groups=4).cuda()
    with maml.Policy() as policy, torch.no_grad():
        for _ in range(RECURS):
            layer(torch.randn(2, 32, 6, 6, device="cuda"))
    policy.save(tmp_path / "plan.json")
    (choice,) = json.loads((tmp_path / "plan.json").read_text())["choices"]
    assert {"vendor", "patches"} <= set(choice["milliseconds"])


def test_tuning_with_little_memory_to_spare_keeps_the_result():
    layer, x = nn.Conv2d(2, 16, 1).cuda(), torch.randn(8, 2, 256, 256, device="cuda")
    with torch.no_grad():
        expected = layer(x)[:, :, ::16].cpu()
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 80 * 2**20) / total)
        try:
            with maml.Policy() as policy:
                for _ in range(RECURS):
                    assert_near([layer(x)[:, :, ::16].cpu()], [expected], 1e-5)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
    assert any("not fully measured" in note.remark for note in policy.report().notes)


def test_both_gradients_come_from_one_call_and_fall_back_one_by_one():
    expected = PLAIN.results()
    with maml.Policy(), Recorder() as recorder:
        assert_near(PLAIN.results(device="cuda"), expected, 1e-12)
    assert [call.name for call in recorder.convolutions()] == ["convolution", "convolution_backward"]
    text = "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED"
    with (
        patch("maml.kernels.vendor.all_gradients", side_effect=RuntimeError(text)),
        refusing(text, lambda shape, direction: direction == "weight_gradient"),
        maml.Policy(),
        pytest.warns(maml.PolicyWarning, match="refused the weight_gradient"),
    ):
        assert_near(PLAIN.results(device="cuda"), expected, 1e-12)


@pytest.mark.parametrize("flag", ["ieee", "tf32"])
def test_the_report_says_when_tf32_was_on(flag):
    torch.backends.cudnn.conv.fp32_precision = flag
    with maml.Policy() as policy:
        PLAIN.results(torch.float32, "cuda")
    assert policy.report().tf32 == ("TF32 was on" in str(policy.report())) == (flag == "tf32")
    assert torch.backends.cudnn.conv.fp32_precision == flag
