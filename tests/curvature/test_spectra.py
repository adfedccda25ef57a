"""The iterations on spectra that are chosen to be hard."""

import random

import pytest
import torch
import torch.nn.functional as F

import maml
from maml.curvature import basis, lanczos
from tests.curvature.cases import flat, labelled, mlp, with_spectrum
from tests.support.live_bytes import LiveBytes

BULK = torch.linspace(-1, 1, 150).tolist()


def assert_top(values, k, dtype=torch.float64, **options):
    matrix, dense = with_spectrum(values, dtype)
    pairs = matrix.top_eigenpairs(k, **options)
    key = {"largest": abs, "highest": float, "lowest": lambda value: -value}[options.get("which", "largest")]
    expected = torch.tensor(sorted(values, key=key, reverse=True)[:k], dtype=dtype)
    error = (1e-7 if dtype == torch.float64 else 1e-3) * max(map(abs, values))
    assert pairs.converged
    torch.testing.assert_close(pairs.values, expected, rtol=0, atol=error)
    vectors = torch.stack([flat(vector) for vector in pairs.vectors])
    torch.testing.assert_close(vectors @ vectors.T, torch.eye(k, dtype=dtype))
    residuals = (vectors @ dense - pairs.values[:, None] * vectors).norm(dim=1)
    torch.testing.assert_close(pairs.residuals, residuals, rtol=0.01, atol=error / 100)
    return pairs


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("values", "k"),
    [
        ([-9, 8, -7, 2, *BULK], 3),
        ([5, 5, 4, 3, 2, *BULK], 3),
        ([5] * 5 + [4, 3, 2.5, 2, 1.5, *BULK], 6),
        ([9] + [-5] * 3 + [4, 3, *BULK], 5),
        ([2] * 10 + [0] * 30, 5),
        ([3, -1] + [0] * 40, 6),
        ([1] * 20, 4),
        ([0] * 7, 3),
        ([4], 1),
        ([4, -5], 2),
        ([1, 2, 3, 4, 5, 6, 7], 6),
        ([1, 2, 2, 2, 5, 6, 7], 7),
        ([1e-12, 2e-12, 3e-12, 0, 0], 2),
    ],
)
def test_top_eigenpairs(values, k, dtype):
    assert_top(values, k, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("which", "sign"), [("lowest", 1), ("highest", -1)])
@pytest.mark.parametrize(
    ("values", "k"),
    [
        ([90, 50, -3, -2, -1.5, *BULK], 3),
        ([9] + [-2] * 4 + [-1.5, -1.2, *BULK], 5),
        ([5, 4, 3] + [0] * 30, 2),
        ([1, 2, 3, 4, 50], 2),
        ([-1, 0, 2], 3),
    ],
)
def test_one_end_of_the_spectrum(values, k, which, sign, dtype):
    assert_top([sign * value for value in values], k, dtype, which=which)


def test_a_warm_start_saves_products_while_a_model_trains():
    model, (x, y) = mlp(), labelled(30)
    matrix, optimizer = (
        maml.Hessian(model, F.cross_entropy, (x, y)),
        torch.optim.SGD(model.parameters(), 0.01),
    )
    warm, saved = matrix.top_eigenpairs(tolerance=1e-3), 0
    for _ in range(4):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        cold, warm = (matrix.top_eigenpairs(tolerance=1e-3, start=start) for start in (None, warm.vectors))
        assert warm.values.item() == pytest.approx(cold.values.item(), rel=1e-3)
        saved += cold.products - warm.products
    assert saved >= 4


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("rows", [1, [1, 2, 3], [2, 2], [9]], ids=["one", "overtaken", "twice", "unrelated"])
def test_a_start_at_other_eigenvectors_still_ends_at_the_top(rows, k):
    matrix, _ = with_spectrum([5, 4, 3, 2, *BULK], torch.float32, rotate=False)
    pairs = matrix.top_eigenpairs(k, start={"w": 1e-30 * torch.eye(154)[rows]})
    assert pairs.converged
    assert pairs.values.tolist() == pytest.approx([5, 4, 3][:k], rel=1e-3)


def test_a_warm_start_does_not_hide_a_slightly_higher_eigenvalue_of_a_large_matrix():
    values = torch.cat([torch.tensor([1, 1.1, 0.8, 0.7, 0.6]), 0.1 * torch.randn(300_000)])
    matrix, _ = with_spectrum(values, torch.float32, rotate=False)
    assert matrix.top_eigenpairs(start={"w": values == 1}).values.item() == pytest.approx(1.1, rel=1e-3)


def test_a_warm_start_finds_every_copy_of_an_eigenvalue():
    assert_top([5] * 4 + [4, 3, *BULK], 5, start={"w": torch.ones(156)})


@pytest.mark.parametrize("which", ["largest", "lowest"])
def test_random_spectra_with_restarts_and_short_stretches(which, monkeypatch):
    monkeypatch.setattr(lanczos, "_BASIS_BYTES", 0)
    monkeypatch.setattr(basis, "_CPU_STRETCH", 32)
    draw = random.Random(0)
    for seed in range(15):
        levels = [draw.choice((-1, 1)) * 0.8**power for power in range(draw.randint(1, 20))] + [0]
        values = [level for level in levels for _ in range(draw.choice((1, 1, 1, 2, 3, 5)))]
        assert_top(values, draw.randint(1, min(9, len(values))), seed=seed, which=which)


def test_a_spike_on_a_wide_flat_spectrum_is_found_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(lanczos, "_BASIS_BYTES", 0)
    values = 1 + 1e-4 * torch.rand(2_000_000)
    values[7] = 1.5
    matrix, _ = with_spectrum(values, torch.float32, rotate=False)
    with LiveBytes() as live:
        pairs = matrix.top_eigenpairs(1)
    assert pairs.values.item() == pytest.approx(1.5, rel=1e-5)
    assert live.peak < 20 * values.nbytes


@pytest.mark.parametrize(
    ("options", "advice"), [({"max_products": 7}, "max_products"), ({"tolerance": 1e-12}, "Rounding")]
)
def test_eigenvalues_that_did_not_converge_say_so(options, advice):
    matrix, _ = with_spectrum([3, 2, *BULK], torch.float32)
    with pytest.warns(maml.ConvergenceWarning, match=advice):
        pairs = matrix.top_eigenpairs(2, **options)
    assert not pairs.converged
    assert pairs.products <= options.get("max_products", 100)


@pytest.mark.parametrize("values", [[0.0] * 5, [2.0] * 5, [3.0], [1.0, 1.0, -4.0, 0.0]])
def test_a_diagonal_matrix_has_an_exact_trace_and_density(values):
    matrix, _ = with_spectrum(values, rotate=False)
    trace, density = matrix.trace(probes=3), matrix.density(width=None if len(values) > 4 else 1e-3)
    assert (trace.estimate, trace.standard_error) == pytest.approx((sum(values), 0))
    assert torch.trapezoid(density.density, density.grid) == pytest.approx(1, abs=1e-5)
    for value in values:
        share = density.weights[(density.nodes - value).abs() < 1e-9].sum()
        assert share == pytest.approx(values.count(value) / len(values))


def test_the_density_stays_right_long_after_orthogonality_is_lost():
    values = torch.cat([torch.tensor([100.0, 50.0]), torch.linspace(-1, 1, 998)])
    density = with_spectrum(values, torch.float32, rotate=False)[0].density(steps=80, probes=1)
    outlier = (density.nodes - 100).abs() < 1
    assert outlier.sum() > 1
    assert density.weights[outlier].sum() == pytest.approx(1e-3, rel=1e-3)


def test_a_solve_that_did_not_converge_says_why():
    matrix, _ = with_spectrum([3, *BULK])
    vector = {"w": torch.randn(151).double()}
    with pytest.warns(maml.ConvergenceWarning, match="negative curvature"):
        result = matrix.solve(vector, damping=0.5)
    assert (result.converged, result.negative_curvature) == (False, True)
    assert result.solution["w"].isfinite().all()
    with pytest.warns(maml.ConvergenceWarning, match="max_iterations"):
        result = matrix.solve(vector, damping=1.1, max_iterations=2)
    assert (result.converged, result.negative_curvature, result.iterations) == (False, False, 2)
    assert matrix.solve({"w": torch.zeros(151)}).converged


def test_progress_is_called_once_per_product_and_seeds_repeat():
    matrix, _ = with_spectrum([3, *BULK])
    calls = []
    for run, count in [
        (lambda **o: matrix.trace(probes=19, **o).estimate, 19),
        (lambda **o: matrix.diagonal(probes=3, **o).estimate["w"].tolist(), 3),
        (lambda **o: matrix.density(steps=4, probes=18, **o).density.tolist(), 72),
        (lambda **o: matrix.top_eigenpairs(**o).vectors[0]["w"].tolist(), matrix.top_eigenpairs().products),
    ]:
        calls.clear()
        assert run(progress=lambda: calls.append(1)) == run() != run(seed=1)
        assert len(calls) == count


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("top_eigenpairs", {"k": 0}),
        ("top_eigenpairs", {"k": 4}),
        ("top_eigenpairs", {"tolerance": float("nan")}),
        ("top_eigenpairs", {"max_products": 1, "k": 2}),
        ("top_eigenpairs", {"which": "smallest"}),
        ("top_eigenpairs", {"start": []}),
        ("top_eigenpairs", {"start": {"w": torch.zeros(3)}}),
        ("top_eigenpairs", {"start": {"w": torch.full((3,), torch.nan)}}),
        ("top_eigenpairs", {"start": lanczos.Eigenpairs(*[None] * 5)}),
        ("trace", {"probes": 2.5}),
        ("trace", {"progress": True}),
        ("diagonal", {"seed": "a"}),
        ("density", {"width": 0}),
        ("solve", {"damping": None, "vector": {"w": torch.ones(3)}}),
        ("solve", {"vector": {"w": torch.full((3,), torch.nan)}}),
    ],
)
def test_a_wrong_argument_is_named(method, options):
    with pytest.raises(maml.UserError, match=rf"^(The )?{next(iter(options))} "):
        getattr(with_spectrum([1, 2, 3])[0], method)(**options)
