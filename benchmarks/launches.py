"""Launches, waits, host time and peak memory of a step on a CUDA device: python -m benchmarks.launches

No result is checked and no kernel is timed, so this also runs on a simulated device that computes no values.
"""

import argparse
import sys
import warnings
from time import perf_counter
from unittest import mock

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import maml
from benchmarks.catalogue import WORKLOADS
from benchmarks.tables import markdown_table
from benchmarks.workload import OURS, PLAIN, Setting, Step, under

_WARM_STEPS = 3
# The simulated device, if this runs on it. It has counters in place of a profiler.
_SIMULATOR = sys.modules.get("standin")


def launches(step: Step) -> int:
    """Kernels, copies and fills."""
    if _SIMULATOR:
        with _SIMULATOR.counting() as seen:
            step()
        return int(seen["launches"] + seen["blas"] + seen["cudnn"] + seen["memcpy_memset"])
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        step()
        torch.cuda.synchronize()
    return sum(event.device_type == DeviceType.CUDA for event in profiler.events() or ())


def waits(step: Step) -> int:
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught or ())


def costs(step: Step, rounds: int) -> list[str]:
    for _ in range(_WARM_STEPS):
        step()
    torch.cuda.reset_peak_memory_stats()
    seconds = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = perf_counter()
        step()
        seconds.append(perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() / 2**30
    return [f"{launches(step):,}", str(waits(step)), f"{min(seconds) * 1e3:.1f}", f"{peak:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.launches", description=__doc__)
    default = ["attention-bf16", "gpt2"]
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=default, metavar="NAME")
    parser.add_argument("--rounds", type=int, default=5, help="timed steps of each (default: 5)")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    if not getattr(_SIMULATOR, "VALUES", True):
        # Without values, the answer to transformers' question whether texts are packed would be arbitrary.
        mock.patch("transformers.masking_utils.find_packed_sequence_indices", return_value=None).start()
    setting, rounds, rows = Setting(torch.device("cuda")), max(1, args.rounds), []
    for name in args.only:
        workload, policy = WORKLOADS[name], maml.Policy()
        rows.append([name, PLAIN, *costs(workload.peers[PLAIN](setting), rounds)])
        rows.append([name, OURS, *costs(under(policy, workload.ours(setting)), rounds)])
        print(f"{name}\n\n{policy.report()}\n", flush=True)
        if workload.compiled:
            # A CUDA graph holds these same launches, and hides them and their memory from the counters.
            replayed = costs(under(policy, maml.compile(workload.ours(setting), backend="graph")), rounds)
            rows.append([name, "cleaned graph", *replayed])
    print(markdown_table(["workload", "contender", "launches", "waits", "least host ms", "peak GiB"], rows))


if __name__ == "__main__":
    main()
