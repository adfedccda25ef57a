"""A job's loss on fixed data, and measuring its curvature."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from maml.curvature.hessian import ConvergenceWarning, Hessian
from maml.curvature.hutchinson import Estimate, Trace
from maml.curvature.lanczos import Eigenpairs, Which
from maml.curvature.space import select
from maml.functional.objective import Objective
from maml.functional.weights import Rebindable
from maml.randomness import RandomState, seeded, stream

#: Gradient descent on a quadratic diverges once its rate times the top eigenvalue passes this.
STABILITY_LIMIT = 2.0
STABILITY_KEY = "inner_lr_times_top_eigenvalue"
_GRID_POINTS = 1024


@dataclass(frozen=True)
class Landscape:
    model: nn.Module
    #: It must repeat.
    loss: Objective
    batch: Any
    #: The rate of an inner loop that takes plain gradient steps on this loss.
    inner_lr: float | None = None
    #: The parameters that those steps move. None means every trainable one.
    parameters: tuple[str, ...] | None = None
    #: Gives the loss where that inner loop ends.
    adapted_loss: Callable[[], float] | None = None

    def value(self) -> float:
        """It may not be finite, which a `Hessian` refuses. The model's buffers stay as they are."""
        model = Rebindable(self.model)
        loss = model.run(model.trainable, model.copy_buffers(), lambda: self.loss.fn(self.model, self.batch))
        return float(loss.detach())

    def hessian(self, parameters: Sequence[str] | None = None) -> Hessian:
        return Hessian(self.model, self.loss, [self.batch], parameters=parameters or self.parameters)


def repeating(fn: Callable[[Any, Any], Tensor], device: torch.device, seed: int, index: int = 0) -> Objective:
    """``fn(model, batch)`` with the same dropout masks and noise on every call, and no stream moved.

    Eval mode would also repeat, but it would switch batch norm to other statistics than training uses.
    """

    def loss(model: Any, batch: Any) -> Tensor:
        with seeded(device, seed, "landscape", index), RandomState() as named, named.watching():
            return fn(model, batch)

    return Objective(loss)


@dataclass(frozen=True)
class Effort:
    eigenvalues: int
    tolerance: float
    probes: int
    #: 0 leaves the density out.
    density_steps: int = 0
    density_probes: int = 1

    def shared_among(self, landscapes: int) -> "Effort":
        """The error of a mean depends on the number of random vectors in all. One gives no error bar."""
        probes, density_probes = (math.ceil(n / landscapes) for n in (self.probes, self.density_probes))
        return replace(self, probes=max(2, probes), density_probes=density_probes)

    @property
    def expected_products(self) -> int:
        return 10 + 4 * self.eigenvalues + self.probes + self.density_steps * self.density_probes


@dataclass(frozen=True)
class Descent:
    """An inner loop of plain gradient steps, and the curvature in just the parameters that it moves."""

    rate: float
    size: int
    top: float
    #: Whether these are the parameters of the spectrum too.
    in_spectrum: bool
    adapted_loss: float | None


@dataclass(frozen=True)
class Spectrum:
    size: int
    loss: float
    #: By magnitude, with their signs.
    eigenvalues: list[float]
    residuals: list[float]
    #: The highest eigenvalue, which alone limits a step's length. A negative one may be larger in magnitude.
    top: float
    converged: bool
    trace: Trace
    grid: list[float]
    density: list[float]
    descent: Descent | None


def measure(
    landscape: Landscape,
    effort: Effort,
    *,
    seed: int,
    index: int,
    parameters: Sequence[str] | None = None,
    progress: Callable[[], None] | None = None,
) -> Spectrum:
    """Landscapes with different ``index`` get different random vectors."""
    hessian, seed = landscape.hessian(parameters), stream(seed, "probes", index).initial_seed()
    size, grid, density = hessian.shape[0], [], []

    def eigenpairs(matrix: Hessian, count: int, which: Which) -> Eigenpairs:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # The result says so.
            return matrix.top_eigenpairs(
                count, which=which, tolerance=effort.tolerance, seed=seed, progress=progress
            )

    pairs = eigenpairs(hessian, min(effort.eigenvalues, size), "largest")
    top, converged = pairs.values.max().item(), pairs.converged
    if top < 0 and len(pairs.values) < size:
        highest = eigenpairs(hessian, 1, "highest")
        top, converged = highest.values.item(), converged and highest.converged
    trace = hessian.trace(probes=effort.probes, seed=seed, progress=progress)
    if effort.density_steps:
        found = hessian.density(
            steps=effort.density_steps, probes=effort.density_probes, seed=seed, progress=progress
        )
        grid, density = found.grid.tolist(), found.density.tolist()
    loss, names, descent = hessian.loss, hessian.parameter_names, None
    del hessian  # Its graph need not be held beside the next.
    if landscape.inner_lr is not None:
        moving, moving_top = select(Rebindable(landscape.model), landscape.parameters), top
        if not (same := list(moving) == names):
            highest = eigenpairs(landscape.hessian(), 1, "highest")
            moving_top, converged = highest.values.item(), converged and highest.converged
        end = landscape.adapted_loss() if landscape.adapted_loss else None
        descent = Descent(landscape.inner_lr, sum(p.numel() for p in moving.values()), moving_top, same, end)
    return Spectrum(
        size=size,
        loss=loss,
        eigenvalues=pairs.values.tolist(),
        residuals=pairs.residuals.tolist(),
        top=top,
        converged=converged,
        trace=trace,
        grid=grid,
        density=density,
        descent=descent,
    )


def mean_estimate(estimates: Sequence[Estimate]) -> Estimate:
    """The error is that of the random vectors alone, which differ from one landscape to the next."""
    error = math.hypot(*(each.standard_error for each in estimates)) / len(estimates)
    return Estimate(fmean(each.estimate for each in estimates), error)


def mean_density(spectra: Sequence[Spectrum]) -> tuple[list[float], list[float]]:
    """A grid that covers them all, and the mean density on it."""
    if len(spectra) == 1:
        return spectra[0].grid, spectra[0].density
    edges = np.linspace(min(s.grid[0] for s in spectra), max(s.grid[-1] for s in spectra), _GRID_POINTS + 1)
    masses = np.zeros(_GRID_POINTS)
    for spectrum in spectra:
        # Through the running integral, so that a spectrum narrower than one cell keeps its mass.
        grid, density = np.array(spectrum.grid), np.array(spectrum.density)
        below = np.concatenate([[0], np.cumsum(np.diff(grid) * (density[1:] + density[:-1]) / 2)])
        masses += np.diff(np.interp(edges, grid, below))
    return ((edges[1:] + edges[:-1]) / 2).tolist(), (masses / np.diff(edges) / len(spectra)).tolist()


def stability_numbers(spectra: Sequence[Spectrum]) -> list[float]:
    """Inner rate times top eigenvalue, of each landscape that an inner loop descends."""
    return [s.descent.rate * s.descent.top for s in spectra if s.descent]


def stability_figures(spectra: Sequence[Spectrum]) -> dict[str, float]:
    numbers = stability_numbers(spectra)
    return {STABILITY_KEY: fmean(numbers), f"{STABILITY_KEY}_worst": max(numbers)} if numbers else {}


def explain_overshoot(spectra: Sequence[Spectrum]) -> str:
    """Empty unless the rate is above the limit and adapting does raise the loss.

    The limit alone is that of a quadratic. Healthy runs pass it many times over, as cross-entropy flattens.
    """
    numbers = stability_numbers(spectra)
    ends = [s.descent.adapted_loss for s in spectra if s.descent and s.descent.adapted_loss is not None]
    above = sum(number > STABILITY_LIMIT for number in numbers)
    if not above or not ends:
        return ""
    before, after = fmean(s.loss for s in spectra), sum(ends) / len(ends)
    if after <= before:
        return ""
    end = f"to {after:.3g}" if math.isfinite(after) else "until it is not finite"
    return (
        f"The inner loop overshoots: adapting raises the mean support loss from {before:.3g} {end}, and "
        f"inner rate times top eigenvalue is above {STABILITY_LIMIT:g} on {above} of {len(numbers)} tasks "
        f"(worst {max(numbers):.3g}). Lower algorithm.inner_lr."
    )
