"""The examples meta-train unmodified models."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import maml

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def _own_random_state():
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(0)
        yield


@pytest.fixture
def resnet_example():
    pytest.importorskip("torchvision")
    return runpy.run_path(str(EXAMPLES / "torchvision_resnet.py"))


def test_the_transformer_learns():
    before, after = runpy.run_path(str(EXAMPLES / "transformer.py"))["main"](15)
    assert after < 0.6 * before


def test_optuna_is_told_the_validation_score(tmp_path):
    pytest.importorskip("optuna")
    search = runpy.run_path(str(EXAMPLES / "optuna_search.py"))["main"]
    small = [
        "trainer.steps=1",
        "trainer.tasks_per_step=2",
        "trainer.validation_tasks=2",
        "trainer.test_tasks=2",
    ]
    search(1, tmp_path, small)
    study = search(1, tmp_path, small)
    assert len({trial.params["inner_lr"] for trial in study.trials}) == 2
    for trial in study.trials:
        best = torch.load(tmp_path / str(trial.number) / "checkpoints" / "best.pt", weights_only=True)
        assert trial.value == best["best_score"]
        assert best["config"]["algorithm"]["inner_lr"] == trial.params["inner_lr"]
    assert study.best_value == max(trial.value for trial in study.trials)


def test_the_resnet_example_takes_a_step(resnet_example):
    before, after = resnet_example["main"](1, held_out_tasks=1)
    assert 0 < after != before


def test_the_resnets_meta_gradient_is_that_of_a_loop_written_out(resnet_example):
    """Seeing it learn takes too long for a test."""
    model, rate = resnet_example["resnet18"](num_classes=3).double(), resnet_example["INNER_LR"]
    (xs, ys), (xq, yq) = ((x[:, :4].double(), y[:, :4]) for x, y in resnet_example["draw"](1, "cpu"))
    maml.meta_backward(model, F.cross_entropy, (xs, ys), (xq, yq), lr=rate)

    weights = dict(model.named_parameters())
    gradients = torch.autograd.grad(F.cross_entropy(model(xs[0]), ys[0]), weights.values(), create_graph=True)
    fast = {name: w - rate * g for (name, w), g in zip(weights.items(), gradients, strict=True)}
    loss = F.cross_entropy(torch.func.functional_call(model, fast, xq[0]), yq[0])
    torch.testing.assert_close(
        [w.grad for w in weights.values()], torch.autograd.grad(loss, weights.values())
    )
