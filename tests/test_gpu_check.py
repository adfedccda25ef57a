"""The logic of scripts/gpu_check.py, which needs no GPU."""

import subprocess
import sys

import pytest
import torch

from benchmarks.catalogue import WORKLOADS
from scripts import gpu_check
from scripts.gpu_check import Step

pytestmark = pytest.mark.slow


def step(name, code, deadline=60):
    return Step(name, ["-c", code], deadline)


@pytest.fixture
def _a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)


def test_every_step_runs_whatever_became_of_the_one_before(tmp_path):
    steps = [
        step("slow", "import time; time.sleep(60)", 0.2),
        step("broken", "raise SystemExit('no kernel')"),
        step("sound", "print('first'); print('last')"),
    ]
    assert not gpu_check.run_steps(steps, tmp_path)
    summary = (tmp_path / "summary.txt").read_text()
    for text in (
        "slow: FAILED (out of time)",
        "broken: FAILED (exit status 1)",
        "no kernel",
        "sound: passed",
    ):
        assert text in summary
    assert (tmp_path / "sound.txt").read_text().split() == ["first", "last"]


def test_the_last_deadline_is_within_ten_minutes(tmp_path):
    deadlines = [step.deadline for step in gpu_check.steps(tmp_path)]
    assert deadlines == sorted(deadlines)
    assert deadlines[-1] < 600


def test_what_is_chosen_and_left_out_exists():
    contenders = {name for workload in gpu_check.WORKLOADS for name in WORKLOADS[workload].contenders}
    assert set(gpu_check.SLOW_PEERS) < contenders
    assert set(gpu_check.TRANSFORMERS) < set(WORKLOADS)
    assert list((gpu_check.ROOT / gpu_check.TRITON_TESTS).glob("test_*.py"))


def test_without_a_gpu_nothing_runs_and_nothing_passes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert gpu_check.main(["--output", str(tmp_path / "out")]) == 2
    assert "There is no GPU" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("_a_gpu")
@pytest.mark.parametrize("status", [0, 1])
def test_the_exit_status_is_the_steps_and_results_are_never_overwritten(
    tmp_path, monkeypatch, capsys, status
):
    monkeypatch.setattr(gpu_check, "steps", lambda folder: [step("only", f"raise SystemExit({status})")])
    assert gpu_check.main(["--output", str(tmp_path)]) == status
    assert gpu_check.main(["--output", str(tmp_path)]) == 2
    assert "already holds a check" in capsys.readouterr().err
    assert gpu_check.main(["--output", str(tmp_path / "only.txt")]) == 2
    assert "Cannot write" in capsys.readouterr().err


def test_the_steps_import_nothing_but_pytorch():
    absent = (
        "hydra",
        "omegaconf",
        "tensorboard",
        "torchvision",
        "numpy",
        "tqdm",
        "yaml",
        "higher",
        "torchopt",
    )
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); "
    code += "import benchmarks.__main__, maml.app.cli, maml.app.commands.doctor"
    run = subprocess.run([sys.executable, "-c", code], cwd=gpu_check.ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
