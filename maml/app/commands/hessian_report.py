"""What ``maml hessian`` found, as plain values for its JSON file and as tables."""

import textwrap
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from maml.curvature.hutchinson import Estimate
from maml.tables import text_table
from maml.training.landscape import (
    Spectrum,
    explain_overshoot,
    mean_density,
    mean_estimate,
    stability_numbers,
)

FORMAT = "maml hessian 1"
_STABILITY = "inner_lr_times_top_eigenvalue"
_LAYERS_SHOWN = 12
_LINE = 100


def summarise(spectra: Sequence[Spectrum]) -> dict[str, Any]:
    """One section of the report: the means over its landscapes, and each one's own values."""
    grid, density = mean_density(spectra)
    return {
        "size": spectra[0].size,
        "loss": fmean(s.loss for s in spectra),
        # One rank may be negative on one task and positive on the next, and those must not cancel.
        "eigenvalue_magnitudes": [
            fmean(map(abs, rank)) for rank in zip(*(s.eigenvalues for s in spectra), strict=True)
        ],
        "top_eigenvalue": fmean(s.top for s in spectra),
        **_inner_loop(spectra),
        "converged": all(s.converged for s in spectra),
        **_trace(mean_estimate([s.trace for s in spectra])),
        "layers": {
            name: _trace(mean_estimate([s.layers[name] for s in spectra])) for name in spectra[0].layers
        },
        "each": [
            {
                "loss": s.loss,
                "eigenvalues": s.eigenvalues,
                "residuals": s.residuals,
                "top_eigenvalue": s.top,
                "converged": s.converged,
                **_trace(s.trace),
            }
            for s in spectra
        ],
        "density": {"grid": grid, "density": density},
    }


def _inner_loop(spectra: Sequence[Spectrum]) -> dict[str, Any]:
    if not (descents := [s.descent for s in spectra if s.descent]):
        return {}
    numbers = stability_numbers(spectra)
    return {
        _STABILITY: fmean(numbers),
        f"{_STABILITY}_worst": max(numbers),
        "adapting": {
            "size": descents[0].size,
            "top_eigenvalue": fmean(descent.top for descent in descents),
            "same_parameters": descents[0].in_spectrum,
        },
        "overshoot": explain_overshoot(spectra) or None,
    }


def _trace(trace: Estimate) -> dict[str, float]:
    return {"trace": trace.estimate, "trace_standard_error": trace.standard_error}


def as_tables(report: dict[str, Any]) -> str:
    names = [name.replace("_", " ") for name in report["sections"]]
    sections = list(report["sections"].values())
    first = sections[0]
    rows = [["loss", *(_number(s["loss"]) for s in sections)]]
    for rank in range(len(first["eigenvalue_magnitudes"])):
        label = "eigenvalue" if len(first["each"]) == 1 else "magnitude of eigenvalue"
        rows.append([f"{label} {rank + 1}", *(_eigenvalue(section, rank) for section in sections)])
    rows.append(["trace", *map(_with_error, sections)])
    rows.append(["top (highest) eigenvalue", *(_number(s["top_eigenvalue"]) for s in sections)])
    if _STABILITY in first:
        product = "inner rate x top eigenvalue"
        if not first["adapting"]["same_parameters"]:
            product = "inner rate x that eigenvalue"
            label = f"top eigenvalue in the {first['adapting']['size']:,} that adapt"
            rows.append([label, *(_number(s["adapting"]["top_eigenvalue"]) for s in sections)])
        rows.append([product, *(f"{s[_STABILITY]:.3g}" for s in sections)])
        rows.append(["  on the worst task", *(f"{s[f'{_STABILITY}_worst']:.3g}" for s in sections)])
    subject = f"{first['size']:,} parameters" + (", mean over tasks" if len(first["each"]) > 1 else "")

    largest = sorted(first["layers"], key=lambda name: -abs(first["layers"][name]["trace"]))[:_LAYERS_SHOWN]
    layers = [
        [name, *(_with_error(s["layers"][name]) for s in sections)]
        for name in first["layers"]
        if name in largest
    ]
    heading = "trace by layer"
    if len(layers) < len(first["layers"]):
        heading += f", largest {len(layers)} of {len(first['layers'])}"
    blank = [""] * (len(names) + 1)
    table = text_table([subject, *names], [*rows, blank, [heading, *blank[1:]], *layers])
    return "\n\n".join([table, *_remarks(report)])


def _eigenvalue(section: dict[str, Any], rank: int) -> str:
    values = [each["eigenvalues"][rank] for each in section["each"]]
    if len(values) == 1:
        return _number(values[0])
    negative = sum(value < 0 for value in values)
    return _number(section["eigenvalue_magnitudes"][rank]) + (
        f" (negative on {negative})" if negative else ""
    )


def _with_error(values: dict[str, Any]) -> str:
    return f"{_number(values['trace'])} +/- {_number(values['trace_standard_error'], 2)}"


def _number(value: float, digits: int = 4) -> str:
    """Thousands are easier to compare without an exponent."""
    return f"{float(f'{value:.{digits}g}'):,.7g}"


def _remarks(report: dict[str, Any]) -> list[str]:
    remarks = [
        f"The curvature {name.replace('_', ' ')} could not be measured. {reason}"
        for name, reason in report["failures"].items()
    ]
    if not all(section["converged"] for section in report["sections"].values()):
        remarks.append(
            "Some eigenvalues did not converge; the JSON file has their residuals. "
            "Raise tolerance, or ask for fewer eigenvalues."
        )
    if overshoot := report["sections"].get("before_adapting", {}).get("overshoot"):
        remarks.append(textwrap.fill(overshoot, _LINE))
    return remarks
