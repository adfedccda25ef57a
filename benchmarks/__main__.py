"""Time this library beside its peers, and print Markdown tables."""

import argparse
import subprocess
import sys
import traceback
from collections.abc import Sequence
from contextlib import nullcontext

import torch

from benchmarks import curvature, tables, training_steps
from benchmarks.catalogue import LONG, SCALED, WORKLOADS
from benchmarks.measure import BrokenDevice, Measurement, check, interleaved, measure, on_one_thread, warm
from benchmarks.memory import peak_bytes
from benchmarks.workload import COMPILED, FORCED, OURS, Setting, Workload
from maml.kernels.refusals import is_healthy
from maml.training.precision import rounding_as

GROWTH, LONG_LOOP = "growth", "long-loop"


def compare(name: str, args: argparse.Namespace) -> tuple[tables.Results, float]:
    left_out = [*args.without, *(() if args.routes else FORCED)]
    names = [contender for contender in WORKLOADS[name].contenders if contender not in left_out]
    small = WORKLOADS[name].small
    with on_one_thread() if small else nullcontext():
        results, floor = measure(WORKLOADS[name], names, args.device, args.rounds)
    for contender, result in results.items():
        if args.memory and contender not in FORCED and not (small or result.failure):
            result.peak_bytes = peak_bytes(name, contender, args.device)
    print(f"\n{name}\n\n{tables.contenders(results)}", flush=True)
    return results, floor


def faults(name: str, results: tables.Results) -> list[str]:
    """Ours alone. A forced route may be refused, as stock PyTorch may, but must not be wrong."""
    return [
        f"On {name}, " + (f"{ours} raised." if result.failure else f"the gradient of {ours} is wrong.")
        for ours, result in results.items()
        if not result.correct and (ours in (OURS, COMPILED) or (ours in FORCED and not result.failure))
    ]


def grow(title: str, workloads: Sequence[Workload], args: argparse.Namespace) -> None:
    results: dict[str, Measurement] = {}
    steps = {}
    for workload in workloads:
        # A long loop draws dropout masks, so no peer would give its gradient. The tests check that.
        results[workload.name] = (
            check(workload, [OURS], args.device)[OURS] if workload.peers else Measurement()
        )
        if workload.peers and not results[workload.name].correct:
            raise RuntimeError(faults(workload.name, {OURS: results[workload.name]})[0])
        steps[workload.name] = workload.contenders[OURS](Setting(args.device))
        if workload.peers:
            warm(steps[workload.name], args.device)
    for name, seconds in interleaved(steps, args.device, min(args.rounds, 3)).items():
        results[name].seconds = seconds
        results[name].peak_bytes = peak_bytes(name, OURS, args.device) if args.memory else None
    print(f"\n{title}\n\n{tables.growth(results)}", flush=True)


def run(args: argparse.Namespace) -> list[str]:
    """Every workload, whatever became of the one before. Returns what went wrong."""
    done, found = {}, []
    for place, name in enumerate(args.only):
        try:
            if name == GROWTH:
                grow(name, [WORKLOADS["mini-imagenet"], *SCALED.values()], args)
            elif name == LONG_LOOP:
                grow(name, list(LONG.values()), args)
            elif name == curvature.NAME:
                curvature.run(args.device, args.rounds)
            elif name == training_steps.NAME:
                training_steps.run(args.device, args.rounds)
            elif WORKLOADS[name].needs_gpu and args.device.type != "cuda":
                print(f"Skipping {name} (it needs a GPU)")
            else:
                done[name] = compare(name, args)
                found += faults(name, done[name][0])
        except ImportError as error:
            print(f"Skipping {name} ({error})")
        except BrokenDevice as broken:
            print(f"\n{name}\n\n{broken}, which broke the device. A new process goes on.", flush=True)
            if broken.contender == OURS:
                found.append(f"On {name}, {OURS} raised.")
            else:
                found += in_new_process(args, [name], [*args.without, broken.contender])
        except Exception as error:
            traceback.print_exc()
            found.append(f"{name} failed: {error}")
        if not is_healthy(args.device):
            found += in_new_process(args, args.only[place + 1 :], args.without)
            break
    if done:
        print(f"\nsummary\n\n{tables.summary(done)}")
    return found


def in_new_process(args: argparse.Namespace, only: list[str], without: list[str]) -> list[str]:
    command = [sys.executable, "-u", "-m", "benchmarks", f"--device={args.device}", f"--rounds={args.rounds}"]
    command += ["--no-memory"] * (not args.memory) + ["--no-routes"] * (not args.routes)
    failed = only and subprocess.run([*command, "--without", *without, "--only", *only]).returncode
    return [f"The process for {', '.join(only)} failed."] if failed else []


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = [*WORKLOADS, training_steps.NAME, GROWTH, LONG_LOOP, curvature.NAME]
    parser.add_argument(
        "--only", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names)
    )
    parser.add_argument(
        "--rounds", type=int, default=9, help="fewest timed runs of each contender (default: 9)"
    )
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--no-memory", dest="memory", action="store_false", help="skip peak memory")
    parser.add_argument("--no-routes", dest="routes", action="store_false", help="skip the forced routes")
    parser.add_argument("--without", nargs="*", default=[], metavar="CONTENDER", help="leave these out")
    args = parser.parse_args(arguments)
    if OURS in args.without:
        parser.error(f"{OURS} cannot be left out")
    args.rounds = max(2, args.rounds)
    print(
        f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads, float32 without TF32"
    )
    # TF32 would move the gradients by more than a wrong formula may.
    with rounding_as("fp32", args.device):
        if found := run(args):
            raise SystemExit("\n".join(found))


if __name__ == "__main__":
    main()
