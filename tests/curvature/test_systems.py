"""`solve` with several right-hand sides and with indefinite matrices, against dense float64 solves."""

import random

import pytest
import torch
import torch.nn.functional as F

import maml
from tests.curvature.cases import dense_hessian, flat, labelled, mlp, random_vector, with_spectrum

BOTH_SIGNS = [*torch.linspace(-1, -0.2, 30).tolist(), *torch.linspace(0.1, 1, 30).tolist()]
either_method = pytest.mark.parametrize("indefinite", [False, True])


def true_residuals(dense, x, b):
    return ((x.double() @ dense.double() - b).norm(dim=-1) / b.double().norm(dim=-1)).tolist()


@pytest.mark.parametrize("seed", range(24))
def test_generated_systems(seed):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    indefinite, single = seed % 3 > 0, seed % 2
    size, count = draw.choice((1, 2, 7, 30)), draw.choice((1, 3, 18))
    scale, signs = 10.0 ** draw.randint(-6, 6), (-1, 1) if indefinite else (1,)
    damping = scale * draw.choice((0, 0.3, -0.3))
    values = [scale * draw.choice(signs) * 10 ** draw.uniform(-1.5, 0) for _ in range(size)]
    dtype = torch.float32 if single else torch.float64
    matrix, dense = with_spectrum([value - damping for value in values], dtype)
    damped = dense.double() + damping * torch.eye(size).double()
    b = torch.randn(count, size, dtype=dtype) * 10.0 ** torch.randint(-25, 25, (count, 1))

    result = matrix.solve({"w": b}, damping=damping, indefinite=indefinite)

    tolerance, x = 1e-4 if single else 1e-8, result.solution["w"]
    expected = torch.linalg.solve(damped, b.double().T).T
    assert (result.converged, x.dtype) == (True, dtype)
    assert ((x - expected).norm(dim=1) < 32 * tolerance * expected.norm(dim=1)).all()
    assert result.residuals == pytest.approx(true_residuals(damped, x, b), abs=tolerance / 10)
    assert result.residual == max(result.residuals) <= tolerance
    assert result.negative_curvature == (min(values) < 0)


@either_method
def test_the_solution_has_the_form_of_the_vectors_and_each_is_what_it_would_be_alone(indefinite):
    model = mlp()
    matrix = maml.Hessian(model, F.cross_entropy, labelled(6))
    vectors = [random_vector(model) for _ in range(3)]
    stack = {name: torch.stack([vector[name] for vector in vectors]) for name in vectors[0]}
    kept = {name: entry.clone() for name, entry in stack.items()}
    listed, stacked, none, *alone = (
        matrix.solve(given, damping=3.0, indefinite=indefinite) for given in (vectors, stack, [], *vectors)
    )
    torch.testing.assert_close(listed.solution, [each.solution for each in alone])
    torch.testing.assert_close({name: x[2] for name, x in stacked.solution.items()}, alone[2].solution)
    assert listed.iterations == max(each.iterations for each in alone)
    assert (none.solution, none.residuals, none.converged) == ([], [], True)
    torch.testing.assert_close(stack, kept, rtol=0, atol=0)


@either_method
def test_vectors_share_their_passes_over_the_data(indefinite):
    model, passes = mlp(), []
    matrix = maml.Hessian(model, F.cross_entropy, [labelled(4), labelled(4)], memory_budget=0)
    model.register_forward_hook(lambda *_: passes.append(1))
    vectors = [random_vector(model) for _ in range(5)]
    assert not matrix.keeps_graphs
    passes.clear()
    result = matrix.solve(vectors, damping=3.0, indefinite=indefinite)
    assert len(passes) == 2 * (result.iterations + 1)


@either_method
def test_a_vector_that_is_solved_costs_no_more_products(indefinite):
    (matrix, _), calls = with_spectrum([1, 2, 3, 4, 5], rotate=False), []
    b = torch.tensor([[1.0, 1, 1, 1, 1], [0, 0, 3, 0, 0], [0, 0, 0, 0, 0]])
    result = matrix.solve({"w": b}, indefinite=indefinite, progress=lambda: calls.append(1))
    torch.testing.assert_close(result.solution["w"], b.double() / torch.arange(1, 6))
    assert len(calls) == (5 + 1) + (1 + 1)


def test_one_vector_that_fails_is_counted_and_leaves_the_others_right():
    matrix, _ = with_spectrum([1, 2, -3], rotate=False)
    b = {"w": torch.tensor([[1.0, 1, 0], [0, 1, 1]])}
    with pytest.warns(maml.ConvergenceWarning, match="1 of 2 vectors.*indefinite=True"):
        result = matrix.solve(b)
    assert (result.converged, result.negative_curvature) == (False, True)
    assert result.residuals == pytest.approx([0, 1], abs=1e-8)
    assert matrix.solve(b, indefinite=True).solution["w"][1].tolist() == pytest.approx([0, 1 / 2, -1 / 3])


def test_a_step_that_gains_nothing_does_not_end_the_solve():
    """With a symmetric spectrum, every other step is such a one."""
    values = torch.tensor([1.0, -1, 2, -2, 3, -3]).double()
    result = with_spectrum(values, rotate=False)[0].solve({"w": torch.ones(6)}, indefinite=True)
    torch.testing.assert_close(result.solution["w"], 1 / values)


def test_a_badly_conditioned_system_is_solved_beyond_the_drift_of_the_recurrence():
    values = torch.logspace(-7, 0, 10)
    (matrix, dense), b = with_spectrum(torch.cat([values, -1.1 * values])), torch.randn(3, 20).double()
    result = matrix.solve({"w": b}, indefinite=True)
    assert result.converged
    assert max(true_residuals(dense, result.solution["w"], b)) < 1e-8


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("values", [[0, 0], [0, 1], [0, 0, 1, -2, 3], [0] * 9 + BOTH_SIGNS])
def test_a_singular_system_ends_at_its_least_residual(values, dtype):
    (matrix, dense), b = with_spectrum(values, dtype), torch.randn(len(values), dtype=dtype)
    with pytest.warns(maml.ConvergenceWarning, match="singular"):
        result = matrix.solve({"w": b}, indefinite=True)
    least = true_residuals(dense, torch.linalg.pinv(dense.double(), atol=1e-4) @ b.double(), b)
    assert not result.converged
    assert result.residual == pytest.approx(least, rel=1e-3)
    assert true_residuals(dense, result.solution["w"], b) == pytest.approx(least, rel=1e-3)
    assert matrix.solve({"w": dense @ b}, indefinite=True).converged


def test_too_few_iterations_are_named():
    matrix, _ = with_spectrum(BOTH_SIGNS)
    with pytest.warns(maml.ConvergenceWarning, match="after 4 iterations. Raise max_iterations"):
        result = matrix.solve({"w": torch.randn(60)}, indefinite=True, max_iterations=4)
    assert 0.1 < result.residual < 1


@either_method
def test_a_tolerance_below_the_rounding_is_named(indefinite):
    matrix, _ = with_spectrum(torch.linspace(1, 2, 30), torch.float32)
    with pytest.warns(maml.ConvergenceWarning, match="Rounding stands in the way"):
        result = matrix.solve({"w": torch.randn(30)}, indefinite=indefinite, tolerance=1e-12)
    assert result.residual < 1e-6
    assert result.iterations < 100


def test_a_networks_own_indefinite_hessian():
    model, batch = mlp(), labelled(8)
    matrix, vector = maml.Hessian(model, F.cross_entropy, batch), random_vector(model)
    dense = dense_hessian(model, [batch]) + 0.05 * torch.eye(matrix.shape[0]).double()
    result = matrix.solve(vector, damping=0.05, indefinite=True)
    assert (result.converged, result.negative_curvature) == (True, True)
    torch.testing.assert_close(
        flat(result.solution), torch.linalg.solve(dense, flat(vector)), rtol=1e-5, atol=1e-4
    )


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ([{"w": torch.ones(2)}, {"w": torch.tensor([1, torch.inf])}], {}, "at index 1 has entries"),
        ([{"w": torch.ones(2)}, {"w": torch.ones(3)}], {}, "has shape"),
        (torch.ones(2, 2), {}, "must be a dict"),
        ({"w": torch.ones(2)}, {"indefinite": "no"}, "indefinite must be True or False"),
    ],
)
def test_a_mistake_is_named(given, options, message):
    with pytest.raises(maml.UserError, match=message):
        with_spectrum([1, 2])[0].solve(given, **options)
