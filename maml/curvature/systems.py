"""Linear systems in a damped matrix: some at a time, each checked by its true residual."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor

from maml.curvature.basis import norm
from maml.curvature.minres import minres
from maml.curvature.products import Products
from maml.curvature.solver import Solved, conjugate_gradients
from maml.functional.weights import Tensors

ROUNDING = "Rounding stands in the way: raise the tolerance, or use float64."
_SINGULAR = (
    "The matrix is singular, or too nearly so for its rounding: change the damping, raise the tolerance, "
    "or use float64."
)
_NEGATIVE = (
    "It met zero or negative curvature: raise the damping, pass indefinite=True, or use maml.GaussNewton."
)
_TOO_FEW = "Raise max_iterations or the damping."


@dataclass(frozen=True)
class Solution:
    """What `solve` found for one vector b or for several.

    Attributes:
        solution: Each x, in the form in which the vectors were given.
        residual: The largest of `residuals`.
        converged: Whether every system met the tolerance.
        negative_curvature: Whether any system met a direction whose curvature is not positive. Conjugate
            gradients stop there, and MINRES goes on.
        iterations: The most iterations that any system took.
        residuals: Each system's `‖b - (H + damping I) x‖ / ‖b‖`, measured by one more product.
    """

    solution: Any
    residual: float
    converged: bool
    negative_curvature: bool
    iterations: int
    residuals: list[float]


@dataclass
class _Outcome:
    solution: Tensors
    residual: float = inf
    negative_curvature: bool = False
    iterations: int = 0
    # Why the solve failed, or empty if it converged.
    advice: str = ""


def solve(
    matrix: Products, vectors: list[Tensors], damping: float, indefinite: bool, tolerance: float, most: int
) -> tuple[Solution, str]:
    """The solutions as a list, and the text of a warning unless all have converged."""
    outcomes: list[_Outcome] = []
    # The vectors of a group step together, to share their passes over the data.
    for start in range(0, len(vectors), matrix.group):
        b = matrix.space.stacked(vectors[start : start + matrix.group])
        outcomes += _solve_rows(matrix, b, damping, indefinite, tolerance, most)
    residuals, failed = [each.residual for each in outcomes], [each for each in outcomes if each.advice]
    result = Solution(
        [each.solution for each in outcomes],
        residual=max(residuals, default=0.0),
        converged=not failed,
        negative_curvature=any(each.negative_curvature for each in outcomes),
        iterations=max((each.iterations for each in outcomes), default=0),
        residuals=residuals,
    )
    if not failed:
        return result, ""
    worst = max(failed, key=lambda each: each.residual)
    which = f" for {len(failed)} of {len(outcomes)} vectors: the worst" if len(outcomes) > 1 else ": the"
    return result, (
        f"The solve did not converge{which} residual is {worst.residual:.2g} after {worst.iterations} "
        f"iterations. {' '.join(dict.fromkeys(each.advice for each in failed))}"
    )


def _solve_rows(
    matrix: Products, b: Tensor, damping: float, indefinite: bool, tolerance: float, most: int
) -> list[_Outcome]:
    """Solve, and solve again for the true residual, from which the recurrence's own drifts."""
    method, multiply = minres if indefinite else _conjugate_gradients, partial(_multiply, matrix)
    # Scale the right side to 1, so that the squares of a tiny gradient do not vanish.
    scales = b.abs().amax(dim=1, keepdim=True)
    b /= torch.where(scales > 0, scales, 1)
    x, outcomes = torch.zeros_like(b), [_Outcome({}) for _ in b]
    rows, left = list(range(len(b))), b
    goal = tolerance / 2  # This leaves room for the residual's drift.
    while rows:
        allowed = most - max(outcomes[row].iterations for row in rows)
        solved = method(multiply, left, iterations=allowed, damping=damping, tolerance=goal)
        tried = solved.solution["rows"].add_(x[rows])
        left = multiply(tried).add_(tried, alpha=damping).neg_().add_(b[rows])
        again = []
        for place, row in enumerate(rows):
            outcome, taken = outcomes[row], int(solved.iterations[place])
            before, residual = outcome.residual, norm(left[place]) / (norm(b[row]) or 1.0)
            if residual < before:
                x[row], outcome.residual = tried[place], residual
            outcome.iterations += taken
            outcome.negative_curvature |= bool(solved.negative_curvature[place])
            claimed = float(solved.residual[place])
            drifted = claimed * min(before, 1) < residual / 2 or claimed <= torch.finfo(b.dtype).eps
            if outcome.negative_curvature and not indefinite:
                outcome.advice = _NEGATIVE
            elif outcome.residual <= tolerance:
                outcome.advice = ""
            else:
                outcome.advice = _TOO_FEW if taken == allowed else ROUNDING if drifted else _SINGULAR
            if outcome.advice == ROUNDING and residual < min(before, 1) / 2:
                again.append(place)
        rows, left = [rows[place] for place in again], left[again]
        goal = tolerance / 2 / max((outcomes[row].residual for row in rows), default=1)
    for outcome, solution in zip(outcomes, x.mul_(scales), strict=True):
        outcome.solution = matrix.space.unflatten(solution)
    return outcomes


def _conjugate_gradients(multiply: Callable[[Tensor], Tensor], b: Tensor, **settings: Any) -> Solved:
    """With the arguments of `minres`."""
    return conjugate_gradients(
        lambda x: {"rows": multiply(x["rows"])}, {"rows": b}, per_task=True, **settings
    )


def _multiply(matrix: Products, rows: Tensor) -> Tensor:
    """Multiply the rows, skipping the zero rows of systems that have stopped."""
    products, live = torch.zeros_like(rows), rows.any(dim=1)
    wanted = rows[live]
    products[live] = matrix.multiply_rows(wanted, torch.empty_like(wanted))
    return products
