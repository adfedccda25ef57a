import contextlib

import pytest
import torch
from torch import nn

import maml
from maml import models
from tests.support.derivatives import assert_matches_finite_differences, with_weights
from tests.support.recipes import PENALTY_KINDS
from tests.support.substituted import noted

COSTS = {
    "two_sided": lambda norm: (norm - 1) ** 2,
    "one_sided": lambda norm: max(norm - 1, 0) ** 2,
    "r1": lambda norm: norm**2,
    "r2": lambda norm: norm**2,
    "dragan": lambda norm: (norm - 1) ** 2,
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def seeded(seed=1):
    return torch.Generator().manual_seed(seed)


def watched(*samples, **options):
    """The points, the penalty and the norms, for a critic whose gradient is its input."""
    seen = []

    def critic(x):
        seen.append(x.detach())
        return x.square() / 2

    result = maml.gradient_penalty(critic, *samples, return_norms=True, **options)
    (points,) = seen
    return points, *result


@pytest.mark.parametrize("shape", [(40,), (40, 3), (40, 1, 2, 2)])
@pytest.mark.parametrize("kind", PENALTY_KINDS)
def test_each_kind_has_its_cost(kind, shape):
    points, penalty, norms = watched(*torch.randn(2, *shape).double(), kind=kind)
    expected = [point.norm().item() for point in points]
    assert min(expected) < 1 < max(expected)
    assert norms.tolist() == pytest.approx(expected)
    assert penalty.item() == pytest.approx(sum(map(COSTS[kind], expected)) / 40)
    assert (penalty.requires_grad, norms.requires_grad) == (True, False)


def test_r1_and_r2_read_their_own_samples_and_draw_nothing():
    real, fake, state = torch.randn(4, 3), torch.randn(7, 3), torch.get_rng_state()
    assert watched(real, kind="r1")[0].equal(real)
    assert watched(real, fake, kind="r1")[0].equal(real)
    assert watched(fake=fake, kind="r2")[0].equal(fake)
    assert watched(real, fake, kind="r2")[0].equal(fake)
    assert torch.get_rng_state().equal(state)
    assert not real.requires_grad


def test_dragan_moves_each_sample_a_share_of_the_way_to_a_noisy_copy():
    real = 3 * torch.randn(400, 500).double()
    moves = (watched(real, kind="dragan")[0] - real) / (0.5 * real.std(correction=0))
    shares = moves.amax(1)
    assert 0 <= moves.min() < 0.95 < moves.max() < 1
    for uniform in (shares, moves / shares[:, None]):
        assert (uniform.mean(), uniform.var()) == pytest.approx((1 / 2, 1 / 12), rel=0.15)
    assert watched(torch.ones(1), kind="dragan")[1] == 0


@pytest.mark.parametrize("kind", ["two_sided", "dragan"])
def test_a_random_generator_is_the_only_source(kind):
    samples, state = torch.randn(2, 4, 3), torch.get_rng_state()
    first, again, other = (watched(*samples, kind=kind, generator=seeded(seed))[1] for seed in (1, 1, 2))
    assert first == again != other
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("kind", PENALTY_KINDS)
def test_two_orders_match_differences(kind):
    real, fake = torch.randn(2, 6, 3).double()

    def penalty(weight):
        return maml.gradient_penalty(lambda x: (x @ weight).sin(), real, fake, kind=kind, generator=seeded())

    for order in (1, 2):
        assert_matches_finite_differences(penalty, [torch.randn(3, 2).double().requires_grad_()], order)


@pytest.mark.parametrize("kind", PENALTY_KINDS)
def test_curvature_at_a_zero_gradient(kind):
    real = torch.randn(4, 3)
    hessian = torch.autograd.functional.hessian(
        lambda weight: maml.gradient_penalty(lambda x: x @ weight, real, real, kind=kind), torch.zeros(3)
    )
    assert hessian.equal(torch.eye(3) * (2 if kind in ("r1", "r2") else 0))


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("patches", ["sum", "mean"])
def test_patches_count_as_their_sum_or_mean(patches, flatten):
    conv, real = nn.Conv2d(1, 2, 3).double(), torch.randn(3, 1, 5, 5).double()
    critic = nn.Sequential(conv, nn.Tanh(), nn.Flatten(0) if flatten else nn.Identity())
    torch.testing.assert_close(
        maml.gradient_penalty(critic, real, real, patches=patches),
        maml.gradient_penalty(lambda x: getattr(conv(x).tanh(), patches)((1, 2, 3)), real, real),
    )


@pytest.mark.parametrize("kind", PENALTY_KINDS)
def test_conditions_reach_the_critic_and_no_gradient_reaches_the_generator(kind):
    generator, embedding, gain = nn.Linear(2, 3), nn.Embedding(4, 3), nn.Parameter(torch.tensor(9.0))
    fake, labels = generator(torch.randn(4, 2)), torch.arange(4)

    def critic(x, labels, gain, *, extra):
        return gain * x * embedding(labels) * extra["sketch"] * extra["factor"]

    extra = {"sketch": fake, "factor": 2}
    penalty, norms = maml.gradient_penalty(
        critic, fake + 1, fake, kind=kind, args=(labels, gain), kwargs={"extra": extra}, return_norms=True
    )
    penalty.backward()
    torch.testing.assert_close(norms, (18 * embedding.weight * fake).norm(dim=1))
    assert generator.weight.grad is None
    assert embedding.weight.grad.any()
    assert gain.grad > 0
    assert extra["sketch"] is fake


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", PENALTY_KINDS)
def test_tensors_from_inference_mode(kind, mode):
    with torch.inference_mode():
        real, slope = torch.randn(4), torch.full((4,), 3.0)
    with mode():
        penalty = maml.gradient_penalty(torch.mul, real, real, kind=kind, args=(slope,))
    assert penalty == COSTS[kind](3)


def u_net():
    return nn.Sequential(
        nn.Conv2d(1, 2, 4, 2, 1),
        nn.LayerNorm([2, 4, 4]),
        nn.Tanh(),
        nn.ConvTranspose2d(2, 2, 3, 2, 1, output_padding=1),
        nn.LayerNorm([2, 8, 8]),
        nn.Softplus(),
        nn.ConvTranspose2d(2, 1, 2),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "kind"),
    [
        *((u_net, kind) for kind in PENALTY_KINDS),
        (lambda: models.DCGANCritic((1, 14, 14), width=2, layer_norm=True), "two_sided"),
        (lambda: models.ResNetCritic((1, 7, 7), width=2, layer_norm=True), "two_sided"),
    ],
)
def test_a_penalty_in_an_inner_loop_matches_differences(build, kind):
    critic = build().double()
    batch = tuple(torch.randn(2, 3, *getattr(critic, "shape", (1, 8, 8))).double())
    # Away from zero biases, which put some ReLUs on their kinks.
    start = {name: p + 0.1 * torch.randn_like(p) for name, p in critic.named_parameters()}
    direction = {name: torch.randn_like(p) for name, p in start.items()}
    objective = maml.Objective(lambda m, b: maml.gradient_penalty(m, *b, kind=kind, generator=seeded()))

    def outer_loss(shift, first_order=False):
        def adapted():
            fast = maml.adapt(critic, objective, batch, steps=2, lr=0.003, first_order=first_order)
            return fast(batch[0]).square().mean()

        return with_weights(critic, {name: p + shift * direction[name] for name, p in start.items()}, adapted)

    shift = torch.zeros((), dtype=torch.float64, requires_grad=True)
    with maml.Policy() as policy:
        exact, truncated = (
            torch.autograd.grad(outer_loss(shift, first), shift)[0].item() for first in (False, True)
        )
    numeric = (outer_loss(1e-7) - outer_loss(-1e-7)).item() / 2e-7
    assert exact == pytest.approx(numeric, rel=1e-6)
    assert truncated != pytest.approx(numeric, rel=1e-4)
    assert build is not u_net or "layer_norm" in noted(policy)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "R1"}, "'R1'. Choose one of two_sided"),
        ({"fake": None}, "two_sided penalty needs fake"),
        ({"fake": None, "kind": "r2"}, "r2 penalty needs fake"),
        ({"real": None, "kind": "dragan"}, "dragan penalty needs real"),
        ({"args": torch.ones(4)}, r"such as \(labels,\)"),
        ({"kwargs": [1]}, "kwargs must be a dict"),
        ({"patches": "max"}, "'sum' or 'mean'"),
        ({"generator": nn.Identity()}, "must be a torch.Generator"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(maml.UserError, match=message):
        maml.gradient_penalty(torch.sin, **{"real": torch.ones(4), "fake": torch.ones(4)} | options)
