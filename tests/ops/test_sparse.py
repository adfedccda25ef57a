"""Sparse matrices with learnt values, against the same matrices held densely."""

import math
import warnings

import pytest
import torch
from torch.func import grad

import maml
from tests.support.derivatives import assert_near, derivative
from tests.support.meta_oracle import Wired, mse
from tests.support.substituted import curved, leaves, noted

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
PLACES = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 2]])
REPEATED = torch.tensor([[2, 1, 0, 1], [2, 0, 1, 0]])
STARTS = torch.tensor([0, 1, 3, 4])


def dense(places, w):
    return w.new_zeros(3, 3).index_put(tuple(places), w, accumulate=True)


MATRICES = {
    "coo": (lambda w: torch.sparse_coo_tensor(REPEATED, w, (3, 3)), REPEATED),
    "csr": (lambda w: torch.sparse_csr_tensor(STARTS, PLACES[1], values=w, size=(3, 3)), PLACES),
    "csc": (lambda w: torch.sparse_csc_tensor(STARTS, PLACES[1], w, (3, 3)), PLACES.flip(0)),
    "converted": (lambda w: dense(PLACES, w).to_sparse(), PLACES),
    "masked": (lambda w: dense(PLACES, w).sparse_mask(dense(PLACES, torch.ones(4)).to_sparse()), PLACES),
}
# What is done with a sparse matrix, the same for a dense one if that differs, and the layouts that allow it.
USES = {
    "matmul": (lambda A, h: h @ A @ (A @ h), None, "coo csr csc masked"),
    "sparse.mm": (torch.sparse.mm, torch.mm, "coo csr"),
    "sparse.addmm": (lambda A, h: torch.sparse.addmm(h, A, h), lambda A, h: h + A @ h, "coo csr"),
    "to_dense": (lambda A, h: A.to_dense() @ h, None, "coo csr"),
    "values": (lambda A, h: A.values().sin().sum() * h, lambda A, h: A.sin().sum() * h, "csr converted"),
    "sum": (lambda A, h: torch.sparse.sum(A, 1).to_dense() * h, lambda A, h: A.sum(1) * h, "coo converted"),
    "softmax": (
        lambda A, h: torch.sparse.softmax(A, -1) @ h,
        lambda A, h: A.masked_fill(A == 0, -math.inf).softmax(-1) @ h,
        "converted",
    ),
}


@pytest.mark.parametrize(("use", "matrix"), [(use, m) for use in USES for m in USES[use][2].split()])
def test_learnt_values_are_right_to_second_order(use, matrix):
    (build, places), (function, twin, _) = MATRICES[matrix], USES[use]
    inputs = leaves((4,), (3, 3))
    for order in (1, 2):
        expected = derivative(curved(lambda w, h: (twin or function)(dense(places, w), h)), inputs, order)
        with maml.Policy():
            actual = derivative(curved(lambda w, h: function(build(w), h)), inputs, order)
        assert_near(actual, expected, 1e-10)


@pytest.mark.parametrize("dim", [0, 1, 2, (0, 1), (1, 2)])
def test_sums_and_softmax_with_a_dense_axis(dim):
    (w,) = leaves((4, 2))
    A = torch.sparse_coo_tensor(REPEATED, w, (3, 3, 2))
    calls = [torch.sparse.sum] + ([torch.sparse.log_softmax] if isinstance(dim, int) else [])
    for call in calls:
        with maml.Policy():
            ours = call(A, dim)
        torch.testing.assert_close(ours, call(A, dim))


def test_under_torch_func():
    def cubes(t):
        return MATRICES["coo"][0](t * torch.ones(4)).to_dense().pow(3).sum()

    with maml.Policy():
        assert grad(grad(cubes))(torch.tensor(1.0)).item() == pytest.approx(6 * (1 + 1 + 8))


@pytest.mark.filterwarnings("ignore:.*not batched")
def test_the_meta_gradient_of_edge_weights():
    x, y = (t.detach() for t in leaves((2, 3, 2), (2, 3, 2)))
    found = []
    for build in (MATRICES["coo"][0], lambda w: dense(REPEATED, w)):
        model = Wired(lambda self, h, build=build: build(self.w) @ h, w=torch.nn.Parameter(*leaves((4,))))
        maml.meta_backward(model, mse, (x, y), (y, x), steps=2, lr=0.1)
        found.append(model.w.grad)
    assert_near(found[:1], found[1:], 1e-12)


@pytest.mark.parametrize("matrix", ["coo", "csr"])
def test_a_constant_matrix_is_left_alone(matrix):
    (build, places), (w, h) = MATRICES[matrix], leaves((4,), (3, 3))
    expected = derivative(curved(lambda h: dense(places, w.detach()) @ h), [h], 3)
    with maml.Policy() as policy, warnings.catch_warnings(action="error", category=maml.PolicyWarning):
        actual = derivative(curved(lambda h: torch.sparse.mm(build(w.detach()), h)), [h], 3)
    assert_near(actual, expected, 1e-12)
    assert not noted(policy)
