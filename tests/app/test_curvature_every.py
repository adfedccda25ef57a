"""`trainer.curvature_every`: right values, and no mark on the run."""

import itertools
import random
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from maml import UserError
from maml.training import curvature_log, loop
from tests.support.commands import main
from tests.support.run_hessians import highest, task_hessians, wgan_gp_hessian
from tests.support.small_runs import learnt

pytestmark = pytest.mark.slow

META = ["trainer.tasks_per_step=2", "trainer.validation_tasks=2", "trainer.test_tasks=2"]
SINUSOID = ["task=sinusoid", *META, "model.hidden=[6]"]
GAN = ["task=gan_toy", "trainer.batch_size=8", "trainer.validation_samples=8", "trainer.test_samples=8"]
NOISY_PAIR = [
    *("model=gan_custom", "model.latent=3"),
    *(f"model.{role}._target_=tests.support.noisy_pair.{role}" for role in ("generator", "critic")),
]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(folder, *overrides):
    """The run's scalars, by tag and step."""
    assert main(["train", *overrides, f"hydra.run.dir={folder}"]) == 0
    events = EventAccumulator(folder).Reload()
    return {tag: {e.step: e.value for e in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


@pytest.mark.parametrize(
    "task", [[*META, "model.filters=2", "precision=bf16"], [*GAN, *NOISY_PAIR]], ids=["meta", "gan"]
)
def test_the_run_is_the_same_bit_for_bit(task):
    runs = []
    for every in (0, 2):
        random.seed(0)
        options = ["trainer.steps=3", "trainer.log_every=3", f"trainer.curvature_every={every}"]
        scalars = train(f"run{every}", *task, "deterministic=true", *options)
        runs.append((scalars, learnt(Path(f"run{every}"))))
    (plain, plain_tensors), (watched, watched_tensors) = runs
    assert watched_tensors == plain_tensors
    assert list(watched["curvature/top_eigenvalue"]) == [2, 3]
    assert {tag.split("/")[0] for tag in watched.keys() - plain.keys()} == {"curvature"}
    # The training means, and the policy's count of calls.
    assert all(watched[tag] == plain[tag] for tag in plain if not tag.endswith("per_second"))


@pytest.mark.parametrize("rate", [0.001, 0.9])
def test_a_meta_run_logs_each_tasks_values_and_says_once_that_it_is_unstable(rate, capsys):
    options = [f"algorithm.inner_lr={rate}", "algorithm.test_inner_steps=1", "trainer.curvature_every=1"]
    scalars = train("run", *SINUSOID, "trainer.steps=2", *options)
    logged = {tag.removeprefix("curvature/"): values.get(2) for tag, values in scalars.items()}
    hessians, _ = task_hessians(Path("run"), 4)
    tops = [highest(hessian) for hessian in hessians]
    assert logged["top_eigenvalue"] == pytest.approx(fmean(tops), rel=1e-2)
    assert logged["inner_lr_times_top_eigenvalue"] == pytest.approx(rate * fmean(tops), rel=1e-2)
    assert logged["inner_lr_times_top_eigenvalue_worst"] == pytest.approx(rate * max(tops), rel=1e-2)
    trace = fmean(hessian.trace() for hessian in hessians)
    assert abs(logged["trace"] - trace) < 4 * logged["trace_standard_error"] < trace
    assert (
        capsys.readouterr().out.count("top eigenvalue is above 2") == (rate * max(tops) > 2) == (rate > 0.1)
    )


def test_a_rate_above_the_limit_that_lowers_the_loss_is_logged_without_an_alarm(capsys):
    scalars = train("run", *META, "model.filters=2", "trainer.steps=1", "trainer.curvature_every=1")
    assert scalars["curvature/inner_lr_times_top_eigenvalue_worst"][1] > 2
    assert "overshoot" not in capsys.readouterr().out


def test_a_resumed_run_logs_the_curvature_of_an_unbroken_one():
    run = [*SINUSOID, "deterministic=true", "trainer.curvature_every=1", "resume=auto"]
    train("parts", *run, "trainer.steps=1")
    resumed, whole = (train(folder, *run, "trainer.steps=2") for folder in ("parts", "whole"))
    assert resumed["curvature/top_eigenvalue"][2] == whole["curvature/top_eigenvalue"][2]


def test_a_gan_run_logs_its_critics_values():
    scalars = train("run", *GAN, "model.width=4", "trainer.steps=2", "trainer.curvature_every=2")
    hessian = wgan_gp_hessian(Path("run"), 8)
    assert scalars["curvature/top_eigenvalue"] == {2: pytest.approx(highest(hessian), rel=1e-2)}
    error = scalars["curvature/trace_standard_error"][2]
    assert abs(scalars["curvature/trace"][2] - hessian.trace()) < 4 * error
    assert "curvature/inner_lr_times_top_eigenvalue" not in scalars


def test_it_stays_out_of_the_throughput(monkeypatch):
    clock = SimpleNamespace(ticks=itertools.count(), spent=0)
    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: next(clock.ticks) + clock.spent))
    monkeypatch.setattr(
        curvature_log.CurvatureLog, "record", lambda *_: setattr(clock, "spent", clock.spent + 1e6)
    )
    scalars = train("run", *SINUSOID, "trainer.steps=2", "trainer.curvature_every=1")
    assert clock.spent == 2e6
    assert scalars["train/tasks_per_second"][2] > 0.1


@pytest.mark.parametrize("error", [UserError("It is odd."), torch.OutOfMemoryError("It is odd.")])
def test_a_failure_is_said_once_and_training_goes_on(error, monkeypatch, capsys):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(curvature_log, "measure", fail)
    scalars = train("run", *SINUSOID, "trainer.steps=2", "trainer.curvature_every=1")
    assert capsys.readouterr().out.count("training goes on. It is odd.") == 1
    assert "curvature/trace" not in scalars


def test_a_value_that_did_not_converge_is_marked(monkeypatch, capsys):
    measure = curvature_log.measure
    monkeypatch.setattr(curvature_log, "measure", lambda *a, **k: replace(measure(*a, **k), converged=False))
    scalars = train("run", *SINUSOID, "trainer.steps=2", "trainer.curvature_every=1")
    assert scalars["curvature/converged"] == {1: 0, 2: 0}
    assert capsys.readouterr().out.count("did not converge") == 1


def test_a_run_that_diverges_still_says_so(capsys):
    options = ["trainer.steps=2", "algorithm.inner_lr=1e30", "trainer.curvature_every=1"]
    assert main(["train", *SINUSOID, *options, "hydra.run.dir=run"]) == 2
    assert "Training diverged" in capsys.readouterr().err
