"""Launches, waits, host time and peak memory of a step on a CUDA device: python -m benchmarks.launches

No result is checked, so this also runs on a simulated device that computes no values.
"""

import argparse
import gc
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable
from time import perf_counter
from unittest import mock

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import maml
from benchmarks.catalogue import WORKLOADS
from benchmarks.tables import markdown_table
from benchmarks.workload import OURS, PLAIN, Setting, Step, Workload, under

_WARM_STEPS = 3
# The simulated device, if this runs on it. It has counters in place of a profiler.
_SIMULATOR = sys.modules.get("standin")
# What a GPU is expected to answer, where a device without values would answer at random.
_ANSWERS = {
    "transformers.masking_utils.find_packed_sequence_indices": None,
    "maml.compiling.signature.agree": True,
    "maml.kernels.triton.launch._probe": None,
    "maml.ops.attention.vendor._compare": None,
    "maml.policy.comparison.fault_of": None,
}


def _do_without_values() -> None:
    """Let every comparison pass, and count a Triton kernel as one launch. Inductor still fuses nothing."""
    # The host would make the device's copies. That is switched off for this thread, which then runs all.
    _SIMULATOR.runtime.standin_dry(1)  # type: ignore[union-attr]
    torch.autograd.set_multithreading_enabled(False)
    torch.backends.cuda.enable_cudnn_sdp(False)  # There is no cuDNN, so the flash kernel is counted.
    for name, answer in _ANSWERS.items():
        mock.patch(name, lambda *_, answer=answer: answer).start()  # A Mock would keep its tensors.
    flag = torch.zeros((), device="cuda")

    def kernel(*args: object, **options: object) -> None:
        flag.neg_()

    mock.patch("maml.kernels.triton.launch._jitted", return_value=defaultdict(lambda: kernel)).start()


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


def costs(build: Callable[[], Step], rounds: int) -> list[str]:
    """The peak includes the model and its data."""
    gc.collect()
    before, step = torch.cuda.memory_allocated(), build()
    for _ in range(_WARM_STEPS):
        step()
    torch.cuda.reset_peak_memory_stats()
    seconds = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = perf_counter()
        step()
        seconds.append(perf_counter() - start)
    peak = (torch.cuda.max_memory_allocated() - before) / 2**30
    return [f"{launches(step):,}", str(waits(step)), f"{min(seconds) * 1e3:.1f}", f"{peak:.2f}"]


def rows_of(workload: Workload, rounds: int) -> list[list[str]]:
    setting, policy = Setting(torch.device("cuda")), maml.Policy()
    builds = {
        PLAIN: lambda: workload.peers[PLAIN](setting),
        OURS: lambda: under(policy, workload.ours(setting)),
    }
    if workload.compiled:  # A CUDA graph holds these launches, and would hide them from the counters.
        builds["cleaned graph"] = lambda: under(policy, maml.compile(workload.ours(setting), backend="graph"))
    rows = [[workload.name, name, *costs(build, rounds)] for name, build in builds.items()]
    print(f"{workload.name}\n\n{policy.report()}\n", flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.launches", description=__doc__)
    default = ["attention-bf16", "gpt2"]
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=default, metavar="NAME")
    parser.add_argument("--rounds", type=int, default=5, help="timed steps of each (default: 5)")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    if not getattr(_SIMULATOR, "VALUES", True):
        _do_without_values()
    rows = [row for name in args.only for row in rows_of(WORKLOADS[name], max(1, args.rounds))]
    print(markdown_table(["workload", "contender", "launches", "waits", "least host ms", "peak GiB"], rows))


if __name__ == "__main__":
    main()
