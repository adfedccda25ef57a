"""The Hessian and the Gauss-Newton matrix of a loss over some batches, without forming either."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from math import inf
from typing import TYPE_CHECKING, Any, overload

import torch
from torch import Tensor, nn

from maml.curvature import density, hutchinson, lanczos, systems
from maml.curvature.basis import norm
from maml.curvature.batched_loss import BatchedLoss
from maml.curvature.batches import Batches, BatchSize
from maml.curvature.density import Density
from maml.curvature.graphs import Build, gauss_newton_graph, hessian_graph
from maml.curvature.products import Products, Progress
from maml.curvature.space import checked, unstacked
from maml.curvature.systems import Solution
from maml.errors import UserError
from maml.functional.objective import Loss
from maml.functional.weights import Tensors
from maml.policy.library_call import library_call
from maml.trees import recording
from maml.validation import Range, check_choice, check_count, check_number

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator

Vectors = Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]]


class ConvergenceWarning(UserWarning):
    """An iteration stopped short of its tolerance. Its result says so too, in `converged`."""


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
        with library_call(self._model), recording():
            self._batches = Batches(batches, loss_fn, batch_size)
        self._current()

    @property
    def shape(self) -> tuple[int, int]:
        """The matrix's rows and columns. Both are the number of entries in the chosen parameters."""
        size = self._current().space.size
        return size, size

    @property
    def parameter_names(self) -> list[str]:
        """The keys of a vector, in the order in which `to_scipy` flattens it."""
        return list(self._current().space.parameters)

    @property
    def loss(self) -> float:
        """The mean of the batches' losses, weighted by their sizes."""
        survey = self._current().survey
        return survey.mean(survey.losses)

    @property
    def keeps_graphs(self) -> bool:
        """Whether the first-order graphs fit the memory budget, and so are kept between products."""
        return self._current().keeps_graphs

    @overload
    def __matmul__(self, vector: Mapping[str, Tensor]) -> Tensors: ...
    @overload
    def __matmul__(self, vector: Sequence[Mapping[str, Tensor]]) -> list[Tensors]: ...

    def __matmul__(self, vector: Any) -> Tensors | list[Tensors]:
        """Multiply the matrix by one vector, or by several in one pass over the batches.

        Args:
            vector: A dict with a tensor for each of `parameter_names`, shaped like that parameter. Several
                vectors are a list of such dicts, or one dict of tensors stacked along a first axis.

        Returns:
            The products, in the same form.
        """
        with library_call(self._model), recording():
            matrix = self._current()
            vectors, as_given = _read_vectors(vector, matrix)
            return as_given([matrix.space.like_parameters(product) for product in matrix.multiply(vectors)])

    def top_eigenpairs(
        self,
        k: int = 1,
        *,
        which: lanczos.Which = "largest",
        start: Vectors | None = None,
        tolerance: float | None = None,
        max_products: int | None = None,
        seed: int = 0,
        progress: Progress | None = None,
    ) -> lanczos.Eigenpairs:
        """Find the `k` most extreme eigenvalues and their vectors, by block Lanczos with restarts.

        This usually takes some tens of products, and more at an end of the spectrum that lies close to the
        many eigenvalues near zero. An eigenvalue near zero is resolved only to the rounding of the largest.
        On rare occasions a random start misses one, which another `seed` or a tighter `tolerance` finds.

        The method's basis takes at most 512 MiB, or 2k + 12 vectors if that is more, which is 1 GB for five
        eigenvalues of ResNet-18. Repeated eigenvalues can raise that to 6k + 4 vectors.

        Args:
            k: How many to find. A repeated eigenvalue counts as often as it occurs.
            which: "largest" in magnitude, "highest", or "lowest", which are the most negative.
            start: One vector or several near the wanted ones, such as the `vectors` of an earlier result.
                This saves products, but may miss that another eigenvalue has overtaken theirs by less than
                about 30 times `tolerance`.
            tolerance: The limit on `‖Hv - λv‖ / |λ|`, which bounds the relative error of λ. By default it is
                1e-3 in float32 and 1e-8 in float64.
            max_products: Give up after this many, with a `ConvergenceWarning`. By default 500 + 20 k.
            seed: The seed of the random vectors. No global random stream moves.
            progress: A function that is called after each product, such as a tqdm bar's `update`.

        Returns:
            An `Eigenpairs`.
        """
        with library_call(self._model), recording():
            matrix = self._current(progress)
            if check_count("k", k) > matrix.space.size:
                raise UserError(f"k is {k}, but the matrix has only {matrix.space.size} eigenvalues.")
            check_choice("which", which, lanczos.RANKS)
            tolerance = _tolerance(tolerance, matrix, 1e-3)
            most = 500 + 20 * k if max_products is None else check_count("max_products", max_products, k)
            rank, near = lanczos.RANKS[which], None if start is None else _unit_rows(start, matrix)
            pairs = lanczos.top_eigenpairs(matrix, int(k), rank, near, tolerance, most, _generator(seed))
        if not pairs.converged:
            warnings.warn(
                f"The eigenvalues did not converge to {tolerance:g} in {pairs.products} products; the "
                f"largest residual is {pairs.residuals.max():.2g}. "
                + ("Raise max_products." if pairs.products + k > most else systems.ROUNDING),
                ConvergenceWarning,
                stacklevel=2,
            )
        return pairs

    def trace(
        self, *, probes: int = 100, seed: int = 0, progress: Progress | None = None
    ) -> hutchinson.Trace:
        """Estimate the trace, in all and per layer, by Hutchinson's method.

        Args:
            probes: The number of random vectors. Each takes one product.
            seed, progress: As for `top_eigenpairs`.

        Returns:
            A `Trace`, with each estimate's standard error.
        """
        with library_call(self._model), recording():
            return hutchinson.trace(self._current(progress), check_count("probes", probes), _generator(seed))

    def diagonal(
        self, *, probes: int = 100, exact: bool = False, seed: int = 0, progress: Progress | None = None
    ) -> hutchinson.Diagonal:
        """Estimate the diagonal from random vectors, or compute it exactly.

        Args:
            probes: The number of random vectors. Each takes one product.
            exact: Whether to compute every entry exactly, which takes one product per entry.
            seed, progress: As for `top_eigenpairs`.

        Returns:
            A `Diagonal`, with each entry's standard error.
        """
        with library_call(self._model), recording():
            if exact:
                return hutchinson.exact_diagonal(self._current(progress))
            return hutchinson.diagonal(
                self._current(progress), check_count("probes", probes), _generator(seed)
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
    ) -> Density:
        """Estimate the density of the eigenvalues, by stochastic Lanczos quadrature.

        It takes at most `steps * probes` products, and holds only three vectors for each probe.

        Args:
            steps: The Lanczos steps for each random vector. More steps resolve finer detail.
            probes: The number of random vectors.
            width: The standard deviation of the blur, by default a hundredth of the spectrum's range.
            points: The number of points in the grid.
            seed, progress: As for `top_eigenpairs`.

        Returns:
            A `Density`. Plot its `density` over its `grid`.
        """
        width = None if width is None else check_number("width", width, Range(above=0))
        points = check_count("points", points, 8)
        steps, probes = check_count("steps", steps), check_count("probes", probes)
        with library_call(self._model), recording():
            rule = density.quadrature(self._current(progress), steps, probes, _generator(seed))
            return density.blurred(*rule, width, points)

    def solve(
        self,
        vector: Vectors,
        *,
        damping: float = 0.0,
        indefinite: bool = False,
        tolerance: float | None = None,
        max_iterations: int = 500,
        progress: Progress | None = None,
    ) -> Solution:
        """Solve (H + damping I) x = vector for x, at about one product per iteration and vector.

        A solve that misses its tolerance gives its last iterate and a `ConvergenceWarning`. Where no solution
        exists, MINRES stops near the least residual, though not always at the shortest x that has it.

        Args:
            vector: One vector or several, in any form that `@` takes. Each system stops when it is solved,
                and up to 16 share each pass over the batches.
            damping: The number added to the diagonal. A network's matrix is usually singular, so most
                vectors need some.
            indefinite: Whether to use MINRES, which takes eigenvalues of both signs. Otherwise conjugate
                gradients are used, which stop at negative curvature.
            tolerance: The limit on each vector's relative residual. By default it is 1e-4 in float32 and
                1e-8 in float64.
            max_iterations: The most iterations for each vector.
            progress: As for `top_eigenpairs`.

        Returns:
            A `Solution`.
        """
        damping = check_number("damping", damping, Range())
        if not isinstance(indefinite, bool):
            raise UserError(f"indefinite must be True or False, not {indefinite!r}.")
        most = check_count("max_iterations", max_iterations)
        with library_call(self._model), recording():
            matrix = self._current(progress)
            tolerance = _tolerance(tolerance, matrix, 1e-4)
            vectors, as_given = _read_vectors(vector, matrix)
            _require_finite("The vector", vectors)
            result, failure = systems.solve(matrix, vectors, damping, indefinite, tolerance, most)
            result = replace(result, solution=as_given(result.solution))
        if failure:
            warnings.warn(failure, ConvergenceWarning, stacklevel=2)
        return result

    def to_scipy(self) -> "LinearOperator":
        """Wrap the matrix for SciPy's solvers.

        Returns:
            A `scipy.sparse.linalg.LinearOperator` on the parameters, flattened and joined in the order of
            `parameter_names`.
        """
        import numpy as np
        from scipy.sparse.linalg import LinearOperator

        def multiply(columns: Any) -> Any:
            if np.iscomplexobj(columns):
                return multiply(columns.real) + 1j * multiply(columns.imag)
            with library_call(self._model), recording():
                matrix = self._current()
                rows = torch.from_numpy(np.array(columns.reshape(len(columns), -1).T, order="C"))
                rows = rows.to(matrix.space.device, matrix.space.dtype)
                return matrix.multiply_rows(rows, torch.empty_like(rows)).cpu().numpy().T

        dtype = np.float64 if self._current().space.dtype == torch.float64 else np.float32
        return LinearOperator(self.shape, multiply, multiply, multiply, dtype=dtype, rmatmat=multiply)

    def _current(self, progress: Progress | None = None) -> Products:
        with library_call(self._model), recording():
            if self._products is None or self._products.batched.changed():
                self._products = None  # Frees the old graphs first.
                batched = BatchedLoss(self._model, self._loss_fn, self._batches, self._patterns, self._build)
                self._products = Products(batched, self._budget)
            return self._products.reporting_to(progress)


class Hessian(_Matrix):
    """The Hessian of a model's loss over some batches, as an operator that never forms the matrix.

    The loss is the mean of the batches' losses, weighted by their sizes. It must give the same value each
    time. The batches are read twice to check that, and a `UserError` is raised if it does not.

    The model is left as it was, and each call works on the model as it is then. A change to the weights,
    buffers, layers, mode, a loss module, a listed batch or the active policy is noticed. Make a new `Hessian`
    after changing anything else that the loss reads, such as a loader's data or a variable in a closure.

    Args:
        model: Any module. Frozen parameters are skipped, unused ones get zeros, and tied ones stay tied.
        loss_fn: A function `loss_fn(outputs, targets)` that gives a batch's mean loss, or an `Objective`.
        batches: One `(inputs, targets)`, a list of batches, a `DataLoader` or any other iterable. An
            iterator that can be read only once is held in memory, up to 1 GiB. Put a single batch in a list
            if it could be taken for several, as `((x1, x2), (y1, y2))` can, or `[x, y]` of one shape with an
            `Objective`. Batches on the host are moved to the model's device.
        parameters: Names of parameters or of modules, or glob patterns. The matrix is then that block of
            the whole. By default it covers all trainable parameters.
        memory_budget: Bytes for first-order graphs that are kept between products. If they do not all fit,
            each product makes them one at a time. By default a lone batch's graph is kept, and several
            may take 256 MiB, or an eighth of a GPU.
        batch_size: A function from a batch to its weight, such as its number of tokens. By default the
            weight is the length of the targets or, with an `Objective`, the length that most of the batch's
            tensors share. Where the shapes leave that in doubt, an error asks for this function.

    Example:
        >>> import torch, maml
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> x, y = torch.tensor([[1.0, 0.0], [0.0, 2.0]]), torch.zeros(2, 1)
        >>> hessian = maml.Hessian(model, torch.nn.MSELoss(), (x, y))
        >>> hessian @ {"weight": torch.ones(1, 2)}
        {'weight': tensor([[1., 4.]])}
        >>> hessian.top_eigenpairs(2).values.round(decimals=3)
        tensor([4., 1.])
        >>> hessian.trace(probes=10).estimate
        5.0
    """

    _build = staticmethod(hessian_graph)


class GaussNewton(_Matrix):
    """The Gauss-Newton matrix of a model's loss over some batches, with the methods of `Hessian`.

    It is Jᵀ A J, where J is the Jacobian of the model's outputs and A is the loss's Hessian in those outputs.
    That leaves out the model's own curvature, so no eigenvalue is negative if the loss is convex in them.

    Args:
        model, batches, parameters, memory_budget, batch_size: As for `Hessian`.
        loss_fn: As for `Hessian`, but an `Objective` must return `(loss, output)` with one tensor as
            `output`. Terms that bypass `output`, such as weight decay, do not count.

    Example:
        >>> import torch, maml
        >>> model = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False), torch.nn.Linear(1, 1, bias=False))
        >>> _ = [torch.nn.init.ones_(weight) for weight in model.parameters()]
        >>> batch = torch.tensor([[1.0]]), torch.tensor([[5.0]])
        >>> for matrix in maml.Hessian, maml.GaussNewton:
        ...     pairs = matrix(model, torch.nn.MSELoss(), batch).top_eigenpairs(2, which="highest")
        ...     print([round(value) for value in pairs.values.tolist()])
        [8, -4]
        [4, 0]
    """

    _build = staticmethod(gauss_newton_graph)


def _read_vectors(
    given: Any, matrix: Products
) -> tuple[list[Tensors], Callable[[list[Tensors]], Tensors | list[Tensors]]]:
    """The vectors in a dict, a list or a stack, and a function that gives as many results the same form."""
    parameters = matrix.space.parameters
    listed = isinstance(given, (list, tuple)) and all(hasattr(entry, "keys") for entry in given)
    stacked = unstacked(given, parameters)

    def as_given(results: list[Tensors]) -> Tensors | list[Tensors]:
        if stacked:
            return {name: torch.stack([result[name] for result in results]) for name in parameters}
        return results if listed else results[0]

    vectors = stacked or (given if listed else [given])
    return [checked(vector, matrix.batched.model, parameters) for vector in vectors], as_given


def _require_finite(subject: str, vectors: list[Tensors]) -> None:
    for place, vector in enumerate(vectors):
        if not all(entry.isfinite().all() for entry in vector.values()):
            where = f" at index {place}" if len(vectors) > 1 else ""
            raise UserError(f"{subject}{where} has entries that are not finite.")


def _unit_rows(start: Any, matrix: Products) -> Tensor:
    if isinstance(start, lanczos.Eigenpairs):
        raise UserError("start takes vectors. Pass those of the earlier result, as in start=pairs.vectors.")
    vectors, _ = _read_vectors(start, matrix)
    if not vectors:
        raise UserError("start is empty. Pass None to start from random vectors.")
    _require_finite("The start vector", vectors)
    rows = matrix.space.stacked(vectors)
    for row in rows:
        if not row.any():
            raise UserError("start holds a vector of zeros. Pass None to start from random vectors.")
        row /= row.abs().max()  # Or tiny squares would vanish.
        row /= norm(row)
    return rows


def _tolerance(given: float | None, matrix: Products, in_float32: float) -> float:
    if given is not None:
        return check_number("tolerance", given, Range(above=0))
    rounding = matrix.batched.rounding
    return 1e-8 if rounding < 1e-10 else max(in_float32, 4 * rounding)


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(check_count("seed", seed, 0) % 2**64)
