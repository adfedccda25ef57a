"""Runs whose process is really killed, signalled or starved of disk."""

import itertools
import json
import os
import shlex
import signal
import time

import pytest

from tests.support import counter
from tests.support.commands import main
from tests.support.small_runs import GAN, META, learnt
from tests.support.victim import exit_status, started


@pytest.fixture(scope="module", params=[META, GAN], ids=["meta", "gan"])
def unbroken(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert main(["train", *request.param, f"hydra.run.dir={folder}"]) == 0
    return request.param, folder


def assert_same_run(folder, reference):
    for name in ("last", "best"):
        assert learnt(folder, name) == learnt(reference, name)
    ours, theirs = (json.loads((run / "result.json").read_text()) for run in (folder, reference))
    assert ours | {"train/seconds": 0} == theirs | {"train/seconds": 0}
    assert counter.logged_steps(folder) == counter.logged_steps(reference)
    assert not list(folder.glob("checkpoints/.*"))


@pytest.mark.slow
def test_the_loop_survives_a_kill_before_each_change_to_its_folder(tmp_path):
    schedule = (3, 1, 2, 1)
    counter.run(counter.Counter(peak=2), tmp_path / "unbroken", *schedule)
    for change in itertools.count(1):
        folder = tmp_path / f"killed {change}"
        job, log = counter.Counter(peak=2), tmp_path / "log"
        status = exit_status(counter.run, job, folder, *schedule, log=log, killed_at=(folder, change))
        if status == 0:
            break
        assert status == -signal.SIGKILL, log.read_text()
        counter.run(counter.Counter(peak=2), folder, *schedule)
        assert_same_run(folder, tmp_path / "unbroken")
    assert change > 30


@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_ends_bit_for_bit_the_same(tmp_path, unbroken):
    arguments, reference = unbroken
    folder, log, resumed = tmp_path / "run", tmp_path / "log", []
    for change in itertools.count(11, 6):
        has_begun = (folder / "config.yaml").exists()
        start = [f"resume={folder}"] if has_begun else [*arguments, f"hydra.run.dir={folder}"]
        status = exit_status(main, ["train", *start], log=log, killed_at=(folder, change))
        resumed += [line for line in log.read_text().splitlines() if line.startswith("Resuming")]
        if status == 0:
            break
        assert status == -signal.SIGKILL, log.read_text()
    assert len(set(resumed)) >= 3
    assert_same_run(folder, reference)


@pytest.mark.slow
def test_a_full_disk_leaves_a_run_that_goes_on(tmp_path, unbroken):
    arguments, reference = unbroken
    for change in itertools.count(22, 7):  # Until the kill leaves a checkpoint.
        folder, log = tmp_path / f"run{change}", tmp_path / "log"
        command, last = ["train", *arguments, f"hydra.run.dir={folder}"], folder / "checkpoints" / "last.pt"
        assert exit_status(main, command, log=log, killed_at=(folder, change)) == -signal.SIGKILL
        if last.exists():
            break
    before = {file: file.read_bytes() for file in last.parent.glob("*.pt")}
    half = len(before[last]) // 2

    assert exit_status(main, ["train", f"resume={folder}"], log=log, largest_file=half) == 2
    assert (
        f"File too large. Its checkpoints are whole. Once that is mended, go on with\n"
        f"  maml train resume={folder}" in log.read_text()
    )
    assert "Traceback" not in log.read_text()
    assert {file: file.read_bytes() for file in last.parent.glob("*.pt")} == before
    assert main(["train", f"resume={folder}"]) == 0
    assert_same_run(folder, reference)


@pytest.mark.parametrize(("arguments", "number"), [(META, signal.SIGINT), (GAN, signal.SIGTERM)])
@pytest.mark.slow
def test_a_live_run_keeps_others_out_and_saves_when_signalled(tmp_path, capsys, arguments, number):
    folder, log = tmp_path / "my run, é", tmp_path / "log"
    endless = [*arguments, "optimizer.schedule=constant", "trainer.validate_every=100000"]
    command = ["train", *endless, "trainer.steps=100000", "trainer.checkpoint_every=100000"]
    with started(main, [*command, f"hydra.run.dir={folder}"], log=log) as process:
        while process.is_alive() and not (log.exists() and "step 2/" in log.read_text()):
            time.sleep(0.01)
        os.kill(process.pid, signal.SIGSTOP)
        assert main(["train", f"resume={folder}"]) == 2
        assert "Another job is writing" in capsys.readouterr().err
        os.kill(process.pid, number)
        os.kill(process.pid, signal.SIGCONT)
        process.join(120)
    assert process.exitcode == 128 + number
    assert "Traceback" not in log.read_text()

    (printed,) = (line for line in log.read_text().splitlines() if "resume=" in line)
    steps = f"trainer.steps={learnt(folder)['step'] + 2}"
    assert main([*shlex.split(printed)[1:], steps]) == 0
    assert main(["train", *endless, steps, f"hydra.run.dir={tmp_path / 'unbroken'}"]) == 0
    assert learnt(folder) == learnt(tmp_path / "unbroken")
