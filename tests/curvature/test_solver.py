import pytest
import torch

from maml.curvature.solver import conjugate_gradients


def split(rows):
    return {"matrix": rows[..., :4].unflatten(-1, (2, 2)), "scalar": rows[..., 4]}


def join(vector):
    return torch.cat([vector["matrix"].flatten(-2), vector["scalar"][..., None]], dim=-1)


def solve(a, b, **options):
    def multiply(vector):
        return split((a @ join(vector)[..., None])[..., 0])

    return conjugate_gradients(multiply, split(b), per_task=b.ndim == 2, **options)


def systems(tasks, dtype=torch.float64):
    roots = torch.randn(tasks, 5, 5, dtype=dtype)
    return roots @ roots.mT + torch.eye(5), torch.randn(tasks, 5, dtype=dtype)


def test_each_task_takes_its_own_steps():
    a, b = systems(3)
    a, damping = a + torch.tensor([0.0, 1.0, 30.0])[:, None, None] * torch.eye(5), 0.5
    early = join(solve(a, b, iterations=2, damping=damping).solution)
    for task in range(3):
        alone = solve(a[task], b[task], iterations=2, damping=damping)
        torch.testing.assert_close(early[task], join(alone.solution))
    # Far more iterations than unknowns, which must not end in 0 / 0.
    late = solve(a, b, iterations=60, damping=damping)
    expected = torch.linalg.solve(a + damping * torch.eye(5), b)
    torch.testing.assert_close(join(late.solution), expected)
    assert not late.negative_curvature.any()


def test_a_task_that_stops_leaves_the_others_alone():
    a, b = systems(5)
    a[1], b[1] = torch.tensor([4.0, 3, 2, 1, -1]).diag(), 1
    a[2], b[3] = torch.nan, 0
    a[4] = -a[4]
    result = solve(a, b, iterations=9)
    x = join(result.solution)
    assert result.negative_curvature.tolist() == [False, True, False, False, True]
    torch.testing.assert_close(x[0], torch.linalg.solve(a[0], b[0]))
    assert 0 < result.iterations[1] < 5
    assert x[1] @ b[1] > 0
    assert not x[2:].any()
    assert result.residual[1].item() == pytest.approx(((a[1] @ x[1] - b[1]).norm() / b[1].norm()).item())
    assert result.residual[2:].tolist() == [1, 0, 1]


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_scale_of_the_right_side_does_not_matter(scale):
    a, b = systems(2, torch.float32)
    result = solve(a, b * scale, iterations=20, tolerance=1e-6)
    torch.testing.assert_close(join(result.solution) / scale, torch.linalg.solve(a, b))
    assert result.iterations.max() < 10


def test_fixed_iterations_never_read_a_value():
    """A meta tensor has none to read."""
    a, b = (tensor.to("meta") for tensor in systems(3))
    assert solve(a, b, iterations=2, damping=1.0).negative_curvature.shape == (3,)
    with pytest.raises(RuntimeError):
        solve(a, b, iterations=2, tolerance=1e-3)
