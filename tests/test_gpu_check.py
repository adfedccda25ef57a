"""The logic of scripts/gpu_check.py, which needs no GPU."""

import itertools
import re
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmarks.catalogue import WORKLOADS
from benchmarks.workload import COMPILED, FORCED, OURS, PLAIN
from scripts import gpu_check
from scripts.gpu_check import Step

pytestmark = pytest.mark.slow


def step(name, code, **options):
    return Step(name, ["-c", code], "result", **options)


def run(steps, folder, seconds=60, processes=1):
    passed = gpu_check.run_steps(steps, folder, time.monotonic() + seconds, processes)
    return passed, (folder / "summary.txt").read_text()


def awaiting(path):
    return f"import os, time\nwhile not os.path.exists({str(path)!r}): time.sleep(0.01)\n"


@pytest.fixture
def _a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)


def test_every_step_runs_whatever_became_of_the_one_before(tmp_path, capsys):
    steps = [
        step("slow", "import time; time.sleep(60)", limit=0.2),
        step("broken", "raise SystemExit('no kernel')"),
        step("idle", "print('every test was skipped')"),
        step("sound", "print('first'); print('result: 3 ms'); print('last')"),
    ]
    passed, summary = run(steps, tmp_path)
    assert not passed
    assert summary == capsys.readouterr().out
    assert "slow: FAILED (out of time)" in summary
    assert re.sub(r", \d+ s", "", summary[summary.index("broken: ") :]).splitlines() == [
        "broken: FAILED (exit status 1)",
        "    no kernel",
        "idle: FAILED (it checked nothing)",
        "    every test was skipped",
        "sound: passed",
        "    result: 3 ms",
    ]
    assert (tmp_path / "sound.txt").read_text().splitlines() == ["first", "result: 3 ms", "last"]


def test_a_missing_package_is_named_as_a_skip(tmp_path):
    steps = [step("optional", "raise SystemExit(1)", needs=["torch", "no_such_package"])]
    assert run(steps, tmp_path) == (True, "optional: skipped, as it needs no_such_package\n")


@pytest.mark.parametrize("reaction", ["lambda *_: exit(0)", "signal.SIG_IGN"], ids=["ends well", "goes on"])
def test_a_late_step_fails_and_says_how_far_it_came(tmp_path, monkeypatch, reaction):
    # The clock stands until the step has printed, and then runs out.
    log, ticks = tmp_path / "late.txt", itertools.count(100)
    now = lambda: next(ticks) if log.exists() and "3 of 7" in log.read_text() else 0  # noqa: E731
    monkeypatch.setattr(gpu_check, "time", SimpleNamespace(monotonic=now, sleep=time.sleep))
    code = f"import signal, time; signal.signal(signal.SIGINT, {reaction}); "
    code += "print('result'); print('3 of 7'); time.sleep(60)"
    assert not gpu_check.run_steps([step("late", code), step("next", "print('result')")], tmp_path, 10)
    summary = (tmp_path / "summary.txt").read_text()
    assert re.match(r"late: FAILED \(out of time\), \d+ s\n    result\n    3 of 7\n", summary)
    assert summary.endswith("next: FAILED (no time was left to start it)\n")


def test_steps_share_the_processes_and_are_reported_as_they_end(tmp_path):
    first = step("first", awaiting(tmp_path / "third.txt") + "print('result')")
    # It starts only once the second has ended, and finds that in the summary.
    third = step("third", f"print('result', open({str(tmp_path / 'summary.txt')!r}).readline())")
    passed, summary = run([first, step("second", "print('result')"), third], tmp_path, processes=2)
    assert passed
    assert "result second: passed" in summary


def test_the_end_is_within_ten_minutes():
    assert gpu_check.CHECKS_END < gpu_check.END < 600 - gpu_check.GRACE


def test_each_test_file_belongs_to_one_step(tmp_path):
    *named, rest = (step.arguments for step in gpu_check.checks(tmp_path) if "pytest" in step.arguments)
    paths = [argument for arguments in named for argument in arguments if argument.startswith("tests/")]
    assert [argument for argument in rest if "tests/" in argument] == [f"--ignore={path}" for path in paths]
    assert all((gpu_check.ROOT / path).exists() for path in paths)
    assert not any(Path(a).is_relative_to(b) for a, b in itertools.permutations(paths, 2))


def test_the_benchmarks_and_peers_that_are_named_exist():
    chosen = [step.name for step in gpu_check.timings() if "--without" in step.arguments]
    contenders = {name for workload in chosen for name in WORKLOADS[workload].contenders}
    assert contenders - {OURS, COMPILED, PLAIN, *FORCED} == set(gpu_check.OTHER_PEERS)


def test_without_a_gpu_nothing_runs_and_nothing_passes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert gpu_check.main(["--output", str(tmp_path / "out")]) == 2
    assert "There is no GPU" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("_a_gpu")
@pytest.mark.parametrize(("status", "timed"), [(0, False), (1, False), (1, True)])
def test_the_exit_status_is_the_steps_and_results_are_never_overwritten(
    tmp_path, monkeypatch, capsys, status, timed
):
    only, sound = step("only", f"print('result'); exit({status})"), step("sound", "print('result')")
    monkeypatch.setattr(gpu_check, "checks", lambda folder: [sound if timed else only])
    monkeypatch.setattr(gpu_check, "timings", lambda: [only if timed else sound])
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
    code += "import benchmarks.__main__, benchmarks.host, benchmarks.launches; "
    code += "import maml.app.cli, maml.app.commands.doctor"
    run = subprocess.run([sys.executable, "-c", code], cwd=gpu_check.ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_tests_are_skipped_by_name_where_the_trainers_packages_are_missing():
    absent = (*gpu_check.TRAINER_NEEDS, "pillow_heif")
    # The second file imports the first, and the last test needs none of these packages.
    files = ["tests/training/test_meta_job.py", "tests/training/test_spectra.py"]
    arguments = ["-rs", "-p", "no:cacheprovider", "--disable-plugin-autoload", *files]
    arguments.append(f"{__file__}::test_the_end_is_within_ten_minutes")
    code = f"import sys, pytest; sys.modules.update(dict.fromkeys({absent})); exit(pytest.main({arguments}))"
    run = subprocess.run([sys.executable, "-c", code], cwd=gpu_check.ROOT, capture_output=True, text=True)
    assert "1 passed, 2 skipped" in run.stdout, run.stdout + run.stderr
    assert all(f"{file} needs " in run.stdout for file in files)
