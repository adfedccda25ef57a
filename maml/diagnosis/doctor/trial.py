"""Run one founding case on one route, and hold its values against float64."""

import math
import warnings
from dataclasses import dataclass

import torch

from maml.diagnosis.doctor.reported_failures import Case, Results
from maml.errors import PolicyWarning
from maml.kernels.kernel import clock
from maml.policy.policy import Policy
from maml.policy.report import Report

# TF32 keeps 10 bits of each factor, and a float32 sum over the pixels of case 2 may keep fewer.
TOLERANCE = 2e-2
# Beside a run this long the cost of loading kernels is small, so it is not repeated.
_LONG_SECONDS = 5.0


@dataclass(frozen=True)
class Trial:
    #: Why it failed, or None.
    failure: str | None
    #: The largest relative error among the case's results.
    error: float | None = None
    seconds: float | None = None
    report: Report | None = None


def reference(case: Case, size: int) -> Results:
    """Stock PyTorch in float64 on the CPU, where none of the reported failures occurs."""
    with Policy("stock"):
        results = case.prepare(size, torch.float64, torch.device("cpu"))()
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
        computation = case.prepare(size, torch.float32, device)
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
