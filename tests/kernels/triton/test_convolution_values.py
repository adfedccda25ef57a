"""Triton's convolutions against stock PyTorch in float64. On a simulated device, set TRITON_INTERPRET=1."""

from random import Random

import pytest
import torch

from maml.kernels.triton import convolution, launch
from tests.support.conv_case import ConvCase
from tests.support.derivatives import assert_near
from tests.support.kernel_calls import calls
from tests.support.triton_convolutions import (
    check_case,
    check_far_apart,
    check_pairs,
    poisoned,
    random_convolution,
)

pytestmark = pytest.mark.cuda
LAST = ("channels_last",) * 3
# The interpreter gets bf16 products wrong.
DTYPES = [torch.float32, torch.float64, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
SHARED_OUT = ConvCase((3, 4, 15, 13), (6, 2, 2, 2), (1, 1), (1, 1), (1, 1), 2, layouts=LAST)
CASES = {
    "per-task filters": ConvCase((2, 128, 4, 4), (128, 64, 3, 3), (2, 2), (1, 1), (1, 1), 2, layouts=LAST),
    "the largest tile": ConvCase((1, 128, 16, 17), (128, 128, 1, 1), (1, 1), (0, 0), (1, 1), layouts=LAST),
    "aligned rows": ConvCase((2, 4, 2, 16), (4, 2, 1, 3), (1, 1), (0, 1), (1, 1), 2),
    "depthwise": ConvCase((2, 3, 5, 5), (3, 1, 3, 3), (1, 1), (1, 1), (1, 1), 3, layouts=LAST),
    "phases that no tap reaches": ConvCase((1, 2, 7, 9), (2, 2, 1, 3), (3, 4), (0, 1), (1, 2)),
    "a stride beyond the image": ConvCase((2, 1, 3), (2, 1, 2), (7,), (1,), (1,)),
}


@pytest.fixture(autouse=True)
def _triton_without_tf32(monkeypatch):
    if reason := launch.obstacle(torch.zeros(1, device="cuda")):
        pytest.skip(reason)
    monkeypatch.setattr(launch, "float32_precisions", lambda device: ("ieee", "ieee"))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("seed", range(6))
def test_generated_convolutions(seed, dtype):
    check_case(random_convolution(Random(f"{seed} {dtype}")), dtype, "cuda")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_generated_pairs(seed, dtype):
    random = Random(f"pair {seed} {dtype}")
    check_pairs(random_convolution(random), dtype, "cuda", random)


@pytest.mark.parametrize("name", CASES)
def test_what_generated_cases_seldom_reach(name):
    check_case(CASES[name], torch.float32, "cuda")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_weight_gradient_whose_pixels_are_shared_out(dtype):
    shape = calls(SHARED_OUT, dtype)[0][0][0]
    assert convolution._divide(shape, "weight_gradient").shares == 2
    check_pairs(SHARED_OUT, dtype, "cuda", Random(0))


def test_expanded_operands():
    for (shape, direction, a, b, bias), _ in calls(CASES["aligned rows"], torch.float64, "cuda"):
        expanded = [
            a[:1, :1].expand_as(a),
            b[..., :1].expand_as(b),
            bias if bias is None else bias[:1].expand(4),
        ]
        copies = [t if t is None else t.contiguous() for t in expanded]
        assert_near([poisoned(shape, direction, *expanded)], [poisoned(shape, direction, *copies)], 1e-12)


@pytest.mark.gpu
def test_results_repeat_bit_for_bit():
    for arguments, _ in calls(SHARED_OUT, torch.float32, "cuda"):
        assert torch.equal(poisoned(*arguments), poisoned(*arguments))


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    check_far_apart("cuda")
