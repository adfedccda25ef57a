"""The host's time for a step under the policy, over stock PyTorch's: python -m benchmarks.host

A GPU runs behind the host, so a step is timed up to its last launch, with the device idle at the start.
"""

import argparse
from statistics import median
from time import perf_counter

import torch

from benchmarks.catalogue import WORKLOADS
from benchmarks.tables import markdown_table
from benchmarks.workload import PLAIN, Setting, under
from maml import Policy

_WARM_STEPS = 20


def host_seconds(name: str, device: torch.device, rounds: int) -> list[list[float]]:
    """Stock's and ours, in turns. For a meta-gradient, stock's is `vmap`, the quickest for a host."""
    workload, setting = WORKLOADS[name], Setting(device)
    stock = workload.peers.get("stock vmap", workload.peers[PLAIN])
    # Both keep to cuDNN, so that the difference is the policy's own cost.
    steps = [stock(setting), under(Policy(deterministic=True), workload.ours(setting))]
    seconds: list[list[float]] = [[] for _ in steps]
    for _ in range(_WARM_STEPS + rounds):
        for step, times in zip(steps, seconds, strict=True):
            torch.cuda.synchronize(device)
            start = perf_counter()
            step()
            times.append(perf_counter() - start)
    return [times[_WARM_STEPS:] for times in seconds]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    default = ["critic", "resnet18-step", "resnet18-hvp", "omniglot-5"]
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=default, metavar="NAME")
    parser.add_argument("--rounds", type=int, default=100, help="timed steps of each (default: 100)")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    rows = []
    for name in args.only:
        stock, ours = host_seconds(name, torch.device("cuda"), max(1, args.rounds))
        ratio = median(a / b for a, b in zip(ours, stock, strict=True))
        rows.append([name, f"{median(ours) * 1e3:.2f}", f"{median(stock) * 1e3:.2f}", f"{ratio:.2f}"])
    print(markdown_table(["workload", "maml, ms", "stock, ms", "ratio"], rows))


if __name__ == "__main__":
    main()
