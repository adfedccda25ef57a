"""Check each contender's gradient, then time them all in turn."""

import math
import statistics
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.workload import COMPILED, JAX, JAX_PATCHES, PLAIN, Setting, Unavailable, Workload
from maml.kernels.refusals import is_healthy

EXACT = 1e-8
# In float32 one flipped ReLU or pooling tie parts two right answers by a few percent.
ROUGH = 0.1
_WARM_SECONDS = 3.0
_WARM_RUNS = 25
# On a GPU, kernels are compiled during these first runs, however long they take.
_RUNS_THAT_COMPILE = 4
_SECONDS_PER_ROUND = 2.0
_BRIEF_ROUNDS = 2
# A step of a millisecond would otherwise be timed mostly refilling the caches that its neighbour has used.
BURST = 10


class BrokenDevice(Exception):
    """A contender has left the CUDA context unusable, so only another process can go on."""

    def __init__(self, contender: str, failure: str) -> None:
        super().__init__(f"{contender} raised {failure}")
        self.contender = contender


@dataclass
class Measurement:
    # Relative to plain PyTorch: on a small problem in float64, and on the timed one in float32.
    exact_error: float = math.nan
    # None if plain PyTorch cannot run the timed problem.
    rough_error: float | None = None
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int | None = None
    # Only of a contender that compiles. It is less if the code was cached on disk.
    compile_seconds: float | None = None
    # What the contender raised. That is a result too.
    failure: str | None = None

    @property
    def correct(self) -> bool:
        return self.failure is None and self.exact_error < EXACT and (self.rough_error or 0.0) < ROUGH

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        """Half the interquartile range."""
        low, _, high = statistics.quantiles(self.seconds, method="inclusive")
        return (high - low) / 2


def check(workload: Workload, names: Iterable[str], device: torch.device) -> dict[str, Measurement]:
    """The float64 error of each contender that can run here."""
    setting = Setting(device, torch.float64, small=True)
    # By stock PyTorch's own kernels, which take every shape that the vendor library may refuse.
    with torch.backends.cudnn.flags(enabled=False):
        reference = workload.peers[PLAIN](setting)()
    results = {}
    for name in names:
        results[name] = Measurement()
        try:
            with _recording_failure(name, results[name], device):
                results[name].exact_error = _error(workload.contenders[name](setting)(), reference)
        except (ImportError, Unavailable) as error:
            print(f"{workload.name}: skipping {name} ({error})")
            del results[name]
    return results


def measure(
    workload: Workload, names: Iterable[str], device: torch.device, rounds: int
) -> tuple[dict[str, Measurement], float]:
    """The contenders' results, and the seconds of the convolution floor in the same rounds."""
    results, steps, reference = check(workload, names, device), {}, None
    calls = BURST if workload.small else 1
    for name in sorted(results, key=lambda name: name != PLAIN):
        if results[name].failure is None:
            with _recording_failure(name, results[name], device):
                start = perf_counter()
                step = workload.contenders[name](Setting(device))
                if name in (COMPILED, JAX, JAX_PATCHES):
                    results[name].compile_seconds = perf_counter() - start
                reference = step() if name == PLAIN else reference
                warm(step, device)
                results[name].rough_error = None if reference is None else _error(step(), reference)
                steps[name] = partial(burst, step, calls)
    convolution, flops = _large_convolution(device) if workload.flops else (lambda: None, 1.0)
    wrong = [name for name, result in results.items() if not result.correct]
    seconds = interleaved({**steps, "floor": convolution}, device, rounds, briefly=wrong)
    for name in steps:
        results[name].seconds = [turn / calls for turn in seconds[name]]
    return results, statistics.median(seconds["floor"]) * workload.flops() / flops if workload.flops else 0.0


def burst(step: Callable[[], object], calls: int = BURST) -> None:
    for _ in range(calls):
        step()


@contextmanager
def on_one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _recording_failure(name: str, result: Measurement, device: torch.device) -> Iterator[None]:
    try:
        yield
    except (ImportError, Unavailable):
        raise
    except Exception as error:
        result.failure = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        if not is_healthy(device):
            raise BrokenDevice(name, result.failure) from error


def warm(step: Callable[[], object], device: torch.device) -> None:
    """The same allowance for all: caches fill, and our policy measures its kernels."""
    spent = 0.0
    for done in range(1, _WARM_RUNS + 1):
        spent += _timed(step, device)
        if spent > _WARM_SECONDS and (device.type != "cuda" or done >= _RUNS_THAT_COMPILE):
            break


def interleaved(
    steps: dict[str, Callable[[], object]], device: torch.device, rounds: int, briefly: Collection[str] = ()
) -> dict[str, list[float]]:
    """Each round has another order, so that drift and a neighbour's leavings fall on all alike."""
    names, generator = list(steps), torch.Generator().manual_seed(0)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    done, start = 0, perf_counter()
    # Short steps get more rounds, which steadies their medians.
    while done < rounds or perf_counter() - start < rounds * _SECONDS_PER_ROUND:
        for place in torch.randperm(len(names), generator=generator).tolist():
            if done < _BRIEF_ROUNDS or names[place] not in briefly:
                seconds[names[place]].append(_timed(steps[names[place]], device))
        done += 1
    return seconds


def _large_convolution(device: torch.device) -> tuple[Callable[[], object], float]:
    """Well-shaped work for the vendor library, and its floating-point operations."""
    samples, repeats = (256 if device.type == "cuda" else 16), 4
    x = torch.randn(samples, 128, 28, 28, device=device).contiguous(memory_format=torch.channels_last)
    w = torch.randn(128, 128, 3, 3, device=device).contiguous(memory_format=torch.channels_last)

    def run() -> None:
        for _ in range(repeats):
            F.conv2d(x, w, padding=1)

    run()
    return run, 2.0 * repeats * x.numel() * w[0].numel()


def _timed(step: Callable[[], object], device: torch.device) -> float:
    _wait(device)
    start = perf_counter()
    step()
    _wait(device)
    return perf_counter() - start


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _error(gradients: list[Tensor], reference: list[Tensor]) -> float:
    tensors = [
        g.detach() if isinstance(g, Tensor) else torch.from_dlpack(g).to(reference[0].device)
        for g in gradients
    ]
    ours, theirs = (torch.cat([g.flatten() for g in parts]) for parts in (tensors, reference))
    return float((ours - theirs).norm() / theirs.norm())
