"""Time this library beside its peers, and print a Markdown table per workload."""

import argparse

import torch

from benchmarks import meta_workloads
from benchmarks.measure import Measurement, measure
from benchmarks.workload import OURS
from maml.tables import markdown_table

WORKLOADS = {workload.name: workload for workload in meta_workloads.WORKLOADS}


def table(results: dict[str, Measurement]) -> str:
    peers = {name: result for name, result in results.items() if name != OURS and result.correct}
    fastest = min(peers, key=lambda name: peers[name].median)
    rows = [
        [
            name,
            f"{result.median * 1e3:.0f} ± {result.spread * 1e3:.0f}",
            f"{peers[fastest].median / result.median:.2f}x",
            f"{result.error:.0e}" + ("" if result.correct else " (wrong)"),
        ]
        for name, result in results.items()
    ]
    columns = ["contender", "ms", f"speed against {fastest}", "gradient error"]
    return markdown_table(columns, rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), metavar="WORKLOAD")
    parser.add_argument("--rounds", type=int, default=9, help="timed runs of each contender (default: 9)")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    print(f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads")
    for name in args.only:
        results = measure(WORKLOADS[name], torch.device(args.device), max(2, args.rounds))
        print(f"\n{name}\n\n{table(results)}", flush=True)
        if not results[OURS].correct:
            raise SystemExit(f"{OURS} gave a wrong gradient on {name}.")


if __name__ == "__main__":
    main()
