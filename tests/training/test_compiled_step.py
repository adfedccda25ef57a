"""The trainer's compiled step against its eager one."""

import math

import pytest
import torch

import maml
from maml.meta.algorithm.recipes import RECIPES
from maml.randomness import seeded
from maml.training.buffers import SavedBuffers
from maml.training.job import STEPS_FOR_A_GRAPH, STEPS_FOR_INDUCTOR, StepCompiler
from maml.training.precision import deterministic_algorithms
from maml.training.updates import Checks, NonFinite
from tests.app.test_config import checked
from tests.support import small_runs
from tests.support.commands import main
from tests.support.meta_oracle import FOR_REGRESSION
from tests.support.process_cases import numbers
from tests.support.replays import replays

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::maml.PolicyWarning")]

CPU = torch.device("cpu")
META = ["task=sinusoid", "model.hidden=[4]", "trainer.tasks_per_step=2", "algorithm.inner_steps=2"]
META += ["algorithm.inner_lr=0.01"]
CONV = ["task=glyphs", "model.filters=4", "data.ways=2", "trainer.tasks_per_step=2"]
GAN = ["task=gan_toy", "model.width=8", "trainer.batch_size=4", "algorithm.critic_steps=2"]
JOBS = {
    **{name: [*META, f"algorithm={name}"] for name in FOR_REGRESSION if name != "maml_pp"},
    **{name: [*CONV, f"algorithm={name}"] for name in RECIPES if name not in FOR_REGRESSION},
    "running statistics": [*CONV, "algorithm=maml_pp", "algorithm.batch_norm=running"],
    "pooling": [*CONV, "model=conv4_pool", "optimizer.clip_norm=0.1"],
    "strided": CONV,
    "bf16": [*META, "precision=bf16"],
    "sgd": [*META, "optimizer=sgd", "optimizer.momentum=0.9", "optimizer.lr=0.001"],
    **{name: [*GAN, f"algorithm={name}"] for name in ("wgan_gp", "r1", "dragan", "r3gan")},
    "augmented": [
        *(*GAN, "algorithm=r3gan", "algorithm.augment=true", "model=gan_dcgan_small", "data=gan_dataset"),
        "data.dataset._target_=tests.support.own_parts.pictures",
    ],
    "conditional": [*GAN, "model.conditional=true", "model.layer_norm=true"],
}


def twins(*overrides):
    common = [*overrides, "deterministic=true", "optimizer.schedule=cosine", "trainer.steps=9"]
    return [checked(*common, f"trainer.compile={choice}").build(CPU) for choice in ("true", "false")]


def step(job, number):
    with deterministic_algorithms(), seeded(CPU, 0, "train", number):
        return job.step(number)


def assert_alike(jobs, number):
    compiled, eager = ((step(job, number), numbers(job.state_dict())) for job in jobs)
    assert list(compiled[0]) == list(eager[0])
    torch.testing.assert_close(compiled, eager, rtol=0, atol=0)


@pytest.mark.parametrize("name", JOBS)
def test_each_step_is_the_eager_one_bit_for_bit(name):
    jobs = twins(*JOBS[name])
    for number in range(1, 6):
        assert_alike(jobs, number)
    assert [replays(job.policy) for job in jobs] == [2, 0]


@pytest.mark.parametrize("name", ["strided", "wgan_gp"])
def test_a_replayed_update_that_is_not_finite_is_skipped(name):
    jobs = twins(*JOBS[name])
    for number in range(1, 4):
        assert_alike(jobs, number)
    for job in jobs:
        weight = next((job.model if name == "strided" else job.pair.critic).parameters()).detach()
        before, kept = numbers(job.state_dict()), weight.clone()
        weight.fill_(math.nan)
        with pytest.raises(NonFinite, match="loss is nan"):
            step(job, 4)
        weight.copy_(kept)
        torch.testing.assert_close(numbers(job.state_dict()), before, rtol=0, atol=0)
    assert_alike(jobs, 5)
    assert replays(jobs[0].policy) == 2


@pytest.mark.parametrize("run", [small_runs.META, small_runs.GAN], ids=["annealed", "lazy penalty"])
def test_a_compiled_run_resumes_bit_for_bit(run, tmp_path):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    common = ["train", *run, "optimizer.schedule=constant", "trainer.compile=true"]
    main([*common, f"hydra.run.dir={whole}"])
    main([*common, "trainer.steps=5", f"hydra.run.dir={resumed}"])
    main(["train", f"resume={resumed}", "trainer.steps=12"])
    assert small_runs.learnt(resumed) == small_runs.learnt(whole)
    assert "compile of the step: replayed a cleaned graph" in (whole / "kernels.txt").read_text()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([f"trainer.steps={STEPS_FOR_A_GRAPH - 1}"], StepCompiler(False)),
        ([f"trainer.steps={STEPS_FOR_A_GRAPH}"], StepCompiler(True)),
        ([f"trainer.steps={STEPS_FOR_INDUCTOR}"], StepCompiler(True, inductor=True)),
        (["trainer.steps=1", "trainer.compile=true"], StepCompiler(True, inductor=True)),
    ],
)
def test_auto_compiles_when_the_run_repays_it(overrides, expected):
    assert checked(*META, *overrides).build(CPU).compiler == expected


def test_auto_leaves_a_users_own_model_alone():
    own = ["model=custom", "model._target_=torch.nn.Linear", "+model.in_features=1", "+model.out_features=1"]
    assert not checked("task=sinusoid", *own).build(CPU).compiler.enabled


def test_another_value_is_refused():
    with pytest.raises(maml.UserError, match=r"trainer.compile must be auto, true or false, not 'always'"):
        checked("trainer.compile=always")


@pytest.mark.parametrize("name", ["adam", "adamw", "sgd"])
def test_the_fused_optimizer_takes_the_plain_ones_steps_in_any_layout(name):
    config, generator = (
        checked(f"optimizer={name}", "optimizer.weight_decay=0.1").optimizer,
        torch.Generator(),
    )
    start = torch.randn(3, 2, 2, 5, dtype=torch.float64, generator=generator.manual_seed(0))
    plain, last = (
        torch.nn.Parameter(start.clone(memory_format=f))
        for f in (torch.contiguous_format, torch.channels_last)
    )
    twin, updater = config._optimizer([plain], foreach=False), config.build([last], 3)
    assert updater.optimizer.defaults["fused"]
    for number in range(1, 4):
        for weight in (plain, last):
            weight.grad = None
            (weight * start).sin().sum().backward()
        updater.load_state_dict(numbers(twin.state_dict()))
        twin.step()
        updater.apply(updater.rate(number), {}, SavedBuffers(), Checks())
        torch.testing.assert_close(last, plain, rtol=1e-12, atol=1e-12)
