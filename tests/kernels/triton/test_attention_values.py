"""Triton's attention against its definition in float64. On a simulated device, set TRITON_INTERPRET=1."""

import math
from random import Random

import pytest
import torch

from maml.kernels.triton import launch
from tests.support.triton_attention import (
    assert_right,
    check,
    check_far_apart,
    on_device,
    poisoned,
    random_inputs,
    random_shape,
    shape_of,
    twin,
)

pytestmark = pytest.mark.cuda
# The interpreter gets bf16 products wrong.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
MASKS = ("none", "bool", "additive")


@pytest.fixture(autouse=True)
def _triton_without_tf32(monkeypatch):
    if reason := launch.obstacle(torch.zeros(1, device="cuda")):
        pytest.skip(reason)
    monkeypatch.setattr(launch, "float32_precisions", lambda device: ("ieee", "ieee"))


def masked(mask, queries=20, keys=20, **changes):
    size = () if mask == "none" else (1, 1, queries, keys)
    return shape_of(queries, keys, mask=mask, mask_size=size, **changes)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("seed", range(2))
def test_generated_attention(seed, mask, dtype):
    random = Random(f"{seed} {mask} {dtype}")
    check(random_shape(random, dtype, mask, "cuda"), random=random)


@pytest.mark.parametrize("shift", [-33, 0, 1, 31, 2**40])
def test_the_diagonal_crosses_tiles(shift):
    check(shape_of(40, 66, causal=shift))


def test_grouped_heads_with_a_padding_mask_for_each():
    check(shape_of(5, 9, batch=2, heads=4, key_heads=2, mask="bool", mask_size=(2, 4, 1, 9)))


@pytest.mark.parametrize(
    ("mask", "lse"), [("none", -math.inf), ("bool", 0.0), ("bool", math.inf), ("additive", -math.inf)]
)
def test_rows_that_see_no_key(mask, lse):
    shape = masked(mask, causal=-3 if mask == "none" else None)
    inputs = random_inputs(shape)
    if mask != "none":
        inputs["mask"][:, :, :3] = False if mask == "bool" else -math.inf
    for_q, _, _, for_g = check(shape, inputs, empty_lse=lse)
    assert not for_q[:, :, :3].any()
    assert not for_g[:, :, :3].any()


@pytest.mark.parametrize("hidden", [-math.inf, torch.finfo(torch.float32).min])
def test_padding_on_the_left_that_fills_a_tile_and_some_rows(hidden):
    """A row of the lowest float has the same score for every key, and a log-sum that equals it."""
    shape = masked("additive", 6, 40)
    inputs = random_inputs(shape)
    inputs["mask"][..., :35] = inputs["mask"][:, :, :2] = hidden
    check(shape, inputs)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("score", [-120, 120])
def test_scores_far_from_zero(score, mask):
    shape = masked(mask, scale=0.25)
    inputs = random_inputs(shape)
    inputs["q"][..., 0], inputs["k"][..., 0] = score / 5, 20
    check(shape, inputs, slack=30)  # A score of 120 is itself rounded by 4e-6.


@pytest.mark.parametrize("missing", ["q", "k", "v", "qk"])
def test_missing_cotangents(missing):
    shape = shape_of(5, 7, value_size=3)
    check(shape, random_inputs(shape) | {f"of_{name}": None for name in missing})


def test_expanded_operands_and_a_mask_in_another_dtype():
    shape = shape_of(5, 7, batch=2, dtype=torch.float16, mask="additive", mask_size=(2, 1, 5, 1))
    inputs = random_inputs(shape)
    inputs |= {"k": inputs["k"][[0, 0]], "g": torch.ones_like(inputs["g"]), "mask": inputs["mask"].float()}
    operands, expected = twin(shape, inputs)
    operands = on_device(shape, operands)
    operands |= {
        "k": operands["k"][:1].expand(2, -1, -1, -1),
        "g": operands["g"][0, 0, 0, 0].expand(2, 1, 5, 16),
    }
    assert_right(shape, poisoned(shape, operands), expected)


@pytest.mark.parametrize("mask", MASKS)
def test_a_nan_is_not_hidden(mask):
    shape = masked(mask, 4, 12)
    inputs = random_inputs(shape)
    inputs["q"][0, 0, 1, 0] = math.nan
    for_q, for_k, _, _ = poisoned(shape, on_device(shape, twin(shape, inputs)[0]))
    assert for_q[0, 0].isnan().any(1).tolist() == [False, True, False, False]
    assert for_k.isnan().any()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [64, 128])
def test_long_sequences_repeat_bit_for_bit(size, dtype):
    shape = shape_of(1024, size=size, heads=4, key_heads=2, causal=0, dtype=dtype)
    assert all(map(torch.equal, check(shape), check(shape)))


@pytest.mark.gpu
def test_more_heads_than_a_grids_second_axis_holds():
    check(shape_of(3, batch=2, heads=35_000, key_heads=35_000))


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    check_far_apart("cuda")
