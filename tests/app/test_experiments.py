"""Every preset composes, holds its protocol's numbers, and takes a step."""

from dataclasses import asdict
from importlib.resources import files

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.jobs import checked_config
from tests.support.small_runs import flatten

pytestmark = pytest.mark.slow

META_KEYS = ("data.ways", "data.shots", "algorithm.inner_lr", "algorithm.inner_steps")
META_KEYS += ("algorithm.test_inner_steps", "trainer.tasks_per_step", "trainer.steps", "optimizer.lr")
GAN_KEYS = (
    "algorithm.penalty_weight",
    "optimizer.lr",
    "optimizer.beta1",
    "trainer.batch_size",
    "trainer.steps",
)
PUBLISHED = {
    "maml_sinusoid": (1, 10, 0.01, 1, 1, 25, 70_000, 1e-3),
    "maml_omniglot_5w1s": (5, 1, 0.4 * 5, 1, 3, 32, 60_000, 1e-3),
    "maml_omniglot_5w5s": (5, 5, 0.4 * 5, 1, 3, 32, 60_000, 1e-3),
    "maml_omniglot_20w1s": (20, 1, 0.1 * 20, 5, 5, 16, 60_000, 1e-3),
    "maml_omniglot_20w5s": (20, 5, 0.1 * 20, 5, 5, 16, 60_000, 1e-3),
    "maml_mini_imagenet_5w1s": (5, 1, 0.01 * 5, 5, 10, 4, 60_000, 1e-3),
    "maml_mini_imagenet_5w5s": (5, 5, 0.01 * 5, 5, 10, 2, 60_000, 1e-3),
    "maml_cifar_fs_5w1s": (5, 1, 0.01 * 5, 5, 10, 4, 60_000, 1e-3),
    "maml_cifar_fs_5w5s": (5, 5, 0.01 * 5, 5, 10, 4, 60_000, 1e-3),
    "maml_pp_omniglot_5w1s": (5, 1, 0.1, 5, 5, 8, 50_000, 1e-3),
    "maml_pp_omniglot_20w1s": (20, 1, 0.1, 5, 5, 8, 50_000, 1e-3),
    "maml_pp_mini_imagenet_5w1s": (5, 1, 0.1, 5, 5, 2, 50_000, 1e-3),
    "maml_pp_mini_imagenet_5w5s": (5, 5, 0.1, 5, 5, 2, 50_000, 1e-3),
    "wgan_gp_8gaussians": (0.1, 1e-4, 0.5, 256, 100_000),
    "wgan_gp_25gaussians": (0.1, 1e-4, 0.5, 256, 100_000),
    "wgan_gp_swiss_roll": (0.1, 1e-4, 0.5, 256, 100_000),
    "wgan_gp_cifar10": (10, 1e-4, 0.5, 64, 200_000),
    "wgan_gp_cifar10_resnet": (10, 2e-4, 0, 64, 100_000),
}
NAMES = sorted(file.name.removesuffix(".yaml") for file in (files("maml.configs") / "experiment").iterdir())


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for folder in (root / split / f"{split}{n}" for split in ("train", "val", "test") for n in range(5)):
        folder.mkdir(parents=True)
        for index in range(20):
            Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).save(folder / f"{index}.png")
    return root


def config_of(name, *overrides):
    return checked_config([f"experiment={name}", *overrides])


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_preset_holds_its_papers_numbers(name):
    config = flatten(asdict(config_of(name)))
    keys = GAN_KEYS if name.startswith("wgan") else META_KEYS
    assert [config[key] for key in keys] == pytest.approx(PUBLISHED[name])
    assert name.startswith(config["algorithm.name"])
    assert name.endswith(config.get("data.distribution", ""))


@pytest.mark.parametrize("name", NAMES)
def test_a_preset_takes_a_step(name, photos, request):
    """With narrow networks and small batches, on generated images unless it needs alphabets."""
    if name.startswith("wgan"):
        smaller = ["model.width=8", "trainer.batch_size=2"]
        smaller += ["data=gan_folder", f"data.root={photos}", "data.size=32"] if "cifar" in name else []
    elif "sinusoid" in name:
        smaller = []
    else:
        smaller = ["model.filters=2", "trainer.tasks_per_step=1"]
        if "lake" in name:
            smaller += [f"data.root={request.getfixturevalue('real_data_root')}"]
        elif "omniglot" in name:
            smaller += ["data=glyphs"]
        else:
            smaller += [f"data.root={photos}", "data.size=16"]
    job = config_of(name, *smaller).build(torch.device("cpu"))
    before = {key: value.clone() for key, value in job.state_dict()["model"].items()}

    assert all(value.isfinite() for value in job.step(1).values())
    assert not all(torch.equal(value, before[key]) for key, value in job.state_dict()["model"].items())
