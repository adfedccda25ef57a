"""What this machine's kernels can and cannot do: the founding cases, in stock PyTorch and on each route."""

import textwrap
from collections.abc import Callable
from contextlib import closing
from functools import partial

import torch

from maml.diagnosis.doctor import machine
from maml.diagnosis.doctor.machine import describe_machine
from maml.diagnosis.doctor.reported_failures import CASES
from maml.diagnosis.doctor.trial import TOLERANCE, Trial, reference, run_trial
from maml.diagnosis.doctor.worker import Worker, WorkerLost
from maml.kernels.routes import KERNEL_ROUTES

ROUTES = ("stock", *KERNEL_ROUTES, "auto")
SECONDS_PER_TRIAL = 45
# Case 2 at full size holds under 3 GiB on one thread, and the doctor takes half of what is free at most.
_FREE_BYTES_FOR_FULL = 8 * 2**30

_say = partial(print, flush=True)


def examine(device: torch.device, *, full: bool) -> bool:
    """Print the examination, each row as it ends. Returns whether `auto` passed every case."""
    for heading, line in describe_machine(device).items():
        _say(f"{heading:<10}{line}")
    _say(
        f"\nFloat32 on {device}, against stock PyTorch in float64 on the CPU. "
        f"A relative error up to {TOLERANCE:.0e} passes.\n\n"
        + _columns("route", "result", "error", "ms", "what ran")
    )
    free = machine.available()
    why_reduced = _why_not_full(device, free) if full else "full=true runs every case at full size"
    full = why_reduced is None
    trials: dict[tuple[int, str], Trial] = {}
    with closing(Worker(None if free is None else free // 2)) as worker:
        for number, case in enumerate(CASES, 1):
            size = case.full_size if full else case.quick_size
            reduced = "" if size == case.full_size else f" (reduced from {case.full_size})"
            _say(f"{number}. {case.name}, size {size}{reduced}")
            expected = reference(case, size)
            for route in ROUTES:
                run = partial(run_trial, case, size, route, device, expected)
                # At the quick sizes a CPU has no context to break and no memory to exhaust.
                trials[number, route] = isolated(worker, run) if full or device.type != "cpu" else run()
                _say(_row(route, trials[number, route]))

    for (number, route), trial in trials.items():
        if explanation := _explanation(trial):
            _say(f"\nCase {number}, {route}:\n{textwrap.indent(explanation, '    ')}")
    if not full:
        _say(f"\nSome sizes were reduced: {why_reduced}.")
    failed = [str(number) for (number, route), trial in trials.items() if route == "auto" and trial.failure]
    _say(f"\nauto FAILED case {', '.join(failed)}." if failed else f"\nauto passed all {len(CASES)} cases.")
    return not failed


def _why_not_full(device: torch.device, free: int | None) -> str | None:
    if free is None:
        # On CUDA the host computes only the reference, whose size is known.
        return "memory cannot be watched on this system" if device.type == "cpu" else None
    if free < _FREE_BYTES_FOR_FULL:
        return f"full size needs {_FREE_BYTES_FOR_FULL >> 30} GiB of free memory, not {free / 2**30:.1f}"
    return None


def isolated(worker: Worker, run: Callable[[], Trial]) -> Trial:
    """Run a trial in a process where none has failed: any failure may have broken the CUDA context."""
    try:
        trial = worker.call(run, SECONDS_PER_TRIAL)
    except WorkerLost as reason:
        return Trial(str(reason))
    if trial.failure:
        worker.close()
    return trial


def _row(route: str, trial: Trial) -> str:
    error = "-" if trial.error is None else f"{trial.error:.0e}"
    time = "-" if trial.seconds is None else f"{trial.seconds * 1e3:.1f}"
    return _columns(route, "FAIL" if trial.failure else "pass", error, time, _what_ran(trial))


def _columns(route: str, result: str, error: str, time: str, ran: str) -> str:
    return f"    {route:<12}{result:<8}{error:>5}{time:>10}  {ran}"


def _what_ran(trial: Trial) -> str:
    report = trial.report
    if report is None:
        return "-"
    if report.route == "stock":
        return "PyTorch's own choice"
    ran = [row.kernel for row in report.rows] + [f"{note.subject}: {note.remark}" for note in report.notes]
    if report.fallbacks:
        ran.append(f"{report.fallbacks} of {sum(report.calls_by_route.values())} calls fell back")
    return "; ".join(dict.fromkeys(ran)) or "-"


def _explanation(trial: Trial) -> str:
    if trial.failure:
        return trial.failure
    moved = [row for row in trial.report.rows if row.reason.startswith("fallback")] if trial.report else []
    return "\n".join(
        f"The {row.direction} of {row.shape} ran on {row.route} ({row.reason})." for row in moved
    )
