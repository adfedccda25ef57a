"""The algorithms and their outer optimiser, as a config sets them up."""

import math

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from maml.training.jobs.meta import task_landscape
from tests.app.test_config import checked
from tests.support.meta_oracle import FOR_REGRESSION

pytestmark = pytest.mark.slow

SMALL = ["trainer.steps=4", "trainer.tasks_per_step=2", "trainer.validation_tasks=2"]
TASKS = {
    "sinusoid": ["model.hidden=[6]"],
    "glyphs": ["model.filters=2", "data.ways=3", "policy.route=native"],
}
MAML_PP = ["algorithm=maml_pp", "algorithm.inner_steps=2", "algorithm.first_order_until=1"]
MAML_PP += ["algorithm.batch_norm=running"]


def build(task, *overrides):
    return checked(f"task={task}", *SMALL, *TASKS[task], *overrides).build(torch.device("cpu"))


def weights(module):
    return parameters_to_vector(module.parameters()).detach()


@pytest.mark.parametrize("algorithm", FOR_REGRESSION)
def test_a_single_inner_step_trains_every_part(algorithm):
    job = build("sinusoid", f"algorithm={algorithm}", "algorithm.inner_steps=1")
    before = [p.detach().clone() for p in job.learner.parameters()]
    assert all(job.step(step)["loss"].isfinite() for step in (1, 2))
    assert not any(map(torch.equal, before, job.learner.parameters()))
    assert math.isfinite(job.validate().score)


def test_each_fix_of_maml_pp_changes_the_result():
    def result(*overrides):
        job = build("glyphs", *MAML_PP, *overrides)
        job.step(1)
        job.step(2)
        return job.validate().metrics["loss"]

    whole = result()
    assert result() == pytest.approx(whole, rel=1e-6)
    for off in (
        "algorithm.multi_step_until=0",
        "algorithm.first_order_until=0",
        "algorithm.batch_norm=transductive",
        "algorithm.norms_per_step=false",
        "algorithm.learn_lr=none",
        "optimizer.schedule=constant",
    ):
        assert result(off) != pytest.approx(whole, rel=1e-5), off


@pytest.mark.parametrize(("limit", "order"), [("clip_norm", 2), ("clip_value", math.inf)])
def test_clipping_and_the_schedule_cover_the_learnt_rates(limit, order):
    options = ["optimizer=sgd", "optimizer.momentum=0", "optimizer.lr=1", "optimizer.schedule=linear"]
    job = build("sinusoid", "algorithm=meta_sgd", *options, f"optimizer.{limit}=0.01")
    for step, rate in ((1, 1), (3, 0.5)):
        before = weights(job.learner)
        job.step(step)
        assert (weights(job.learner) - before).norm(order).item() == pytest.approx(0.01 * rate, rel=1e-3)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_weight_decay_spares_what_the_algorithm_learns(optimizer):
    options = ["algorithm=meta_sgd", "algorithm.learn_curvature=true", f"optimizer={optimizer}"]
    plain, decayed = (build("sinusoid", *options, f"optimizer.weight_decay={d}") for d in (0, 10))
    plain.step(1)
    decayed.step(1)
    torch.testing.assert_close(weights(decayed.learner.learnt), weights(plain.learner.learnt))
    assert not torch.allclose(weights(decayed.model), weights(plain.model))


@pytest.mark.parametrize("algorithm", ["anil", "boil", "meta_sgd", "maml_pp", "imaml"])
def test_curvature_is_measured_on_the_loss_that_the_inner_loop_descends(algorithm):
    job = build("glyphs", f"algorithm={algorithm}", "optimizer.lr=0.05")
    job.step(1)
    before = weights(job.learner)
    landscapes = [task_landscape(job, 0, seed=0, steps=steps) for steps in (0, 1)]
    tasks = [landscapes[0].batch]
    expected = job.learner.evaluate(job.losses("train")[0], tasks, tasks, steps=2).support_losses[:, 0]
    losses = torch.stack([each.loss.fn(each.model, each.batch) for each in landscapes])
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=0)
    assert (landscapes[0].inner_lr is not None) == (algorithm in ("anil", "boil"))
    assert (landscapes[0].parameters is None) == (algorithm in ("meta_sgd", "imaml"))
    assert torch.equal(weights(job.learner), before)
