"""Run the CUDA tests, the doctor and a few benchmarks on this machine's GPU, in under ten minutes.

It needs a checkout, PyTorch and pytest: no installation and no network.
"""

import argparse
import contextlib
import importlib.util
import math
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Seconds from the script's start, by which the checks must end, and the benchmarks after them.
CHECKS_END, END = 300, 580
# An interrupted step gets this many seconds to print its failures and where it was.
GRACE = 5
# More processes than this starve each other on a host with 16 slow cores.
PROCESSES = min(6, os.cpu_count() or 1)
# The plain loop is the only peer, as the gradients are compared with its. `make bench` runs them all.
OTHER_PEERS = ("plain PyTorch, CUDA graph", "higher", "TorchOpt", "stock vmap", "vmap, written norm")
OTHER_PEERS += ("JAX", "JAX, patches")
TRAINER_NEEDS = ("hydra", "omegaconf", "platformdirs", "pooch", "tensorboard")


@dataclass(frozen=True)
class Step:
    name: str
    #: Python's.
    arguments: Sequence[str]
    #: Matches the start of the lines that hold its results. Without any, the step has checked nothing.
    results: str
    #: The packages without which it is skipped.
    needs: Sequence[str] = ()
    #: In seconds, so that a benchmark that hangs leaves time for the next.
    limit: float = math.inf


def checks(folder: Path) -> list[Step]:
    """The steps that may share the card, the most telling first. A broken CUDA context spoils only one."""
    taken: list[str] = []

    def tests(name: str, *selection: str, needs: Sequence[str] = ()) -> Step:
        taken.extend(selection)
        pytest = ["-m", "pytest", "-m", "cuda", "-v", "-rsfE", "-p", "no:cacheprovider"]
        pytest += ["--continue-on-collection-errors", "-o", "console_output_style=count"]
        return Step(name, [*pytest, f"--junitxml={folder / name}.xml", *selection], r"=+ .*\d passed", needs)

    cuda, triton = "tests/cuda/test_{}.py".format, "tests/kernels/triton/test_{}.py".format
    conv4 = "omniglot-5", "mini-imagenet"
    steps = [
        tests("triton-convolutions", triton("convolution_values"), needs=["triton"]),
        tests("triton-norms", triton("norm_block"), needs=["triton", "hypothesis"]),
        tests("triton-attention", triton("attention_route"), triton("attention_values"), needs=["triton"]),
        tests("replays", cuda("cuda_graph"), cuda("ladder"), cuda("compile"), "tests/compiling"),
        tests("operators", cuda("attention"), "tests/ops"),
        # This fills Triton's cache, so that the benchmarks need not compile one kernel after another.
        # The card is shared, so its times stay out of the summary.
        _benchmark("warm-up", "--no-memory", "--only", *conv4, results=f"({'|'.join(conv4)})$"),
        tests("trainer", cuda("busy_trainer"), cuda("trainer"), needs=TRAINER_NEEDS),
        tests("networks", cuda("fast_paths"), cuda("input_gradients"), cuda("kernels"), "tests/meta"),
        Step("doctor", ["-m", "maml", "doctor", "device=cuda"], r"auto passed"),
        tests("reported-failures", "tests/diagnosis"),
    ]
    return [*steps, tests("other-tests", *[f"--ignore={path}" for path in taken])]


def timings() -> list[Step]:
    """The steps that need the card to themselves, the most telling first."""
    host = ["-m", "benchmarks.host", "--rounds", "30"]
    trainer = ["-m", "benchmarks.training_steps", "--steps", "200", "task=glyphs", "trainer.compile=true"]
    # Its reports name the kernels that won, which the other benchmarks do not.
    kernels = ["-m", "benchmarks.launches", "--only", "omniglot-5", "attention-bf16"]
    return [
        _benchmark("omniglot-5", "--only", "omniglot-5", limit=90),
        _benchmark("attention-bf16", "--only", "attention-bf16", limit=60),
        _benchmark("gpt2", "--only", "gpt2", needs=["transformers"], limit=200),
        _benchmark("mini-imagenet", "--only", "mini-imagenet", limit=120),
        _benchmark("critic", "--only", "critic", limit=60),
        Step("kernels", kernels, r"\| (workload|omniglot|attention)", limit=60),
        Step("host", host, r"\| \w", ["torchvision"], limit=60),
        Step("trainer-step", trainer, r"The host's share", TRAINER_NEEDS, limit=60),
    ]


def _benchmark(
    name: str,
    *options: str,
    results: str = r"\| (contender|maml|plain)",
    needs: Sequence[str] = (),
    limit: float = math.inf,
) -> Step:
    common = ["-m", "benchmarks", "--device", "cuda", "--no-routes", "--rounds", "2"]
    return Step(name, [*common, *options, "--without", *OTHER_PEERS], results, needs, limit)


class _Run:
    """A step's process, with those that it starts."""

    def __init__(self, step: Step, folder: Path, end: float, shared: bool) -> None:
        self.step, self._log, self._began = step, folder / f"{step.name}.txt", time.monotonic()
        self._deadline, self._is_late = min(end, self._began + step.limit), False
        # Where this is unset, Inductor's first build moves Triton's cache, away from the other steps.
        environment = {"TRITON_CACHE_DIR": str(Path.home() / ".triton" / "cache"), **os.environ}
        with self._log.open("wb") as output:
            # Python imports from its working directory, so the checkout need not be installed.
            self._process = subprocess.Popen(
                [sys.executable, "-u", *step.arguments],
                cwd=ROOT,
                env=environment | ({"OMP_NUM_THREADS": "2"} if shared else {}),
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def is_over(self) -> bool:
        """Asking also interrupts a step that is late."""
        overrun = time.monotonic() - self._deadline
        if self._process.poll() is not None or (self._is_late and overrun > GRACE):
            return True
        if overrun > 0 and not self._is_late:
            self._is_late, self._last_lines = True, self._lines()[-2:]
            self.stop(gently=True)
        return False

    def stop(self, *, gently: bool = False) -> None:
        """With its children, which would otherwise keep the GPU busy under the next step's clock."""
        with contextlib.suppress(ProcessLookupError):
            if os.name == "posix":
                os.killpg(self._process.pid, signal.SIGINT if gently else signal.SIGKILL)
            else:
                self._process.kill()
        if not gently:
            self._process.wait()

    def outcome(self) -> tuple[bool, str]:
        lines, status = self._lines(), self._process.returncode
        results = [line for line in lines if re.match(self.step.results, line)]
        if self._is_late:
            failure, last = "out of time", self._last_lines
        else:
            failure = f"exit status {status}" if status else "" if results else "it checked nothing"
            last = lines[-3:] if failure else []
        verdict = f"FAILED ({failure})" if failure else "passed"
        shown = "".join(f"    {line[:200]}\n" for line in dict.fromkeys([*last, *results]))
        return not failure, f"{self.step.name}: {verdict}, {time.monotonic() - self._began:.0f} s\n{shown}"

    def _lines(self) -> list[str]:
        return list(filter(str.strip, self._log.read_text(encoding="utf-8", errors="replace").splitlines()))


def run_steps(steps: Sequence[Step], folder: Path, end: float, processes: int = 1) -> bool:
    """Run every step by the time `end`, whatever becomes of the others. Returns whether none failed."""
    waiting, running, failed = list(steps), list[_Run](), False
    try:
        while waiting or running:
            while waiting and len(running) < processes:
                step = waiting.pop(0)
                if missing := [name for name in step.needs if importlib.util.find_spec(name) is None]:
                    _summarise(f"{step.name}: skipped, as it needs {', '.join(missing)}\n", folder)
                elif time.monotonic() >= end:
                    _summarise(f"{step.name}: FAILED (no time was left to start it)\n", folder)
                    failed = True
                else:
                    running.append(_Run(step, folder, end, shared=processes > 1))
            time.sleep(0.05)
            for run in [run for run in running if run.is_over()]:
                run.stop()
                running.remove(run)
                passed, text = run.outcome()
                _summarise(text, folder)
                failed |= not passed
    finally:
        for run in running:
            run.stop()
    return not failed


def _summarise(text: str, folder: Path) -> None:
    print(text, end="", flush=True)
    with (folder / "summary.txt").open("a", encoding="utf-8") as summary:
        summary.write(text)


def _obstacle() -> str | None:
    for package in ("torch", "pytest"):
        if importlib.util.find_spec(package) is None:
            return f"{sys.executable} has no {package}. Install it, or use another Python."
    import torch

    if torch.cuda.is_available():
        return None
    cause = "sees no CUDA device" if torch.version.cuda else "was built without CUDA"
    return f"There is no GPU: PyTorch {torch.__version__} {cause}. `python -m maml doctor` checks the CPU."


def main(arguments: Sequence[str] | None = None) -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, metavar="DIR", help="default: outputs/DATE_TIME_gpu")
    chosen = parser.parse_args(arguments).output or ROOT / "outputs" / time.strftime("%Y-%m-%d_%H-%M-%S_gpu")
    folder = chosen.expanduser().resolve()
    obstacle = _obstacle()
    if obstacle is None and (folder / "summary.txt").exists():
        obstacle = f"{folder} already holds a check. Choose another folder with --output."
    if obstacle is None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "summary.txt").touch()
        except OSError as error:
            obstacle = f"Cannot write to {folder}: {error.strerror}. Choose another folder with --output."
    if obstacle:
        print(f"Nothing was run. {obstacle}", file=sys.stderr)
        return 2
    print(f"Each step is reported as it ends. Its output is in {folder}.", flush=True)
    checked = run_steps(checks(folder), folder, start + CHECKS_END, PROCESSES)
    timed = run_steps(timings(), folder, start + END)
    verdict = "No step failed" if checked and timed else "Some steps FAILED"
    _summarise(f"{verdict}, in {time.monotonic() - start:.0f} s.\n", folder)
    return 0 if checked and timed else 1


if __name__ == "__main__":
    # The steps end with this script. They also heed SIGINT then, which a background job would ignore.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    raise SystemExit(main())
