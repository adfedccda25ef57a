"""`maml train` on folders of images and on a user's `Dataset`."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from maml.app.config.validate import check_config
from tests.support.commands import main

pytestmark = pytest.mark.slow

QUICK = ["trainer.steps=1", "trainer.tasks_per_step=2", "trainer.validation_tasks=2", "trainer.test_tasks=2"]
QUICK += ["data.ways=2", "data.queries=1", "policy.route=native", "hydra.run.dir=run"]
OWN_CODE = """
import torch

def vectors(first=0, classes=8):
    labels = first + torch.arange(4 * classes) % classes
    return torch.utils.data.TensorDataset(labels[:, None] * torch.ones(3), labels)
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("own_data", None)


def write_images(folders):
    random = np.random.default_rng(0)
    for folder in folders:
        Path(folder).mkdir(parents=True)
        for index in range(2):
            Image.fromarray(random.integers(0, 256, (20, 24, 3), np.uint8)).save(f"{folder}/{index}.JPG")


def train(*overrides):
    assert main(["train", *QUICK, *overrides]) == 0
    assert json.loads(Path("run/result.json").read_text())["step"] == 1
    return yaml.safe_load(Path("run/config.yaml").read_text(encoding="utf-8"))


def test_a_folder_keeps_its_split_at_other_ways():
    write_images(f"my images/é {number}" for number in range(12))
    stored = train("task=folder", "data.root=my images", "data.ways=4")
    trained = check_config(stored).data.load()
    stored["data"]["ways"] = 2
    later = check_config(stored).data.load()
    assert (trained.label, trained.input_shape, len(trained.test.members)) == ("my images", (3, 32, 32), 4)
    assert [rows.tolist() for rows in later.test.members] == [rows.tolist() for rows in trained.test.members]


@pytest.mark.parametrize("task", ["cifar_fs", "mini_imagenet"])
def test_a_partial_copy_says_so_beside_the_result(task, capsys):
    write_images(f"copy/{split}/{split}{n}" for split in ("train", "val", "test") for n in range(2))
    train(f"task={task}", "data.root=copy")
    assert f"{task} (12 of 60,000 images; 2 / 2 / 2 classes)" in capsys.readouterr().out


def test_a_dataset_by_target():
    Path("own_data.py").write_text(OWN_CODE)
    stored = train(
        *("data=dataset", "model=mlp", "data.dataset._target_=own_data.vectors", "+data.dataset.classes=5"),
        *("+data.test._target_=own_data.vectors", "+data.test.first=100"),
    )
    tasks = check_config(stored).data.load()
    assert [len(split.members) for split in (tasks.train, tasks.validation, tasks.test)] == [3, 2, 8]


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("task=folder", "Set data.root to your folder"),
        ("task=folder data.root=absent", "absent does not exist"),
        ("task=folder data.channels=2", "data.channels must be 1"),
        ("task=cifar_fs data.root=.", "holds no images"),
        ("task=omniglot data.split=alphabet", "Did you mean alphabets?"),
        ("data=dataset", "data.dataset._target_"),
    ],
)
def test_a_mistake_is_named(overrides, cause, capsys):
    assert main(["train", *QUICK, *overrides.split()]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    "task", [["task=folder", *QUICK], ["task=gan_folder", "trainer.steps=0"]], ids=["meta", "gan"]
)
def test_a_run_does_not_resume_on_a_folder_that_has_grown(task, capsys):
    write_images(f"images/{number}" for number in range(12))
    assert main(["train", *task, "data.root=images", "hydra.run.dir=run"]) == 0
    for number in range(12):
        shutil.copy(f"images/{number}/0.JPG", f"images/{number}/new.JPG")
    assert main(["train", "resume=run", "trainer.steps=2"]) == 2
    assert (
        "The data is not what the run in run was trained on.\n  Classes with other" in capsys.readouterr().err
    )
