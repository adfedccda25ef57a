"""`maml train task=gan_*` and `maml sample`, as a user runs them."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.commands import main

pytestmark = pytest.mark.slow

QUICK = ["trainer.steps=2", "trainer.batch_size=4", "trainer.validation_samples=8", "trainer.test_samples=8"]
OWN_CODE = """
import torch
from torch import nn

def generator(width):
    return nn.Sequential(nn.utils.weight_norm(nn.Conv1d(3, width, 1)), nn.Flatten(), nn.Linear(width, 5))

def critic():
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))

def lazy(outputs):
    return nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.ReLU(True), nn.LazyLinear(outputs))

class Labelled(nn.Linear):
    def __init__(self):
        super().__init__(5, 1)

    def forward(self, x, labels):
        return super().forward(x)

def broken():
    return 1 / 0

def vectors(count):
    return torch.utils.data.TensorDataset(torch.randn(count, 5))
"""
OWN = [
    *(
        "task=gan_folder",
        "data=gan_dataset",
        "data.dataset._target_=own_gan.vectors",
        "+data.dataset.count=200",
    ),
    *("model=gan_custom", "model.latent=[3,1]", "model.critic._target_=own_gan.critic"),
    *("model.generator._target_=own_gan.generator", "+model.generator.width=4"),
]


@pytest.fixture(autouse=True)
def _in_a_folder_with_images_and_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    for name in ("007", "猫"):
        Path("my images", name).mkdir(parents=True)
        for index in range(20):
            pixels = random.integers(0, 256, (40, 30, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(f"my images/{name}/{index}.png")
    Path("own_gan.py").write_text(OWN_CODE)
    yield
    sys.modules.pop("own_gan", None)


def train(*overrides):
    assert main(["train", *QUICK, *overrides, "hydra.run.dir=run"]) == 0
    return json.loads(Path("run/result.json").read_text())


def train_on_images(*overrides):
    return train(
        "task=gan_folder", "data.root=my images", "model.width=4", "algorithm.critic_steps=1", *overrides
    )


def sample(*arguments):
    assert main(["sample", "run=run", "output=out.npy", *arguments]) == 0
    return np.load("out.npy")


@pytest.mark.renders
def test_the_toy_task_learns_and_leaves_a_whole_run():
    sizes = ["trainer.batch_size=128", "trainer.validation_samples=512", "trainer.test_samples=1024"]
    result = train(
        "task=gan_toy", *sizes, "trainer.steps=200", "trainer.validate_every=100", "optimizer.lr=0.003"
    )
    assert result["test/swd_floor"] < result["test/swd"] < 0.25
    assert (result["step"], result["test/modes"], result["data"][-11:]) == (200, 8, "(synthetic)")
    best = torch.load("run/checkpoints/best.pt", weights_only=True)
    assert {name.split(".")[0] for name in best["model"]} == {"generator", "critic"}

    events = EventAccumulator("run").Reload()
    tags = events.Tags()
    assert {"train/wasserstein", "train/penalty", "validation/swd_floor"} <= set(tags["scalars"])
    assert (tags["histograms"], tags["images"]) == (
        ["validation/input_gradient_norms"],
        ["validation/samples"],
    )
    assert best["step"] == min(events.Scalars("validation/swd"), key=lambda event: event.value).step

    points = sample("count=600")
    assert (points.shape, points.dtype) == ((600, 2), np.float32)
    assert 1 < np.linalg.norm(points, axis=1).mean() < 1.8
    np.testing.assert_allclose(sample("count=7"), points[:7], atol=1e-5)
    assert not np.allclose(sample("count=7", "seed=1"), points[:7])
    assert main(["sample", "run=run"]) == 0
    assert Image.open("run/samples.png").width > 100


@pytest.mark.parametrize(
    "overrides",
    [
        "model=gan_mlp data.size=28 data.channels=1 algorithm=r1",
        "model=gan_dcgan data.size=64 algorithm=dragan model.layer_norm=true",
        "model=gan_resnet data.size=28 algorithm=r2 model.conditional=true",
        "model=gan_resnet algorithm=wgan_lp algorithm.penalty_every=2 precision=bf16",
        "model.conditional=true policy.route=native deterministic=true",
    ],
)
def test_each_pair_and_algorithm_trains(overrides):
    result = train_on_images(*overrides.split())
    assert all(
        result[f"test/swd{kind}"] > 0 for kind in ("", "_floor", "_shuffled", "_blurred", "_collapsed")
    )


def test_sampling_needs_no_data_and_each_output_holds_the_same_images(capsys):
    train_on_images("model.conditional=true")
    Path("my images").rename("gone")
    raw = sample("count=5")
    assert main(["sample", "run=run", "count=5", "output=für FID"]) == 0
    files = sorted(Path("für FID").iterdir())
    saved = np.stack([np.asarray(Image.open(file)) for file in files]).transpose(0, 3, 1, 2)
    np.testing.assert_allclose(saved / 127.5 - 1, raw, atol=0.004)
    assert main(["sample", "run=run/checkpoints/last.pt", "count=5", "output=a,b/grid.PNG"]) == 0
    assert Image.open("a,b/grid.PNG").size == (2 * 34 + 2, 3 * 34 + 2)
    chosen = sample("count=5", "label=007")
    np.testing.assert_array_equal(chosen[::2], raw[::2])
    assert not np.array_equal(chosen[1], raw[1])

    for arguments, message in [
        (["output=für FID"], "already holds files"),
        (["label=7"], "The choices are: 007, 猫"),
        (["count=0"], "at least 1"),
        (["count=many"], "a whole number"),
        (["cuont=3"], "Did you mean count?"),
        (["output=x.jpg"], "not a .jpg file"),
        (["output=x.webp"], "not a .webp file"),
        (["output=x.svg"], "not a .svg file"),
        (["count=100000000000000"], "at most"),
        (["output=run/config.yaml/x.png"], "Cannot write"),
        (["run=nowhere"], "There is no run at nowhere"),
        (["run=."], "Did you mean run?"),
    ]:
        assert main(["sample", "run=run", *arguments]) == 2
        assert message in capsys.readouterr().err
    assert sorted(Path("für FID").iterdir()) == files


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
def test_own_classes_train_and_load_only_with_trust(capsys):
    path = list(sys.path)
    assert train(*OWN)["test/swd"] > 0
    assert sys.path == path
    del sys.modules["own_gan"]
    assert main(["sample", "run=run", "output=out.npy"]) == 2
    assert "trust=true" in capsys.readouterr().err
    assert "own_gan" not in sys.modules
    assert sample("trust=true", "count=3").shape == (3, 5)


@pytest.mark.filterwarnings("default:The critic couples")
def test_a_lazy_pair_from_a_file_trains_with_one_warning(capsys):
    Path("conf/model").mkdir(parents=True)
    Path("conf/model/mine.yaml").write_text(
        "defaults: [gan_custom, _self_]\nlatent: 3\n"
        "generator: {_target_: own_gan.lazy, outputs: 2}\ncritic: {_target_: own_gan.lazy, outputs: 1}\n"
    )
    arguments = ["task=gan_toy", *QUICK, "model=mine", "hydra.run.dir=run", "--config-dir", "conf"]
    assert main(["train", *arguments]) == 0
    assert "".join(capsys.readouterr()).count("batch norm in '1' (BatchNorm1d)") == 1
    state = torch.load("run/checkpoints/last.pt")
    assert state["unaveraged_generator"]["1.num_batches_tracked"] == 2 * (5 + 1)
    assert sample("trust=true", "count=3").shape == (3, 2)


def test_a_score_from_few_images_is_called_unreliable(capsys):
    train_on_images("data.root=my images/007", "trainer.steps=0")
    assert "unreliable with only 2 held out" in capsys.readouterr().out


def test_sampling_names_weights_that_no_longer_fit(capsys):
    train("task=gan_toy", "trainer.steps=0")
    state = torch.load("run/checkpoints/best.pt")
    state["config"]["model"]["width"] += 1
    torch.save(state, "run/checkpoints/best.pt")
    assert main(["sample", "run=run"]) == 2
    assert "do not fit the model" in capsys.readouterr().err


def test_a_stored_interpolation_is_not_evaluated(capsys):
    train("task=gan_toy")
    state = torch.load("run/checkpoints/best.pt")
    state["config"]["task"] = "${oc.env:HOME}"
    torch.save(state, "run/checkpoints/best.pt")
    assert main(["sample", "run=run"]) == 2
    assert "interpolation" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["task=gan_folder"], "Set data.root to your folder"),
        (["task=gan_toy", "algorithm=maml"], "algorithm=maml goes with a meta-learning task"),
        (["task=gan_toy", "model=gan_dcgan"], "shape"),
        (["task=gan_toy", "trainer.tasks_per_step=3"], "goes with a meta-learning task"),
        (["task=gan_toy", "data.distribution=8gaussian"], "Did you mean 8gaussians?"),
        (["task=gan_toy", "model=gan_custom"], "no value for model.generator._target_"),
        ([*OWN, "model.critic._target_=own_gan.critc"], "was not found"),
        ([*OWN, "model.critic._target_=nowhere.critic"], "was not found"),
        ([*OWN, "+model.critic.depth=3"], "unexpected keyword argument 'depth'"),
        ([*OWN, "model.conditional=true"], "has no classes"),
        (["task=gan_toy", *OWN[4:], "model.conditional=true"], "model.generator takes no labels"),
        ([*OWN, "model.critic._target_=own_gan.Labelled"], "set model.conditional=true"),
        (["task=gan_toy", *OWN[4:]], "must return a tensor of shape (4, 2)"),
    ],
)
def test_a_mistake_is_named(overrides, message, capsys):
    assert main(["train", *QUICK, *overrides]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
def test_a_fault_in_the_users_code_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError):
        main(["train", *QUICK, *OWN, "model.critic._target_=own_gan.broken"])
    with pytest.raises(RuntimeError, match=r"latents of shape \(4, 7\); see model.latent"):
        main(["train", *QUICK, *OWN, "model.latent=7"])


@pytest.mark.real_data
def test_omniglot(real_data_root):
    result = train("task=gan_omniglot", f"data.root={real_data_root}", "trainer.test_samples=256")
    assert result["test/swd"] > 2 * result["test/swd_floor"]
