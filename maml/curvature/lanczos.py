"""The eigenpairs at an end of the spectrum, by block Lanczos with thick restarts.

SciPy's ARPACK would hold its basis on the host and take one vector per pass over the data. Like any
single-vector Lanczos, it can also miss the copies of a repeated eigenvalue.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import sqrt
from typing import Literal

import torch
from torch import Tensor

from maml.curvature.basis import combine, norm, project_out
from maml.curvature.products import Products
from maml.functional.weights import Tensors

# Limits on the basis's size, which give way if the method needs more rows.
_BASIS_BYTES = 512 * 2**20
_ROOMY_BASIS = 96
# Never stop at once: any vector is nearly an eigenvector of a large matrix that is mostly weight decay.
_FEWEST_STEPS = 5
_ROUNDINGS_IN_A_PRODUCT = 100
# How much a warm start outweighs any other direction. An eigenvalue that has overtaken it by less than about
# this many tolerances can hide in the residual, so a start is never taken as it is.
_HEAD_START = 30

Which = Literal["largest", "highest", "lowest"]
Rank = Callable[[Tensor], Tensor]
# The eigenvalues for which this is greatest come first.
RANKS: dict[Which, Rank] = {"largest": torch.abs, "highest": torch.positive, "lowest": torch.neg}


@dataclass(frozen=True)
class Eigenpairs:
    """The eigenvalues and eigenvectors that `top_eigenpairs` found.

    Attributes:
        values: The eigenvalues with their signs, the most extreme first.
        vectors: A unit vector for each, as a dict by parameter name.
        residuals: Each pair's `‖Hv - λv‖`. An eigenvalue's error is at most that, and usually far less.
        converged: Whether all pairs met the tolerance.
        products: The number of matrix-vector products that the search took.
    """

    values: Tensor
    vectors: list[Tensors]
    residuals: Tensor
    converged: bool
    products: int


@dataclass(frozen=True)
class _Ritz:
    values: Tensor
    # One row for each value, in terms of the basis.
    vectors: Tensor
    residuals: Tensor
    # The share of each residual that more steps can remove. The rest is rounding.
    removable: Tensor
    # The largest magnitude seen so far, to which the rounding of a product is in proportion.
    scale: float


def top_eigenpairs(
    matrix: Products,
    k: int,
    rank: Rank,
    start: Tensor | None,
    tolerance: float,
    most: int,
    generator: torch.Generator,
) -> Eigenpairs:
    """A block of b vectors finds an eigenvalue at most b times, so it is widened on finding that many.

    The rows of `start` are unit vectors that may be near the wanted ones.
    """
    space, rounding = matrix.space, matrix.batched.rounding
    width, products = min(k, 2), 0
    while True:
        krylov, steps = _Krylov(matrix, k, width, rank, start, generator), 0
        while True:
            products += krylov.step(most - products)
            steps += 1
            if krylov.done < k:
                continue
            ritz = krylov.ritz()
            # An eigenvalue near zero cannot be known better than the largest one is rounded.
            limits = (tolerance * ritz.values[:k].abs()).clamp(
                min=min(tolerance, _ROUNDINGS_IN_A_PRODUCT * rounding) * ritz.scale
            )
            met = ritz.residuals[:k] <= limits
            ripe = steps >= _FEWEST_STEPS or krylov.done == space.size
            if products >= most or (
                ripe and (met | (ritz.removable[:k] <= rounding / 10 * ritz.scale)).all()
            ):
                break
            krylov.make_room(ritz)
        complete = krylov.done == space.size or not _may_hide_copies(ritz, k, width, rank, rounding)
        if complete or most - products < k:
            break
        width = min(k, 2 * width)
        del krylov
    vectors = combine(krylov.basis[: krylov.done], ritz.vectors[:k], space.empty(k))
    return Eigenpairs(
        values=ritz.values[:k].to(space.dtype),
        vectors=[space.unflatten(row) for row in vectors],
        residuals=ritz.residuals[:k].to(space.dtype),
        converged=bool(met.all()) and ripe and complete,
        products=products,
    )


def _may_hide_copies(ritz: _Ritz, k: int, width: int, rank: Rank, rounding: float) -> bool:
    """Whether an eigenvalue occurs as often as the block is wide, and one more would change the result."""
    values = ritz.values[:k]
    blur = ritz.residuals[:k] + 10 * rounding * ritz.scale
    copies = ((values[:, None] - values).abs() <= 2 * (blur[:, None] + blur)).sum(1)
    return width < k and bool(((copies >= width) & (rank(values) - rank(values[-1]) > blur + blur[-1])).any())


class _Krylov:
    """An orthonormal basis V of `size` rows, the first `done` of them multiplied: H V[j] = Σ T[j, i] V[i]."""

    def __init__(
        self,
        matrix: Products,
        k: int,
        width: int,
        rank: Rank,
        start: Tensor | None,
        generator: torch.Generator,
    ) -> None:
        space = matrix.space
        self._matrix, self._k, self._width, self._generator = matrix, k, width, generator
        self._rank, self._scale = rank, 0.0
        rows = max(2 * k + 4 * width + 4, min(_ROOMY_BASIS + 2 * k, _BASIS_BYTES // space.bytes))
        self.basis = space.empty(min(rows, space.size + width))
        self._t = torch.zeros(len(self.basis), len(self.basis), dtype=torch.float64, device="cpu")
        self.done = self.size = 0
        for _ in range(width):
            self._append_random(start)

    def step(self, most: int) -> int:
        """Multiply the waiting rows, and append what is new in the products. Returns their number."""
        start, old = self.done, self.size
        count = min(old - start, most)
        new = self._matrix.multiply_rows(self.basis[start : start + count], self.basis[old : old + count])
        t = self._t[start : start + count]
        # Project out the latest rows first. They hold nearly all the overlap, so one full pass then suffices.
        recent = max(0, start - self._width)
        t[:, recent:old] += project_out(self.basis[recent:old], new)
        lengths = [norm(row) for row in new]
        t[:, :old] += project_out(self.basis[:old], new)
        for row, coefficients, length in zip(new, t, lengths, strict=True):
            if self.size == self._matrix.space.size:
                coefficients[: self.size] += project_out(self.basis[: self.size], row[None])[0]
                continue
            if self.size > old:
                coefficients[old : self.size] += project_out(self.basis[old : self.size], row[None])[0]
            if not self._append(length, coefficients):
                self._append_random()
        self.done += count
        return count

    def ritz(self) -> _Ritz:
        t = self._t[: self.done, : self.size]
        square = t[:, : self.done]
        values, vectors = torch.linalg.eigh((square + square.T) / 2)
        order = self._rank(values).argsort(descending=True, stable=True)
        values, vectors = values[order], vectors.T[order]
        errors = vectors @ t
        errors[:, : self.done] -= values[:, None] * vectors
        self._scale = max(self._scale, float(values.abs().max()))  # A restart may drop the largest.
        residuals = errors.norm(dim=1).clamp(min=self._matrix.batched.rounding * self._scale)
        return _Ritz(values, vectors, residuals, errors[:, self.done :].norm(dim=1), self._scale)

    def make_room(self, ritz: _Ritz) -> None:
        """Once the basis is full, shrink it to the best Ritz vectors and the waiting rows."""
        waiting = self.size - self.done
        if self.size + waiting <= len(self.basis):
            return
        kept = self._k + (self.done - self._k) // 3
        best = ritz.vectors[:kept]
        t = best @ self._t[: self.done, : self.size]
        combine(self.basis[: self.done], best, self.basis[:kept])
        for place in range(waiting):
            self.basis[kept + place] = self.basis[self.done + place]
        self._t.zero_()
        self._t[:kept, : kept + waiting] = torch.cat([t[:, : self.done] @ best.T, t[:, self.done :]], dim=1)
        self.done, self.size = kept, kept + waiting

    def _append(self, before: float, coefficients: Tensor) -> bool:
        """Orthonormalise the next row, of length `before` until its last projection. False if it vanishes."""
        row = self.basis[self.size]
        for _ in range(3):
            length = norm(row)
            if length == 0:
                break
            if length > before / 2:  # Otherwise rounding may have spoilt orthogonality.
                row /= length
                coefficients[self.size] = length
                self.size += 1
                return True
            coefficients[: self.size] += project_out(self.basis[: self.size], row[None])[0]
            before = length
        return False

    def _append_random(self, near: Tensor | None = None) -> None:
        """Append a row of uniform numbers, as random signs can be exactly orthogonal to an eigenvector."""
        row = self.basis[self.size]
        while True:
            draw = torch.rand(len(row), generator=self._generator, dtype=torch.float32, device="cpu")
            before = norm(row.copy_(draw).sub_(0.5))
            if near is not None:
                # A random vector's part along any one direction, times the head start.
                length = _HEAD_START * before / sqrt(len(row))
                mix = torch.randn(len(near), generator=self._generator, dtype=torch.float64, device="cpu")
                for vector, share in zip(near, (length * mix / mix.norm()).tolist(), strict=True):
                    row.add_(vector, alpha=share)
                before = norm(row)
            if self.size:
                project_out(self.basis[: self.size], row[None])
            if self._append(before, torch.zeros_like(self._t[0])):
                return
