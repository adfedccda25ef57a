"""The spectrum plot of ``maml hessian``. It uses no pyplot, so no window opens."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from maml.training.landscape import STABILITY_LIMIT

_DENSITY, _LIMIT = "#0072b2", "#d55e00"


def draw_spectra(report: dict[str, Any], title: str) -> Figure:
    """One panel a section, each on its own scale: adapting can shrink a spectrum a hundredfold."""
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


def _draw_section(axes: Axes, section: dict[str, Any], inner_lr: float | None) -> None:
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
