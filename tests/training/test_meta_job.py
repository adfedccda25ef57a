import copy
import math
import statistics
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from maml import MetaLearner, Policy
from maml.data import Episodes, TaskSet, load_sinusoid
from maml.models import MLP, Conv4
from maml.randomness import seeded
from maml.training.jobs.meta import MetaJob
from maml.training.updates import Rates, Updater

WAYS, SHAPE = 3, (1, 12, 12)


class NoisyPatterns:
    """Float64 tasks in which a class is a random image. Remembers what it drew."""

    def __init__(self):
        self.drawn = []

    def sample(self, tasks, generator):
        patterns, *noises = torch.rand(3, tasks, WAYS, *SHAPE, generator=generator, dtype=torch.float64)
        labels = torch.arange(WAYS).expand(tasks, WAYS)
        self.drawn.append(Episodes(*(((patterns + noise) / 2, labels) for noise in noises)))
        return self.drawn[-1]


def make_job(device="cpu", first_order=False, optimizer=torch.optim.SGD, **changes):
    with seeded(torch.device("cpu"), 0, "model"):
        model = changes.pop("model", None) or Conv4(SHAPE, WAYS, filters=4).double().to(device)
    splits = (NoisyPatterns() for _ in range(3))
    job = MetaJob(
        learner=MetaLearner(model, first_order=first_order, inner_lr=0.1, inner_steps=2),
        updater=Updater(optimizer(model.parameters(), foreach=True), Rates(1.0)),
        tasks=TaskSet("patterns $x^$", *splits, SHAPE, WAYS, classification=True, synthetic=True),
        policy=Policy(),
        device=torch.device(device),
        seed=0,
        tasks_per_step=2,
        validation_tasks=2,
        test_tasks=35,
    )
    return replace(job, **changes)


def unrolled(model, episodes, task, steps, second_order=False):
    """One task in stock PyTorch: its query outputs before and after each step."""
    (x, y), query = (tensor[task] for tensor in episodes.support), episodes.query[0][task]
    weights = dict(model.named_parameters())
    outputs = [model(query)]
    for _ in range(steps):
        loss = F.cross_entropy(torch.func.functional_call(model, weights, x), y)
        gradients = torch.autograd.grad(loss, list(weights.values()), create_graph=second_order)
        weights = {name: w - 0.1 * g for (name, w), g in zip(weights.items(), gradients, strict=True)}
        outputs.append(torch.func.functional_call(model, weights, query))
    return outputs


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("first_order", [False, True])
def test_a_step_moves_the_weights_by_this_steps_meta_gradient(device, first_order):
    job = make_job(device, first_order)
    job.step(1)
    start = copy.deepcopy(job.model).cpu()
    metrics = job.step(2)

    episodes = job.tasks.train.drawn[-1]
    outputs = torch.cat([unrolled(start, episodes, task, 2, not first_order)[-1] for task in range(2)])
    labels = episodes.query[1].flatten()
    loss = F.cross_entropy(outputs, labels)
    expected = nn.utils.parameters_to_vector(torch.autograd.grad(loss, list(start.parameters())))
    before, after = (torch.cat([p.flatten() for p in m.parameters()]).cpu() for m in (start, job.model))
    torch.testing.assert_close(before - after, expected, rtol=1e-7, atol=1e-9)
    assert metrics["loss"].item() == pytest.approx(loss.item())
    assert metrics["gradient_norm"].item() == pytest.approx(expected.norm().item())
    assert metrics["accuracy"].item() == pytest.approx((outputs.argmax(1) == labels).double().mean().item())


def test_a_whole_step_reads_from_its_device_once(monkeypatch):
    """Meta tensors hold no values, so reading one (a synchronisation, on a GPU) would raise."""
    reads = []
    monkeypatch.setattr(torch.Tensor, "tolist", lambda values: reads.append(values) or [0] * len(values))
    job = make_job("meta", optimizer=torch.optim.Adam)
    metrics = job.step(1)

    assert len(reads) == 1
    assert all(value.is_meta and value.shape == () for value in metrics.values())
    assert all(job.updater.optimizer.state[weight]["exp_avg"].is_meta for weight in job.model.parameters())


def test_the_test_matches_a_plain_loop_over_tasks():
    job = make_job(headline="as_trained")
    evaluation = job.test()

    accuracies = [
        [(output.argmax(1) == episodes.query[1][task]).double().mean().item() for output in outputs]
        for episodes in job.tasks.test.drawn[1:3]  # The first shows the baseline what an input is.
        for task in range(len(episodes))
        for outputs in [unrolled(job.model, episodes, task, 3)]
    ]
    assert len(accuracies) == 35
    by_step = list(zip(*accuracies, strict=True))
    for step, values in enumerate(by_step):
        assert evaluation.metrics[f"accuracy_after_{step}"] == pytest.approx(statistics.mean(values))
    assert evaluation.score == evaluation.metrics["accuracy"] == evaluation.metrics["accuracy_after_3"]
    assert evaluation.metrics["accuracy_together"] == evaluation.metrics["accuracy"]
    half_interval = 1.96 * statistics.stdev(by_step[-1]) / math.sqrt(35)
    assert evaluation.metrics["accuracy_ci95"] == pytest.approx(half_interval)
    assert evaluation.conditions["data"].endswith("(synthetic)")
    assert all(weight.grad is None for weight in job.model.parameters())
    assert not job.tasks.train.drawn
    assert not job.tasks.validation.drawn


def test_episodes_depend_on_the_seed_and_the_step_alone():
    def last_images(job, *steps):
        for step in steps:
            job.validate()
            job.step(step)
        return job.tasks.train.drawn[-1].support[0]

    job = make_job()
    images = last_images(job, 1, 2)
    assert torch.equal(images, last_images(make_job(), 2))
    assert not torch.equal(images, job.tasks.train.drawn[0].support[0])
    assert not torch.equal(images, last_images(make_job(seed=1), 2))
    assert torch.equal(*(episodes.support[0] for episodes in job.tasks.validation.drawn))


def test_the_state_is_all_that_the_next_step_depends_on():
    unbroken, restored = (make_job(optimizer=torch.optim.Adam, policy=Policy("native")) for _ in range(2))
    unbroken.step(1)
    restored.load_state_dict(copy.deepcopy(unbroken.state_dict()))
    unbroken.step(2)
    restored.step(2)
    torch.testing.assert_close(restored.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


def test_regression_is_scored_by_its_loss_and_pictured_as_a_fit():
    job = make_job(model=MLP((1,), 1), tasks=load_sinusoid(shots=5, queries=5))
    job.algorithm.inner_lr = 0.001
    evaluation = job.validate()

    assert evaluation.score == -evaluation.metrics["loss"] < 0
    assert "accuracy" not in evaluation.metrics
    assert job.pictures()["fit"].float().std() > 0


def test_an_episode_is_pictured_whatever_its_name_holds():
    picture = make_job().pictures()["episode"]
    assert (picture.dtype, len(picture)) == (torch.uint8, 3)
    assert picture.float().std() > 0
