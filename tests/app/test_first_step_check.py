"""Before its first step, a run compares its batched meta-gradient with the plain loop's."""

import pytest
from torch import nn

import maml
from maml.models import Conv4
from maml.training.jobs.meta import MetaJob
from tests.support.misbatched import Misbatched
from tests.support.recipes import DISTINCT_RECIPES
from tests.support.small_runs import learnt

pytestmark = pytest.mark.slow

SMALL = ["deterministic=true", "trainer.steps=2", "model.filters=4", "trainer.tasks_per_step=3"]
SMALL += ["trainer.validation_tasks=2", "trainer.test_tasks=2"]


def trained(folder, *overrides):
    maml.train(maml.compose_config([*SMALL, *overrides]), folder)
    return learnt(folder)


def append(monkeypatch, layer):
    forward = Conv4.forward
    monkeypatch.setattr(Conv4, "forward", lambda self, x: layer(forward(self, x)))


@pytest.mark.parametrize("algorithm", DISTINCT_RECIPES)
def test_it_passes(tmp_path, capsys, algorithm):
    trained(tmp_path, f"algorithm={algorithm}", "trainer.steps=1", "algorithm.inner_steps=2")
    assert "First-step check passed" in capsys.readouterr().out


def test_it_changes_nothing_of_a_run_with_dropout(tmp_path, monkeypatch, capsys):
    append(monkeypatch, nn.Dropout())
    keys = ("algorithm=maml_pp", "algorithm.batch_norm=running")
    checked = trained(tmp_path / "checked", *keys)
    assert "First-step check passed" in capsys.readouterr().out
    monkeypatch.setattr(MetaJob, "prepare", lambda job: "")
    assert checked == trained(tmp_path / "unchecked", *keys)
    reports = [
        (tmp_path / name / "kernels.txt").read_text().splitlines()[0] for name in ("checked", "unchecked")
    ]
    assert reports[0] == reports[1]


def test_on_a_mismatch_the_run_warns_and_takes_the_plain_path(tmp_path, monkeypatch, capsys):
    append(monkeypatch, Misbatched(1.1))
    found = trained(tmp_path / "found")
    said = "".join(capsys.readouterr())
    assert "differs from the plain loop's" in said
    assert "First-step check passed" not in said
    assert found == trained(tmp_path / "plain", "trainer.tasks_per_batch=1")
    assert "differs from the plain loop's" in (tmp_path / "found" / "kernels.txt").read_text()
