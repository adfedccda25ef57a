"""A few steps of every algorithm and GAN task, from their configs."""

import json
import math
from pathlib import Path

import pytest
import torch

from maml import UserError
from maml.app.config.device import choose_device, side_by_side
from maml.meta.algorithm.recipes import RECIPES
from maml.meta.engine.memory import _default_budget
from maml.training.precision import check_precision
from maml.training.updates import NonFinite
from tests.app.test_config import checked
from tests.conftest import _is_simulated
from tests.support.commands import main
from tests.support.replays import remarks, replays
from tests.support.waits import counting_waits

pytestmark = pytest.mark.cuda

CUDA = torch.device("cuda")
PRESETS = Path(__file__).parents[2] / "configs" / "experiment"
META = ["trainer.tasks_per_step=2", "trainer.validation_tasks=2", "trainer.test_tasks=2", "trainer.steps=3"]
GLYPHS = ["task=glyphs", *META, "model.filters=4", "data.ways=3"]
GAN = ["trainer.batch_size=4", "trainer.validation_samples=8", "trainer.test_samples=8", "trainer.steps=3"]
TOY = ["task=gan_toy", *GAN, "model.width=8"]
JOBS = {
    **{name: [*GLYPHS, f"algorithm={name}", "algorithm.inner_steps=2"] for name in RECIPES},
    "maml_pp": [*GLYPHS, "algorithm=maml_pp", "algorithm.inner_steps=2", "algorithm.batch_norm=running"],
    "sinusoid": ["task=sinusoid", *META],
    "own parts": [
        *("task=sinusoid", *META, "loss._target_=torch.nn.L1Loss"),
        *(
            f"{key}._target_=tests.support.own_parts.{name}"
            for key, name in (("algorithm", "Tempered"), ("data", "Lines"))
        ),
    ],
    "ranges": [*GLYPHS, "data.min_ways=2", "data.train_shots=2", "data.min_shots=1"],
    **{name: [*TOY, f"algorithm={name}"] for name in ("wgan_gp", "wgan_lp", "r1", "r2", "dragan", "r3gan")},
}


def build(*overrides):
    return checked(*overrides, "deterministic=true").build(CUDA)


def assert_trains_without_waiting(job):
    job.step(1)
    before = [p.detach().clone() for p in job.state_dict()["model"].values()]
    with counting_waits() as waits:
        metrics, checks = job.launch(2)
    assert not waits
    checks.settle()
    assert all(value.isfinite() for value in metrics.values())
    assert not all(map(torch.equal, before, job.state_dict()["model"].values()))
    assert math.isfinite(job.validate().score)


@pytest.mark.parametrize("name", JOBS)
def test_a_step_does_not_wait_for_the_device(name):
    assert_trains_without_waiting(build(*JOBS[name]))


@pytest.mark.parametrize(
    ("task", "shape", "model"),
    [
        ("gan_omniglot", (1, 28, 28), []),
        ("gan_fashion_mnist", (1, 28, 28), []),
        ("gan_cifar10", (3, 32, 32), []),
        ("gan_cifar10", (3, 32, 32), ["model=gan_resnet"]),
        ("gan_folder", (3, 16, 16), []),
    ],
)
def test_the_gan_of_every_image_task(task, shape, model):
    noise = ["data=gan_dataset", f"data.dataset._target_={__name__}.noise", f"+data.dataset.shape={[*shape]}"]
    small = ["model.width=4", "algorithm.critic_steps=2"]
    assert_trains_without_waiting(build(f"task={task}", *model, *noise, *GAN, *small))


def spoil_gradient(parameter):
    parameter.grad.mul_(math.nan)


def noise(shape):
    return torch.utils.data.TensorDataset(torch.rand(200, *shape))


@pytest.mark.parametrize("optimizer", [[], ["optimizer=sgd", "optimizer.momentum=0.9"]], ids=["adam", "sgd"])
@pytest.mark.parametrize("name", ["maml", "wgan_gp"])
def test_a_non_finite_update_never_reaches_the_weights(name, optimizer):
    job = build(*JOBS[name], *optimizer, "optimizer.schedule=constant")
    networks = [job.learner] if name == "maml" else [job.pair.critic, job.pair.generator]
    weights = [p for network in networks for p in network.parameters()]
    for step in (1, 3):  # Before the optimiser has any state, and after.
        before = [p.detach().clone() for p in weights]
        spoil = weights[0].register_post_accumulate_grad_hook(spoil_gradient)
        with pytest.raises(NonFinite):
            job.step(step)
        spoil.remove()
        assert all(map(torch.equal, before, weights))
        job.step(step + 1)
        assert all(p.isfinite().all() for p in weights)
        assert not torch.equal(before[0], weights[0])


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
def test_a_whole_run_in_each_precision_leaves_the_flags_alone(precision, tmp_path):
    if precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this card has no bfloat16")
    torch.backends.cudnn.conv.fp32_precision = "tf32"  # PyTorch's default.
    main(["train", *GLYPHS, "device=cuda", f"precision={precision}", f"hydra.run.dir={tmp_path}"])
    assert json.loads((tmp_path / "result.json").read_text())["step"] == 3
    assert ("TF32 was on" in (tmp_path / "kernels.txt").read_text()) == (precision == "tf32")
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"
    assert torch.backends.cuda.matmul.fp32_precision == "ieee"


def test_bf16_is_refused_where_it_would_be_emulated(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    with pytest.raises(UserError, match="Use precision=fp32"):
        check_precision("bf16", CUDA)


def test_jobs_side_by_side_get_the_cards_in_turn_and_share_their_budgets(monkeypatch):
    alone = _default_budget(CUDA, 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    seats = []
    for seat in range(3):
        with side_by_side(seat, 3, "auto"):
            seats.append((choose_device("auto").index, round(alone / _default_budget(CUDA, 0))))
    assert seats == [(0, 2), (1, 1), (0, 2)]


@pytest.mark.parametrize("name", ["maml", "maml_pp", "wgan_gp"])
def test_a_compiled_step_follows_the_eager_one(name, working_graphs):
    """MAML++ weighs its steps' losses by a number from the host, which here changes fast."""
    schedule = ["algorithm.multi_step_until=6"] * (name == "maml_pp")
    jobs = [
        build(*JOBS[name], *schedule, "trainer.steps=6", f"trainer.compile={choice}")
        for choice in ("true", "false")
    ]
    for step in range(1, 7):
        torch.testing.assert_close(*(job.step(step) for job in jobs), rtol=1e-3, atol=1e-4)
    assert replays(jobs[0].policy, "a CUDA graph") >= 2


def assert_gets_a_cuda_graph(*overrides):
    job = build(*overrides, "trainer.compile=true")
    for step in range(1, 4):
        job.step(step)
    assert remarks(job.policy, "made a CUDA graph"), remarks(job.policy, "")
    assert not remarks(job.policy, "ran eagerly, as")


@pytest.mark.parametrize("name", sorted(JOBS.keys() - {"ranges"}))
def test_every_algorithm_gets_a_cuda_graph(name, working_graphs):
    assert_gets_a_cuda_graph(*JOBS[name])


@pytest.mark.parametrize("name", sorted(path.stem for path in PRESETS.glob("*.yaml")))
def test_every_preset_gets_a_cuda_graph(name, working_graphs, monkeypatch):
    """With its own algorithm, layers and optimiser, but narrow, on noise, and with few inner steps."""
    if "gan" in name:
        noise = [
            "data=gan_dataset",
            f"data.dataset._target_={__name__}.noise",
            "+data.dataset.shape=[3,32,32]",
        ]
        small = [*GAN, "model.width=4", "algorithm.critic_steps=2", *noise * ("cifar" in name)]
    else:
        small = [*META, f"algorithm.inner_steps={2 if 'maml_pp' in name else 1}"]
    if "gan" not in name and "sinusoid" not in name:
        small += ["data=glyphs", "model.filters=4", "data.shots=1", "data.queries=1", "data.train_queries=1"]
    if "lake" in name:
        small += ["~data.split", "~data.within_alphabet"]
        # A simulated device lacks cuDNN's grid sampler.
        monkeypatch.setattr(torch.backends.cudnn, "enabled", not _is_simulated())
    assert_gets_a_cuda_graph(f"experiment={name}", *small, "optimizer.warmup_steps=0")
