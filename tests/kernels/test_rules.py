"""Each rule picks its kernel, gives way just beyond its limits, and leads to a right result."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from maml import Policy
from maml.kernels import patches
from tests.support.conv_case import DIRECTIONS, PLAIN, ConvCase
from tests.support.conv_strategy import conv_cases, given, settings
from tests.support.derivatives import assert_near
from tests.support.dispatch import has_onednn

pytestmark = pytest.mark.skipif(not has_onednn(), reason="the rules are for oneDNN")

LAST = ("channels_last",) * 3
VENDOR = ("cudnn", "rule: vendor library first")
# Larger than the scratch memory that these tests allow.
LARGE = ConvCase((1, 2, 90, 90), (4, 2, 3, 3), (1, 1), (1, 1), (1, 1))
STEM = ConvCase((2, 3, 8, 8), (32, 3, 3, 3), (2, 2), (1, 1), (1, 1))
LAST_LAYER = ConvCase((2, 32, 4, 4), (32, 3, 4, 4), (2, 2), (1, 1), (1, 1), output_padding=(0, 0))
PIXEL = ConvCase((2, 8, 1, 1), (8, 8, 3, 3), (1, 1), (1, 1), (1, 1))
TASKS = ConvCase((2, 32, 4, 4), (8, 16, 3, 3), (1, 1), (1, 1), (1, 1), groups=2, layouts=LAST)

# A rule that picks the patches, a case, its dtype, and the directions that it holds for.
RULES = [
    ("no vendor kernel, and a large sample", LARGE, torch.float64, DIRECTIONS),
    ("few channels, and a large sample", LARGE, torch.float32, DIRECTIONS),
    ("strided, into few channels", STEM, torch.float32, ("input_gradient",)),
    ("strided, into few channels", LAST_LAYER, torch.float32, ("forward",)),
    ("most taps meet only padding", PIXEL, torch.float32, DIRECTIONS),
    ("most taps meet only padding", replace(PIXEL, output_padding=(0, 0)), torch.float32, DIRECTIONS),
]
LEFT_TO_THE_VENDOR = {
    "ordinary": (PLAIN, torch.float32),
    "small in float64": (PIXEL, torch.float64),
    "large, with more channels": (replace(LARGE, weight=(8, 2, 3, 3)), torch.float32),
    "stem without stride": (replace(STEM, stride=(1, 1)), torch.float32),
    "narrow stem": (replace(STEM, weight=(16, 3, 3, 3)), torch.float32),
    "every tap live": (replace(PIXEL, input=(2, 8, 2, 2)), torch.float32),
    "tasks": (TASKS, torch.float32),
}


@pytest.fixture(autouse=True, scope="module")
def _little_scratch_memory():
    with patch.object(patches, "SCRATCH_BYTES", 2**20):
        yield


def first_choices(case, dtype):
    """The rows of a first call, whose results are right."""
    with Policy() as policy:
        actual = case.results(dtype)
    # The values are the same in any layout, and stock PyTorch raises on some.
    expected = replace(case, layouts=("dense",) * 3).results()
    assert_near(actual, expected, 1e-5 if dtype == torch.float32 else 1e-12)
    return policy.report().rows


@pytest.mark.parametrize(("rule", "case", "dtype", "directions"), RULES, ids=[r[0] for r in RULES])
def test_a_rule_picks_its_kernel_and_is_reported(rule, case, dtype, directions):
    rows = first_choices(case, dtype)
    expected = [("native", f"rule: {rule}") if each in directions else VENDOR for each in DIRECTIONS]
    assert [(row.route, row.reason) for row in rows] == expected
    assert {row.kernel for row in rows if row.route == "native"} == {"patches times a matrix"}


@pytest.mark.parametrize("name", LEFT_TO_THE_VENDOR)
def test_other_shapes_go_to_the_vendor_library(name):
    assert [(row.route, row.reason) for row in first_choices(*LEFT_TO_THE_VENDOR[name])] == [VENDOR] * 3


@settings(max_examples=40)
@given(case=conv_cases(sugar=False))
def test_the_first_choice_always_follows_a_rule_and_is_right(case):
    assert [row.reason[:5] for row in first_choices(case, torch.float32)] == ["rule:"] * 3
