"""Linear algebra and scatters: stock's results, and derivatives in every nesting of the two modes."""

import pytest
import torch
from torch import linalg
from torch.func import hessian, jvp

import maml
from tests.support.derivatives import assert_near
from tests.support.substituted import (
    assert_like_stock,
    assert_same_error,
    assert_third_order,
    assert_transforms,
    leaves,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit.script", "ignore:There is a performance drop", "ignore:torch.triangular_solve"
)


def shifted(A):
    return A + 4 * torch.eye(A.shape[-1])


FORWARD = {
    "slogdet": (lambda A: linalg.slogdet(A=A).logabsdet, [(2, 3, 3)]),
    "slogdet complex": (lambda A: torch.complex(A, A.mT.cos()).slogdet().sign.imag, [(3, 3)]),
    "logdet": (lambda A: shifted(A @ A.mT).logdet(), [(2, 3, 3)]),
    "solve": (lambda A, B: linalg.solve(shifted(A), B), [(2, 3, 3), (3, 2)]),
    "solve vectors": (lambda A, B: linalg.solve(A=shifted(A), B=B).contiguous(), [(3, 3, 3), (3, 3)]),
    "solve_ex right": (lambda A, B: linalg.solve_ex(shifted(A), B, left=False).result, [(3, 3), (2, 1, 3)]),
    "tensorsolve": (
        lambda A, B: linalg.tensorsolve(shifted(A).view(2, 2, 4), B, dims=(0, 1)),
        [(4, 4), (4,)],
    ),
    "triangular_solve": (lambda B, A: B.triangular_solve(shifted(A), False, True)[0], [(3, 2), (3, 3)]),
    "cholesky_inverse": (lambda L: shifted(L).triu().cholesky_inverse(upper=True), [(2, 3, 3)]),
    "eigh": (lambda A: linalg.eigh(A + A.mT).eigenvectors.square(), [(2, 3, 3)]),
    "eig": (lambda A: linalg.eig(A).eigenvectors.abs(), [(3, 3)]),
}
ALWAYS = {
    "det": (torch.det, [(2, 5, 5)]),
    "det small": (lambda A: A.det() + linalg.det(A=A[..., 1:, 1:]) + torch.det(A[..., :1, :1]), [(2, 3, 3)]),
    "householder_product": (linalg.householder_product, [(2, 4, 3), (2, 2)]),
    "householder_product method": (lambda A, tau: A.orgqr(input2=tau), [(3, 3), (3,)]),
    "ormqr": (lambda A, tau, B: A.ormqr(tau, B, left=False, transpose=True), [(3, 2), (2,), (2, 3)]),
}


@pytest.mark.parametrize("case", FORWARD)
def test_forward_mode_nests(case):
    function, shapes = FORWARD[case]
    assert_transforms(function, leaves(*shapes))
    with torch.autograd.forward_ad.dual_level():
        assert_like_stock(function, leaves(*shapes))
        assert_like_stock(lambda *x: function(*(t.float() for t in x)), leaves(*shapes), at_least=1e-4)


@pytest.mark.parametrize("case", ALWAYS)
def test_like_stock_and_right_to_third_order(case):
    function, shapes = ALWAYS[case]
    assert_like_stock(function, leaves(*shapes), case.split()[0], at_least=1e-9)
    assert_third_order(function, [(t / 2).detach().requires_grad_() for t in leaves(*shapes)])
    assert_transforms(function, [t / 2 for t in leaves(*shapes)])


def by_cofactors(A):
    if len(A) == 1:
        return A[0, 0]
    return sum(
        (-1) ** j * A[0, j] * by_cofactors(torch.cat((A[1:, :j], A[1:, j + 1 :]), 1)) for j in range(len(A))
    )


@pytest.mark.parametrize("rank", [0, 1, 2, 3, 4])
def test_det_at_singular_matrices_and_repeated_singular_values(rank):
    noise, direction = (t.detach() for t in leaves((4, 4), (4, 4)))
    for start in (torch.diag((torch.arange(4) < rank).double()), noise[:, :rank] @ noise[:rank]):

        def derivatives(det, start=start):
            t = torch.zeros((), dtype=torch.float64, requires_grad=True)
            found = [det(start + t * direction)]
            for _ in range(3):
                found += torch.autograd.grad(found[-1], t, create_graph=True)
            return [*found, hessian(lambda s: det(start + s * direction))(t.detach())]

        expected = derivatives(by_cofactors)
        with maml.Policy():
            assert_near(derivatives(torch.det), expected, 1e-11)


def test_det_of_a_badly_scaled_matrix_in_single_precision():
    scales = torch.tensor([1e8, 1, 1e-4, 1, 1, 1e-4])
    A = (scales[:, None] * shifted(*leaves((6, 6))) * scales.flip(0)).detach().float().requires_grad_()
    with maml.Policy():
        (slope,) = torch.autograd.grad(A.det(), A)
    torch.testing.assert_close(slope.double(), A.double().det() * A.double().inverse().mT, rtol=2e-3, atol=0)


def test_lu_solve_with_a_batch_axis_of_size_one():
    A, B = leaves((2, 3, 3), (2, 1, 3, 2))
    with maml.Policy():
        LU, pivots = linalg.lu_factor(A)
        actual = linalg.lu_solve(LU[:, None], pivots[:, None], B)
    assert_near([actual], [A.inverse()[:, None] @ B], 1e-10)


def test_reflectors_that_are_projections():
    A, tau = torch.eye(3, dtype=torch.float64), torch.ones(3, dtype=torch.float64)
    assert_third_order(linalg.householder_product, [A.requires_grad_(), tau.requires_grad_()])


@pytest.mark.parametrize(
    "call",
    [
        lambda A: A[:2].det(),
        lambda A: linalg.solve(A * 0, A),
        lambda A: linalg.solve(A, A.float()),
        lambda A: linalg.householder_product(A[:2], A[0]),
    ],
)
def test_bad_input_gets_stocks_error(call):
    with torch.autograd.forward_ad.dual_level():
        assert_same_error(call, *leaves((3, 3)))


def test_as_strided_scatter_is_right_or_refused():
    def function(x, source):
        return torch.as_strided_scatter(x, source, (2, 2), (3, 1), 1)

    x, source = leaves((3, 3), (2, 2))
    assert_like_stock(function, [x, source], "as_strided_scatter", gradients=False)
    assert_third_order(function, [x, source])
    with maml.Policy(), pytest.raises(maml.UserError, match="as_strided_scatter"):
        function(torch.cat((x, x))[3:], source)


def test_forward_mode_of_a_scattered_product_is_refused():
    x, index = torch.ones(2), torch.tensor([0, 0])
    with maml.Policy(), pytest.raises(maml.UserError, match="scatter_reduce"):
        jvp(lambda t: t.scatter_reduce(0, index, t, "prod"), (x,), (x,))
