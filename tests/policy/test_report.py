import warnings
from dataclasses import replace

import pytest
import torch

from maml import Policy, PolicyWarning, compile, meta_evaluate
from tests.support.conv_case import DIRECTIONS, EXAMPLES, PLAIN
from tests.support.dispatch import has_onednn
from tests.support.refusing import refusing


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
    headline, *_, table = report.table().split("\n\n")
    header, *lines = table.splitlines()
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
    assert "11,988  107,470.0" in replace(report, rows=(row,)).table()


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


def sections(report):
    parts = [part.splitlines() for part in str(report).split("\n\n")]
    return {heading: [line.strip() for line in lines] for heading, *lines in parts}


def test_the_summary_stays_short_however_many_shapes_there_are():
    layer = torch.nn.Conv1d(1, 1, 1)
    with Policy() as policy:
        for length in range(1, 121):
            layer(torch.ones(1, 1, length)).sum().backward()
    report = policy.report()
    assert len(str(report).splitlines()) < 20 < 360 < len(report.table().splitlines())
    assert sections(report)["What to try"] == [
        "Many shapes came too seldom to be measured. Pad the inputs to a few sizes."
    ]


def test_the_summary_adds_up_the_time_of_each_route_and_shape():
    with Policy() as policy:
        PLAIN.results()
    row = policy.report().rows[0]
    given = [
        ("a", "cudnn", "one", 1, 0.001),
        ("b", "native", "two", 20, 0.002),
        ("a", "native", "three", 300, 0.007),
    ]
    rows = tuple(replace(row, shape=s, route=r, kernel=k, calls=c, seconds=t) for s, r, k, c, t in given)
    found = sections(replace(policy.report(), rows=rows))
    assert [line.split() for line in found["Time by route"][1:]] == [
        ["native", "320", "9.0", "90%", "three;", "two"],
        ["cudnn", "1", "1.0", "10%", "one"],
    ]
    assert found["Slowest shapes"] == ["8.0 ms  a", "2.0 ms  b"]
    on_cuda = replace(policy.report(), rows=(replace(row, shape=row.shape.replace("cpu", "cuda:0")),))
    assert "Time by route (on CUDA, only the time to launch)" in sections(on_cuda)


@pytest.mark.filterwarnings("ignore::maml.PolicyWarning")
def test_the_summary_says_what_fell_back_and_what_was_not_batched_or_compiled():
    model, tasks = torch.nn.Conv1d(1, 1, 1), (torch.ones(2, 1, 1, 3), torch.ones(2, 1, 1, 3))
    step = compile(lambda: tasks[0].sum().item() * tasks[1])
    with Policy() as policy, refusing("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED"):
        meta_evaluate(model, lambda y, t: y.sum() * t.sum().item(), tasks, tasks)
        for _ in range(3):
            step()
    found = sections(policy.report())
    assert all("cudnn refused" in line and "ran on native" in line for line in found["Fallbacks"])
    not_batched, not_compiled = found["Slow paths and warnings"]
    assert "not batched" in not_batched
    assert "ran eagerly, as it" in not_compiled
    assert [line.split()[:3] for line in found["What to try"]] == [
        ["To", "batch", "the"],
        ["To", "have", "it"],
        ["Keep", "the", "policy,"],
    ]
