"""What this machine's kernels can and cannot do: the founding cases, in stock PyTorch and on each route."""

import math
import textwrap
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import torch

from maml.diagnosis.doctor import machine
from maml.diagnosis.doctor.reported_failures import CASES, Case, Results
from maml.diagnosis.doctor.worker import Worker, WorkerLost
from maml.errors import PolicyWarning
from maml.kernels.kernel import clock
from maml.kernels.routes import KERNEL_ROUTES
from maml.policy.policy import Policy
from maml.policy.report import Report

ROUTES = ("stock", *KERNEL_ROUTES, "auto")
SECONDS_PER_TRIAL = 45
# Case 2 at full size holds under 3 GiB on one thread, and the doctor takes half of what is free at most.
_FREE_BYTES_FOR_FULL = 8 * 2**30
# TF32 keeps 10 bits of each factor, and a float32 sum over the pixels of case 2 may keep fewer.
TOLERANCE = 2e-2
# Beside a run this long the cost of loading kernels is small, so it is not repeated.
_LONG_SECONDS = 5.0

_say = partial(print, flush=True)


@dataclass(frozen=True)
class Trial:
    #: Why it failed, or None.
    failure: str | None
    #: The largest relative error among the case's results.
    error: float | None = None
    seconds: float | None = None
    report: Report | None = None


def examine(device: torch.device, *, full: bool) -> bool:
    """Print the examination, each row as it ends. Returns whether `auto` passed every case."""
    for heading, line in machine.describe_machine(device).items():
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


def reference(case: Case, size: int) -> Results:
    """Stock PyTorch in float64 on the CPU, where none of the reported failures occurs."""
    with Policy("stock"):
        results = case.set_up(size, torch.float64, torch.device("cpu"))()
    return {name: value.detach() for name, value in results.items()}


def relative_errors(results: Results, expected: Results) -> dict[str, float]:
    """Per result, the norm of the difference over that of the reference. A wrong shape or NaN is infinite."""
    errors = dict.fromkeys(expected, math.inf)
    for name, right in expected.items():
        if results[name].shape == right.shape:
            error = float((results[name].detach().to(right) - right).norm() / right.norm())
            errors[name] = math.inf if math.isnan(error) else error
    return errors


def run_trial(case: Case, size: int, route: str, device: torch.device, expected: Results) -> Trial:
    """The second of two float32 runs, each under a new policy. The first one loads the kernels."""
    first = _run_once(case, size, route, device, expected)
    if first.failure or (first.seconds or 0) > _LONG_SECONDS:
        return first
    return _run_once(case, size, route, device, expected)


def _run_once(case: Case, size: int, route: str, device: torch.device, expected: Results) -> Trial:
    policy = Policy(route)
    try:
        computation = case.set_up(size, torch.float32, device)
        start = _now(device)
        with warnings.catch_warnings(action="ignore", category=PolicyWarning), policy:  # The report has them.
            results = computation()
        # Waiting for the device also brings out a late fault while it can still be blamed on this trial.
        seconds = _now(device) - start
        errors = relative_errors(results, expected)
    except Exception as error:
        return Trial(f"{type(error).__name__}: {error}".strip(), report=policy.report())
    worst = max(errors, key=errors.__getitem__)
    wrong = f"Wrong values: '{worst}' is off by {errors[worst]:.1e}, and {TOLERANCE:.0e} is allowed."
    return Trial(wrong if errors[worst] > TOLERANCE else None, errors[worst], seconds, policy.report())


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return clock()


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
