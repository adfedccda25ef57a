import warnings
from dataclasses import replace

import pytest
import torch

from maml import Policy, PolicyWarning, meta_evaluate
from tests.support.conv_case import DIRECTIONS, EXAMPLES, PLAIN
from tests.support.dispatch import has_onednn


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
    assert [row.direction for row in rows] == list(DIRECTIONS)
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


def test_a_shape_names_only_the_settings_that_are_not_the_default():
    with Policy() as policy:
        EXAMPLES["transposed"].results(torch.float32)
        PLAIN.results()
    assert [row.shape for row in policy.report().rows[::3]] == [
        "conv_transpose2d 2x4x5x4 * 4x3x3x2 stride=2x3 padding=1x0 output_padding=1x2 dilation=1x2 "
        "groups=2 float32 cpu",
        "conv2d 2x4x9x8 * 6x4x3x3 padding=1 float64 cpu",
    ]


def test_long_figures_have_their_thousands_marked():
    with Policy() as policy:
        PLAIN.results()
    report = policy.report()
    row = replace(report.rows[0], calls=11988, seconds=107.47)
    assert "11,988  107,470.0" in str(replace(report, rows=(row,)))


def test_a_report_is_a_snapshot():
    with Policy() as policy:
        empty = policy.report()
        PLAIN.results()
    assert str(empty) == "Policy auto: 0 convolution calls, 0 shapes"
    assert len(policy.report().rows) == 3


def test_a_note_warns_once_and_counts_every_time():
    def unbatchable(outputs, targets):
        return outputs.sum() * targets.sum().item()

    model, tasks = torch.nn.Linear(1, 1), (torch.ones(2, 1, 1), torch.ones(2, 1, 1))
    with Policy() as policy, warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            meta_evaluate(model, unbatchable, tasks, tasks)
    assert [warning.category for warning in caught] == [PolicyWarning]
    assert f"{caught[0].message} (6x)" in str(policy.report())  # Once for each task.
