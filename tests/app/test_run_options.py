"""Precision, profiling and the memory keys, through the command line."""

import json
from pathlib import Path

import pytest
import torch
import yaml

from maml import MetaLearner, train
from tests.support.commands import main

pytestmark = pytest.mark.slow

QUICK = ["trainer.steps=2", "trainer.tasks_per_step=4", "trainer.validation_tasks=2", "trainer.test_tasks=4"]
SINUSOID = ["task=sinusoid", *QUICK]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Drawing takes longer than these runs.
    monkeypatch.setattr(
        "maml.training.jobs.pictures.render", lambda _: torch.zeros(3, 1, 1, dtype=torch.uint8)
    )


def run(folder, *overrides):
    assert main(["train", *overrides, f"hydra.run.dir={folder}"]) == 0
    return json.loads(Path(folder, "result.json").read_text())


def weights(folder):
    return torch.load(Path(folder, "checkpoints", "last.pt"), weights_only=True)["model"]


def phases(folder):
    events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    return {event["name"] for event in events if event.get("cat") == "user_annotation"}


@pytest.mark.parametrize(
    "task", ["glyphs", "sinusoid", pytest.param("omniglot", marks=pytest.mark.real_data)]
)
def test_bf16_is_used_and_learns(task, monkeypatch, request):
    results = []

    def recorded(function):
        return lambda *args, **kwargs: (results.append(function(*args, **kwargs)), results[-1])[1]

    for name in ("backward", "evaluate"):
        monkeypatch.setattr(MetaLearner, name, recorded(getattr(MetaLearner, name)))
    common = [f"task={task}", *QUICK, "precision=bf16", "trainer.test_tasks=64", "optimizer.lr=0.01"]
    common += ["trainer.tasks_per_step=8", *([] if task == "sinusoid" else ["model.filters=16"])]
    if task == "omniglot":
        # Strided, because pooled layers are slow on a CPU without bfloat16 arithmetic.
        common += ["model=conv4", f"data.root={request.getfixturevalue('real_data_root')}"]
        common += ["optimizer=adam"]
    before, after = run("before", *common, "trainer.steps=0"), run("after", *common, "trainer.steps=40")

    assert after["test/loss"] < 0.9 * before["test/loss"]
    assert {(result.outputs.dtype, result.loss.dtype) for result in results} == {
        (torch.bfloat16, torch.float32)
    }
    assert {tensor.dtype for tensor in weights("after").values()} <= {torch.float32, torch.int64}
    assert yaml.safe_load(Path("after/config.yaml").read_text())["precision"] == "bf16"
    assert "not batched" not in Path("after/kernels.txt").read_text()


def test_a_profile_names_the_phases_of_warm_steps_and_changes_no_weight(capsys):
    common = [*SINUSOID, "trainer.steps=22", "trainer.log_every=10", "deterministic=true"]
    run("plain", *common)
    assert not Path("plain/trace.json").exists()
    assert "profile" not in capsys.readouterr().out.replace(str(Path.cwd()), "")

    run("traced", *common, "trainer.profile=true")
    torch.testing.assert_close(weights("traced"), weights("plain"), rtol=0, atol=0)
    named = phases("traced")
    assert named >= {"sampling", "inner step", "query", "outer backward", "optimiser", "logging"}
    assert {name for name in named if name.startswith("step")} == {f"step {n}" for n in range(16, 21)}
    shown = capsys.readouterr().out
    assert f"steps 16 to 20 is {Path.cwd() / 'traced' / 'trace.json'}" in shown
    assert "perfetto" in shown


@pytest.mark.parametrize(("steps", "traced"), [(1, [1]), (2, [2]), (4, [2, 3, 4])])
def test_a_profile_of_a_short_run(steps, traced):
    run("run", *SINUSOID, f"trainer.steps={steps}", "trainer.profile=true")
    assert {name for name in phases("run") if name.startswith("step")} == {f"step {n}" for n in traced}


def test_a_profile_of_no_steps(capsys):
    run("run", *SINUSOID, "trainer.steps=0", "trainer.profile=true")
    assert "no step to profile" in capsys.readouterr().out


def test_a_run_that_diverges_leaves_its_trace_and_no_profiler_running():
    diverging = [*SINUSOID, "trainer.steps=3", "optimizer.lr=1e30", "trainer.profile=true"]
    assert main(["train", *diverging, "hydra.run.dir=run"]) == 2
    assert "step 2" in phases("run")
    assert not torch.autograd._profiler_enabled()


def test_the_limits_reach_training_and_evaluation():
    run("batches", *SINUSOID, "trainer.tasks_per_batch=1")
    report = Path("batches/kernels.txt").read_text()
    assert report.count("per kernel call") == report.count("1 per kernel call") == 1

    run("budget", *SINUSOID, "algorithm.inner_steps=4", "trainer.memory_budget=70KiB")
    assert "recomputed" in Path("budget/kernels.txt").read_text()


def test_a_stored_config_may_lack_the_optional_keys():
    run("run", *SINUSOID)
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    del config["trainer"]["tasks_per_batch"], config["trainer"]["memory_budget"]
    train(config, "again")
    assert Path("again/config.yaml").read_text() == Path("run/config.yaml").read_text()


@pytest.mark.parametrize(
    "override",
    ["precision=fp16", "trainer.memory_budget=lots", "trainer.tasks_per_batch=0", "trainer.profile=maybe"],
)
def test_a_mistake_names_its_key(override, capsys):
    assert main(["train", override]) == 2
    assert override.partition("=")[0] in capsys.readouterr().err
