"""Linear systems in a damped matrix: some at a time, each checked by its true residual."""

from dataclasses import dataclass
from math import inf
from typing import Any

import torch
from torch import Tensor

from maml.curvature.basis import norm
from maml.curvature.minres import minres
from maml.curvature.products import Products, Progress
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
class Outcome:
    solution: Tensors
    residual: float = inf
    negative_curvature: bool = False
    iterations: int = 0
    # Why the solve failed, or empty if it converged.
    advice: str = ""


@dataclass(frozen=True)
class Solver:
    matrix: Products
    damping: float
    indefinite: bool
    tolerance: float
    most: int
    progress: Progress | None

    def solve(self, vectors: list[Tensors]) -> list[Outcome]:
        """The vectors of a group step together, to share their passes over the data."""
        size = self.matrix.group
        groups = (vectors[start : start + size] for start in range(0, len(vectors), size))
        return [outcome for group in groups for outcome in self._solve_group(group)]

    def _solve_group(self, vectors: list[Tensors]) -> list[Outcome]:
        """Solve, and solve again for the true residual, from which the recurrence's own drifts."""
        b = self.matrix.space.stacked(vectors)
        # Scale the right side to 1, so that the squares of a tiny gradient do not vanish.
        scales = b.abs().amax(dim=1, keepdim=True)
        b /= torch.where(scales > 0, scales, 1)
        x, outcomes = torch.zeros_like(b), [Outcome({}) for _ in b]
        rows, left = list(range(len(b))), b
        goal = self.tolerance / 2  # This leaves room for the residual's drift.
        while rows:
            allowed = self.most - max(outcomes[row].iterations for row in rows)
            solved = self._iterate(left, allowed, goal)
            tried = solved.solution["rows"].add_(x[rows])
            left = self._multiply(tried).add_(tried, alpha=self.damping).neg_().add_(b[rows])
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
                outcome.advice = self._advice(outcome, ran_out=taken == allowed, drifted=drifted)
                if outcome.advice == ROUNDING and residual < min(before, 1) / 2:
                    again.append(place)
            rows, left = [rows[place] for place in again], left[again]
            goal = self.tolerance / 2 / max((outcomes[row].residual for row in rows), default=1)
        for outcome, solution in zip(outcomes, x.mul_(scales), strict=True):
            outcome.solution = self.matrix.space.unflatten(solution)
        return outcomes

    def _iterate(self, b: Tensor, iterations: int, goal: float) -> Solved:
        if self.indefinite:
            return minres(self._multiply, b, iterations=iterations, damping=self.damping, tolerance=goal)
        return conjugate_gradients(
            lambda x: {"rows": self._multiply(x["rows"])},
            {"rows": b},
            iterations=iterations,
            damping=self.damping,
            tolerance=goal,
            per_task=True,
        )

    def _multiply(self, rows: Tensor) -> Tensor:
        """Multiply the rows, skipping the zero rows of systems that have stopped."""
        products, live = torch.zeros_like(rows), rows.any(dim=1)
        wanted = rows[live]
        products[live] = self.matrix.multiply_rows(wanted, torch.empty_like(wanted), self.progress)
        return products

    def _advice(self, outcome: Outcome, *, ran_out: bool, drifted: bool) -> str:
        if outcome.negative_curvature and not self.indefinite:
            return _NEGATIVE
        if outcome.residual <= self.tolerance:
            return ""
        if ran_out:
            return _TOO_FEW
        return ROUNDING if drifted else _SINGULAR


def gathered(outcomes: list[Outcome], solution: Tensors | list[Tensors]) -> Solution:
    residuals = [each.residual for each in outcomes]
    return Solution(
        solution,
        residual=max(residuals, default=0.0),
        converged=not any(each.advice for each in outcomes),
        negative_curvature=any(each.negative_curvature for each in outcomes),
        iterations=max((each.iterations for each in outcomes), default=0),
        residuals=residuals,
    )


def explain_failure(outcomes: list[Outcome]) -> str:
    failed = [each for each in outcomes if each.advice]
    worst = max(failed, key=lambda each: each.residual)
    which = f" for {len(failed)} of {len(outcomes)} vectors: the worst" if len(outcomes) > 1 else ": the"
    return (
        f"The solve did not converge{which} residual is {worst.residual:.2g} after {worst.iterations} "
        f"iterations. {' '.join(dict.fromkeys(each.advice for each in failed))}"
    )
