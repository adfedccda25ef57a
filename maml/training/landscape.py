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
from maml.curvature.hutchinson import Estimate
from maml.curvature.lanczos import Eigenpairs
from maml.functional.objective import Objective
from maml.randomness import RandomState, seeded, stream

#: Gradient descent on a quadratic diverges once its rate times the top eigenvalue passes this.
STABILITY_LIMIT = 2.0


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

    def hessian(self, parameters: Sequence[str] | None = None, *, shift: float = 0.0) -> Hessian:
        """Plus ``shift`` times the identity."""

        def shifted(model: nn.Module, batch: Any) -> Tensor:
            loss: Tensor = self.loss.fn(model, batch)
            return loss + shift / 2 * sum(parameter.square().sum() for parameter in model.parameters())

        loss = Objective(shifted) if shift else self.loss
        return Hessian(self.model, loss, [self.batch], parameters=parameters or self.parameters)


def repeating(fn: Callable[[Any, Any], Tensor], device: torch.device, seed: int, index: int = 0) -> Objective:
    """``fn(model, batch)`` with the same dropout masks and noise on every call, and no stream moved.

    Eval mode would also repeat, but it would switch batch norm to other statistics than training uses.
    """

    def loss(model: Any, batch: Any) -> Tensor:
        with seeded(device, seed, "landscape", index), RandomState() as named, named.watching():
            return fn(model, batch)

    return Objective(loss)


_GRID_POINTS = 1024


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
class Spectrum:
    size: int
    loss: float
    #: By magnitude, with their signs.
    eigenvalues: list[float]
    residuals: list[float]
    #: The highest eigenvalue, which alone limits a step's length. A negative one may be larger in magnitude.
    top: float
    converged: bool
    trace: Estimate
    layers: dict[str, Estimate]
    grid: list[float]
    density: list[float]
    inner_lr: float | None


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

    def eigenpairs(matrix: Hessian, count: int) -> Eigenpairs:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # The result says so.
            return matrix.top_eigenpairs(count, tolerance=effort.tolerance, seed=seed, progress=progress)

    pairs = eigenpairs(hessian, min(effort.eigenvalues, size))
    top, converged = pairs.values.max().item(), pairs.converged
    if top < 0 and len(pairs.values) < size:
        # Shifted until none is negative, the highest eigenvalue is also the largest in magnitude.
        shift = -pairs.values.min().item()
        highest = eigenpairs(landscape.hessian(parameters, shift=shift), 1)
        top, converged = highest.values.item() - shift, converged and highest.converged
    trace = hessian.trace(probes=effort.probes, seed=seed, progress=progress)
    if effort.density_steps:
        found = hessian.density(
            steps=effort.density_steps, probes=effort.density_probes, seed=seed, progress=progress
        )
        grid, density = found.grid.tolist(), found.density.tolist()
    return Spectrum(
        size=size,
        loss=hessian.loss,
        eigenvalues=pairs.values.tolist(),
        residuals=pairs.residuals.tolist(),
        top=top,
        converged=converged,
        trace=trace,
        layers=trace.per_layer,
        grid=grid,
        density=density,
        inner_lr=landscape.inner_lr,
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
    return [s.inner_lr * s.top for s in spectra if s.inner_lr is not None]
