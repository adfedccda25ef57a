"""Check each contender's gradient, then time them all in turn."""

import statistics
from dataclasses import dataclass, field
from time import perf_counter

import torch
from torch import Tensor

from benchmarks.workload import PLAIN, Setting, Step, Workload

TOLERANCE = 1e-8


@dataclass
class Measurement:
    # Relative to plain PyTorch in float64: in float32, one flipped ReLU parts two right answers.
    error: float
    seconds: list[float] = field(default_factory=list)

    @property
    def correct(self) -> bool:
        return self.error < TOLERANCE

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        """Half the interquartile range."""
        low, _, high = statistics.quantiles(self.seconds, method="inclusive")
        return (high - low) / 2


def check(workload: Workload, device: torch.device) -> dict[str, Measurement]:
    """The error of each contender that is installed."""
    setting = Setting(device, torch.float64, small=True)
    reference = _flat(workload.contenders[PLAIN](setting)())
    results = {}
    for name, build in workload.contenders.items():
        try:
            gradient = _flat(build(setting)())
        except ImportError as error:
            print(f"{workload.name}: skipping {name} ({error})")
        else:
            results[name] = Measurement(float((gradient - reference).norm() / reference.norm()))
    return results


def measure(workload: Workload, device: torch.device, rounds: int) -> dict[str, Measurement]:
    results = check(workload, device)
    steps = {name: workload.contenders[name](Setting(device)) for name in results}
    for step in steps.values():
        step()
    names = list(steps)
    for turn in range(rounds):
        # Interleaved, and each round starts with another, so that drift falls on all alike.
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            results[name].seconds.append(timed(steps[name], device))
    return results


def timed(step: Step, device: torch.device) -> float:
    _wait(device)
    start = perf_counter()
    step()
    _wait(device)
    return perf_counter() - start


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _flat(gradients: list[Tensor]) -> Tensor:
    return torch.cat([gradient.detach().flatten() for gradient in gradients])
