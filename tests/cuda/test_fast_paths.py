import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maml
from maml.models import MLP, Conv4
from tests.cuda.test_kernels import outer_products
from tests.support.derivatives import assert_near
from tests.support.dispatch import Recorder
from tests.support.meta_oracle import assert_batched, reference
from tests.support.twins import CHECKS, run_check
from tests.support.waits import counting_waits

pytestmark = pytest.mark.cuda


def remarks(policy):
    return " | ".join(note.remark for note in policy.report().notes)


@pytest.mark.usefixtures("lone_tasks_are_batched")
@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_random_networks_are_like_the_plain_twin(check):
    for seed in range(CHECKS[check][1] // 2):
        run_check(check, "cuda", seed)


def test_a_meta_gradient_takes_the_shortcuts_and_never_waits():
    model = Conv4((1, 16, 16), 3, filters=16).cuda()
    x, y = torch.randn(8, 3, 1, 16, 16, device="cuda"), torch.arange(3, device="cuda").expand(8, 3)
    with maml.Policy(deterministic=True) as policy:
        maml.meta_backward(model, F.cross_entropy, (x, y), (x, y), steps=2, lr=0.1)
        with counting_waits() as waits:
            maml.meta_backward(model, F.cross_entropy, (x, y), (x, y), steps=2, lr=0.1)
    assert not waits
    assert "left out the bias" in remarks(policy)
    assert any("channels_last" in row.shape for row in policy.report().rows)


def test_waits_are_really_counted():
    with counting_waits() as waits:
        torch.ones(1, device="cuda").item()
    assert len(waits) == 1


def test_a_penalty_sends_no_zeros_through_the_critic_and_never_waits():
    layers = [nn.Conv2d(1, 8, 3), nn.LeakyReLU(0.2), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 1, 4)]
    critic, real = nn.Sequential(*layers).cuda(), torch.randn(4, 1, 8, 8, device="cuda")
    with maml.Policy() as policy, counting_waits() as waits:
        maml.gradient_penalty(critic, real, -real).backward()
    assert not waits
    # Per layer: forward, input gradient, and the two derivatives of that. Nothing needs the last forward.
    assert sum(policy.report().calls_by_route.values()) == 3 * 4 - 1
    assert all(p.grad is not None for p in critic[:4].parameters())


class Products(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.randn(1, 5)), nn.Parameter(torch.randn(5, 1))

    def forward(self, x):
        return torch.mm((x @ self.first).tanh(), self.second)


@pytest.mark.parametrize("build", [lambda: MLP([1], 1, hidden=[5, 5]), Products], ids=["linear", "matmul"])
def test_layers_of_width_one_stay_batched_without_triton(build):
    model = build().to("cuda", torch.float64)
    support, query = (tuple(torch.randn(2, 3, 4, 1).to("cuda", torch.float64)) for _ in range(2))
    with maml.Policy() as policy, Recorder() as recorder:
        maml.meta_backward(model, F.mse_loss, support, query, steps=2, lr=0.01)
    assert_batched(policy)
    assert not outer_products(recorder)
    losses, _ = reference(model, F.mse_loss, support, query, steps=2, lr=0.01)
    expected = torch.autograd.grad(losses.mean(), list(model.parameters()))
    assert_near([p.grad for p in model.parameters()], expected, 1e-10)


@pytest.mark.parametrize(
    "activation", [nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SELU, nn.SiLU, nn.ReLU6, nn.Hardswish]
)
def test_in_place_activations_stay_batched(activation):
    model = nn.Sequential(nn.Conv1d(2, 2, 3, padding=1), activation(inplace=True)).to("cuda", torch.float64)
    support, query = (tuple(torch.randn(2, 3, 4, 2, 5).to("cuda", torch.float64)) for _ in range(2))
    with maml.Policy() as policy:
        maml.meta_backward(model, F.mse_loss, support, query, steps=2, lr=0.1)
        losses, _ = reference(model, F.mse_loss, support, query, steps=2, lr=0.1)
    assert_batched(policy)
    expected = torch.autograd.grad(losses.mean(), list(model.parameters()))
    assert_near([p.grad for p in model.parameters()], expected, 1e-10)
