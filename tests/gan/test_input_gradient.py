import copy

import pytest
import torch
from torch import nn

import maml
from tests.support.recipes import PENALTY_KINDS
from tests.support.replays import assert_like_eager, replays

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def critic_of(gain):
    critic = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(64, 8), nn.Tanh(), nn.Linear(8, 1)
    )
    with torch.no_grad():
        critic[3].weight *= gain
        critic[5].weight *= gain
    return critic


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def weight_gradients(critic):
    return torch.cat([p.grad.flatten() for p in critic.parameters() if p.ndim > 1])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "gain"), [*((kind, 4) for kind in PENALTY_KINDS), ("two_sided", 3e-3)])
def test_a_scaled_step_in_float16_matches_float32(kind, gain, device):
    critic, (real, fake) = critic_of(gain).to(device), torch.randn(2, 8, 2, 6, 6, device=device)
    exact = copy.deepcopy(critic)

    def penalty(model):
        generator = torch.Generator().manual_seed(1)
        return maml.gradient_penalty(model, real, fake, kind=kind, generator=generator, return_norms=True)

    expected, expected_norms = penalty(exact)
    expected.backward()
    scaler, optimizer = torch.amp.GradScaler(device), torch.optim.SGD(critic.parameters(), lr=0)
    for _ in range(5):  # The scaler halves its scale until nothing overflows.
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            actual, norms = penalty(critic)
        scaler.scale(actual).backward()
        scaler.step(optimizer)
        scaler.update()
    assert actual.dtype == norms.dtype == torch.float32
    assert error(norms, expected_norms) < 0.005
    assert error(weight_gradients(critic), weight_gradients(exact)) < 0.02


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_gradient_that_float16_would_flush_to_zero(mode):
    critic, real = critic_of(3e-4), torch.randn(8, 2, 6, 6, requires_grad=True)
    expected = maml.gradient_penalty(critic, real, kind="r1", return_norms=True)[1]
    with torch.autocast("cpu", torch.float16):
        assert not torch.autograd.grad(critic(real).sum(), real)[0].any()
        with mode():
            norms = maml.gradient_penalty(critic, real, kind="r1", return_norms=True)[1]
    assert error(norms, expected) < 0.01


def test_a_scale_that_overflows_a_hidden_layer_is_lowered():
    real = torch.ones(3, dtype=torch.float16)
    norms = maml.gradient_penalty(
        lambda x: x * 2.0**-18 * 2.0**-18 * 2.0**8, real, kind="r1", return_norms=True
    )[1]
    assert norms.tolist() == [2.0**-28] * 3


@pytest.mark.parametrize(
    ("dtype", "slope", "passes"), [(torch.float16, 1, 1), (torch.bfloat16, 0, 1), (torch.float16, 0, 2)]
)
def test_only_a_small_float16_gradient_is_taken_twice(dtype, slope, passes):
    seen = []

    def critic(x):
        x.register_hook(seen.append)
        return slope * x

    real = torch.ones(3, dtype=dtype)
    assert maml.gradient_penalty(critic, real, real) == 1 - slope
    assert len(seen) == passes


# What a hidden layer's gradient is, and what share of that reaches the input, as powers of two.
REGIMES = {
    "large": (0, -2),
    "small": (-6, -6),
    "flushed to zero": (-14, -14),
    "overflows once": (2, -28),
    "overflows thrice": (8, -28),
    "overflows at every scale": (15, -28),
    "overflows unscaled": (17, -2),
}


@pytest.mark.parametrize("first", REGIMES)
def test_a_compiled_float16_penalty_is_right_whatever_gradient_it_was_recorded_with(first):
    regimes = [REGIMES[first]] * 4 + [regime for regime in REGIMES.values() for _ in range(3)]
    seen = []

    def scenario(wrap):
        layer = nn.PReLU(init=1.0).half()

        @wrap
        def step(x, outer, inner):
            layer.zero_grad()
            penalty, norms = maml.gradient_penalty(
                lambda x: layer(x) * inner * inner * outer, x, kind="r1", return_norms=True
            )
            penalty.backward()
            return norms

        def call(index):
            hidden, share = regimes[index]
            factors = torch.tensor([2.0**hidden, 2.0 ** (share / 2)], dtype=torch.float16)
            seen.append(step(-torch.ones(3, dtype=torch.float16), *factors))
            return seen[-1]

        return layer, call

    assert replays(assert_like_eager(scenario, calls=len(regimes), tolerance=0)) >= 12
    for norms, (hidden, share) in zip(seen, 2 * regimes, strict=True):
        assert norms.tolist() == [2.0 ** (hidden + share)] * 3 if hidden < 16 else not norms.isfinite().any()


def test_a_critic_that_turns_autocast_off_keeps_its_precision():
    weight, real = torch.randn(3, 1), torch.randn(4, 3)
    with torch.autocast("cpu"):
        penalty = maml.gradient_penalty(
            torch.autocast("cpu", enabled=False)(lambda x: x @ weight), real, kind="r1"
        )
    torch.testing.assert_close(penalty, weight.square().sum())
