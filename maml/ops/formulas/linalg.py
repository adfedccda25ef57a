"""Linear algebra whose derivatives are wrong in stock PyTorch.

Its forward-mode rules reuse a factorisation that autograd takes for a constant, so the tangent is right
and every derivative of the tangent is wrong. The formulas here factorise in the open.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from maml import torch_private
from maml.ops.context import Chooser
from maml.ops.substitution import (
    by_derivatives_of,
    every_spelling,
    gradient_possible,
    in_forward_mode,
    is_dense,
    is_symbolic,
    spellings,
    usual_names,
)


def det(input: Tensor | None = None, A: Any = None) -> Tensor:
    """Right at singular matrices too, where stock's gradient is zero, and at repeated singular values."""
    A = A if input is None else input
    if is_symbolic(size := A.shape[-1]):
        # With more ones on the diagonal, no block below has a size that the tracer treats specially.
        A = F.pad(A, (0, 4, 0, 4)) + torch.diag_embed(torch.arange(size + 4, device=A.device) >= size)
    elif size <= 3:
        return _small_det(A)
    # Rows and columns of very different sizes would drown the small singular values in rounding.
    rows = _largest(A, -1)
    columns = _largest(A / rows, -2)
    A, scales = A / rows / columns, rows.squeeze(-1) * columns.squeeze(-2)
    # Constant rotations move the three smallest singular values into a corner, which is never divided by.
    # If a fourth is zero, so are three derivatives, and the shift of the other block keeps them near that.
    constant = A.detach().nan_to_num(0, 0, 0)
    # `make_fx` may drop `detach` from its graph, whereas a view as a dtype never has a derivative.
    U, S, Vh = torch.linalg.svd(constant.view(A.dtype) if torch_private.fx_tracing() else constant)
    floor = S[..., :1].clamp(min=1) * torch.finfo(S.dtype).eps
    B = U.mH @ A @ Vh.mH
    block = B[..., :-3, :-3] + torch.diag_embed(2 * floor * (S[..., :-3] <= floor))
    LU, pivots, _ = torch.linalg.lu_factor_ex(block)
    corner = B[..., -3:, -3:] - B[..., -3:, :-3] @ _lu_solve(LU, pivots, B[..., :-3, -3:])
    rest = (_signed_diagonal(LU, pivots) * scales[..., :-3]).prod(-1)
    return torch.linalg.det(U @ Vh) * rest * _small_det(corner * scales[..., None, -3:])


def _largest(A: Tensor, dim: int) -> Tensor:
    largest = A.detach().abs().amax(dim, keepdim=True)
    return largest.masked_fill(largest == 0, 1)


def _small_det(A: Tensor) -> Tensor:
    if A.shape[-1] == 3:
        a, b, c = A.unbind(-2)
        return (a * torch.linalg.cross(b, c)).sum(-1)
    if A.shape[-1] == 2:
        return A[..., 0, 0] * A[..., 1, 1] - A[..., 0, 1] * A[..., 1, 0]
    return A[..., 0, 0]


def _signed_diagonal(LU: Tensor, pivots: Tensor) -> Tensor:
    """The factors of the determinant. Each exchange of rows flips a sign."""
    diagonal = LU.diagonal(0, -2, -1)
    return torch.where(pivots == torch.arange(1, LU.shape[-1] + 1, device=LU.device), diagonal, -diagonal)


def slogdet(input: Tensor | None = None, A: Any = None) -> tuple[Tensor, Tensor]:
    factors = _signed_diagonal(*torch.linalg.lu_factor_ex(A if input is None else input)[:2])
    return factors.sgn().prod(-1), factors.abs().log().sum(-1)


def logdet(input: Tensor) -> Tensor:
    sign, magnitude = slogdet(input)
    return magnitude + sign.log() if input.is_complex() else magnitude


def _lu_solve(LU: Tensor, pivots: Tensor, B: Tensor, **settings: Any) -> Tensor:
    """`vmap` lines up operands of unequal ranks wrongly, so they are broadcast here.

    The kernel misreads the stride of a batch axis of size one, unless it makes its own column-major copy.
    """
    batch = torch.broadcast_shapes(LU.shape[:-2], B.shape[:-2])
    LU, pivots, B = (
        LU.contiguous().expand(*batch, -1, -1),
        pivots.expand(*batch, -1),
        B.expand(*batch, -1, -1),
    )
    return torch.linalg.lu_solve(LU, pivots, B, **settings)


def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """Of operands with as many axes, as `with_equal_ranks` hands them on."""
    LU, pivots, _ = torch.linalg.lu_factor_ex(A)
    return _lu_solve(LU, pivots, B, left=left)


def solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> tuple[Tensor, None]:
    return solve(A, B, left=left), None


def tensorsolve(input: Tensor, other: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    A = input.movedim(tuple(dims), tuple(range(-len(dims), 0))) if dims else input
    shape = A.shape[other.ndim :]
    return solve(A.reshape(math.prod(shape), -1), other.reshape(-1, 1)).reshape(shape)


def triangular_solve(
    input: Tensor, A: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    system = A.mT if transpose else A
    return torch.linalg.solve_triangular(
        system, input, upper=upper != transpose, unitriangular=unitriangular
    ), A


def cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    identity = torch.eye(input.shape[-1], dtype=input.dtype, device=input.device)
    inverse = torch.linalg.solve_triangular(input, identity, upper=upper)
    return inverse @ inverse.mH if upper else inverse.mH @ inverse


def householder_product(input: Tensor, tau: Tensor | None = None, input2: Any = None) -> Tensor:
    """Stock PyTorch inverts each reflector, so even its gradient is NaN where one is a projection."""
    identity = torch.eye(*input.shape[-2:], dtype=input.dtype, device=input.device)
    return ormqr(input, input2 if tau is None else tau, identity)


def ormqr(
    input: Tensor, input2: Tensor, input3: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    """The product of the reflectors is `I - V T V^H`, where `T` solves a triangular system."""
    eye = torch.eye(input.shape[-2], input2.shape[-1], dtype=input.dtype, device=input.device)
    V = input[..., : input2.shape[-1]].tril(-1) + eye
    system = (input2.unsqueeze(-1) * (V.mH @ V)).triu(1)
    T = torch.linalg.solve_triangular(system, torch.diag_embed(input2), upper=True, unitriangular=True)
    T = T.mH if transpose else T
    return input3 - (V @ (T @ (V.mH @ input3)) if left else input3 @ V @ T @ V.mH)


def with_equal_ranks(
    names: tuple[str, str], substitute: Any, stock: Any, chooser: Chooser, /, *args: Any, **kwargs: Any
) -> Any:
    """A solver whose matrix and right-hand side have these names.

    Where one has fewer axes, `vmap` lines the mapped axis up with a batch axis of the other, or takes a
    matrix for a batch of vectors.
    """
    A, B = *args[:2], *(kwargs.pop(name, None) for name in names[len(args) :])
    if not (torch_private.transformed() and is_dense(A) and is_dense(B)) or kwargs.get("out") is not None:
        return NotImplemented
    vectors = B.ndim == 1 or B.shape == A.shape[:-1]
    if A.ndim < 2 or B.ndim == 0 or (vectors and not kwargs.get("left", True)):
        return NotImplemented  # For stock's error.
    B = B.unsqueeze(-1) if vectors else B
    if "lstsq" in stock.__name__ and A.ndim != B.ndim:
        return NotImplemented  # It does not broadcast as the others do.
    added = max(0, B.ndim - A.ndim)
    args = (A[(None,) * added], B[(None,) * (A.ndim - B.ndim)], *args[2:])
    result = NotImplemented if substitute is None else substitute(chooser, *args, **kwargs)
    result = stock(*args, **kwargs) if result is NotImplemented else result
    solution, *others = result if isinstance(result, tuple) else (result,)
    solution = solution.squeeze(-1) if vectors else solution
    return type(result)([solution, *(t[(0,) * added] for t in others)]) if others else solution


def lu_solve(chooser: Chooser, LU: Tensor, pivots: Tensor, B: Tensor, **settings: Any) -> Any:
    if not gradient_possible(LU, B) or min(LU.ndim, B.ndim) < 2 or pivots.shape != LU.shape[:-1]:
        return NotImplemented
    return _lu_solve(LU, pivots, B, **settings)


def eigenvectors(stock: Callable[..., Any], chooser: Chooser, /, *args: Any, **kwargs: Any) -> Any:
    matrix = args[0] if args else usual_names(kwargs).get("input")
    if not in_forward_mode() or not is_dense(matrix) or kwargs.get("out") is not None:
        return NotImplemented
    result = stock(*args, **kwargs)
    chooser.note(stock.__name__, "the eigenvectors' tangent is written out")
    hermitian = "eigh" in stock.__name__
    return type(result)((result[0], _Eigenvectors.apply(result[1], result[0], matrix, hermitian)))


class _Eigenvectors(torch.autograd.Function):
    """Replaces only the tangent. Stock's hides a division by zero, so its gradient is NaN."""

    generate_vmap_rule = True

    @staticmethod
    def forward(vectors: Tensor, values: Tensor, matrix: Tensor, hermitian: bool) -> Tensor:
        return vectors.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.hermitian = inputs[3]
        ctx.save_for_forward(output, inputs[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None, None, None

    @staticmethod
    def jvp(ctx: Any, _: Tensor, __: Tensor, tangent: Tensor, ___: None) -> Tensor:
        # PyTorch turns tangents off in here, also those of an enclosing `jvp`, which would lose a term.
        with torch_private.forward_mode_on():
            V, values = (unpack_dual(tensor).primal for tensor in ctx.saved_tensors)
            change = (V.mH if ctx.hermitian else torch.linalg.inv_ex(V).inverse) @ tangent.to(V.dtype) @ V
            same = torch.eye(V.shape[-1], dtype=torch.bool, device=V.device)
            gaps = (values.unsqueeze(-2) - values.unsqueeze(-1)).masked_fill(same, 1)
            turn = V @ (change / gaps).masked_fill(same, 0)
            return turn if ctx.hermitian else turn - V * (V.conj() * turn).real.sum(-2, keepdim=True)


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    **{stock: partial(eigenvectors, stock) for stock in (torch.linalg.eig, torch.linalg.eigh)},
    **dict.fromkeys((torch.linalg.lu_solve, *spellings("linalg_lu_solve")), lu_solve),
    **by_derivatives_of(det, "det", *every_spelling("det")),
    **by_derivatives_of(
        householder_product, "householder_product", *every_spelling("householder_product", "orgqr")
    ),
    **by_derivatives_of(ormqr, "ormqr", *every_spelling("ormqr")),
}
for _formula in (slogdet, logdet, solve, solve_ex, tensorsolve, triangular_solve, cholesky_inverse):
    _name = _formula.__name__
    SUBSTITUTES |= by_derivatives_of(_formula, _name, *every_spelling(_name), needed=in_forward_mode)
for _name, _operands in {"solve": ("A", "B"), "solve_ex": ("A", "B"), "lstsq": ("input", "b")}.items():
    for _stock in (getattr(torch.linalg, _name), *spellings(f"linalg_{_name}")):
        SUBSTITUTES[_stock] = partial(with_equal_ranks, _operands, SUBSTITUTES.get(_stock), _stock)
