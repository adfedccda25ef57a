"""The loops' numbers."""

import os
import random
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from maml import Policy
from maml.kernels.vectorised import convolution, launch, norm
from tests.support.conv_case import PLAIN, ConvCase
from tests.support.derivatives import assert_matches_finite_differences
from tests.support.kernel_calls import calls, check
from tests.support.vectorised_cases import CONVOLUTIONS, LAST, check_convolution, check_norm

pytest.importorskip("numba")
DTYPES = pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
# Optimising a loop whose every access is checked takes longer than running it as it is.
CHECKED = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_OPT": "0"}
EDGES = {
    "all in the padding": ConvCase((1, 16, 1, 1), (2, 16, 1, 1), (3, 3), (1, 1), (1, 1), layouts=LAST),
    "one pixel": ConvCase((1, 32, 1, 1), (2, 16, 3, 3), (1, 1), (1, 1), (1, 1), 2, layouts=LAST),
    "output padding beyond the stride": ConvCase(
        (2, 2, 2, 3), (2, 16, 2, 2), (1, 1), (0, 1), (3, 2), output_padding=(2, 1), layouts=LAST
    ),
}


@pytest.fixture
def threads(monkeypatch):
    """Sets their number, and lets even the smallest work be shared."""
    before = torch.get_num_threads()
    monkeypatch.setattr(launch, "_WORK_PER_THREAD", 1)
    yield torch.set_num_threads
    torch.set_num_threads(before)
    convolution._job.cache_clear()
    norm._prepared.cache_clear()


@DTYPES
@pytest.mark.parametrize("kind", CONVOLUTIONS)
def test_every_direction_on_any_number_of_threads(kind, dtype, threads):
    for seed in range(36 if kind in ("dense", "depthwise", "planes") else 9):
        threads(1 + seed % 3)
        check_convolution(kind, seed, dtype)


@pytest.mark.parametrize("name", EDGES)
def test_at_the_edges(name):
    for arguments, expected in calls(EDGES[name], torch.float64):
        check(convolution.convolve, arguments, expected)


@pytest.mark.parametrize(
    ("kind", "module"), [("banded", "direct"), ("planes", "planes"), ("winograd", "winograd")]
)
def test_each_kind_of_case_reaches_its_own_loops(kind, module, monkeypatch):
    asked, compiled = [], launch.compiled
    monkeypatch.setattr(launch, "compiled", lambda *key: asked.append(key[:2]) or compiled(*key))
    for seed in range(6):
        convolution._job.cache_clear()
        with Policy("native") as policy:
            CONVOLUTIONS[kind](random.Random(seed)).results()
        assert {"Winograd" in row.kernel for row in policy.report().rows} == {kind == "winograd"}
    assert sorted(asked) == [(module, "spreading")] * 12 + [(module, "summing")] * 6


@pytest.mark.parametrize(
    ("processor", "lanes"),
    [((64, 32), [32, 48, 64, 48, 64]), ((32, 16), [16] * 5)],
    ids=["AVX-512", "AVX2"],
)
def test_a_tile_fits_the_channels_and_the_registers(processor, lanes, monkeypatch):
    monkeypatch.setattr(launch, "processor", lambda: launch.Processor("pretended", *processor))
    assert [convolution._lanes(width, torch.float32) for width in (32, 48, 64, 96, 128)] == lanes


def test_the_native_route_has_three_derivatives():
    case = replace(PLAIN, input=(2, 4, 3, 4), layouts=LAST)
    with Policy("native") as policy:
        assert_matches_finite_differences(lambda *t: (case(*t) / 9).sin().sum(), case.operands(), 3)
    assert {row.kernel for row in policy.report().rows} == {launch.description()}


@pytest.mark.parametrize("kind", ["banded", "planes", "winograd"])
def test_a_result_repeats_bit_for_bit_whatever_the_scratch_memory_held(kind, threads):
    threads(2)
    for arguments, _ in calls(CONVOLUTIONS[kind](random.Random(1)), torch.float32):
        first = convolution.convolve(*arguments)
        convolution.buffers.scratch(1, torch.float32).fill_(float("nan"))
        assert torch.equal(convolution.convolve(*arguments), first)


def test_a_long_sum_of_equal_terms_keeps_its_digits():
    x, y = (torch.full((64, channels, 64, 64), 0.1) for channels in (2, 8))
    shape = ConvCase(tuple(x.shape), (8, 2, 1, 1), (1, 1), (0, 0), (1, 1)).shape(y.shape, torch.float32)
    total = convolution.convolve(shape, "weight_gradient", x, y, None)
    torch.testing.assert_close(total, torch.full_like(total, 64**3 * 0.01), rtol=1e-4, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "window"),
    [(torch.float64, None), (torch.float64, (2, 2)), (torch.float64, (3, 2)), (torch.float32, (2, 2))],
    ids=str,
)
def test_a_norm_and_two_derivatives(dtype, window, threads):
    for seed in range(30):
        threads(1 + seed % 3)
        check_norm(seed, dtype, window)


@pytest.mark.parametrize("window", [None, (2, 2)], ids=str)
def test_a_norms_third_derivative(window):
    for seed in range(6):
        check_norm(seed, torch.float64, window, order=3)


def test_a_large_mean_does_not_swamp_the_variance():
    noise = torch.randn(8, 40, 40, 16, generator=torch.Generator().manual_seed(0))
    x = (noise + 1000).movedim(-1, 1)
    with Policy("native"):
        y = F.batch_norm(x, None, None, training=True)
    torch.testing.assert_close(
        y, F.batch_norm(x.double(), None, None, training=True).float(), rtol=0, atol=5e-4
    )


def test_an_outlier_in_a_corner_costs_no_digits():
    x = torch.randn(8, 32, 32, 16, generator=torch.Generator().manual_seed(0)).movedim(-1, 1)
    x[0, :, 0, 0] = 300
    with Policy("native"):
        y = F.batch_norm(x, None, None, training=True)
    torch.testing.assert_close(
        y, F.batch_norm(x.double(), None, None, training=True).float(), rtol=2e-5, atol=1e-5
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: setattr(x, "data", x.data.bfloat16()), "changed between"),
        (lambda x: setattr(x, "data", x.data[:1]), "changed between"),
        (lambda x: x.untyped_storage().resize_(0), "freed"),
        (lambda x: x.untyped_storage().resize_(64), "cut short"),
    ],
)
@pytest.mark.parametrize(
    "layer", [torch.nn.Conv2d(16, 16, 1), torch.nn.BatchNorm2d(16)], ids=["conv", "norm"]
)
def test_a_saved_tensor_that_has_changed_is_refused(layer, change, message):
    x = torch.randn(2, 16, 4, 4).contiguous(memory_format=torch.channels_last)
    with Policy("native"):
        total = layer(x).square().sum()
    change(x)
    with pytest.raises(RuntimeError, match=message):
        torch.autograd.grad(total, layer.weight)


@pytest.mark.slow
@pytest.mark.parametrize("processor", ["64 32", "32 16", "16 32"], ids=["AVX-512", "AVX2", "NEON"])
def test_every_processors_tiles_with_every_access_checked(processor):
    command = [sys.executable, "-m", "tests.support.vectorised_cases", *processor.split()]
    subprocess.run(command, env=os.environ | CHECKED, check=True)


@pytest.mark.slow
def test_a_checked_loop_does_notice_an_access_out_of_bounds():
    code = """
import torch
from maml.kernels import buffers
import maml
buffers.scratch = lambda elements, dtype: torch.zeros(elements // 2)
with maml.Policy("native"):
    torch.conv1d(torch.ones(1, 1, 40), torch.ones(1, 1, 3))
"""
    run = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | CHECKED, capture_output=True, text=True
    )
    assert "IndexError" in run.stderr
