import re
from dataclasses import asdict
from pathlib import Path

import pytest
from hydra import compose, initialize_config_module

from maml import UserError
from maml.app.config.schema.meta import read_bytes
from maml.app.config.validate import check_config
from maml.meta.algorithm.recipes import RECIPES

ROOT = Path(__file__).parents[2]
CHOICES = sorted(f"{path.parent.name}={path.stem}" for path in (ROOT / "configs").glob("*/*.yaml"))
CHOICES = [choice for choice in CHOICES if not choice.startswith("tuning=")]  # Other choices pick those.
TARGETS = {"model=gan_custom": ("model.generator", "model.critic"), "data=gan_dataset": ("data.dataset",)}
TARGETS["data=dataset"] = ("data.dataset",)
TARGETS["model=custom"] = ("model",)
TARGETS["data=custom"] = ("data",)
COLUMNS = dict.fromkeys(("task=table", "data=table"), ("data.task_column=a", "data.target_column=b"))


def checked(*overrides):
    with initialize_config_module("maml.configs", version_base="1.3"):
        return check_config(compose("train", list(overrides)))


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.slow
def test_every_choice_is_valid_survives_storage_and_is_documented(choice):
    is_gan = "gan" in choice or choice in ("algorithm=r1", "algorithm=r2")
    task = ["task=gan_toy"] if is_gan and not choice.startswith("task=") else []
    targets = (f"{key}._target_=mine.Thing" for key in TARGETS.get(choice, ()))
    config = checked(*task, choice, *targets, *COLUMNS.get(choice, ()))
    stored = asdict(config)
    assert check_config(stored) == config

    manual = "".join(
        (ROOT / "docs" / page).read_text(encoding="utf-8")
        for page in ("config.md", "algorithms.md", "gans.md")
    )
    for name, value in stored.items():
        for key in [f"{name}.{key}" for key in value if key != "name"] if isinstance(value, dict) else [name]:
            assert f"`{key}`" in manual


@pytest.mark.parametrize("name", RECIPES)
def test_an_algorithm_is_the_same_in_a_config_and_in_python(name):
    # Python's maml_pp keeps running statistics, since programs rely on it to take single queries.
    own = {"cg_steps": 2, "cg_damping": 5.0, "batch_norm": "transductive"}
    assert asdict(checked("task=omniglot", f"algorithm={name}").algorithm) == asdict(RECIPES[name]) | own


def test_omniglot_has_the_papers_episodes_and_the_tuned_network():
    config = checked("task=omniglot")
    assert (config.data.ways, config.data.shots, config.data.queries) == (5, 1, 1)
    assert (config.trainer.tasks_per_step, config.trainer.steps, config.trainer.test_tasks) == (32, 2000, 600)
    assert tuple(asdict(config.algorithm).values())[:4] == ("maml", 0.4, 1, 3)
    assert (config.optimizer.name, config.optimizer.lr) == ("adam", 0.003)
    assert (config.model.filters, config.model.downsample, config.model.normalize) == (32, "pool", True)


def test_a_group_on_the_command_line_beats_the_task_and_keeps_the_rest():
    config = checked("task=sinusoid", "algorithm=fomaml", "optimizer=sgd")
    assert config.algorithm.first_order
    assert (config.algorithm.inner_lr, config.optimizer.name) == (0.01, "sgd")
    assert checked("model=conv4").model.filters == 64 != checked().model.filters


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+algorithm.inner_step=3", "Did you mean algorithm.inner_steps?"),
        ("+steps=3", "Did you mean trainer.steps?"),
        ("+model.hidden=[3]", "It goes with model=mlp"),
        ("~trainer.steps", "no value for trainer.steps"),
        ("~policy", "policy must be a section"),
        ("trainer.steps=1e3", "trainer.steps"),
        ("trainer.steps=-1", "trainer.steps must be a whole number of at least 0"),
        ("trainer.log_every=0", "trainer.log_every must be a whole number of at least 1"),
        ("algorithm.inner_lr=nan", "algorithm.inner_lr must be"),
        ("optimizer.lr=inf", "optimizer.lr must be"),
        ("optimizer.beta2=1", "optimizer.beta2 must be a number of at least 0 and below 1"),
        ("data.ways=1", "data.ways must be"),
        ("data.name=mnist", "data.name cannot be 'mnist'"),
        ("task=sinusoid data.ways=5", "no classes"),
        ("task=sinusoid model.hidden=[4,0]", "model.hidden must be"),
        ("task=sinusoid model.hidden=4", "model.hidden"),
        ("task=sinusoid model.hidden=[[4]]", "model.hidden"),
        ("model.head=avg", "The choices are: flatten, mean."),
        ("policy.route=cudn", "Did you mean cudnn?"),
        ("policy.pins=native", "policy.pins must be a list"),
        ("policy.pins=[{direction:forward}]", "policy.pins[0] needs a route"),
        ("policy.pins=[{route:native},{route:auto}]", "policy.pins[1]: A pin's route must be"),
        ("policy.pins=[{route:native,inptu:[1,2,3]}]", "Did you mean input?"),
        ("policy.pins=[{route:native,input:[None,3,8,8]}]", "[null, 3, 256, 256]"),
        ("policy.pins=[{route:native}] policy.route=stock", "policy.pins must be empty"),
        ("deterministic=maybe", "deterministic"),
        ("seed=null", "seed"),
        ("seed=${nothing}", "seed"),
    ],
)
def test_a_mistake_is_named(overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        checked(*overrides.split())


@pytest.mark.parametrize(
    ("text", "size"),
    [
        (1000, 1e3),
        (2e9, 2e9),
        ("2e9", 2e9),
        ("2GB", 2e9),
        ("512MiB", 2**29),
        (" 1.5 gib", 1.5 * 2**30),
        ("4G", 4e9),
    ],
)
def test_sizes(text, size):
    assert read_bytes("key", text) == size


@pytest.mark.parametrize("text", [0, -1, 0.5, True, "", "GB", "1,5GB", "2 gallons", "nan", "1e999", [1]])
def test_what_is_no_size(text):
    with pytest.raises(UserError, match="key must be a number of bytes"):
        read_bytes("key", text)
