"""Every size that a user can type has a limit, and running out of memory names the keys."""

import importlib
import math
import re
from dataclasses import is_dataclass
from pathlib import Path
from typing import get_args

import pytest
import torch

from maml.app.config.schema.gan import GAN_VARIANTS, GanConfig
from maml.app.config.schema.meta import META_VARIANTS, MetaConfig
from maml.app.config.schema.meta_data import RegressionConfig
from maml.app.sweep.planning import MOST_JOBS
from maml.data.sets import sinusoid
from maml.validation import declared
from tests.support.commands import main

# Seeds, and step numbers, of which a huge one means "never".
NO_SIZE = re.compile(r".*(seed|_every|_until|warmup_steps|skip_limit|channels)")


def whole_numbers(annotation):
    """The largest value of each whole number in an annotation."""
    if hasattr(annotation, "__metadata__"):
        return [annotation.__metadata__[0].most] if annotation.__origin__ is int else []
    return (
        [math.inf]
        if annotation is int
        else [most for part in get_args(annotation) for most in whole_numbers(part)]
    )


def limits():
    classes = {
        (f"{command} ", importlib.import_module(f"maml.app.commands.{command}")._Options)
        for command in ("evaluate", "hessian", "predict", "sample", "doctor")
    }
    for config, variants in ((MetaConfig, META_VARIANTS), (GanConfig, GAN_VARIANTS)):
        for name, kind in declared(config).items():
            kinds = variants[name].values() if name in variants else filter(is_dataclass, [kind])
            classes |= {(f"{name}.", one) for one in kinds}
    return {
        (prefix + name, most)
        for prefix, kind in classes
        for name, annotation in declared(kind).items()
        # Regression takes only ways=1.
        if not NO_SIZE.fullmatch(name) and not (issubclass(kind, RegressionConfig) and name == "ways")
        for most in whole_numbers(annotation)
    }


def test_every_size_has_a_limit_and_the_manual_states_it():
    section = (Path(__file__).parents[2] / "docs/config.md").read_text().partition("## Limits")[2]
    rows = re.findall(r"^\| ([\d,]+) \| (.*) \|$", section.partition("\n## ")[0], re.MULTILINE)
    stated = {(key, int(most.replace(",", ""))) for most, keys in rows for key in re.findall("`(.*?)`", keys)}
    assert stated == limits()
    assert f"{MOST_JOBS:,} jobs" in section


@pytest.mark.parametrize(
    ("command", "key"),
    [
        ("train trainer.tasks_per_step=1000000000", "trainer.tasks_per_step"),
        ("train task=sinusoid model.hidden=[8,100000000]", "model.hidden"),
        ("train task=sinusoid data.shots=1000000000", "data.shots"),
        ("train algorithm.inner_steps=100000000", "algorithm.inner_steps"),
        ("train task=gan_toy trainer.test_samples=1000000000", "trainer.test_samples"),
        ("sample run=x count=100000000", "count"),
        ("hessian run=x tasks=100000000", "tasks"),
        ("predict run=x support=y query=z rounds=100000000", "rounds"),
        ("train -m seed=range(100000000)", "seed"),
        ("train -m seed=shuffle(range(10000000000))", "seed"),
        ("train -m seed=range(200) data.shots=range(1,200)", "seed and data.shots"),
    ],
)
def test_an_absurd_size_is_refused_by_name(command, key, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(command.split()) == 2
    assert re.search(
        f"{key} (must be a whole number of at most|make .* over the limit)", capsys.readouterr().err
    )


@pytest.mark.parametrize(
    "allocate", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytearray(2**60)]
)
@pytest.mark.parametrize("sweep", [[], ["-m"]])
def test_running_out_of_memory_names_the_keys_that_set_the_size(
    allocate, sweep, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sinusoid.SinusoidSampler, "sample", lambda *args: allocate())
    assert main(["train", *sweep, "task=sinusoid", "data.shots=77"]) != 0
    shown = "".join(capsys.readouterr())
    assert re.search(r"not enough memory.*data.shots=77.*model.hidden=\[40, 40\]", shown)
    assert "trainer.tasks_per_step=25" in shown
    assert sweep or "Traceback" not in shown


def test_a_model_that_is_too_large_is_not_called_a_misfit(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.nn.ReLU, "forward", lambda self, x: torch.empty(2**60, dtype=torch.uint8))
    assert main(["train", "model.filters=3"]) == 2
    assert re.search(r"not enough memory.*model.filters=3", capsys.readouterr().err)
