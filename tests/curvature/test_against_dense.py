"""Every quantity, for both matrices and four kinds of model."""

from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import maml
from maml.curvature.basis import signs
from tests.curvature import cases
from tests.curvature.cases import flat, random_vector


@pytest.fixture(
    params=product(cases.MODELS, (maml.Hessian, maml.GaussNewton)), ids=lambda p: f"{p[0]}-{p[1].__name__}"
)
def case(request):
    found = cases.case(*request.param)
    torch.manual_seed(0)
    return found


def close(actual, expected, tolerance=1e-7):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("budget", [None, 0])
def test_products(case, budget):
    matrix = type(case.matrix)(case.model, F.cross_entropy, case.batches, memory_budget=budget)
    assert matrix.keeps_graphs == (budget is None)
    vectors = [random_vector(case.model) for _ in range(2)]
    expected = [case.dense @ flat(vector) for vector in vectors]
    close(flat(matrix @ vectors[0]), expected[0])
    close([flat(p) for p in matrix @ vectors], expected)
    stacked = matrix @ {name: torch.stack([v[name] for v in vectors]) for name in vectors[0]}
    close(flat({name: entry[1] for name, entry in stacked.items()}), expected[1])


def test_eigenpairs(case):
    pairs, values = case.matrix.top_eigenpairs(4), torch.linalg.eigvalsh(case.dense)
    assert pairs.converged
    close(pairs.values, values[values.abs().argsort(descending=True)][:4])
    vectors = torch.stack([flat(vector) for vector in pairs.vectors])
    close(vectors @ vectors.T, torch.eye(4).double())
    close(vectors @ case.dense, pairs.values[:, None] * vectors)


@pytest.mark.parametrize("name", cases.MODELS)
def test_the_most_negative_eigenvalues(name):
    case = cases.case(name, maml.Hessian)
    pairs = case.matrix.top_eigenpairs(2, which="lowest")
    assert pairs.converged
    close(pairs.values, torch.linalg.eigvalsh(case.dense)[:2])


@pytest.mark.slow
def test_trace_and_diagonal(case):
    probes, diagonal = 40, case.dense.diagonal()
    close(flat(case.matrix.diagonal(exact=True).estimate), diagonal)
    outside = (case.dense - diagonal.diag()).square()
    trace, estimated = case.matrix.trace(probes=probes), case.matrix.diagonal(probes=probes)
    assert trace.standard_error == pytest.approx((2 * outside.sum() / probes).sqrt().item(), rel=0.5)
    assert abs(trace.estimate - diagonal.sum()) < 4 * trace.standard_error
    errors = (outside.sum(1) / probes).sqrt()
    assert ((flat(estimated.estimate) - diagonal).abs() < 4.5 * errors + 1e-7).all()
    assert flat(estimated.standard_error).norm() == pytest.approx(errors.norm().item(), rel=0.3)
    blocks = diagonal.split([p.numel() for p in case.model.parameters()])
    for (name, part), block in zip(trace.per_parameter.items(), blocks, strict=True):
        assert abs(part.estimate - block.sum()) < 4.5 * part.standard_error + 1e-7
        assert part.estimate == pytest.approx(estimated.estimate[name].sum().item())
    assert sum(layer.estimate for layer in trace.per_layer.values()) == pytest.approx(trace.estimate)


def test_density(case):
    """The exact density as the probes see it: each eigenvalue weighted by their overlap with its vector."""
    generator, size = torch.Generator().manual_seed(3), len(case.dense)
    probes = signs(torch.empty(2, size).double(), generator)
    values, vectors = torch.linalg.eigh(case.dense)
    weights = (probes @ vectors).square().mean(0) / size
    found = case.matrix.density(steps=30, probes=2, seed=3, width=0.1 * values.abs().max().item())
    blur = torch.distributions.Normal(values, found.width)
    expected = blur.log_prob(found.grid[:, None]).exp() @ weights
    close(found.density, expected, 1e-3 * expected.max().item())
    assert torch.trapezoid(found.density, found.grid) == pytest.approx(1, abs=1e-5)


def test_solve(case):
    vector, damping = random_vector(case.model), 0.5 - torch.linalg.eigvalsh(case.dense)[0].item()
    result = case.matrix.solve(vector, damping=damping)
    assert (result.converged, result.negative_curvature) == (True, False)
    damped = case.dense + damping * torch.eye(len(case.dense)).double()
    close(flat(result.solution), torch.linalg.solve(damped, flat(vector)), 1e-6)


def test_the_scipy_view(case):
    linalg = pytest.importorskip("scipy.sparse.linalg")
    operator, dense = case.matrix.to_scipy(), case.dense.numpy()
    columns = np.random.default_rng(0).normal(size=(len(dense), 2))
    for given in (columns, columns[::-1, 0], columns[:, :1], columns @ [1, 1j]):
        np.testing.assert_allclose(operator.T @ given, dense @ given, atol=1e-7)
    top = linalg.eigsh(operator, 1, which="LA", v0=columns[:, 0], tol=1e-6, return_eigenvectors=False)
    np.testing.assert_allclose(top, np.linalg.eigvalsh(dense)[-1:], atol=1e-7)
