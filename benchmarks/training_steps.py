"""The trainer's whole step, from sampling to the optimiser, with and without compilation, on one thread."""

from collections.abc import Callable
from functools import partial
from itertools import count
from time import perf_counter

import torch

import maml
from benchmarks.measure import BURST, Measurement, burst, interleaved, on_one_thread
from benchmarks.tables import compile_time, markdown_table, milliseconds
from benchmarks.workload import CALLS_BEFORE_THE_BEST_REPLAY
from maml.randomness import seeded

NAME = "training-steps"
_RUNS = {"maml_sinusoid": "experiment=maml_sinusoid", "gan_toy": "task=gan_toy"}


def _stepper(overrides: list[str], device: torch.device) -> Callable[[], None]:
    from maml.app.config.validate import check_config  # It needs Hydra.

    job, numbers = check_config(maml.compose_config(overrides)).build(device), count(1)

    def step() -> None:
        with seeded(device, 0, "train", number := next(numbers)):
            job.step(number)

    return step


def run(device: torch.device, rounds: int) -> None:
    rows = []
    for name, override in _RUNS.items():
        results, steps = {}, {}
        with on_one_thread():
            for choice in ("false", "auto", "true"):
                step = _stepper([override, f"trainer.compile={choice}"], device)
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
