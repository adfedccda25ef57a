"""A run's results are never lost, and a broken one is never passed off as good."""

import json
import shutil
from pathlib import Path

import pytest

from maml.training.jobs.meta import MetaJob
from tests.support.commands import main
from tests.support.jobs import skip_pictures

pytestmark = pytest.mark.slow

SHORT = ["trainer.steps=4", "trainer.tasks_per_step=2", "trainer.validation_tasks=2", "trainer.test_tasks=2"]
SINUSOID = ["task=sinusoid", *SHORT, "trainer.checkpoint_every=1", "trainer.validate_every=1"]
SCRIPT = ["train", *SINUSOID, "hydra.run.dir=run"]
RUN = Path("run")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    skip_pictures(monkeypatch)


def files():
    return {file: file.read_bytes() for file in RUN.rglob("[!.]*") if file.is_file()}


@pytest.mark.parametrize("deleted", ["*", "[lp]*", "last*", "best*"])
def test_a_finished_run_stays_finished_without_its_checkpoints(deleted, capsys):
    assert main([*SCRIPT, "resume=auto"]) == 0
    for file in (RUN / "checkpoints").glob(deleted):
        file.unlink()
    before = files()
    assert main([*SCRIPT, "resume=auto"]) == main(["train", "resume=run"]) == 0
    assert main(SCRIPT) == 2
    if deleted == "*":
        assert main([*SCRIPT, "resume=auto", "trainer.steps=5"]) == 2
        assert "its checkpoints are gone" in capsys.readouterr().err
    assert files() == before


def test_a_run_that_goes_on_keeps_its_earlier_results():
    results = []
    for steps in (4, 5, 6):
        assert main([*SCRIPT, "resume=auto", f"trainer.steps={steps}"]) == 0
        results.append(json.loads((RUN / "result.json").read_text()))
    assert list(map(json.loads, (RUN / "earlier_results.jsonl").read_text().splitlines())) == results[:2]


@pytest.mark.parametrize("resume", [[], ["resume=auto"]])
@pytest.mark.parametrize("where", [["hydra.run.dir=run"], ["-m", "seed=0,1", "hydra.sweep.dir=run"]])
def test_a_start_that_failed_leaves_its_folder_to_the_corrected_command(where, resume, capsys):
    command = ["train", "task=sinusoid", *SHORT, *where, *resume]
    assert main([*command, "algorithm.inner_lr=1e30"]) == 2
    assert "diverged" in capsys.readouterr().err
    assert main([*command, "algorithm.inner_lr=0.01"]) == 0


def test_a_config_file_of_the_users_is_not_taken_for_a_failed_start():
    RUN.mkdir()
    (RUN / "config.yaml").write_text("mine: true")
    assert main(SCRIPT) == 2
    assert (RUN / "config.yaml").read_text() == "mine: true"


def at_step(monkeypatch, number, action):
    step = MetaJob.launch
    monkeypatch.setattr(MetaJob, "launch", lambda job, at: (at == number and action(), step(job, at))[1])


def test_a_run_follows_its_folder_to_a_new_name(monkeypatch, capsys):
    at_step(monkeypatch, 2, lambda: RUN.rename("renamed"))
    assert main([*SCRIPT, "trainer.profile=true"]) == 0
    assert [folder.name for folder in Path().iterdir()] == ["renamed"]
    assert f"Files are in {Path('renamed').resolve()}" in capsys.readouterr().out
    assert main(["evaluate", "run=renamed"]) == 0


def test_a_run_whose_folder_is_taken_away_stops_and_goes_on_from_the_copy(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        at_step(patch, 3, lambda: (shutil.copytree(RUN, "copy"), shutil.rmtree(RUN)))
        assert main(SCRIPT) == 2
    assert "moved to another disk" in capsys.readouterr().err
    assert not RUN.exists()
    assert main(["train", "resume=copy"]) == 0


@pytest.mark.parametrize(
    "task", [["task=sinusoid", "algorithm.inner_lr=30"], ["model.filters=4", "algorithm.inner_lr=1e8"]]
)
def test_a_huge_loss_is_called_diverged(task, capsys):
    assert (
        main(["train", *task, *SHORT, "trainer.steps=0", "algorithm.test_inner_steps=1", "hydra.run.dir=run"])
        == 0
    )
    assert "Warning: the loss has diverged to" in capsys.readouterr().out.partition("Test ")[2]


def test_a_test_that_is_not_finite_fails_every_command_and_is_kept():
    broken = [*SINUSOID, "trainer.steps=0", "algorithm.inner_lr=1e30", "resume=auto"]
    for _ in range(2):
        assert main(["train", *broken, "hydra.run.dir=run"]) == 2
        assert main(["train", "-m", *broken, "seed=0,1", "hydra.sweep.dir=sweep"]) == 2
    assert main(["train", "resume=run"]) == main(["evaluate", "run=run"]) == 2
    assert json.loads((RUN / "result.json").read_text())["test/loss"] is None
    assert main(["evaluate", "run=run", "algorithm.inner_lr=0.01"]) == 0
