"""Run the CUDA tests, the doctor and a few benchmarks on this machine's GPU, in under ten minutes.

It needs a checkout, PyTorch and pytest: no installation and no network.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
TRITON_TESTS = "tests/kernels/triton"
# The whole benchmark would not fit: JAX alone compiles for minutes. `make bench` runs it.
WORKLOADS = ("omniglot-5", "mini-imagenet", "critic")
TRANSFORMERS = ("attention-bf16", "gpt2")
SLOW_PEERS = ("JAX", "JAX, patches", "higher", "TorchOpt")


class Step(NamedTuple):
    name: str
    arguments: list[str]  # Python's.
    # Seconds from the start of the first step, so that a quick step leaves its time to the next.
    deadline: float


def steps(folder: Path) -> list[Step]:
    def tests(name: str, selection: str, deadline: float) -> Step:
        pytest = ["-m", "pytest", "-m", "cuda", "-v", "-rfEs", "-p", "no:cacheprovider"]
        report = f"--junitxml={folder / name}.xml"
        return Step(name, [*pytest, "--continue-on-collection-errors", report, selection], deadline)

    benchmarks = ["-m", "benchmarks", "--device", "cuda", "--no-routes", "--rounds", "3"]
    return [
        # Apart, so that a slow compiler cannot take the other tests' time.
        tests("triton-tests", TRITON_TESTS, 130),
        tests("tests", f"--ignore={TRITON_TESTS}", 270),
        Step("doctor", ["-m", "maml", "doctor", "device=cuda"], 330),
        Step("benchmarks", [*benchmarks, "--no-memory", "--only", *WORKLOADS, "--without", *SLOW_PEERS], 420),
        Step("transformers", [*benchmarks, "--only", *TRANSFORMERS], 590),
    ]


def run_steps(steps: Sequence[Step], folder: Path) -> bool:
    """Run every step, whatever became of the one before. Returns whether all passed."""
    start, outcomes, summary = time.monotonic(), [], []
    for step in steps:
        log, began = folder / f"{step.name}.txt", time.monotonic()
        print(f"Running the {step.name}, into {log}", flush=True)
        outcomes.append(_run(step.arguments, log, start + step.deadline - began))
        lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines() or ["no output"]
        summary.append(f"{step.name}: {outcomes[-1]}, {time.monotonic() - began:.0f} s\n    {lines[-1]}\n")
        (folder / "summary.txt").write_text("".join(summary), encoding="utf-8")
    print("", "".join(summary), sep="\n", end="")
    return set(outcomes) == {"passed"}


def _run(arguments: list[str], log: Path, seconds: float) -> str:
    with log.open("wb") as output:
        # Python imports from its working directory, so the checkout need not be installed.
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            cwd=ROOT,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        status = process.wait(max(seconds, 0))
    except subprocess.TimeoutExpired:
        return "FAILED (out of time)"
    finally:
        if process.poll() is None:
            _stop(process)
    return f"FAILED (exit status {status})" if status else "passed"


def _stop(process: subprocess.Popen[bytes]) -> None:
    """With its children, which would otherwise keep the GPU busy under the next step's clock."""
    with contextlib.suppress(ProcessLookupError):
        if os.name == "posix":
            os.killpg(process.pid, signal.SIGKILL)
        else:
            process.kill()
    process.wait()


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
    return 0 if run_steps(steps(folder), folder) else 1


if __name__ == "__main__":
    raise SystemExit(main())
