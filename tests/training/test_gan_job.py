"""The GAN's step against one written by hand in stock PyTorch, in float64."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn, optim
from torch.nn.functional import softplus

from maml import Policy
from maml.data import SampleSet
from maml.gan.augment import DRAWS, augment
from maml.gan.pair import Pair
from maml.randomness import stream
from maml.training.jobs.gan import GanAlgorithm, GanJob
from maml.training.updates import NonFinite, Rates, Updater

WGAN_GP = GanAlgorithm("wgan_gp", "wasserstein", "two_sided", 10.0, 1, 2, 0.5)
RATE, BATCH = 0.01, 6


class Noise:
    size = None

    def sample(self, count, generator):
        return torch.randn(count, 1, 8, 8, generator=generator).double(), torch.zeros(count, dtype=torch.long)


class Widen(nn.Module):
    def forward(self, z):
        return z.double()


def make_job(algorithm=WGAN_GP, spectral=False):
    torch.manual_seed(0)
    generator = nn.Sequential(
        Widen(), nn.ConvTranspose2d(3, 4, 4), nn.BatchNorm2d(4), nn.ConvTranspose2d(4, 1, 4, 2, 1)
    )
    head = nn.Linear(36, 1)
    head = nn.utils.parametrizations.spectral_norm(head) if spectral else head
    critic = nn.Sequential(nn.Conv2d(1, 4, 3, 2), nn.Tanh(), nn.Flatten(), head)
    updaters = [
        Updater(optim.SGD(net.double().parameters(), RATE), Rates(RATE)) for net in (generator, critic)
    ]
    return GanJob(
        pair=Pair(generator, critic, (3, 1, 1), (1, 8, 8), ()),
        generator_updater=updaters[0],
        critic_updater=updaters[1],
        data=SampleSet("noise", Noise(), Noise(), Noise(), (1, 8, 8), (), True),
        algorithm=algorithm,
        policy=Policy(),
        device=torch.device("cpu"),
        seed=0,
        batch_size=BATCH,
        validation_samples=16,
        test_samples=16,
    )


def descend(network, loss):
    gradients = torch.autograd.grad(loss, list(network.parameters()), materialize_grads=True)
    with torch.no_grad():
        for parameter, gradient in zip(network.parameters(), gradients, strict=True):
            parameter -= RATE * gradient


def step_by_hand(generator, critic, step, every):
    random = stream(0, "train", step)

    def draw():
        return Noise().sample(BATCH, random)[0], generator(torch.randn(BATCH, 3, 1, 1, generator=random))

    def penalty(real, fake):
        share = torch.rand(BATCH, 1, 1, 1, generator=random, dtype=torch.float64)
        between = (share * real + (1 - share) * fake).detach().requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        return 10 * (slope.flatten(1).norm(dim=1) - 1).square().mean()

    for turn in (2 * step - 2, 2 * step - 1):
        real, fake = draw()
        descend(
            critic, critic(fake).mean() - critic(real).mean() + (penalty(real, fake) if every == 1 else 0)
        )
        if every > 1 and turn % every == 0:
            descend(critic, every * penalty(real, fake))
    descend(generator, -critic(draw()[1]).mean())


@pytest.mark.parametrize("every", [1, 3])
def test_steps_equal_those_written_by_hand(every):
    job = make_job(replace(WGAN_GP, penalty_every=every))
    generator, critic = copy.deepcopy((job.pair.generator, job.pair.critic))
    mean = copy.deepcopy(generator.state_dict())
    for step in range(1, 12):
        metrics = job.step(step)
        assert ("penalty" in metrics) == (every == 1 or step % 3 != 0)
        step_by_hand(generator, critic, step, every)
        kept = min(0.5, step / (step + 9))
        mean = {
            name: kept * mean[name] + (1 - kept) * value if value.is_floating_point() else value
            for name, value in generator.state_dict().items()
        }
    exact = {"rtol": 1e-9, "atol": 1e-11}
    torch.testing.assert_close(job.pair.critic.state_dict(), critic.state_dict(), **exact)
    torch.testing.assert_close(job.pair.generator.state_dict(), generator.state_dict(), **exact)
    torch.testing.assert_close(dict(job.averaged.generator.state_dict()), mean, **exact)
    assert {row.direction for row in job.policy.report().rows if "transpose" in str(row.shape)} == {
        "forward",
        "input_gradient",
        "weight_gradient",
    }


@pytest.mark.parametrize("augmented", [False, True])
def test_r3gans_steps_equal_those_written_by_hand(augmented):
    job = make_job(GanAlgorithm("r3gan", "relativistic", "r1_r2", 0.3, 1, 1, 0.0, augmented))
    generator, critic = copy.deepcopy((job.pair.generator, job.pair.critic))
    calls = []
    job.pair.critic.register_forward_hook(lambda *_: calls.append(1))

    def scored(random):
        real = Noise().sample(BATCH, random)[0].requires_grad_()
        sets = real, generator(torch.randn(BATCH, 3, 1, 1, generator=random))
        seen = map(augment, sets, torch.rand(3, BATCH, DRAWS, generator=random)) if augmented else sets
        return sets, list(map(critic, seen))

    for step in range(1, 4):
        job.step(step)
        random = stream(0, "train", step)
        sets, (real, fake) = scored(random)
        slopes = torch.autograd.grad((real + fake).sum(), sets, create_graph=True)
        descend(critic, softplus(fake - real).mean() + 0.3 * sum(s.square().sum() for s in slopes) / BATCH)
        _, (real, fake) = scored(random)
        descend(generator, softplus(real - fake).mean())
    assert len(calls) == 3 * 4, "R1 and R2 share the loss's passes"
    for ours, theirs in ((job.pair.critic, critic), (job.pair.generator, generator)):
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-9, atol=1e-11)


def test_a_critic_that_memorises_shows_in_the_validation():
    job = make_job()
    bright = SimpleNamespace(
        size=None, sample=lambda n, g: (torch.ones(n, 1, 8, 8).double(), torch.zeros(n).long())
    )
    job.data = replace(job.data, train=bright)
    metrics = job.validate().metrics
    assert metrics["critic_on_training"] == pytest.approx(job.pair.critic(bright.sample(1, None)[0]).item())
    assert metrics["critic_on_held_out"] != pytest.approx(metrics["critic_on_training"], abs=0.01)


def test_looking_changes_nothing_and_a_loaded_job_goes_on_alike():
    watched, plain, loaded = (make_job(spectral=True) for _ in range(3))
    for job in (watched, plain):
        job.step(1)
    assert watched.validate().histograms["input_gradient_norms"].shape == (256,)
    assert watched.pictures()["samples"].dtype == torch.uint8
    loaded.load_state_dict(copy.deepcopy(watched.state_dict()))
    for job in (watched, plain, loaded):
        job.step(2)
    for job in (watched, loaded):
        torch.testing.assert_close(job.state_dict()["model"], plain.state_dict()["model"], rtol=0, atol=0)


def test_a_critic_that_overwrites_its_input_trains_like_one_that_does_not():
    jobs = [make_job(), make_job()]
    for job, inplace in zip(jobs, (True, False), strict=True):
        job.pair.generator.append(nn.Tanh())  # Its backward pass reads its output.
        job.pair.critic.insert(0, nn.LeakyReLU(0.2, inplace))
        job.step(1)
    torch.testing.assert_close(*(job.state_dict()["model"] for job in jobs), rtol=0, atol=0)


class Counting(nn.Identity):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


@pytest.mark.parametrize("last", [nn.Identity, Counting])
def test_the_average_moves_a_shared_layer_once_and_follows_extra_state(last):
    job, shared = make_job(), nn.Conv2d(1, 1, 1).double()
    job.pair.generator.extend([shared, shared, last()])
    job = replace(job)
    start = shared.weight.detach().clone()
    shared.weight.data += 1
    job.step(1)
    torch.testing.assert_close(job.averaged.generator[-2].weight, 0.1 * start + 0.9 * shared.weight)
    if last is Counting:
        assert job.averaged.generator[-1].calls == 3


@pytest.mark.parametrize(("failing", "name"), [(1, "penalty"), (2, "generator loss")])
def test_a_late_failure_keeps_the_steps_earlier_updates_and_nothing_else(failing, name):
    """A step of three updates: the critic's, a lazy penalty's and the generator's."""
    job, states = make_job(replace(WGAN_GP, critic_steps=1, penalty_every=2), spectral=True), []
    job.critic_updater.optimizer.register_step_post_hook(
        lambda *_: states.append(copy.deepcopy(job.state_dict() | {"data": None}))
    )
    job.pair.critic.register_forward_hook(
        lambda _, __, out: out * (torch.nan if len(states) == failing else 1)
    )
    with pytest.raises(NonFinite, match=f"the {name} is nan"):
        job.step(1)
    torch.testing.assert_close(job.state_dict() | {"data": None}, states[-1], rtol=0, atol=0)
