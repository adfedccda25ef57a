"""``maml evaluate``."""

import json
import re
import shutil

import pytest
import torch
from PIL import Image

import maml
from maml.training.jobs.meta import MetaJob
from tests.support.commands import main

pytestmark = pytest.mark.slow

SMALL = ["trainer.steps=2", "trainer.tasks_per_step=2", "trainer.validation_tasks=2", "trainer.test_tasks=6"]


def trained(folder, *arguments):
    assert main(["train", *SMALL, "seed=1", "deterministic=true", f"hydra.run.dir={folder}", *arguments]) == 0
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("evaluate") / "run", "model.filters=4")


@pytest.fixture(scope="module")
def per_step_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluate") / "run"
    sizes = ["model.filters=4", "algorithm.inner_steps=2", "algorithm.test_inner_steps=2"]
    return trained(folder, "algorithm=maml_pp", "algorithm.batch_norm=running", *sizes)


@pytest.fixture
def evaluate(tmp_path):
    def evaluate(run, *arguments):
        output = tmp_path / "new" / "result.json"
        assert main(["evaluate", f"run={run}", f"output={output}", *arguments]) == 0
        return json.loads(output.read_text())

    return evaluate


def own_result(run):
    return json.loads((run / "result.json").read_text())


def test_without_overrides_it_repeats_the_runs_own_test(run, per_step_run, evaluate, tmp_path):
    for folder in (run, per_step_run, trained(tmp_path / "sinusoid", "task=sinusoid")):
        assert evaluate(folder) == own_result(folder)
        assert own_result(folder)["best_step"] == 2, "untrained weights would not show that any were loaded"


def test_the_runs_files_stay_as_they_are(run, capsys):
    before = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    assert main(["evaluate", f"run={run}", "data.shots=2"]) == 0
    assert "Test accuracy" in capsys.readouterr().out
    assert {file: file.read_bytes() for file in run.rglob("*") if file.is_file()} == before


@pytest.mark.parametrize(
    ("override", "conditions"),
    [
        ("seed=2", {}),
        ("data.shots=3", {}),
        ("trainer.test_tasks=3", {"tasks": 3}),
        ("algorithm.test_inner_steps=1", {"inner_steps": 1}),
        ("algorithm.test_inner_steps=5", {"inner_steps": 5}),
        ("algorithm.inner_lr=0.01", {}),
        ("algorithm.batch_norm=transductive", {"batch_norm": "transductive"}),
        ("trainer.headline=as_trained", {"batch_norm": "transductive"}),
    ],
)
def test_an_override_changes_the_test(run, evaluate, override, conditions):
    result = evaluate(run, override)
    assert result["test/loss"] != own_result(run)["test/loss"]
    assert conditions.items() <= result.items()


def test_what_was_learnt_per_step_survives_other_steps_and_statistics(per_step_run, evaluate, capsys):
    assert evaluate(per_step_run, "algorithm.test_inner_steps=4")["inner_steps"] == 4
    assert main(["evaluate", f"run={per_step_run}", "algorithm.inner_steps=4"]) == 2
    assert "Set algorithm.test_inner_steps" in capsys.readouterr().err
    result = evaluate(per_step_run, "algorithm.batch_norm=support")
    assert result["batch_norm"] == "support"
    assert result["test/loss"] != own_result(per_step_run)["test/loss"]
    assert main(["evaluate", f"run={per_step_run}", "algorithm.inner_lr=0.123"]) == 2
    assert "learnt its inner rates" in capsys.readouterr().err


def test_a_lone_checkpoint_is_enough(run, evaluate, tmp_path):
    shutil.copy(run / "checkpoints" / "best.pt", tmp_path)
    assert evaluate(tmp_path / "best.pt") == own_result(run) | {"train/seconds": None}


@pytest.mark.parametrize("swap", ["data=folder", "task=folder"])
def test_other_data_is_read_as_the_runs_own_was(run, evaluate, tmp_path, monkeypatch, swap):
    generator = torch.Generator().manual_seed(0)
    for split in ("train", "val", "test"):
        for label in range(5):
            (folder := tmp_path / "data" / split / f"{split}{label}").mkdir(parents=True)
            for index in range(3):
                pixels = torch.randint(256, (40, 30, 3), dtype=torch.uint8, generator=generator)
                Image.fromarray(pixels.numpy()).save(folder / f"{index}.png")
    overrides = [f"data.root={tmp_path / 'data'}", swap, "data.shots=2"]
    seen, adapt = [], MetaJob._adapt
    monkeypatch.setattr(MetaJob, "_adapt", lambda job, *args: seen.append(args[0]) or adapt(job, *args))
    assert evaluate(run, *overrides)["data"] != own_result(run)["data"]

    image_format = maml.load_run(run).image_format
    wanted = torch.stack([image_format.read(file.read_bytes()) for file in tmp_path.glob("data/test/*/*")])
    assert (seen[0].support[0].shape, seen[0].query[0].shape) == ((6, 10, 1, 28, 28), (6, 5, 1, 28, 28))
    assert all((wanted - image).abs().amax((1, 2, 3)).min() < 1e-6 for image in seen[0].support[0][0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("data.ways=6", "head was trained for 5"),
        ("algorithm.batch_norm=running", "only training with it keeps"),
        ("model.filters=5", "do not fit the model"),
        ("model=mlp", "only a new run"),
        ("data=omniglo", "Did you mean omniglot?"),
        ("outptu=x.json", "Did you mean output?"),
        ("output={run}/checkpoints/best.pt", "must be a .json file"),
        ("output={run}/config.yaml/x.json", "Cannot write"),
    ],
)
def test_a_mistake_is_named(run, capsys, arguments, message):
    assert main(["evaluate", f"run={run}", arguments.format(run=run)]) == 2
    assert message in capsys.readouterr().err


def test_a_test_that_diverges_says_where_and_what_to_change(run, evaluate, tmp_path, capsys):
    folder, sizes = (
        tmp_path / "run",
        ["trainer.steps=0", "trainer.validation_tasks=2", "trainer.test_tasks=6"],
    )
    assert main(["train", "task=sinusoid", *sizes, "algorithm.inner_lr=0.5", f"hydra.run.dir={folder}"]) == 2
    assert own_result(folder)["test/loss"] is None
    shown = capsys.readouterr().out.partition("Test ")[2]
    first = int(re.search(r"Warning: the loss is not finite .*steps below (\d+)\.", shown)[1])
    assert evaluate(folder, f"algorithm.test_inner_steps={first}")["test/loss"] > 100
    assert f"from inner step {first} on" in capsys.readouterr().out
    assert evaluate(folder, f"algorithm.test_inner_steps={first - 1}")["test/loss"] is not None
    assert "Warning" not in capsys.readouterr().out

    assert main(["evaluate", f"run={run}", "algorithm.inner_lr=1e35"]) == 2
    assert "not finite on 6 of 6 tasks" in capsys.readouterr().out
