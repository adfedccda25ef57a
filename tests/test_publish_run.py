import shutil
from pathlib import Path

import pytest
import torch

import maml
from tests.support.commands import publish

ROOT = Path(__file__).parents[1]
BEST = "checkpoints/best.pt"


@pytest.mark.parametrize(("kind", "finished"), [("meta", False), ("gan", True)])
def test_an_unfinished_run_or_a_gan_is_refused_and_leaves_no_copy(tmp_path, kind, finished, capsys):
    run = shutil.copytree(ROOT / "tests" / "fixtures" / "format_1" / kind, tmp_path / "run")
    if finished:
        (run / "result.json").write_text("{}")
    with pytest.raises(SystemExit, match="2"):
        publish(run, tmp_path / "copy")
    assert "not a finished meta-learning run" in capsys.readouterr().err
    assert not (tmp_path / "copy").exists()


def test_a_copy_keeps_a_subclasss_own_state_and_the_backbones_pin(tmp_path):
    run, copy = tmp_path / "run", tmp_path / "copy"
    brief = [f"trainer.{key}=2" for key in ("steps", "tasks_per_step", "validation_tasks", "test_tasks")]
    own = "algorithm._target_=tests.support.own_parts.Tempered"
    maml.train(maml.compose_config(["task=sinusoid", own, *brief]), run)
    torch.save(torch.load(run / BEST, weights_only=True) | {"backbone": {"id": "a/b"}}, run / BEST)
    publish(run, copy)
    ours, theirs = (maml.load_run(one, trust=True).learner for one in (copy, run))
    assert ours.temperature == theirs.temperature
    assert torch.load(copy / BEST, weights_only=True)["backbone"] == {"id": "a/b"}
