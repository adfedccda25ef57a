import copy

import pytest
import torch
from torch import nn

import maml
from tests.support.derivatives import assert_matches_finite_differences, with_weights


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def images():
    return torch.randn(3, 2, 4, 4).double(), torch.randn(3, 2, 4, 4).double()


def convolutional():
    return nn.Sequential(nn.Conv2d(2, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 1)).double()


@pytest.mark.parametrize("shape", [(5,), (5, 3), (1, 3), (5, 2, 3), (5, 2, 3, 4), (5, 2, 3, 2, 2)])
def test_each_sample_has_one_mixing_factor_and_one_norm(shape):
    real, fake, seen = torch.randn(shape).double(), torch.randn(shape).double(), []

    def critic(x):  # Its gradient is x.
        seen.append(x.detach())
        return x.square().reshape(len(x), -1).sum(1).squeeze() / 2

    penalty = maml.gradient_penalty(critic, real, fake)
    (points,) = seen
    shares = ((points - fake) / (real - fake)).reshape(len(real), -1)
    torch.testing.assert_close(shares, shares[:, :1].expand_as(shares))
    assert ((shares > 0) & (shares < 1)).all()
    assert len(shares[:, 0].unique()) == len(real)
    torch.testing.assert_close(penalty, torch.stack([(point.norm() - 1) ** 2 for point in points]).mean())


def test_channels_last_gives_the_same_under_the_active_policy():
    critic, (real, fake) = convolutional(), images()
    expected = maml.gradient_penalty(critic, real, real)
    real = real.contiguous(memory_format=torch.channels_last)
    with maml.Policy("contiguous") as policy:
        penalty = maml.gradient_penalty(critic.to(memory_format=torch.channels_last), real, real)
    torch.testing.assert_close(penalty, expected)
    assert policy.report().calls_by_route["contiguous"] == 2
    assert maml.gradient_penalty(critic, real, fake) != penalty


@pytest.mark.parametrize("size", [0.0, 1e-42, 1e-25])
def test_it_is_finite_at_two_orders_where_the_gradient_vanishes(size):
    weight = torch.full((3,), size, requires_grad=True)
    penalty = maml.gradient_penalty(lambda x: x @ weight, torch.randn(4, 3), torch.randn(4, 3))
    (first,) = torch.autograd.grad(penalty, weight, create_graph=True)
    (second,) = torch.autograd.grad(first[0], weight)
    assert penalty == 1
    assert torch.cat([first, second]).isfinite().all()


def test_a_nan_is_not_hidden():
    assert maml.gradient_penalty(lambda x: x.sum(1) * torch.nan, torch.ones(2, 3), torch.ones(2, 3)).isnan()


def test_only_the_critic_gets_a_gradient():
    critic, (real, fake) = convolutional(), images()
    maml.gradient_penalty(critic, real.requires_grad_(), 2 * fake.requires_grad_()).backward()
    assert (real.grad, fake.grad) == (None, None)
    assert critic[0].weight.grad.any()


def test_the_critic_is_called_as_the_user_would():
    critic = nn.Sequential(
        nn.LeakyReLU(inplace=True), nn.utils.parametrizations.spectral_norm(nn.Linear(9, 9))
    )
    twin, real = copy.deepcopy(critic), torch.randn(4, 9)
    before = real.clone()
    maml.gradient_penalty(critic, real, real)
    twin(real.clone())
    torch.testing.assert_close(critic.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert real.equal(before)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_with_gradients_turned_off_it_gives_the_value_alone(mode):
    critic, (real, _) = convolutional(), images()
    with mode():
        penalty = maml.gradient_penalty(critic, real.clone(), real.clone())
    assert not penalty.requires_grad
    torch.testing.assert_close(penalty, maml.gradient_penalty(critic, real, real))


def test_narrow_samples_under_autocast():
    critic, real = convolutional().float(), images()[0].bfloat16()
    with torch.autocast("cpu"):
        penalty = maml.gradient_penalty(critic, real.float(), real)
    expected = maml.gradient_penalty(critic, real.float(), real.float())
    torch.testing.assert_close(penalty, expected, rtol=0.03, atol=0)


def test_inside_an_inner_loop_it_matches_differences():
    critic, batch = convolutional(), images()
    objective = maml.Objective(lambda model, batch: maml.gradient_penalty(model, *batch))

    def outer_loss(weight):
        torch.manual_seed(1)

        def adapted():
            return maml.adapt(critic, objective, batch, steps=2, lr=0.1)(batch[0]).square().mean()

        return with_weights(critic, {"0.weight": weight}, adapted)

    assert_matches_finite_differences(outer_loss, [critic[0].weight], 1)


@pytest.mark.parametrize(
    ("critic", "real", "fake", "message"),
    [
        (torch.sin, torch.ones(4, 3), torch.ones(1, 3), r"same shape.*\(4, 3\) and \(1, 3\)"),
        (torch.sin, torch.ones(0, 3), torch.ones(0, 3), "must hold samples"),
        (torch.sin, [torch.ones(4), 1], torch.ones(4), "real must be a tensor"),
        (torch.sin, torch.ones(4), torch.ones(4).byte(), "fake must be floating point"),
        (torch.sin, torch.ones(4), torch.ones(4, device="meta"), "on one device"),
        (torch.ones(4), torch.ones(4), torch.ones(4), "must be a module or a function"),
        (torch.mean, torch.ones(4), torch.ones(4), "a score for each of the 4 samples"),
        (lambda x: (x.long(), None), torch.ones(4), torch.ones(4), "tuple holds none"),
        (torch.detach, torch.ones(4), torch.ones(4), "do not depend on its input"),
    ],
)
def test_bad_input_is_named(critic, real, fake, message):
    with pytest.raises(maml.UserError, match=message):
        maml.gradient_penalty(critic, real, fake)
