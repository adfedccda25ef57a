"""A run knows its data: moved data is fine, changed data is refused, and no training class is ever tested."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from maml import UserError
from tests.support.commands import main
from tests.support.jobs import skip_pictures, stored_data

pytestmark = pytest.mark.slow

SHORT = ["trainer.steps=1", "trainer.tasks_per_step=2", "trainer.validation_tasks=2", "trainer.test_tasks=2"]
SHORT += ["trainer.tasks_per_batch=1", "data.ways=2", "data.shots=1", "data.queries=1"]
FOLDER = ["task=folder", "data.root=photos", "data.size=16", "model.filters=2", *SHORT]
GAN = ["task=gan_folder", "data.root=photos", "data.size=8", "model.width=4", "trainer.steps=1"]
GAN += ["trainer.batch_size=2", "trainer.validation_samples=2", "trainer.test_samples=2"]
ACCEPT = "accept_changed_data=true"
PHOTOS = Path("photos")


def draw(root, seed=0, classes=range(15)):
    for number in classes:
        (root / f"c{number}").mkdir(parents=True, exist_ok=True)
        for index in range(5):
            pixels = np.random.default_rng([seed, number, index]).integers(
                256, size=(8, 8, 3), dtype=np.uint8
            )
            Image.fromarray(pixels).save(root / f"c{number}" / f"{index}.png")


@pytest.fixture(autouse=True)
def _with_photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    skip_pictures(monkeypatch)
    draw(PHOTOS)


@pytest.fixture
def splits():
    assert main(["train", *FOLDER, "hydra.run.dir=run"]) == 0
    return stored_splits()


def stored_splits():
    return {key: set(names) for key, names in json.loads(Path("run/data.json").read_text())["splits"].items()}


def classes_tested(*overrides):
    return set(stored_data("run", overrides).test.names)


def rename(new_name):
    for folder in list(PHOTOS.iterdir()):
        folder.rename(PHOTOS / new_name(folder.name))


def repaint(name):
    Image.new("RGB", (8, 8), "red").save(PHOTOS / name / "0.png")


CHANGES = {
    "a class is removed": (lambda: shutil.rmtree(PHOTOS / "c3"), "missing: c3"),
    "classes are added": (lambda: draw(PHOTOS, classes=range(15, 30)), "new: c15"),
    "the case of names": (lambda: rename(str.upper), "new: C0"),
    "other names": (lambda: rename(lambda name: f"kind-{name}"), "missing: c0"),
    "one image": (lambda: repaint("c4"), "other examples: c4"),
    "every image": (lambda: draw(PHOTOS, seed=1), "other examples: c0, c1, c10, c11, c12 and 10 more"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_data_is_named_and_refused_until_it_is_accepted(splits, capsys, change):
    make, named = CHANGES[change]
    make()
    before = {file: file.read_bytes() for file in Path("run").rglob("[!.]*") if file.is_file()}
    for command in (
        ["evaluate", "run=run"],
        ["hessian", "run=run"],
        ["train", "resume=run"],
        ["train", "resume=run", "trainer.steps=2"],
        ["train", *FOLDER, "hydra.run.dir=run", "resume=auto"],
    ):
        assert main(command) == 2
        error = capsys.readouterr().err
        assert named in error
        assert ACCEPT in error
    assert all(file.read_bytes() == content for file, content in before.items())

    originals = {name.lower().removeprefix("kind-") for name in classes_tested(ACCEPT)}
    assert originals >= splits["test"] - {"c3"}
    assert not originals & (splits["train"] | splits["validation"])
    assert main(["evaluate", "run=run", ACCEPT]) == 0
    assert "changed since training" in capsys.readouterr().out


def test_a_run_that_accepts_a_change_keeps_its_splits_and_refuses_the_next(splits):
    gone = min(splits["train"])
    shutil.move(PHOTOS / gone, "aside")
    rename(str.upper)
    assert main(["train", "resume=run", "trainer.steps=2", ACCEPT]) == 0
    assert stored_splits() == {key: {name.upper() for name in splits[key] - {gone}} for key in splits}
    assert classes_tested() == stored_splits()["test"]
    assert main(["evaluate", "run=run"]) == 0
    assert main(["train", "resume=run", "trainer.steps=3"]) == 0

    for attempt in range(12):  # Under some of these names, the data's own split would test it.
        shutil.move("aside", PHOTOS / f"back{attempt}")
        assert f"back{attempt}" not in classes_tested(ACCEPT)
        shutil.move(PHOTOS / f"back{attempt}", "aside")
    repaint("C1" if gone != "c1" else "C2")
    assert main(["evaluate", "run=run"]) == 2


def test_moved_and_zipped_data_is_the_same_data(splits, capsys):
    shutil.make_archive("packed", "zip", PHOTOS)
    shutil.move(PHOTOS, "moved")
    assert main(["train", "resume=run"]) == 0  # Finished, so it needs no data.
    assert main(["evaluate", "run=run", "data.root=packed.zip", "output=again.json"]) == 0
    again, first = (json.loads(Path(name).read_text()) for name in ("again.json", "run/result.json"))
    assert again["test/loss"] == pytest.approx(first["test/loss"], rel=1e-5)  # Measuring may change kernels.

    assert main(["train", "resume=run", "data.root=moved", "trainer.test_tasks=3"]) == 0
    capsys.readouterr()
    assert main(["evaluate", "run=run"]) == 0
    assert "tasks: 3" in capsys.readouterr().out


def test_other_splits_of_the_same_data_leave_out_the_training_classes(splits):
    draw(Path("unrelated"), seed=1)
    assert classes_tested("data=folder", "data.root=unrelated") == splits["test"]
    shutil.copytree(PHOTOS, "parted/test")
    draw(Path("parted/train"), seed=2, classes=range(20, 30))
    assert classes_tested("data=folder", "data.root=parted") == splits["test"] | splits["validation"]


def test_a_run_without_an_inventory_opens_with_a_warning_and_is_held_to_its_size(splits, capsys):
    Path("run/data.json").unlink()
    for file in Path("run/checkpoints").iterdir():
        torch.save({key: value for key, value in torch.load(file).items() if key != "inventory"}, file)
    assert main(["evaluate", "run=run"]) == 0
    assert "does not record its classes" in capsys.readouterr().out
    shutil.move(PHOTOS / "c3", "aside")
    assert main(["evaluate", "run=run"]) == 2
    shutil.move("aside", PHOTOS / "c3")
    assert main(["train", "resume=run", "trainer.steps=2"]) == 0
    assert stored_splits() == splits


def test_a_sweep_does_not_go_on_with_other_data(capsys):
    sweep = ["train", "-m", *FOLDER, "hydra.sweep.dir=sweep", "resume=auto"]
    assert main([*sweep, "seed=0,1"]) == 0
    table = Path("sweep/summary.csv").read_text()
    draw(Path("other"), seed=1)
    for seeds in ("seed=0,1", "seed=0,1,2"):
        assert main([*sweep, seeds, "data.root=other"]) == 2
        assert "not what job 0 of this sweep was trained on" in capsys.readouterr().err
    assert Path("sweep/summary.csv").read_text() == table
    shutil.move(PHOTOS, "moved")
    assert main([*sweep, "seed=0,1,2", "data.root=moved"]) == 0


def test_a_sweep_goes_on_where_each_seed_makes_its_own_data(capsys):
    own = ["data=custom", "data._target_=tests.support.own_parts.blobs", "model=mlp"]
    sweep = ["train", "-m", *own, *SHORT, "seed=0,1", "hydra.sweep.dir=sweep", "resume=auto"]
    assert main(sweep) == 0
    assert main(sweep) == 0
    assert "2 of 2 jobs have finished already" in capsys.readouterr().out


def test_a_gan_knows_its_images(capsys):
    assert main(["train", *GAN, "hydra.run.dir=run"]) == 0
    repaint("c4")
    for command in (["evaluate", "run=run"], ["train", "resume=run", "trainer.steps=2"]):
        assert main(command) == 2
        assert "other examples: c4" in capsys.readouterr().err
        assert main([*command, ACCEPT]) == 0
        assert "may have been trained on" in capsys.readouterr().out
    assert main(["evaluate", "run=run"]) == 0


class Stored(torch.utils.data.Dataset):
    """With a random transform."""

    def __init__(self):
        self.values = np.load("values.npy")

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return torch.from_numpy(self.values[index]) + torch.rand(3), index % 10


def test_a_dataset_is_known_by_its_items(capsys):
    np.save("values.npy", np.arange(120.0).reshape(40, 3))
    own = ["data=dataset", f"data.dataset._target_={__name__}.Stored", "model=mlp"]
    assert main(["train", *own, *SHORT, "hydra.run.dir=run"]) == 0
    assert main(["evaluate", "run=run", "trust=true", "seed=1"]) == 0
    np.save("values.npy", np.arange(120.0).reshape(40, 3) + (np.arange(40) == 17)[:, None])
    assert main(["evaluate", "run=run", "trust=true"]) == 2
    assert "other examples: 7" in capsys.readouterr().err


def test_an_untrusted_run_does_not_choose_where_a_download_goes(tmp_path, monkeypatch):
    assert main(["train", *SHORT, "model.filters=2", "hydra.run.dir=run"]) == 0
    for file in Path("run/checkpoints").iterdir():
        state = torch.load(file)
        state["config"]["data"] |= {"name": "omniglot", "rotate": True, "root": str(tmp_path / "photos")}
        torch.save(state, file)
    targets = []

    def download(url, path, md5):
        targets.append(path.parents[1].name)
        raise UserError("No network.")

    monkeypatch.setattr("maml.data.io.download.download", download)
    monkeypatch.setenv("MAML_DATA", str(tmp_path / "own"))
    for command in (
        ["evaluate", "run=run"],
        ["hessian", "run=run"],
        ["train", "resume=run", "trainer.steps=2"],
    ):
        assert main(command) == 2
    assert main(["evaluate", "run=run", "data.root=photos"]) == 2
    assert targets == ["own", "own", "own", "photos"]
