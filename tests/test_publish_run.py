import runpy
import shutil
from pathlib import Path

import pytest
import torch

import maml
from maml import UserError
from maml.training.storage.run_folder import RunFolder

ROOT = Path(__file__).parents[1]
publish = runpy.run_path(str(ROOT / "scripts" / "publish_run.py"))["publish"]


@pytest.mark.parametrize(("kind", "finished"), [("meta", False), ("gan", True)])
def test_an_unfinished_run_or_a_gan_is_refused_and_leaves_no_copy(tmp_path, kind, finished):
    run = RunFolder(shutil.copytree(ROOT / "tests" / "fixtures" / "format_1" / kind, tmp_path / "run"))
    if finished:
        run.result.write_text("{}")
    with pytest.raises(UserError, match="not a finished meta-learning run"):
        publish(run, RunFolder(tmp_path / "copy"))
    assert not (tmp_path / "copy").exists()


def test_a_copy_keeps_a_subclasss_own_state_and_the_backbones_pin(tmp_path):
    run, copy = RunFolder(tmp_path / "run"), RunFolder(tmp_path / "copy")
    brief = [f"trainer.{key}=2" for key in ("steps", "tasks_per_step", "validation_tasks", "test_tasks")]
    own = "algorithm._target_=tests.support.own_parts.Tempered"
    maml.train(maml.compose_config(["task=sinusoid", own, *brief]), run.path)
    torch.save(torch.load(run.best, weights_only=True) | {"backbone": {"id": "a/b"}}, run.best)
    publish(run, copy)
    ours, theirs = (maml.load_run(one.path, trust=True).learner for one in (copy, run))
    assert ours.temperature == theirs.temperature
    assert torch.load(copy.best, weights_only=True)["backbone"] == {"id": "a/b"}
