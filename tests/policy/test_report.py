import warnings

import pytest
import torch

from maml import Policy, PolicyWarning
from maml.policy.policy import chooser_of
from maml.policy.report import Report, Row
from tests.support.conv_case import EXAMPLES, PLAIN
from tests.support.dispatch import has_onednn

DIRECTIONS = ["forward", "input_gradient", "weight_gradient"]


@pytest.mark.skipif(not has_onednn(), reason="needs oneDNN")
@pytest.mark.parametrize(
    ("route", "dtype", "kernel"),
    [
        ("cudnn", torch.float32, "oneDNN"),
        ("cudnn", torch.float64, "ATen Slow2d"),
        ("contiguous", torch.float32, "oneDNN on a channels-first copy"),
        ("native", torch.bfloat16, "patches times a matrix"),
    ],
)
def test_rows_name_what_really_ran(route, dtype, kernel):
    with Policy(route) as policy:
        PLAIN.results(dtype)
    rows = policy.report().rows
    assert [row.direction for row in rows] == DIRECTIONS
    assert {(row.route, row.kernel, row.reason, row.calls) for row in rows} == {(route, kernel, "forced", 1)}


def test_the_text_has_each_shape_once_above_its_rows():
    with Policy("native") as policy:
        for case in (PLAIN, EXAMPLES["remainder"], PLAIN):
            case.results()
    report = policy.report()
    headline, _, header, *lines = str(report).splitlines()
    assert headline == "Policy native: 9 convolution calls, 2 shapes"
    assert header.split() == ["direction", "route", "kernel", "calls", "ms", "reason"]
    assert [line.split()[0] for line in lines] == ["conv2d", *DIRECTIONS, "conv1d", *DIRECTIONS]


def test_long_figures_have_their_thousands_marked():
    row = Row("conv2d", "forward", "native", "patches", "forced", 11988, 107.47)
    assert "11,988  107,470.0" in str(Report("native", (row,), (), {"native": 11988}, 0))


def test_a_report_is_a_snapshot():
    with Policy() as policy:
        empty = policy.report()
        PLAIN.results()
    assert str(empty) == "Policy auto: 0 convolution calls, 0 shapes"
    assert len(policy.report().rows) == 3


def test_a_note_warns_once_and_counts_every_time():
    policy = Policy()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            chooser_of(policy).note("tasks", "one at a time", warn=True)
    assert [warning.category for warning in caught] == [PolicyWarning]
    assert "tasks: one at a time (3x)" in str(policy.report())
