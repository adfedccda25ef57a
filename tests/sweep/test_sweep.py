"""On PyTorch's own samples, every derivative is right, raises, or comes with a warning."""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from maml.batching import folding
from tests.sweep.judging import Sample, judge

pytest.importorskip("expecttest")  # PyTorch's samples import it.
PARTS = 4
SAMPLES_EACH = 12

# Operators whose verdicts do not count.
EXCLUDED = {
    **dict.fromkeys(
        ("empty_like", "new_empty", "new_empty_strided"), "its result is whatever the memory held"
    ),
    **dict.fromkeys(
        ("normal", "normal.number_mean"), "PyTorch defines this sample as a constant, unlike rsample"
    ),
}

# A line for each operator that raises or warns in some mode, with those modes. Each PyTorch has its own gaps.
GAPS, GAPS_OF = Path(__file__).with_name("gaps.txt"), "2.14."


class Check(NamedTuple):
    name: str
    sample: int
    mode: str
    verdict: str
    detail: str


def sweep(*arguments):
    command = [sys.executable, "-m", "tests.sweep.samples", *map(str, arguments)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-500:] + done.stderr[-3000:]
    return [Check(*json.loads(line)) for line in done.stdout.splitlines() if line.startswith('["')]


def faults(checks):
    return [check for check in checks if check.verdict in ("wrong", "broken") and check.name not in EXCLUDED]


def new_gaps(checks):
    lines = map(str.split, GAPS.read_text(encoding="utf-8").splitlines())
    known = {(name, mode) for name, *modes in lines for mode in modes}
    gaps = [check for check in checks if check.verdict in ("raised", "refused", "warned")]
    return [check for check in gaps if (check.name, check.mode) not in known and check.name not in EXCLUDED]


def share_right(checks):
    return sum(check.verdict.startswith("right") for check in checks) / len(checks)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_every_operator_and_module(part):
    checks = sweep("--most", SAMPLES_EACH, "--part", part, PARTS)
    assert not faults(checks)
    if torch.__version__.startswith(GAPS_OF):
        assert not new_gaps(checks)
    by_mode = defaultdict(list)
    for check in checks:
        by_mode[check.mode].append(check)
    assert len(by_mode) == 5
    for mode, some in by_mode.items():
        assert len({check.name for check in some}) > 100, mode
        assert share_right(some) > 0.8, mode


@pytest.mark.slow
def test_the_sweep_finds_the_faults_of_stock_pytorch():
    known = {
        ("as_strided_scatter", "grad(grad)"),
        ("nn.functional.layer_norm", "grad(jvp)"),
        ("nn.LayerNorm", "jvp(jvp)"),
    }
    if torch.__version__ < "2.15":
        known |= {("linalg.solve", "jvp(jvp)"), ("triangular_solve", "jvp(grad)")}
    checks = sweep("--most", SAMPLES_EACH, "--route", "stock", *(name for name, _ in known))
    assert known <= {(check.name, check.mode) for check in faults(checks)}


def test_an_operator_that_starts_to_raise_is_noticed():
    name, mode, *_ = GAPS.read_text(encoding="utf-8").split()
    known, new = Check(name, 0, mode, "raised", ""), Check("sin", 0, mode, "raised", "")
    assert new_gaps([known, new, new._replace(verdict="right")]) == [new]


def verdicts(name, function, route="auto"):
    x = torch.linspace(0.1, 1.3, 6, dtype=torch.float64).view(2, 3).requires_grad_()
    return {mode: verdict for mode, verdict, _ in judge(Sample(name, function, [x]), route)}


def test_the_judge_tells_right_from_wrong_and_from_unfit():
    assert set(verdicts("sin", torch.sin).values()) == {"right"}
    assert verdicts("cut", lambda x: x * x.detach())["grad(grad)"] == "wrong"
    assert verdicts("kink", lambda x: (x - 0.1).abs())["jvp(jvp)"] == "unfit"
    assert verdicts("cut", lambda x: x * x.detach(), "stock")["jvp(jvp)"] == "wrong"


def test_the_judge_leaves_constants_out_even_beside_an_empty_result():
    assert verdicts("constant", lambda x: (x.sin(), x.detach()))["grad(grad)"] == "right"
    assert verdicts("constant", lambda x: (x[:0], x.detach()))["grad(grad)"] == "unfit"
    assert verdicts("constant", lambda x: x.detach())["grad(grad)"] == "wrong"


def test_the_judge_finds_a_wrong_rule_of_vmap(monkeypatch):
    def function(x):
        return torch.select_scatter(x, x[:, 0].tanh(), 1, 2)

    assert verdicts("select_scatter", function)["tasks"] == "right"
    monkeypatch.delitem(folding._RULES, torch.select_scatter)
    assert verdicts("select_scatter", function)["tasks"] == "wrong"
