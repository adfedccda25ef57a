"""Time this library beside its peers, and print Markdown tables."""

import argparse

import torch

from benchmarks import curvature, tables
from benchmarks.catalogue import SCALED, WORKLOADS
from benchmarks.measure import Measurement, check, interleaved, measure, warm
from benchmarks.memory import peak_bytes
from benchmarks.workload import FORCED, OURS, Setting

GROWTH = "growth"


def compare(name: str, args: argparse.Namespace) -> tuple[tables.Results, float]:
    names = [contender for contender in WORKLOADS[name].contenders if args.routes or contender not in FORCED]
    results, floor = measure(WORKLOADS[name], names, args.device, args.rounds)
    for contender, result in results.items():
        if args.memory and contender not in FORCED:
            result.peak_bytes = peak_bytes(name, contender, args.device)
    print(f"\n{name}\n\n{tables.contenders(results)}", flush=True)
    if wrong := [ours for ours in (OURS, *FORCED) if ours in results and not results[ours].correct]:
        raise SystemExit(f"On {name}, the gradient of {wrong[0]} is wrong.")
    return results, floor


def grow(args: argparse.Namespace) -> None:
    results: dict[str, Measurement] = {}
    steps = {}
    for workload in (WORKLOADS["mini-imagenet"], *SCALED.values()):
        results[workload.name] = check(workload, [OURS], args.device)[OURS]
        if not results[workload.name].correct:
            raise SystemExit(f"On {workload.name}, the gradient of {OURS} is wrong.")
        steps[workload.name] = workload.contenders[OURS](Setting(args.device))
        warm(steps[workload.name], args.device)
    for name, seconds in interleaved(steps, args.device, min(args.rounds, 3)).items():
        results[name].seconds = seconds
        results[name].peak_bytes = peak_bytes(name, OURS, args.device) if args.memory else None
    print(f"\n{GROWTH}\n\n{tables.growth(results)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = [*WORKLOADS, GROWTH, curvature.NAME]
    parser.add_argument(
        "--only", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names)
    )
    parser.add_argument(
        "--rounds", type=int, default=9, help="fewest timed runs of each contender (default: 9)"
    )
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--no-memory", dest="memory", action="store_false", help="skip peak memory")
    parser.add_argument("--no-routes", dest="routes", action="store_false", help="skip the forced routes")
    args = parser.parse_args()
    args.rounds = max(2, args.rounds)
    print(f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads")
    done = {}
    for name in args.only:
        try:
            if name == GROWTH:
                grow(args)
            elif name == curvature.NAME:
                curvature.run(args.device, args.rounds)
            else:
                done[name] = compare(name, args)
        except ImportError as error:
            print(f"Skipping {name} ({error})")
    if done:
        print(f"\nsummary\n\n{tables.summary(done)}")


if __name__ == "__main__":
    main()
