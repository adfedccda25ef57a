"""The trainer's whole step, from sampling to the optimiser, with and without compilation, on one thread.

On a GPU, the host's share of a step: python -m benchmarks.training_steps [OVERRIDE ...]
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from itertools import count
from statistics import median, quantiles
from time import perf_counter
from typing import TYPE_CHECKING
from unittest import mock

import torch

import maml
from benchmarks.measure import BURST, Measurement, burst, interleaved, on_one_thread
from benchmarks.tables import compile_time, markdown_table, milliseconds
from benchmarks.workload import CALLS_BEFORE_THE_BEST_REPLAY
from maml.randomness import seeded
from maml.training.precision import rounding_as

if TYPE_CHECKING:  # Importing it needs NumPy, which a GPU machine may lack.
    from maml.training.job import Job

NAME = "training-steps"
_RUNS = {"maml_sinusoid": "experiment=maml_sinusoid", "gan_toy": "task=gan_toy"}
_WARM_STEPS = 100


def _job(overrides: list[str], device: torch.device) -> "Job":
    from maml.app.config.validate import check_config  # It needs Hydra.

    return check_config(maml.compose_config(overrides)).build(device)


def _stepper(job: "Job") -> Callable[[], None]:
    numbers = count(1)

    def step() -> None:
        with seeded(job.device, 0, "train", number := next(numbers)):
            job.launch(number)

    return step


def run(device: torch.device, rounds: int) -> None:
    rows = []
    for name, override in _RUNS.items():
        results, steps = {}, {}
        with on_one_thread():
            for choice in ("false", "auto", "true"):
                step = _stepper(_job([override, f"trainer.compile={choice}"], device))
                steps[choice], start = partial(burst, step), perf_counter()
                burst(step, CALLS_BEFORE_THE_BEST_REPLAY + 2)  # The optimiser's first step only sets up.
                results[choice] = Measurement(
                    compile_seconds=None if choice == "false" else perf_counter() - start
                )
            for choice, seconds in interleaved(steps, device, rounds).items():
                results[choice].seconds = [turn / BURST for turn in seconds]
        for choice, result in results.items():
            speed = f"{results['false'].median / result.median:.2f}x"
            rows.append([name, choice, milliseconds(result), speed, compile_time(result)])
    print(f"\n{NAME}\n\n{markdown_table(['run', 'trainer.compile', 'ms', 'speed', 'compile, s'], rows)}")


def host_seconds(job: "Job", steps: int) -> list[float]:
    """Each step up to its last launch, with the device idle at the start."""
    step, seconds = _stepper(job), []
    with job.feeding():
        for _ in range(_WARM_STEPS + steps):
            torch.cuda.synchronize(job.device)
            start = perf_counter()
            step()
            seconds.append(perf_counter() - start)
    return seconds[_WARM_STEPS:]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training_steps", description=__doc__)
    parser.add_argument("overrides", nargs="*", default=["experiment=maml_omniglot_5w1s"], metavar="OVERRIDE")
    parser.add_argument("--steps", type=int, default=1000, help="timed steps (default: 1000)")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    if "standin" in sys.modules:  # The simulated device replays no graph, so no comparison could pass.
        mock.patch("maml.compiling.signature.agree", return_value=True).start()
    job = _job(args.overrides, torch.device("cuda"))
    with rounding_as(job.precision, job.device):
        seconds = host_seconds(job, max(2, args.steps))
    low, _, high = quantiles(seconds)
    print(f"The host's share of a step: {median(seconds) * 1e3:.2f} ms", end=" ")
    print(f"(median; quartiles {low * 1e3:.2f} and {high * 1e3:.2f})")
    for note in job.policy.report().notes:
        if note.subject.startswith(("sampling", "compile")):
            print(f"  {note.subject}: {note.remark} ({note.calls})")


if __name__ == "__main__":
    main()
