"""What users mistype works, or stops before the work with its cause."""

import math
import re
from dataclasses import asdict, fields, is_dataclass, replace
from pathlib import Path
from typing import get_args, get_type_hints

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from PIL import Image

import maml
from maml import UserError
from maml.app.config.composing import quote_path
from maml.app.config.schema.gan import GAN_VARIANTS
from maml.app.config.schema.meta import META_VARIANTS
from maml.app.config.validate import check_config
from tests.support.commands import main

pytestmark = pytest.mark.slow

ODD = 'Zoë\'s "set", [a=1] (b)'
QUICK = ["trainer.steps=0", "trainer.validation_tasks=1", "trainer.test_tasks=2", "model.filters=2"]
QUICK_GAN = ["task=gan_toy", "trainer.steps=0", "trainer.validation_samples=8", "trainer.test_samples=8"]

# Between them, these use every class of the schema.
OWN = "_target_=mine.Thing"
CONFIGS = [
    "task=table data.task_column=a data.target_column=b",
    "data._target_=a.B algorithm._target_=a.C",
    "task=glyphs",
    "task=omniglot model=resnet12 optimizer=sgd",
    "task=cifar_fs model=lstm",
    f"task=folder model=custom model.{OWN}",
    f"task=folder data=dataset data.dataset.{OWN}",
    "task=folder model=pretrained",
    "task=sinusoid",
    "task=gan_toy",
    "task=gan_omniglot",
    "task=gan_folder",
    "task=gan_table",
    f"task=gan_toy data=gan_dataset data.dataset.{OWN}",
    f"task=gan_toy model=gan_custom model.generator.{OWN} model.critic.{OWN}",
]


def numeric_keys(section, prefix=""):
    """Each with the class that checks it."""
    for field in fields(section):
        value = getattr(section, field.name)
        if is_dataclass(value):
            yield from numeric_keys(value, f"{field.name}.")
        elif {int, float} & {
            (hint := get_type_hints(type(section))[field.name]),
            *get_args(hint),
        } or field.name in ("latent", "memory_budget"):
            yield type(section), f"{prefix}{field.name}"


def refusal(config, key, value):
    """The schema's classes check ranges, so this spares composing a whole config for each value."""
    section, _, name = key.rpartition(".")
    owner = getattr(config, section)
    values = {field.name: getattr(owner, field.name) for field in fields(owner)}
    values[name] = [*values[name][:-1], value] if isinstance(values[name], list) else value
    with pytest.raises(UserError) as caught:
        replace(config, **{section: type(owner)(**values)})
    return str(caught.value)


def test_every_numeric_key_refuses_nan_infinity_and_values_out_of_range():
    seen, classes = set(), set()
    for overrides in CONFIGS:
        config = check_config(maml.compose_config(overrides.split()))
        classes |= {type(getattr(config, field.name)) for field in fields(config)}
        for owner, key in set(numeric_keys(config)) - seen:
            seen.add((owner, key))
            for wrong in () if key == "seed" else (math.nan, math.inf, -math.inf, -1):
                assert key in refusal(config, key, wrong)
    variants = [*META_VARIANTS.values(), *GAN_VARIANTS.values()]
    assert {kind for section in variants for kind in section.values()} <= classes
    assert {"algorithm.inner_clip_norm", "model.hidden", "data.value_range"} <= {key for _, key in seen}


@pytest.fixture(scope="module")
def stored():
    return asdict(check_config(maml.compose_config()))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("seed", math.nan, "seed: Value 'nan'"),
        ("trainer.steps", 1e3, "trainer.steps: Value '1000.0'"),
        ("optimizer.lr", "fast", "optimizer.lr: Value 'fast'"),
        ("deterministic", "maybe", "deterministic: Value 'maybe'"),
        ("optimizer.lr", 1e39, "optimizer.lr must be a number of at most"),
        ("algorithm.inner_lr", 1e39, "algorithm.inner_lr must be a number of at most"),
        ("optimizer.eps", 0, "optimizer.eps must be a number above 0"),
        ("algorithm.inner_beta1", 1, "algorithm.inner_beta1 must be a number of at least 0 and below 1"),
        ("algorithm.inner_optimizer", "adamm", "Did you mean adam?"),
        ("policy.route", "CUDNN", "Did you mean cudnn?"),
        ("policy.route", "cont", "Did you mean contiguous?"),
        ("policy", "native", "keys such as policy.route"),
        ("trainer.lr", 0.1, "Did you mean optimizer.lr?"),
        ("algorithm.penalty", "r1", "It goes with a GAN task."),
        ("resum", "run", "Did you mean resume?"),
    ],
)
def test_a_value_is_refused_in_plain_words(stored, key, value, message):
    section, _, name = key.rpartition(".")
    changed = {section: stored[section] | {name: value}} if section else {name: value}
    with pytest.raises(UserError, match=re.escape(message)):
        check_config(stored | changed)


@pytest.mark.parametrize(
    ("argument", "sweep", "values"),
    [
        (f"data.root={ODD}", False, [ODD]),
        (f"data.root={ODD}", True, [ODD]),
        ("data.root=é,b", True, ["é", "b"]),
        ("data.root='tis\\", False, ["'tis\\"]),
        ("data.root='a,b',c", True, ["a,b", "c"]),
        ("+data.dataset.root=données (1)/a=b", False, ["données (1)/a=b"]),
        ("+data.dataset.size=3,4", True, [3, 4]),
        ("seed=range(2)", True, [0, 1]),
    ],
)
def test_hydra_is_given_a_path_as_it_was_typed(tmp_path, monkeypatch, argument, sweep, values):
    monkeypatch.chdir(tmp_path)
    Path(ODD).mkdir()
    (override,) = OverridesParser.create().parse_overrides([quote_path(argument, sweep=sweep)])
    found = list(override.sweep_iterator()) if override.is_sweep_override() else [override.value()]
    assert [getattr(value, "text", value) for value in found] == values


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A folder with images and two runs, under odd names."""
    folder = tmp_path_factory.mktemp("mistakes")
    for shade in range(12):
        (folder / ODD / str(shade % 4)).mkdir(parents=True, exist_ok=True)
        Image.new("L", (16, 16), 20 * shade).save(folder / ODD / str(shade % 4) / f"{shade}.png")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        data = ["task=folder", f"data.root={ODD}", "data.ways=2", "data.queries=1", "data.size=16"]
        assert main(["train", *data, *QUICK, f"hydra.run.dir=meta {ODD}"]) == 0
        assert main(["train", *QUICK_GAN, f"hydra.run.dir=gan {ODD}"]) == 0
    return folder


@pytest.fixture
def command(runs, monkeypatch):
    monkeypatch.chdir(runs)
    return lambda line: main(
        [word.format(odd=ODD, meta=f"meta {ODD}", gan=f"gan {ODD}") for word in line.split()]
    )


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("evaluate run={meta} data.root={odd} output={odd}.json", f"{ODD}.json"),
        ("predict run={meta} support={odd} query={odd}/0 rounds=1 output=~no-one.csv", "~no-one.csv"),
        ("sample run={gan} count=2 output={odd}.npy", f"{ODD}.npy"),
    ],
)
def test_a_command_takes_odd_paths(command, line, file):
    assert command(line) == 0
    assert Path(file).stat().st_size


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train ++trainer.stesp=3", "Did you mean trainer.steps?"),
        ("train ~trainer.stesp", "Did you mean trainer.steps?"),
        ("train +task=omniglot", "Write task=NAME without a +"),
        ("train ++algorithm=anil", "Write algorithm=NAME without a +"),
        ("train trainer.steps=0 +hydra.run.dri=run", "Did you mean hydra.run.dir?"),
        ("train inner_looop=photos", "Did you mean inner_loop?"),
        ("train hydra.run.dir=", "hydra.run.dir= has no value"),
        ("train data.ways=101", "the validation split of glyphs has only 100 classes. Lower ways to 100"),
        ("train task=folder data.root={odd}s", f"Did you mean {ODD}?"),
        ("train task=folder data.root=~no-one/images", "~no-one/images does not exist"),
        ("train task=gan_toy algorithm.critic_step=1", "Did you mean algorithm.critic_steps?"),
        ("train task=gan_toy model.generator._target_=a.B", "With model=gan_custom, add it as +model.gen"),
        ("train task=folder data.size=null", "Only model=pretrained has a size of its own"),
        ("evaluate", "Give run=PATH."),
        ("evaluate run={meta}s", "Did you mean meta Zoë"),
        ("evaluate run={meta} data.shots=3", "cannot give that many examples"),
        ("evaluate run={gan} data.shots=3", "It goes with a meta-learning task."),
        ("predict run={meta} support={odd} query={odd} batch_norm=Suport", "Did you mean support?"),
        ("sample run={gan} count=inf", "count must be a whole number"),
        ("hessian run={meta} split=val", "Did you mean validation?"),
        ("hessian run={gan} device=cuda:99", "CUDA devices"),
    ],
)
def test_a_command_stops_with_the_cause_and_writes_nothing(command, capsys, line, message):
    def everything():
        return set(Path().rglob("*")) - {Path("outputs")}

    before = everything()
    assert command(line) == 2
    assert message in capsys.readouterr().err
    assert everything() == before
