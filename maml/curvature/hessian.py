"""The Hessian and the Gauss-Newton matrix of a loss over some batches, without forming either."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING, Any, overload

import torch
from torch import Tensor, nn

from maml.curvature import density, hutchinson, lanczos
from maml.curvature.basis import norm
from maml.curvature.batched_loss import BatchedLoss
from maml.curvature.batches import Batches, BatchSize
from maml.curvature.graphs import Build, gauss_newton_graph, hessian_graph
from maml.curvature.products import Products, Progress
from maml.curvature.solver import conjugate_gradients
from maml.curvature.space import checked, unstacked
from maml.errors import UserError
from maml.functional.objective import Loss
from maml.functional.trees import recording
from maml.functional.weights import Tensors
from maml.policy.borrowing import borrowing
from maml.validation import Range, check_count, check_number

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator


class ConvergenceWarning(UserWarning):
    """An iteration stopped short of its tolerance. Its result says so too, in `converged`."""


@dataclass(frozen=True)
class Solution:
    """`residual` is ‖b - (H + damping I) x‖ / ‖b‖, measured by one more product."""

    solution: Tensors
    residual: float
    converged: bool
    negative_curvature: bool
    iterations: int


class _Matrix:
    _build: Build

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Loss,
        batches: Any,
        *,
        parameters: str | Iterable[str] | None = None,
        memory_budget: float | None = None,
        batch_size: BatchSize | None = None,
    ) -> None:
        if memory_budget not in (None, inf) and not Range(0).holds(memory_budget):
            raise UserError(f"memory_budget must be a number of bytes, such as 2e9, not {memory_budget!r}.")
        if parameters is not None:
            alone = isinstance(parameters, str) or not isinstance(parameters, Iterable)
            parameters = [parameters] if alone else list(parameters)  # type: ignore[list-item]
        self._model, self._loss_fn, self._patterns, self._budget = model, loss_fn, parameters, memory_budget
        self._products: Products | None = None
        with borrowing(self._model), recording():
            self._batches = Batches(batches, loss_fn, batch_size)
        self._current()

    @property
    def shape(self) -> tuple[int, int]:
        size = self._current().space.size
        return size, size

    @property
    def parameter_names(self) -> list[str]:
        """The keys of a vector, in the order in which `to_scipy` flattens it."""
        return list(self._current().space.parameters)

    @property
    def loss(self) -> float:
        """The mean loss over the batches."""
        survey = self._current().survey
        return survey.mean(survey.losses)

    @property
    def keeps_graphs(self) -> bool:
        """Whether products reuse the first-order graphs, or make one at a time."""
        return self._current().keeps_graphs

    @overload
    def __matmul__(self, vector: Mapping[str, Tensor]) -> Tensors: ...
    @overload
    def __matmul__(self, vector: Sequence[Mapping[str, Tensor]]) -> list[Tensors]: ...

    def __matmul__(self, vector: Any) -> Tensors | list[Tensors]:
        """Times a dict of tensors, a list of such dicts, or a dict of tensors stacked along a first axis."""
        with borrowing(self._model), recording():
            matrix = self._current()
            space = matrix.space
            listed = isinstance(vector, (list, tuple)) and all(hasattr(entry, "keys") for entry in vector)
            stacked = unstacked(vector, space.parameters)
            vectors = stacked or (vector if listed else [vector])
            vectors = [checked(entry, matrix.batched.model, space.parameters) for entry in vectors]
            products = [space.like_parameters(product) for product in matrix.multiply(vectors)]
            if stacked:
                return {name: torch.stack([product[name] for product in products]) for name in products[0]}
            return products if listed else products[0]

    def top_eigenpairs(
        self,
        k: int = 1,
        *,
        tolerance: float | None = None,
        max_products: int | None = None,
        seed: int = 0,
        progress: Progress | None = None,
    ) -> lanczos.Eigenpairs:
        """The `k` eigenvalues of largest magnitude, repeated ones as often as they occur, with vectors.

        Args:
            tolerance: For ‖Hv - λv‖ / |λ|, which bounds the relative error of λ. By default 1e-3 in
                float32 and 1e-8 in float64.
            max_products: Give up after this many, with a `ConvergenceWarning`. By default 500 + 20 k.
            progress: Called with no arguments after each product.
        """
        with borrowing(self._model), recording():
            matrix = self._current()
            if check_count("k", k) > matrix.space.size:
                raise UserError(f"k is {k}, but the matrix has only {matrix.space.size} eigenvalues.")
            tolerance = _tolerance(tolerance, matrix, 1e-3)
            most = 500 + 20 * k if max_products is None else check_count("max_products", max_products, k)
            pairs = lanczos.top_eigenpairs(
                matrix, int(k), tolerance, most, _generator(seed), _callback(progress)
            )
        if not pairs.converged:
            warnings.warn(
                f"The eigenvalues did not converge to {tolerance:g} in {pairs.products} products; the "
                f"largest residual is {pairs.residuals.max():.2g}. "
                + ("Raise max_products." if pairs.products + k > most else _ROUNDING),
                ConvergenceWarning,
                stacklevel=2,
            )
        return pairs

    def trace(
        self, *, probes: int = 100, seed: int = 0, progress: Progress | None = None
    ) -> hutchinson.Trace:
        """Hutchinson's estimate with its standard error, in all and per layer. One product per probe."""
        with borrowing(self._model), recording():
            return hutchinson.trace(
                self._current(), check_count("probes", probes), _generator(seed), _callback(progress)
            )

    def diagonal(
        self, *, probes: int = 100, exact: bool = False, seed: int = 0, progress: Progress | None = None
    ) -> hutchinson.Diagonal:
        """An estimate with standard errors at one product per probe, or `exact` at one per entry."""
        with borrowing(self._model), recording():
            if exact:
                return hutchinson.exact_diagonal(self._current(), _callback(progress))
            return hutchinson.diagonal(
                self._current(), check_count("probes", probes), _generator(seed), _callback(progress)
            )

    def density(
        self,
        *,
        steps: int = 64,
        probes: int = 4,
        width: float | None = None,
        points: int = 1024,
        seed: int = 0,
        progress: Progress | None = None,
    ) -> density.Density:
        """The density of the eigenvalues on a grid of `points`, from at most `steps * probes` products.

        `width` is the standard deviation of the blur, by default a hundredth of the spectrum's range.
        """
        width, points = (
            None if width is None else check_number("width", width, Range(above=0)),
            check_count("points", points, 8),
        )
        steps, probes = check_count("steps", steps), check_count("probes", probes)
        with borrowing(self._model), recording():
            rule = density.quadrature(self._current(), steps, probes, _generator(seed), _callback(progress))
            return density.blurred(*rule, width, points)

    def solve(
        self,
        vector: Mapping[str, Tensor],
        *,
        damping: float = 0.0,
        tolerance: float | None = None,
        max_iterations: int = 500,
        progress: Progress | None = None,
    ) -> Solution:
        """Solve (H + damping I) x = vector by conjugate gradients, which stop at negative curvature.

        `tolerance` is for the relative residual, by default 1e-4 in float32 and 1e-8 in float64. A solve
        that misses it gives its last iterate and a `ConvergenceWarning`.
        """
        damping = check_number("damping", damping, Range())
        iterations, progress = check_count("max_iterations", max_iterations), _callback(progress)
        with borrowing(self._model), recording():
            matrix = self._current()
            space, tolerance = matrix.space, _tolerance(tolerance, matrix, 1e-4)
            b = space.empty(1)
            space.write(checked(vector, matrix.batched.model, space.parameters), b[0])
            if not b.isfinite().all():
                raise UserError("The vector has entries that are not finite.")

            def multiply(x: Tensors) -> Tensors:
                return {"flat": matrix.multiply_rows(x["flat"], space.empty(1), progress)}

            # With room for the drift between the recurrence's residual and the true one.
            solved = conjugate_gradients(
                multiply, {"flat": b}, iterations=iterations, damping=damping, tolerance=tolerance / 2
            )
            x, scale = solved.solution["flat"], float(b.abs().max()) or 1.0
            error = multiply(solved.solution)["flat"].add_(x, alpha=damping).sub_(b)
            residual = norm(error[0] / scale) / (norm(b[0] / scale) or 1.0)
        negative, taken = bool(solved.negative_curvature), int(solved.iterations)
        result = Solution(
            space.unflatten(x[0]), residual, residual <= tolerance and not negative, negative, taken
        )
        if not result.converged:
            advice = "Raise max_iterations or the damping." if taken == iterations else _ROUNDING
            if negative:
                advice = "It met zero or negative curvature: raise the damping, or use maml.GaussNewton."
            warnings.warn(
                f"The solve did not converge: the residual is {residual:.2g} after {taken} iterations. "
                + advice,
                ConvergenceWarning,
                stacklevel=2,
            )
        return result

    def to_scipy(self) -> "LinearOperator":
        """A `scipy.sparse.linalg.LinearOperator` on the parameters, flattened and joined in their order."""
        import numpy as np
        from scipy.sparse.linalg import LinearOperator

        def multiply(columns: Any) -> Any:
            if np.iscomplexobj(columns):
                return multiply(columns.real) + 1j * multiply(columns.imag)
            with borrowing(self._model), recording():
                matrix = self._current()
                rows = torch.from_numpy(np.array(columns.reshape(len(columns), -1).T, order="C"))
                rows = rows.to(matrix.space.device, matrix.space.dtype)
                return matrix.multiply_rows(rows, torch.empty_like(rows)).cpu().numpy().T

        dtype = np.float64 if self._current().space.dtype == torch.float64 else np.float32
        return LinearOperator(self.shape, multiply, multiply, multiply, dtype=dtype, rmatmat=multiply)

    def _current(self) -> Products:
        with borrowing(self._model), recording():
            if self._products is None or not self._products.stamp.holds():
                self._products = None  # Frees the old graphs first.
                batched = BatchedLoss(self._model, self._loss_fn, self._batches, self._patterns, self._build)
                self._products = Products(batched, self._budget)
            return self._products


class Hessian(_Matrix):
    """The Hessian of the batch losses' mean, weighted by batch size. Leaves `model` as it was.

    Each call works on the model as it is then: after a change of weights, buffers or mode, the graphs are
    made anew. A loss that does not repeat raises a `UserError` that names the cause.

    Args:
        model: Any module. Frozen parameters are skipped, unused ones get zeros, tied ones stay tied.
        loss_fn: `loss_fn(output, targets)` giving the batch's mean, or an `Objective`.
        batches: One `(inputs, targets)`, a list of batches, a `DataLoader` or any other iterable.
        parameters: Names of parameters or of modules, or glob patterns. By default all trainable ones.
        memory_budget: Bytes for first-order graphs that are kept between products. If they do not all fit,
            each product makes them one at a time. By default a lone batch's graph is kept, and several
            may take 256 MiB, or an eighth of a GPU.
        batch_size: A function from a batch to its weight. By default the length of its targets.

    Example:
        >>> model, x, y = nn.Linear(1, 1, bias=False), torch.tensor([[3.0]]), torch.zeros(1, 1)
        >>> Hessian(model, nn.MSELoss(), (x, y)).top_eigenpairs(1).values
        tensor([18.])
    """

    _build = staticmethod(hessian_graph)


class GaussNewton(_Matrix):
    """Jᵀ A J, where J is the Jacobian of the model's outputs and A the loss's Hessian in those outputs.

    It has no negative eigenvalue if the loss is convex in the outputs. Arguments and methods are those of
    `Hessian`. An `Objective` must return `(loss, output)`; terms that bypass `output` do not count.
    """

    _build = staticmethod(gauss_newton_graph)


_ROUNDING = "Rounding stands in the way: raise the tolerance, or use float64."


def _tolerance(given: float | None, matrix: Products, in_float32: float) -> float:
    if given is not None:
        return check_number("tolerance", given, Range(above=0))
    rounding = matrix.batched.rounding
    return 1e-8 if rounding < 1e-10 else max(in_float32, 4 * rounding)


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(check_count("seed", seed, 0) % 2**64)


def _callback(progress: Any) -> Progress | None:
    if progress is not None and not callable(progress):
        raise UserError(f"progress must be a function, such as a tqdm bar's update, not {progress!r}.")
    return progress
