"""The density of the eigenvalues, by stochastic Lanczos quadrature.

Only three vectors per probe are held. Lost orthogonality makes copies of a node, but they share its
weight, so the quadrature stays right.
"""

from dataclasses import dataclass
from math import sqrt

import torch
from torch import Tensor

from maml.curvature.basis import norm, project_out, signs
from maml.curvature.products import Products

_WIDTHS_IN_THE_RANGE = 100
_WIDTHS_IN_A_MARGIN = 5


@dataclass(frozen=True)
class Density:
    """The density of a matrix's eigenvalues.

    Attributes:
        grid: Evenly spaced points that cover the spectrum.
        density: The density at each point of `grid`. Its area is 1.
        nodes: The quadrature's estimates of where eigenvalues lie, in rising order.
        weights: The share of the eigenvalues at each node. They add up to 1.
        width: The standard deviation of the Gaussian that blurs the weights into `density`.
    """

    grid: Tensor
    density: Tensor
    nodes: Tensor
    weights: Tensor
    width: float


def quadrature(
    matrix: Products, steps: int, probes: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Nodes in rising order, and weights that add up to 1."""
    rules = []
    for start in range(0, probes, matrix.group):
        rows = signs(matrix.space.empty(min(matrix.group, probes - start)), generator)
        rules += _rules(matrix, rows.div_(sqrt(matrix.space.size)), steps)
    nodes, weights = (torch.cat(parts) for parts in zip(*rules, strict=True))
    order = nodes.argsort()
    return nodes[order], weights[order] / probes


def blurred(nodes: Tensor, weights: Tensor, width: float | None, points: int) -> Density:
    low, high = float(nodes[0]), float(nodes[-1])
    if width is None:
        width = (max(high - low, abs(low), abs(high)) or 1.0) / _WIDTHS_IN_THE_RANGE
    # Two spare cells at each end, so that a coarse grid loses no mass.
    margin = _WIDTHS_IN_A_MARGIN * width + 2 * (high - low) / points
    grid = torch.linspace(low - margin, high + margin, points, dtype=nodes.dtype, device=nodes.device)
    cell = grid[1] - grid[0]
    # The mass in each cell, since a narrow peak could fall between two points.
    edges = torch.cat([grid - cell / 2, grid[-1:] + cell / 2])
    masses = torch.special.ndtr((edges[:, None] - nodes) / width).diff(dim=0) @ weights
    return Density(grid, masses / cell, nodes, weights, width)


def _rules(matrix: Products, current: Tensor, steps: int) -> list[tuple[Tensor, Tensor]]:
    """A Gauss rule for each row of `current`. The rows step together, to share their passes over the data."""
    previous, following = torch.zeros_like(current), torch.empty_like(current)
    chains: list[tuple[list[float], list[float]]] = [([], []) for _ in current]
    running = chains
    for _ in range(steps):
        matrix.multiply_rows(current, following)
        alive = []
        for place, (alphas, betas) in enumerate(running):
            row = following[place]
            beta = betas[-1] if betas else 0.0
            row.sub_(previous[place], alpha=beta)
            alphas.append(float(project_out(current[place][None], row[None])))
            betas.append(norm(row))
            # Otherwise the probe has no part outside the eigenvectors found so far.
            if betas[-1] > 10 * torch.finfo(row.dtype).eps * max(map(abs, alphas + betas)):
                row /= betas[-1]
                alive.append(place)
        previous, current, following = current, following, previous
        if not alive:
            break
        if len(alive) < len(running):
            previous, current, following = previous[alive], current[alive], following[alive]
            running = [running[place] for place in alive]
    return [_gauss_rule(alphas, betas[:-1]) for alphas, betas in chains]


def _gauss_rule(alphas: list[float], betas: list[float]) -> tuple[Tensor, Tensor]:
    main, below = (torch.tensor(values, dtype=torch.float64, device="cpu") for values in (alphas, betas))
    nodes, vectors = torch.linalg.eigh(main.diag() + below.diag(-1))
    return nodes, vectors[0].square()
