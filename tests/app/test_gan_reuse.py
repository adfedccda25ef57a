"""A trained GAN in Python, as the start of another, and scored on a backbone's features."""

import csv
import json
import sys

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import maml
from tests.support.backbones import save_photos, save_timm
from tests.support.commands import main

pytestmark = pytest.mark.slow

QUICK = ["trainer.batch_size=4", "trainer.validation_samples=8", "trainer.test_samples=8", "model.width=4"]
CLASSES = ("007", "=cat", "猫")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reuse")
    save_photos(folder / "photos", dict.fromkeys(CLASSES, 20))
    save_timm(folder / "resnet")
    assert train(folder, folder / "run", "trainer.steps=2", "algorithm=r3gan", "algorithm.augment=true") == 0
    return folder


def train(files, folder, *more):
    data = ["task=gan_folder", f"data.root={files / 'photos'}", "data.size=8", "model.conditional=true"]
    return main(["train", *data, *QUICK, *more, f"hydra.run.dir={folder}"])


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return [tuple(cell.lstrip("'") for cell in row) for row in csv.reader(file)]


def test_given_latents_and_labels_go_to_the_generator(files):
    gan = maml.load_run(files / "run", device="cpu")
    assert (gan.classes, gan.shape, gan.generator.training) == (CLASSES, (3, 8, 8), False)
    latents, numbers = torch.randn(300, *gan.latent_shape), torch.randint(3, (300,))
    expected, state = gan.generator(latents, numbers), torch.get_rng_state()
    for labels in (numbers, numbers.numpy(), [CLASSES[number] for number in numbers]):
        torch.testing.assert_close(gan.sample(latents=latents, labels=labels), expected)
    assert torch.equal(gan.sample(2, labels="猫"), gan.sample(labels=[2, 2]))
    assert not torch.equal(gan.sample(2, labels="猫"), gan.sample(2, labels="007"))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Give a count"),
        ({"count": 0}, "count"),
        ({"latents": torch.zeros(64)}, r"shape \(count, 64\)"),
        ({"latents": torch.zeros(2, 64), "count": 3}, "2 latents"),
        ({"latents": torch.zeros(2, 64), "labels": [0]}, "1 labels for 2"),
        ({"labels": [3]}, "from 0 to 2"),
        ({"labels": ["dog"]}, "dog"),
    ],
)
def test_a_mistake_is_named(files, arguments, message):
    with pytest.raises(maml.UserError, match=message):
        maml.load_run(files / "run").sample(**arguments)


def test_written_samples_keep_their_labels(files, tmp_path):
    for output in ("a.npy", "folder"):
        assert main(["sample", f"run={files / 'run'}", "count=4", f"output={tmp_path / output}"]) == 0
    labels = [*CLASSES, CLASSES[0]]
    assert rows_of(tmp_path / "a.labels.csv") == [("index", "label"), *zip("0123", labels, strict=True)]
    assert rows_of(tmp_path / "folder.labels.csv")[1:] == [(f"00000{i}.png", x) for i, x in enumerate(labels)]
    assert np.array_equal(np.load(tmp_path / "a.npy"), maml.load_run(files / "run").sample(labels=labels))


def test_a_new_run_starts_from_an_old_one_and_opens_without_it(files, tmp_path, capsys):
    start = tmp_path / "start.pt"
    start.write_bytes((files / "run/checkpoints/best.pt").read_bytes())
    assert train(files, tmp_path / "wide", "model.width=8", f"model.state_dict={start}") == 2
    assert "size mismatch" in capsys.readouterr().err
    assert train(files, tmp_path / "new", "trainer.steps=0", "seed=1", f"model.state_dict={start}") == 0
    start.unlink()
    old, new = maml.load_run(files / "run"), maml.load_run(tmp_path / "new")
    assert torch.equal(old.sample(3), new.sample(3))
    torch.testing.assert_close(old.critic.state_dict(), new.critic.state_dict())
    assert main(["train", f"resume={tmp_path / 'new'}", "trainer.steps=1"]) == 0


def test_the_board_shows_the_critic_on_training_and_held_out_images(files):
    tags = EventAccumulator(str(files / "run")).Reload().Tags()["scalars"]
    assert {"validation/critic_on_training", "validation/critic_on_held_out"} <= set(tags)


def test_evaluate_scores_features_beside_their_floor(files, tmp_path, capsys):
    command = ["evaluate", f"run={files / 'run'}", f"output={tmp_path / 'a.json'}"]
    assert main([*command, f"features={files / 'resnet'}"]) == 0
    result, said = json.loads((tmp_path / "a.json").read_text()), capsys.readouterr().out
    assert "resnet at 16 pixels, 6 images of each kind" in said
    assert (result["features"], result["samples"]) == (f"{files / 'resnet'} at 16 pixels", 6)
    assert result["test/fid"] > result["test/fid_floor"] > 0
    assert result["test/kid"] > result["test/kid_floor"]
    assert result["test/recall"] < result["test/recall_floor"]
    assert main([*command, "features=none"]) == 0
    assert json.loads((tmp_path / "a.json").read_text()) == json.loads(
        (files / "run/result.json").read_text()
    )


def test_other_images_get_the_runs_size(files):
    other = ["data=gan_folder", f"data.root={files / 'photos'}", "features=none"]
    assert main(["evaluate", f"run={files / 'run'}", *other]) == 0


@pytest.mark.parametrize(
    ("words", "weight", "rate"),
    [
        ("task=gan_toy", 0.02, 0.003),
        ("task=gan_toy optimizer=gan_adam", 0.02, 1e-4),
        ("task=gan_folder", 0.025, 1e-3),
    ],
)
def test_r3gan_has_its_own_weight_and_yields_to_a_chosen_optimiser(words, weight, rate):
    config = maml.compose_config([*words.split(), "algorithm=r3gan"])
    assert (config.algorithm.penalty_weight, config.optimizer.lr) == (weight, rate)


def test_without_the_extra_evaluate_says_what_is_left_out(files, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_fidelity", None)
    assert main(["evaluate", f"run={files / 'run'}"]) == 0
    assert "left out. Scoring with KID and FID needs torch-fidelity" in capsys.readouterr().out
    assert main(["evaluate", f"run={files / 'run'}", f"features={files / 'resnet'}"]) == 2
