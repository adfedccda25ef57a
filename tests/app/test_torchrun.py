"""Whole runs under the real torchrun, on loopback."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.commands import main
from tests.support.process_pair import LOOPBACK, PATIENCE

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "-m", "maml", "train"]
# SGD, since Adam would blow up the rounding in a gradient near zero.
RUN = ["task=sinusoid", "device=cpu", "optimizer=sgd", "optimizer.lr=0.001", "trainer.tasks_per_step=3"]
RUN += ["trainer.log_every=1", "trainer.checkpoint_every=2", "trainer.validate_every=1000000"]
RUN += ["trainer.validation_tasks=3", "trainer.test_tasks=5"]
ENDLESS = "trainer.steps=1000000"


class Launch:
    def __init__(self, process):
        self.process, self.output, self.workers = process, "", []

    def wait_for(self, text):
        for line in self.process.stdout:
            self.output += line
            if line.startswith(text):
                children = subprocess.check_output(["pgrep", "-P", str(self.process.pid)])
                self.workers = sorted(map(int, children.split()))
                return
        pytest.fail(f"It ended without {text!r}:\n{self.output}")

    def finish(self):
        """The output ends only once every process has."""
        self.output += self.process.stdout.read()
        self.workers = []
        return self.process.wait()

    def kill(self):
        self.process.terminate()
        for pid in self.workers:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


@contextmanager
def torchrun(folder, *arguments):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*TORCHRUN, *arguments], cwd=folder, env=environment, **pipes) as process:
        launch = Launch(process)
        watchdog = threading.Timer(PATIENCE, launch.kill)
        watchdog.start()
        try:
            yield launch
            assert watchdog.is_alive(), f"It did not end by itself:\n{launch.output}"
        finally:
            watchdog.cancel()
            launch.kill()


def last(run):
    return torch.load(run / "checkpoints" / "last.pt", weights_only=True)


@pytest.mark.slow
def test_a_run_outlives_a_signal_a_killed_process_and_changes_in_their_number(tmp_path):
    work, unbroken = tmp_path / "work", tmp_path / "unbroken"
    work.mkdir()
    with torchrun(work, *RUN, ENDLESS, "trainer.checkpoint_every=1000000") as launch:
        launch.wait_for("step ")
        launch.process.terminate()
        launch.finish()
    (run,) = {path.parent for path in work.rglob("config.yaml")}
    assert [
        path for path in work.rglob("*") if run not in (path, *path.parents) and path not in run.parents
    ] == []
    assert len(list(run.rglob("events.out.*"))) == 1
    assert launch.output.count("Writing to") == 1
    assert "on 2 cpu processes" in launch.output
    stopped = last(run)["step"]
    assert f"SIGTERM: saved step {stopped}" in launch.output

    assert main(["train", f"resume={run}", f"trainer.steps={stopped + 2}"]) == 0
    with torchrun(work, f"resume={run}", ENDLESS, "trainer.checkpoint_every=2") as launch:
        launch.wait_for("step ")
        while last(run)["step"] < stopped + 4 and launch.process.poll() is None:
            time.sleep(0.01)
        os.kill(launch.workers[1], signal.SIGKILL)
        assert launch.finish() != 0
    assert "lost contact with the others" in launch.output
    assert last(run)["step"] > stopped + 2

    steps = last(run)["step"] + 2
    assert main(["train", f"resume={run}", f"trainer.steps={steps}"]) == 0
    assert main(["train", *RUN, f"trainer.steps={steps}", f"hydra.run.dir={unbroken}"]) == 0
    torch.testing.assert_close(last(run)["model"], last(unbroken)["model"], rtol=1e-4, atol=1e-5)
    logged = EventAccumulator(str(run)).Reload().Scalars("train/loss")
    assert [event.step for event in logged] == list(range(1, steps + 1))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads the threads' names from /proc.")
def test_no_thread_of_gloo_outlives_a_run(tmp_path):
    """One that frees a tensor while Python shuts down aborts the process."""
    (tmp_path / "script.py").write_text(
        "import gc, pathlib, sys\n"
        "from maml.app.cli import main\n"
        "gc.disable()\n"
        "main(sys.argv[1:])\n"
        "names = [name.read_text() for name in pathlib.Path('/proc/self/task').glob('*/comm')]\n"
        "sys.exit(any('gloo_runloop' in name for name in names))\n"
    )
    command = [*TORCHRUN[:-3], "script.py", "train", *RUN, "trainer.steps=2"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "result.json" in done.stdout
    assert done.returncode == 0, done.stderr
