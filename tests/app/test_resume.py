"""``resume=RUN``: what it accepts, what it refuses, and what it recovers from."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import maml
from maml import Policy
from maml.app.runs.continuation import FREE_KEYS
from maml.app.runs.stored import open_run
from maml.policy.policy import plan_of
from maml.training.storage import record
from tests.support.commands import main
from tests.support.counter import checkpoint, logged_steps
from tests.support.jobs import skip_pictures
from tests.support.recipes import DISTINCT_RECIPES, WITH_PROTOTYPES
from tests.support.small_runs import GAN, META, flatten, learnt

pytestmark = pytest.mark.slow

SHORT = [
    "deterministic=true",
    "trainer.tasks_per_step=2",
    "trainer.validation_tasks=2",
    "trainer.test_tasks=2",
]
SINUSOID = ["task=sinusoid", *SHORT]
RUN = Path("run")


@pytest.fixture(autouse=True)
def _without_pictures_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    skip_pictures(monkeypatch)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    assert main(["train", *META, f"hydra.run.dir={folder}"]) == 0
    return folder


@pytest.fixture
def run(finished):
    return shutil.copytree(finished, RUN)


def files_of(folder):
    return {file: file.read_bytes() for file in folder.rglob("[!.]*") if file.is_file()}


def edit(path, change):
    state = torch.load(path, weights_only=True)
    change(state)
    torch.save(state, path)


@pytest.mark.parametrize("algorithm", DISTINCT_RECIPES)
def test_a_lengthened_run_equals_one_that_was_long_from_the_start(algorithm):
    task = [*SHORT, "model.filters=4"] if algorithm in WITH_PROTOTYPES else SINUSOID
    start = ["train", *task, f"algorithm={algorithm}", "optimizer.schedule=constant"]
    assert main([*start, "trainer.steps=4", "hydra.run.dir=long"]) == 0
    assert main([*start, "trainer.steps=2", "hydra.run.dir=run"]) == 0
    assert main(["train", "resume=run", "trainer.steps=4"]) == 0

    ours, theirs = (
        {key: value for key, value in learnt(Path(folder)).items() if not key.startswith("best")}
        for folder in ("run", "long")
    )
    assert ours == theirs
    assert json.loads((RUN / "result.json").read_text())["step"] == 4
    assert "steps: 4" in (RUN / "config.yaml").read_text()
    assert logged_steps(RUN)["test/accuracy" if algorithm in WITH_PROTOTYPES else "test/loss"] == [4]


def test_a_model_that_draws_from_python_and_numpy_resumes_exactly_once_trusted(capsys):
    Path("drawing.py").write_text(
        "import random, numpy, torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self): super().__init__(1, 1)\n"
        "    def forward(self, x):\n"
        "        return super().forward(x + random.random() + numpy.random.rand() + torch.rand(()))\n"
    )
    start = ["train", *SINUSOID, "model=custom", "model._target_=drawing.Net"]
    assert main([*start, "trainer.steps=4", "hydra.run.dir=long"]) == 0
    assert main([*start, "trainer.steps=2", "hydra.run.dir=run"]) == 0

    assert main(["train", "resume=run", "trainer.steps=4"]) == 2
    assert "would import and call 'drawing.Net'" in capsys.readouterr().err
    assert main(["train", "resume=run", "trainer.steps=4", "trust=true"]) == 0
    assert learnt(RUN)["model.weight"] == learnt(Path("long"))["model.weight"]


def test_a_finished_run_is_left_as_it_is_also_by_its_own_command(run, capsys):
    before = files_of(run)
    assert main(["train", "resume=run"]) == 0
    assert main(["train", *META, "task=glyphs", "hydra.run.dir=run", "resume=run"]) == 0
    assert files_of(run) == before
    assert capsys.readouterr().out.count("has finished its 12 steps") == 2


def test_lengthening_says_that_a_schedule_stretches(run, capsys):
    assert main(["train", "resume=run", "trainer.steps=13"]) == 0
    assert "cosine schedule now spans 13 steps, not 12" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("seed=1", "seed is 0 there, not 1"),
        ("data.ways=3", "data.ways is 5 there, not 3"),
        ("model.filters=8", "model.filters is 4 there, not 8"),
        ("optimizer.beta1=0.5", "optimizer.beta1 is 0.9 there, not 0.5"),
        ("trainer.tasks_per_step=3", "trainer.tasks_per_step is 2 there"),
        ("algorithm=anil", "algorithm=anil contradicts the run in run, which has algorithm=maml_pp"),
        ("task=omniglot", "which has task=glyphs"),
        ("model=conv4", "which has model=conv4_small"),
        ("trainer.steps=5", "has already taken 12"),
        ("trainer.step=20", "Did you mean trainer.steps?"),
        ("hydra.run.dir=other", "goes on in its own folder"),
    ],
)
def test_a_contradiction_is_refused_by_name(run, capsys, override, expected):
    before = files_of(run)
    assert main(["train", "resume=run", override]) == 2
    assert expected in capsys.readouterr().err
    assert files_of(run) == before


def test_every_free_key_exists(run):
    assert main(["train", *GAN, "trainer.steps=0", "hydra.run.dir=gan"]) == 0
    keys = flatten(checkpoint(run, "last")["config"]) | flatten(checkpoint(Path("gan"), "last")["config"])
    assert set(FREE_KEYS) - keys.keys() == {"model.id"}
    assert "id" in maml.compose_config(["model=pretrained"]).model


@pytest.mark.parametrize("names", [["last"], ["last", "previous"], ["last", "best"], ["best"]], ids="+".join)
def test_damaged_checkpoints_are_set_aside_and_the_run_ends_the_same(run, finished, capsys, names):
    for name in names:
        file = run / "checkpoints" / f"{name}.pt"
        file.write_bytes(file.read_bytes()[:-500])
    assert main(["train", "resume=run"]) == 0

    shown = capsys.readouterr().out
    assert all(f"{name}.pt is damaged" in shown for name in names)
    assert all((run / "checkpoints" / f"{name}.pt.damaged").exists() for name in names)
    ours, theirs = learnt(run), learnt(finished)
    assert all(ours[key] == theirs[key] for key in theirs if not key.startswith("best"))
    assert checkpoint(run, "best")["step"] == json.loads((run / "result.json").read_text())["best_step"]
    assert logged_steps(run)["train/loss"] == logged_steps(finished)["train/loss"]


def test_a_run_whose_checkpoints_are_all_damaged_is_not_started_again(run, capsys):
    for file in (run / "checkpoints").iterdir():
        file.write_bytes(b"")
    assert main(["train", "resume=run"]) == 2
    assert "Every checkpoint of run is damaged" in capsys.readouterr().err


def test_a_run_that_died_before_its_first_checkpoint_starts_again(run, finished):
    shutil.rmtree(run / "checkpoints")
    (run / "result.json").unlink()
    assert main(["train", "resume=run"]) == 0
    assert learnt(run) == learnt(finished)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda state: state.update(format_version=99), "Upgrade maml-trainer"),
        (lambda state: state.pop("optimizer"), "has no optimizer, so it cannot be resumed"),
        (lambda state: state["data"].update(outputs=7), "its outputs is 5, and was 7"),
        (lambda state: state["config"].update(task="${oc.env:HOME}"), "would evaluate the interpolation"),
    ],
)
def test_a_checkpoint_that_cannot_go_on_says_why(run, capsys, change, expected):
    edit(run / "checkpoints" / "last.pt", change)
    before = files_of(run)
    assert main(["train", "resume=run", "trainer.steps=20"]) == 2
    assert expected in capsys.readouterr().err
    assert files_of(run) == before


@pytest.mark.parametrize("text", ["${oc.env:HOME}", "!!python/object/apply:pathlib.Path ['${oc.env:HOME}']"])
def test_a_config_file_is_data_too(run, capsys, text):
    shutil.rmtree(run / "checkpoints")
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("task: glyphs", f"task: {text}"))
    assert main(["train", "resume=run"]) == 2
    assert "trust=true" in capsys.readouterr().err


def test_a_missing_run_names_the_nearest(run, capsys):
    assert main(["train", "resume=rnu"]) == 2
    assert "There is no run at rnu. Did you mean run?" in capsys.readouterr().err


def test_the_measured_kernels_come_back(monkeypatch):
    quick = [*SHORT, "deterministic=false", "model.filters=4"]
    assert main(["train", *quick, "trainer.steps=25", "hydra.run.dir=run"]) == 0

    def measured(plan):
        return [choice for choice in plan["choices"] if choice["milliseconds"]]

    before, plans = measured(checkpoint(RUN, "last")["kernel_plan"]), []
    monkeypatch.setattr(record, "plan_of", lambda policy: plans.append(plan_of(policy)) or plan_of(Policy()))
    assert main(["train", "resume=run", "trainer.steps=26"]) == 0
    assert before
    assert measured(plans[0]) == before


def test_what_no_checkpoint_could_give_back_is_refused_before_training():
    Path("extra.py").write_text(
        "import numpy, torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self, file): super().__init__(1, 1)\n"
        "    def get_extra_state(self): return {'dtype': torch.float32, 'mean': numpy.zeros(2)}\n"
        "    def set_extra_state(self, state): pass\n"
    )
    own = ["model=custom", "model._target_=extra.Net", "+model.file=a", "trainer.steps=1"]
    config = maml.compose_config([*SINUSOID, *own])
    with pytest.raises(maml.UserError, match=r"cannot hold model\._extra_state\.mean, of type ndarray"):
        maml.train(config, RUN)
    config.model.file = Path("a")
    with pytest.raises(maml.UserError, match=r"cannot hold config\.model\.arguments\.file"):
        maml.train(config, RUN)
    assert not RUN.exists()


def test_starting_weights_from_a_changed_or_newer_run_are_refused(run, capsys):
    best, start = run / "checkpoints" / "best.pt", ["train", *META, "model.state_dict=run"]
    whole, weight = best.read_bytes(), checkpoint(run, "best")["model"]["head.weight"].numpy().tobytes()
    best.write_bytes(whole.replace(weight, bytes(len(weight))))
    assert main(start) == 2
    assert "damaged" in capsys.readouterr().err

    edit(best, lambda state: state.update(format_version=99))
    assert main(start) == 2
    assert "Upgrade maml-trainer" in capsys.readouterr().err


def test_a_relative_root_keeps_its_meaning_in_another_folder(run, monkeypatch, capsys):
    for folder in ("images", "elsewhere/images"):
        Path(folder).mkdir(parents=True)
    meant = str(Path("images").absolute())
    assert main(["train", "resume=run", "trainer.steps=13", "data.root=images"]) == 0
    before = files_of(run.absolute())

    monkeypatch.chdir("elsewhere")
    run = Path.cwd().parent / run
    assert main(["train", f"resume={run}"]) == 0
    assert files_of(run) == before
    assert open_run(run, checkpoint="last").config.data.root == meant
    assert main(["train", f"resume={run}", "trainer.steps=14"]) == 0
    assert checkpoint(run, "last")["config"]["data"]["root"] == meant
    assert f"is {meant} from here" in capsys.readouterr().out


def test_a_run_does_not_take_a_sweeps_folder(capsys):
    RUN.mkdir()
    (RUN / "multirun.yaml").touch()
    assert main(["train", *SINUSOID, "trainer.steps=1", "hydra.run.dir=run", "resume=auto"]) == 2
    assert "holds a sweep" in capsys.readouterr().err
