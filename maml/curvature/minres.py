"""MINRES (Paige and Saunders, 1975), for symmetric systems with eigenvalues of both signs.

Lanczos steps make the matrix tridiagonal, and one reflection a step keeps the QR factors of that, so the
iterate with the least residual follows from a few vectors.
"""

from collections.abc import Callable
from math import hypot

import torch
from torch import Tensor

from maml.curvature.basis import norm, project_out
from maml.curvature.solver import Solved

_ROUNDINGS_IN_A_STEP = 4


def minres(
    multiply: Callable[[Tensor], Tensor],
    right_sides: Tensor,
    *,
    iterations: int,
    damping: float,
    tolerance: float,
) -> Solved:
    """Solve (A + damping I) x = b from x = 0 for each row b, where `multiply` applies A to some rows.

    A system stops at its tolerance, or where rounding would spoil more than further steps could gain, as
    it does when the matrix is singular.
    """
    goal = max(tolerance, torch.finfo(right_sides.dtype).eps)
    systems = [_System(row, damping) for row in right_sides]
    for _ in range(iterations):
        running = [system for system in systems if system.residual > goal and not system.stuck]
        if not running:
            break
        products = multiply(torch.stack([system.vector for system in running]))
        for system, product in zip(running, products, strict=True):
            system.step(product)
    return Solved(
        {"rows": torch.stack([system.solution * system.length for system in systems])},
        torch.tensor([system.residual for system in systems], device="cpu"),
        torch.tensor([system.negative for system in systems], device="cpu"),
        torch.tensor([system.steps for system in systems], device="cpu"),
    )


class _System:
    """One system, with its right side divided by `length`. `step` takes the matrix times `vector`."""

    def __init__(self, right_side: Tensor, damping: float) -> None:
        self.length = norm(right_side)
        self.vector, self.solution = right_side / (self.length or 1.0), torch.zeros_like(right_side)
        self.residual, self.steps, self.negative, self.stuck = float(self.length > 0), 0, False, False
        self._damping, self._rounding = damping, torch.finfo(right_side.dtype).eps
        # The Lanczos vector before this one, their coupling, and the matrix's norm as far as it has shown.
        self._previous, self._beta, self._scale = torch.zeros_like(right_side), 0.0, 0.0
        # The latest reflection, and the next column's two entries above the diagonal before it applies.
        self._cos, self._sin, self._far, self._near = -1.0, 0.0, 0.0, 0.0
        self._older, self._newer = torch.zeros_like(right_side), torch.zeros_like(right_side)

    def step(self, product: Tensor) -> None:
        following = product.sub(self._previous, alpha=self._beta)
        alpha = float(project_out(self.vector[None], following[None]))
        beta = norm(following)
        self._scale = max(self._scale, hypot(alpha, beta, self._beta), abs(self._damping))
        alpha += self._damping  # A shift leaves the Lanczos vectors as they are.
        above = self._cos * self._near + self._sin * alpha
        pivot = self._sin * self._near - self._cos * alpha
        # The tridiagonal matrix is positive definite for as long as these have opposite signs.
        self.negative |= self._cos * pivot >= 0
        self.steps += 1
        diagonal = hypot(pivot, beta)
        direction = self._older.mul_(-self._far).sub_(self._newer, alpha=above).add_(self.vector)
        # A cosine measures a step's gain. With both signs in the spectrum, every other one may be zero.
        gain = max(abs(pivot), abs(self._cos) * diagonal if self.steps > 1 else diagonal)
        # The rounding of the solution grows with the direction, which has no bound near a null vector.
        if gain <= _ROUNDINGS_IN_A_STEP * self._rounding * self._scale * norm(direction):
            self.stuck = True
            return
        self._far, self._near = self._sin * beta, -self._cos * beta
        self._cos, self._sin = pivot / diagonal, beta / diagonal
        self._older, self._newer = self._newer, direction.div_(diagonal)
        self.solution.add_(direction, alpha=self._cos * self.residual)
        self.residual *= self._sin
        self._previous, self.vector, self._beta = self.vector, following.div_(beta or 1.0), beta
