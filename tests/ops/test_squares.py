"""A squared norm is right at a zero vector. Any other function of the norm is right there, or warns."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp
from torch.utils.checkpoint import checkpoint

import maml
from maml.ops.distances import pairwise, vector_norms
from tests.support.derivatives import assert_near
from tests.support.meta_oracle import Wired, assert_batched
from tests.support.substituted import leaves

pytestmark = pytest.mark.filterwarnings("error::maml.PolicyWarning", "ignore:.*torch.jit.script")

ALIVE = torch.tensor([[1.0], [0], [1]], dtype=torch.float64)
OTHER, DIRECTION = (t.detach() for t in leaves((3, 2), (3, 2)))
POINT = OTHER.cos() * ALIVE
TWIN = POINT.flip(0).clone()

NORMS = {
    "method": lambda x: x.norm(dim=1),
    "whole": lambda x: torch.norm(x[1]),
    "keywords": lambda x: torch.linalg.vector_norm(x=x, dim=-1, keepdim=True),
    "linalg": lambda x: torch.linalg.norm(x - POINT),
    "matrix": lambda x: torch.linalg.matrix_norm(x[:, None]),
    "dist": lambda x: torch.dist(x, POINT),
    "cdist": lambda x: torch.cdist(x, TWIN),
    "cdist by product": lambda x: torch.cdist(x, TWIN, compute_mode="use_mm_for_euclid_dist"),
    "pdist": lambda x: F.pdist(torch.cat((x, TWIN[:2]))),
    "pairwise": lambda x: F.pairwise_distance(x, POINT, eps=0),
    "hypot": lambda x: torch.hypot(*x.T),
    "complex": lambda x: torch.complex(*x.T).abs(),
    "of norms": lambda x: torch.stack([row.norm() for row in x - POINT]).norm(),
}
SQUARES = {
    "operator": lambda n: n**2,
    "float": lambda n: torch.pow(n, exponent=2.0),
    "square": lambda n: n.square(),
    "in place": lambda n: n.mul_(3).pow_(2),
    "product": lambda n: 0.5 * n * n,
    "indexed product": lambda n: n[1] * n[1],
    "dot": lambda n: n @ n,
    "scaled": lambda n: (-n / OTHER[:, 0]) ** 2,
    "moved": lambda n: torch.cat((n.view(1, 3).T[1:, 0], OTHER[0])).unbind()[0] ** 2,
    "masked": lambda n: n.masked_fill(ALIVE[:, 0] > 0, 5) ** 2,
    "nearest": lambda n: n.min(0).values ** 2,
    "clamped": lambda n: sum([n.clamp(min=0).clone()]) ** 2,
    "fourth": lambda n: n**4,
    "bell": lambda n: torch.exp(-(n**2)),
    "norm of some": lambda n: n.norm(),
}


def forward(function):
    return lambda x: jvp(function, (x,), (DIRECTION,))[1]


def reverse_twice(function):
    x = POINT.clone().requires_grad_()
    (slope,) = torch.autograd.grad(function(x), x, create_graph=True)
    return torch.autograd.grad(slope, x, DIRECTION)[0]


def duals(function):
    with forward_ad.dual_level():
        x = forward_ad.make_dual(POINT.clone().requires_grad_(), DIRECTION)
        return forward_ad.unpack_dual(torch.autograd.grad(function(x), x)[0]).tangent


def times_direction(matrix):
    return (matrix * DIRECTION).sum((2, 3))


MODES = {
    "reverse twice": reverse_twice,
    "duals": duals,
    "vectorized": lambda f: times_direction(torch.autograd.functional.hessian(f, POINT, vectorize=True)),
    "hessian": lambda f: times_direction(hessian(f)(POINT)),
    "jacrev twice": lambda f: times_direction(jacrev(jacrev(f))(POINT)),
    "jacfwd twice": lambda f: times_direction(jacfwd(jacfwd(f))(POINT)),
    "grad of jvp": lambda f: grad(forward(f))(POINT),
}


def assert_right(function, modes):
    def scalar(x):
        return (function(x) + 0.3).sin().sum()

    def slope(x):
        return torch.autograd.grad(scalar(x.requires_grad_()), x)[0]

    with maml.Policy():
        expected = (slope(POINT + 1e-5 * DIRECTION) - slope(POINT - 1e-5 * DIRECTION)) / 2e-5
        for mode in modes:
            assert_near([MODES[mode](scalar)], [expected], 1e-6)
        value = function(POINT.clone().requires_grad_())
    assert_near([value], [function(POINT.clone())], 1e-14)


@pytest.fixture(params=["cpu", "without looking"])
def device_habits(request, monkeypatch):
    """Off the CPU, a norm does not look whether it has a zero vector at all."""
    if request.param != "cpu":
        for module in (vector_norms, pairwise):
            monkeypatch.setattr(module, "all_false", lambda zero: False)


@pytest.mark.parametrize("norm", NORMS)
def test_every_norm_has_a_right_square(norm):
    assert_right(lambda x: NORMS[norm](x) ** 2, ["reverse twice", "hessian", "grad of jvp"])


@pytest.mark.parametrize("square", SQUARES)
def test_every_square_is_right(square):
    assert_right(lambda x: SQUARES[square](x.norm(dim=1)), ["reverse twice", "jacfwd twice"])


@pytest.mark.usefixtures("device_habits")
def test_every_nesting_is_right():
    assert_right(lambda x: (x.norm(dim=1) * x[0, 0]) ** 2 + x[0].norm() + x.abs().square().sum(), MODES)


def test_the_fourth_derivative_is_right():
    with maml.Policy():
        value = grad(grad(grad(grad(lambda t: torch.exp(-(t.norm() ** 2)) + t.norm() ** 4))))(POINT[1, 0])
    assert value == 12 + 24


@pytest.mark.parametrize("mode", MODES)
def test_a_smooth_function_is_refused_in_every_nesting(mode):
    with maml.Policy(), pytest.raises(maml.UserError, match=r"^norm: a second derivative"):
        MODES[mode](lambda x: x.norm(dim=1).cos().sum() + x.square().sum())


@pytest.mark.parametrize("mode", ["reverse twice", "duals", "vectorized", "hessian", "jacrev twice"])
@pytest.mark.parametrize("use", [lambda n: n, lambda n: (n - 1) ** 2, lambda n: n.add_(1) ** 2])
def test_a_true_kink_warns(mode, use):
    with maml.Policy(), pytest.warns(maml.PolicyWarning, match="^norm: a second derivative"):
        assert MODES[mode](lambda x: use(x.norm(dim=1) * 1).sum() + x.square().sum()).isfinite().all()


@pytest.mark.parametrize("norm", NORMS)
def test_every_norm_is_watched(norm):
    with maml.Policy(), pytest.raises(maml.UserError, match=r"^(norm|.?dist|pairwise_distance|hypot|abs):"):
        reverse_twice(lambda x: NORMS[norm](x).cos().sum())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.norm(3, dim=1) ** 2,
        lambda x: x.norm(1, dim=1) ** 2,
        lambda x: (n := x.norm(dim=1)) ** 2 + n.cos(),
        lambda x: (n := (x - POINT).norm(dim=1))[0] * n[1],
        lambda x: x.norm(dim=1).sin() * (2 * x).norm(dim=1),
    ],
)
def test_what_only_looks_like_a_square_is_refused(function):
    with maml.Policy(), pytest.raises(maml.UserError, match="zero vector"):
        reverse_twice(lambda x: function(x).sum())


def squared_and_logged(x):
    n = x.norm(dim=1)
    n.mean().item()
    return n**2


@pytest.mark.usefixtures("device_habits")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x + 1).norm(dim=1),
        lambda x: (x * ALIVE).norm(dim=1),
        lambda x: (x.norm(dim=1) * ALIVE[:, 0]).tanh(),
        lambda x: (x.norm(dim=1) - 0.01).relu(),
        lambda x: torch.cdist(x, x),
        squared_and_logged,
    ],
)
def test_a_kink_that_does_not_matter_is_silent(function):
    assert_right(function, ["reverse twice"])


def test_first_derivatives_are_silent_and_a_penalty_at_zero_is_finite():
    weight = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    x = POINT.clone().requires_grad_()
    with maml.Policy():
        (slope,) = torch.autograd.grad((x @ weight).tanh().sum(), x, create_graph=True)
        lengths = slope.norm(dim=1)
        assert not lengths.any()
        assert not torch.autograd.grad((lengths - 1).square().mean(), weight)[0].any()
        assert grad(lambda x: x.norm(dim=1).sum())(POINT)[1].tolist() == [0, 0]
        assert forward(lambda y: (y * x).norm(dim=1))(POINT)[1] == 0


def test_a_squared_norm_can_be_differentiated_in_the_norm_and_is_then_forgotten():
    with maml.Policy():
        x = POINT.clone().requires_grad_()
        n = x.norm(dim=1)
        assert torch.equal(torch.autograd.grad(n.square().sum(), n)[0], 2 * n)
    operand = weakref.ref(x)
    del n, x
    assert operand() is None


@pytest.mark.parametrize(
    "function",
    [
        lambda x: checkpoint(lambda x: x.norm(dim=1) ** 2, x, use_reentrant=False),
        lambda x: checkpoint(lambda x: x.norm(dim=1), x, use_reentrant=False) ** 2,
        lambda x: checkpoint(torch.square, x.norm(dim=1), use_reentrant=False),
    ],
)
def test_checkpoints(function):
    assert_right(function, ["reverse twice"])


def test_the_clients_with_a_proximal_term_and_a_point_on_its_prototype():
    torch.manual_seed(0)
    x, y = (t.detach() for t in leaves((2, 6, 2), (2, 6, 3)))
    centres = nn.Parameter(x[0, :3].clone())
    model = Wired(lambda self, x: torch.cdist(x, self.centres), centres=centres)
    start = centres.detach().clone()

    def loss(model, batch):
        return F.mse_loss(-(model(batch[0]) ** 2), batch[1]) + (model.centres - start).norm() ** 2

    def by_hand(centres, x, y):
        return F.mse_loss(-(x[:, None] - centres).square().sum(-1), y) + (centres - start).square().sum()

    def outer(centres):
        adapted = [centres - 0.05 * grad(by_hand)(centres, *task) for task in zip(x, y, strict=True)]
        return sum(map(by_hand, adapted, x.flip(0), y)) / 2

    objective, batch = maml.Objective(loss), (x[0], y[0])
    with maml.Policy() as policy:
        maml.meta_backward(model, objective, (x, y), (x.flip(0), y), steps=1, lr=0.05)
    assert_batched(policy)
    assert_near([centres.grad], [grad(outer)(start)], 1e-10)
    matrix = hessian(by_hand)(start, *batch)
    product = maml.hvp(model, objective, batch, {"centres": DIRECTION})
    assert_near(product.values(), [times_direction(matrix)], 1e-10)
    top = maml.Hessian(model, objective, batch).top_eigenpairs(1).values[0]
    assert float(top) == pytest.approx(float(torch.linalg.eigvalsh(matrix.view(6, 6))[-1]))


def test_a_loss_squares_what_a_batched_model_returned():
    x, y = (t.detach() for t in leaves((2, 6, 2), (2, 6, 3)))
    model = Wired(lambda self, x: torch.cdist(x, self.centres), centres=nn.Parameter(x[0, :3].clone()))
    twin = Wired(lambda self, x: (x[:, None] - self.centres).square().sum(-1), centres=model.centres)
    gradients = []
    for each, loss_fn in ((model, lambda d, y: F.mse_loss(d**2, y)), (twin, F.mse_loss)):
        model.zero_grad()
        maml.meta_backward(each, loss_fn, (x, y), (x.flip(0), y), steps=1, lr=0.05)
        gradients.append([model.centres.grad])
    assert_near(*gradients, 1e-10)


def test_tensors_without_values_are_not_read():
    x = torch.zeros(3, 2, device="meta", requires_grad=True)
    with maml.Policy():
        (slope,) = torch.autograd.grad(x.norm(dim=1).sum(), x, create_graph=True)
        assert torch.autograd.grad(slope.sum(), x)[0].shape == x.shape
