"""Each route and direction against float64, with proof of what ran that does not rest on our own report.

The CPU cases keep the proof itself tested where there is no GPU.
"""

from functools import partial

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from maml import Policy, torch_private
from tests.support.conv_case import DIRECTIONS, KERNEL_ROUTES, ConvCase
from tests.support.derivatives import assert_near
from tests.support.dispatch import Recorder, has_onednn

# Shapes for which ATen takes the vendor library on either device.
CASES = {
    "1d": ConvCase((2, 8, 33), (16, 8, 3), (2,), (1,), (1,)),
    "2d": ConvCase((2, 8, 12, 11), (16, 8, 3, 3), (1, 1), (1, 1), (1, 1)),
    "grouped": ConvCase((2, 8, 12, 11), (16, 4, 3, 3), (2, 1), (2, 0), (1, 2), groups=2),
    "3d": ConvCase((2, 8, 5, 6, 7), (8, 8, 3, 3, 3), (1, 1, 1), (1, 1, 1), (1, 1, 1)),
    "transposed": ConvCase((2, 8, 6, 5), (8, 16, 3, 3), (2, 2), (1, 1), (1, 1), output_padding=(1, 1)),
}
# Float32 on CUDA may round to TF32.
SETTINGS = [
    pytest.param(
        "cpu", torch.float32, 1e-5, marks=pytest.mark.skipif(not has_onednn(), reason="needs oneDNN")
    ),
    pytest.param("cuda", torch.float64, 1e-11, marks=pytest.mark.cuda),
    pytest.param("cuda", torch.float32, 5e-3, marks=pytest.mark.cuda),
    pytest.param("cuda", torch.float16, 2e-2, marks=pytest.mark.cuda),
]
VENDORS = {"cpu": ("Mkldnn", "oneDNN"), "cuda": ("Cudnn", "cuDNN")}

each_route = pytest.mark.parametrize("route", KERNEL_ROUTES)
each_direction = pytest.mark.parametrize("direction", DIRECTIONS)


def prepare(case, policy, direction, dtype, device):
    """A call that computes this direction alone, and the operands of the layer."""
    operands = case.operands(dtype, device)
    forward = partial(_under, policy, case, operands)
    if direction == "forward":
        return forward, operands
    y, wanted = forward(), operands[DIRECTIONS.index(direction) - 1]
    gradient = case.output_gradient(y)
    return lambda: torch.autograd.grad(y, wanted, gradient, retain_graph=True)[0], operands


def _under(policy, case, operands):
    with policy:
        return case(*operands)


@pytest.mark.parametrize(("device", "dtype", "tolerance"), SETTINGS, ids=str)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@each_route
@each_direction
def test_the_named_kernel_runs_and_is_right(direction, route, case, device, dtype, tolerance):
    policy = Policy(route)
    compute, operands = prepare(case, policy, direction, dtype, device)
    with Recorder() as recorder:
        result = compute()
    assert_near([result], [case.results()[DIRECTIONS.index(direction)]], tolerance)
    (row,) = (row for row in policy.report().rows if row.direction == direction)
    assert row.route == route
    if route == "native":
        assert not recorder.convolutions()
        assert "bmm" in recorder.names()
        return

    ((name, args),) = recorder.convolutions()
    if direction == "forward":
        assert name == "convolution"
        x, weight, _, *geometry = args
    else:
        _, x, weight, _, *geometry, mask = args
        assert list(mask) == [direction == "input_gradient", direction == "weight_gradient", False]
    backend, library = VENDORS[device]
    # ATen dispatches by this function, here asked about the very tensors that it was given.
    assert torch_private.conv_backend(x, weight, *geometry).startswith(backend)
    assert row.kernel.startswith(library)
    given, own = (weight, operands[1]) if direction == "input_gradient" else (x, operands[0])
    assert (given.data_ptr() == own.data_ptr()) == (route == "cudnn")


def gpu_kernels(route, direction):
    compute, _ = prepare(CASES["2d"], Policy(route), direction, torch.float32, "cuda")
    compute()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        compute()
        torch.cuda.synchronize()
    names = {event.name for event in profiler.events() if event.device_type.name == "CUDA"}
    if not names:
        pytest.skip("the profiler sees no GPU kernel here")
    return names


@pytest.mark.cuda
@pytest.mark.gpu
@each_route
@each_direction
def test_turning_cudnn_off_changes_the_gpus_kernels_on_its_routes_only(direction, route, monkeypatch):
    # cuDNN's kernel names vary with the version and the card, so the proof is a difference.
    with_cudnn = gpu_kernels(route, direction)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    assert bool(with_cudnn - gpu_kernels(route, direction)) == (route != "native"), with_cudnn
