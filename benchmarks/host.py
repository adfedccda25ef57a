"""The host's time for a step under the policy, over stock PyTorch's: python -m benchmarks.host

A GPU runs behind the host, so a step is timed up to its last launch, with the device idle at the start.
"""

import argparse
from statistics import median
from time import perf_counter

import torch

from benchmarks.catalogue import WORKLOADS
from benchmarks.workload import PLAIN, Setting, under
from maml import Policy
from maml.tables import markdown_table

_WARM_STEPS = 20


def host_seconds(name: str, device: torch.device, rounds: int) -> list[list[float]]:
    """Ours and stock's, in turns."""
    workload, setting = WORKLOADS[name], Setting(device)
    # Both sides keep to cuDNN, so that the difference is the policy's own cost.
    steps = [under(Policy(deterministic=True), workload.ours(setting)), workload.peers[PLAIN](setting)]
    seconds: list[list[float]] = [[], []]
    for _ in range(_WARM_STEPS + rounds):
        for step, times in zip(steps, seconds, strict=True):
            torch.cuda.synchronize(device)
            start = perf_counter()
            step()
            times.append(perf_counter() - start)
    return [times[_WARM_STEPS:] for times in seconds]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    default = ["critic", "resnet18-step", "resnet18-hvp"]
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=default, metavar="NAME")
    parser.add_argument("--rounds", type=int, default=100, help="timed steps of each (default: 100)")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    rows = []
    for name in args.only:
        ours, stock = host_seconds(name, torch.device("cuda"), max(1, args.rounds))
        ratio = median(a / b for a, b in zip(ours, stock, strict=True))
        rows.append([name, f"{median(ours) * 1e3:.2f}", f"{median(stock) * 1e3:.2f}", f"{ratio:.2f}"])
    print(markdown_table(["workload", "maml, ms", "stock, ms", "ratio"], rows))


if __name__ == "__main__":
    main()
