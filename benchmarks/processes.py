"""How training steps scale on CPUs: torchrun --standalone --nproc-per-node 2 -m benchmarks.processes"""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from unittest import mock

import torch
import torch.distributed as dist
from hydra import compose, initialize_config_module

from maml.app.config.validate import check_config
from maml.functional.profiling import naming_phases
from maml.training.distributed.processes import ALONE, Processes, joined
from maml.training.job import Job

CPU = torch.device("cpu")
WARM_UP_STEPS = 3
PHASES = ("sampling", "all-reduce")


def timed_step(job: Job, step: int) -> dict[str, float]:
    """The seconds of the step and of its phases. The profiler itself would slow every operator down."""
    seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def stopwatch(name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        seconds[name] += time.perf_counter() - started

    with (
        mock.patch("maml.functional.profiling.record_function", stopwatch),
        naming_phases(),
        stopwatch("whole"),
    ):
        job.step(step)
    return seconds


def bare_messages(job: Job, step: int, processes: Processes) -> tuple[int, int, float]:
    """A step's all-reduces: their number, bytes and seconds when no process has to wait for another."""
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        job.step(step)
    messages = [torch.zeros_like(call.args[0]) for call in spy.call_args_list]
    seconds = []
    for _ in range(31):
        started = time.perf_counter()
        for message in messages:
            dist.all_reduce(message, group=processes.groups["device"])
        seconds.append(time.perf_counter() - started)
    return len(messages), sum(message.nbytes for message in messages), median(seconds)


def compare(overrides: list[str], processes: Processes, rounds: int) -> str:
    with initialize_config_module("maml.configs", version_base="1.3"):
        config = check_config(compose("train", overrides))
    count = processes.count
    # By processes and threads.
    jobs = {(count, 1): config.build(CPU, processes)}
    if processes.first:
        jobs |= {(1, threads): config.build(CPU, ALONE) for threads in (1, count)}
    times: dict[tuple[int, int], list[dict[str, float]]] = defaultdict(list)
    for step in range(1, WARM_UP_STEPS + rounds + 1):
        for setting in ((1, count), (1, 1), (count, 1)):
            processes.largest(0)
            if setting in jobs:
                torch.set_num_threads(setting[1])
                times[setting].append(timed_step(jobs[setting], step))
    messages, size, bare = bare_messages(jobs[count, 1], step + 1, processes)
    if not processes.first:
        return ""

    lines = [
        f"\n{' '.join(overrides)}\n",
        f"All-reduces a step: {messages}, with {size / 1e6:.2f} MB, in {1e3 * bare:.2f} ms if none waits\n",
        "| Processes x threads | Step, ms (range) | Speed-up | Sampling, ms | All-reduce with waiting, ms |",
        "|---|---|---|---|---|",
    ]
    base = [one["whole"] for one in times[1, 1][WARM_UP_STEPS:]]
    for setting in ((1, 1), (count, 1), (1, count)):
        steps = times[setting][WARM_UP_STEPS:]
        whole = [one["whole"] for one in steps]
        speed_up = median(alone / ours for alone, ours in zip(base, whole, strict=True))
        phases = " | ".join(f"{1e3 * median(one[name] for one in steps):.1f}" for name in PHASES)
        lines.append(
            f"| {setting[0]} x {setting[1]} | {1e3 * median(whole):.0f} "
            f"({1e3 * min(whole):.0f} to {1e3 * max(whole):.0f}) | {speed_up:.2f} | {phases} |"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks.processes", description=__doc__)
    parser.add_argument(
        "jobs",
        nargs="*",
        default=["task=omniglot model=conv4", "task=gan_omniglot"],
        help="each job's overrides, quoted",
    )
    parser.add_argument("--rounds", type=int, default=15, help="timed steps of each setting (default: 15)")
    args = parser.parse_args()
    with joined(CPU, 600) as processes:
        if processes.count == 1:
            parser.error("start it with torchrun and at least two processes")
        for job in args.jobs:
            if table := compare(job.split(), processes, max(1, args.rounds)):
                print(table, flush=True)


if __name__ == "__main__":
    main()
