"""Critics that return a list or a dict, and a penalty that shares its forward pass."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maml
from maml.gan.pair import critic_loss, generator_loss


class Scales(nn.Module):
    def __init__(self, pack=list):
        super().__init__()
        torch.manual_seed(0)
        self.pack, self.calls = pack, 0
        self.scales = nn.ModuleList(
            nn.Sequential(nn.Conv2d(2, 3, 2), nn.LeakyReLU(0.2), nn.Conv2d(3, 1, 2)) for _ in range(2)
        ).double()

    def forward(self, x):
        self.calls += 1
        return self.pack([self.scales[0](x), self.scales[1](F.avg_pool2d(x, 2))])


def samples(count):
    return torch.randn(count, 2, 8, 8, generator=torch.Generator().manual_seed(count)).double()


def gradients(loss, critic):
    return torch.autograd.grad(loss, list(critic.parameters()), materialize_grads=True)


PACKS = {"list": list, "tuple": tuple, "dict": lambda x: {"fine": x[0], "more": [x[1]], "none": None}}


@pytest.mark.parametrize("pack", PACKS)
@pytest.mark.parametrize(("count", "patches"), [(1, "sum"), (3, "sum"), (3, "mean")])
def test_every_scale_is_penalised(pack, count, patches):
    critic, plain, x = Scales(PACKS[pack]), Scales(), samples(count).requires_grad_()
    total = sum(out.sum() if patches == "sum" else out.mean((1, 2, 3)).sum() / 2 for out in plain(x))
    (slope,) = torch.autograd.grad(total, x, create_graph=True)
    expected = slope.square().sum() / count
    penalty = maml.gradient_penalty(critic, x, kind="r1", patches=patches)
    torch.testing.assert_close(penalty, expected)
    torch.testing.assert_close(gradients(penalty, critic), gradients(expected, plain))


@pytest.mark.parametrize("pack", [list, lambda outputs: outputs[0]])
def test_r1_shares_its_forward_pass(pack):
    critic, real, fake_scores = Scales(pack), samples(3), torch.zeros(1)
    apart = critic_loss("non_saturating", critic(real), fake_scores) + maml.gradient_penalty(
        critic, real, kind="r1"
    )
    critic.calls = 0
    penalty, norms, scores = maml.gradient_penalty(
        critic, real, kind="r1", return_norms=True, return_scores=True
    )
    shared = critic_loss("non_saturating", scores, fake_scores) + penalty
    assert (critic.calls, norms.shape) == (1, (3,))
    torch.testing.assert_close(gradients(shared, critic), gradients(apart, critic))
    with torch.no_grad():
        _, scores = maml.gradient_penalty(critic, real, kind="r1", return_scores=True)
        torch.testing.assert_close(scores, critic(real))
    assert not scores[0].requires_grad


def test_the_relativistic_loss_ranks_pairs_and_each_output_counts_the_same():
    reals, fakes = ([torch.randn(4, 9), torch.randn(4)] for _ in range(2))
    gaps = [real - fake for real, fake in zip(reals, fakes, strict=True)]
    for loss, sign in (
        (critic_loss("relativistic", reals, fakes), -1),
        (generator_loss("relativistic", fakes, reals), 1),
    ):
        torch.testing.assert_close(loss, sum((sign * gap).exp().log1p().mean() for gap in gaps) / 2)


def test_one_output_without_a_score_for_each_sample_is_refused():
    with pytest.raises(maml.UserError, match=r"shape \(\)"):
        maml.gradient_penalty(lambda x: [x, x.mean()], torch.ones(4), kind="r1")
