"""What ``maml hessian`` found, as plain values for its JSON file, as tables and as a plot."""

import textwrap
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from maml.curvature.hutchinson import Estimate
from maml.tables import text_table
from maml.training.landscape import (
    STABILITY_KEY,
    STABILITY_LIMIT,
    Spectrum,
    explain_overshoot,
    mean_density,
    mean_estimate,
    stability_figures,
)

FORMAT = "maml hessian 1"
_LAYERS_SHOWN = 12
_LINE = 100
_DENSITY, _LIMIT = "#0072b2", "#d55e00"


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
            name: _trace(mean_estimate([s.trace.per_layer[name] for s in spectra]))
            for name in spectra[0].trace.per_layer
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
    return {
        **stability_figures(spectra),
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
    if STABILITY_KEY in first:
        product = "inner rate x top eigenvalue"
        if not first["adapting"]["same_parameters"]:
            product = "inner rate x that eigenvalue"
            label = f"top eigenvalue in the {first['adapting']['size']:,} that adapt"
            rows.append([label, *(_number(s["adapting"]["top_eigenvalue"]) for s in sections)])
        rows.append([product, *(f"{s[STABILITY_KEY]:.3g}" for s in sections)])
        rows.append(["  on the worst task", *(f"{s[f'{STABILITY_KEY}_worst']:.3g}" for s in sections)])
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


def draw_spectra(report: dict[str, Any], title: str) -> Any:
    """One panel a section, each on its own scale: adapting can shrink a spectrum a hundredfold."""
    from matplotlib.figure import Figure  # It takes half a second, which --help should not wait for.

    sections = report["sections"]
    figure = Figure(figsize=(max(8, 5.5 * len(sections)), 4.2), layout="constrained")
    figure.suptitle(title, fontsize=10, parse_math=False, wrap=True)
    panels = figure.subplots(1, len(sections), squeeze=False)[0]
    for axes, (name, section) in zip(panels, sections.items(), strict=True):
        axes.set_title(name.replace("_", " "), fontsize=10)
        _draw_section(axes, section, report.get("inner_lr"))
    keys = {line.get_label(): line for axes in panels for line in axes.lines}
    figure.legend(handles=list(keys.values()), loc="outside lower center", ncols=3, frameon=False)
    return figure


def _draw_section(axes: Any, section: dict[str, Any], inner_lr: float | None) -> None:
    grid, density = (np.array(section["density"][key]) for key in ("grid", "density"))
    # The bulk near zero is nearly everything, and the axis must reach down to one lone eigenvalue.
    peak = density.max()
    floor = peak / (30 * section["size"] * len(section["each"]))
    several = len(section["each"]) > 1
    label = "density, mean over tasks" if several else "density"
    axes.fill_between(grid, floor, density.clip(floor), color=_DENSITY, alpha=0.2, linewidth=0)
    axes.plot(grid, density.clip(floor / 10), color=_DENSITY, linewidth=1, label=label)
    found = [value for each in section["each"] for value in each["eigenvalues"]]
    label = "each task's largest eigenvalues" if several else "largest eigenvalues"
    axes.plot(
        found, [0.025] * len(found), "k|", markersize=9, transform=axes.get_xaxis_transform(), label=label
    )
    # The limit says nothing about the spectrum of other parameters than those that adapt.
    if inner_lr and "adapting" in section and section["adapting"]["same_parameters"]:
        limit = STABILITY_LIMIT / inner_lr
        # A limit far to the right would squeeze the spectrum into a line.
        if limit < grid[-1] + (grid[-1] - grid[0]):
            axes.axvline(
                limit, color=_LIMIT, linestyle="--", linewidth=1, label=f"2 / inner rate = {limit:.3g}"
            )
    axes.set(yscale="log", ylim=(floor, 5 * peak), xlabel="eigenvalue", ylabel="density")
