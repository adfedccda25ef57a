"""Opening a stored run, with overrides and on another machine."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from hydra import initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import JobRuntime

from maml import UserError
from maml.app.runs.stored import open_run
from tests.support.commands import main


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored") / "run"
    sizes = ["trainer.steps=1", "trainer.validation_tasks=2", "trainer.test_tasks=2", "model.hidden=[3,3]"]
    assert main(["train", "task=sinusoid", *sizes, f"hydra.run.dir={folder}"]) == 0
    return folder


def edited(run, tmp_path, edit):
    state = torch.load(run / "checkpoints" / "best.pt")
    edit(state["config"])
    torch.save(state, tmp_path / "edited.pt")
    return tmp_path / "edited.pt"


def test_overrides_follow_hydras_grammar_and_leave_the_stored_config(run):
    overrides = (
        "seed=3 +seed=4 trainer.test_tasks=9 algorithm.inner_lr=1e-1 deterministic=true model.hidden.1=7"
    )
    more = ["policy.pins=[{route: native}]", "optimizer={lr: 0.5}", "optimizer.clip_norm=null"]
    opened = open_run(run, [*overrides.split(), *more])
    config = opened.config
    assert (config.seed, config.trainer.test_tasks, config.algorithm.inner_lr) == (4, 9, 0.1)
    assert (config.deterministic, config.model.hidden, config.policy.pins) == (
        True,
        [3, 7],
        [{"route": "native"}],
    )
    assert (config.optimizer.lr, config.optimizer.beta1, config.optimizer.clip_norm) == (0.5, 0.9, None)
    assert (opened.state["config"]["seed"], opened.state["config"]["model"]["hidden"]) == (0, [3, 3])


@pytest.mark.parametrize("path", ["données (2024), [a]=b", "C:\\my data\\", "007", "it's", "true"])
def test_a_path_is_taken_as_typed(run, path):
    assert open_run(run, [f"data.root={path}"]).config.data.root == path


def test_a_path_may_be_quoted_null_or_under_home(run):
    roots = [open_run(run, [f"data.root={text}"]).config.data.root for text in ("'a b'", "null", "~/x")]
    assert roots == ["a b", None, str(Path.home() / "x")]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.test_task=3", "Did you mean trainer.test_tasks?"),
        ("+trainer.test_task=3", "Did you mean trainer.test_tasks?"),
        ("trainr.steps=3", "Did you mean trainer.steps?"),
        ("test_tasks=3", "Did you mean trainer.test_tasks?"),
        ("model.filters=3", "It goes with model=conv4"),
        ("trainer.test_tasks=0", "trainer.test_tasks must be"),
        ("trainer.test_tasks=many", "trainer.test_tasks"),
        ("algorithm=fomaml", "only a new run"),
        ("task=omniglott", "Did you mean omniglot?"),
        ("data=gan_toy", "goes with a GAN task"),
        ("seed=1,2", "is a sweep"),
        ("~seed", "Write KEY=VALUE"),
        ("seed=(", "Cannot read 'seed=('"),
        ("+seed.low=1", "seed"),
        ("+model.hidden.x=1", "Cannot set model.hidden.x"),
        ("seed=${nothing}", "seed"),
    ],
)
def test_a_mistaken_override_is_named(run, override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        open_run(run, [override])


def test_weights_that_no_longer_fit_are_named(run):
    with pytest.raises(UserError, match="do not fit the model: size mismatch"):
        open_run(run, ["model.hidden=[3,4]"]).restore(torch.device("cpu"))


def test_a_run_opens_without_its_device_and_its_plan(run, tmp_path):
    def from_elsewhere(config):
        config["device"], config["policy"]["plan"] = "cuda:99", str(tmp_path / "plan.json")
        del config["trainer"]["curvature_every"]

    file = edited(run, tmp_path, from_elsewhere)
    opened = open_run(file, ["trainer.curvature_every=3"])
    assert (opened.config.device, opened.config.policy.plan) == ("auto", None)
    assert set(opened.replaced) == {"device", "policy.plan"}
    torch.testing.assert_close(opened.restore(torch.device("cpu")).model.state_dict(), opened.state["model"])

    # What the user types is never replaced.
    typed = open_run(file, ["device=cuda:98", "policy.plan=absent.json"])
    assert (typed.config.device, typed.replaced) == ("cuda:98", {})
    with pytest.raises(UserError, match=r"absent\.json"):
        typed.restore(torch.device("cpu"))

    shutil.copy(run / "kernel_plan.json", tmp_path / "plan.json")
    assert open_run(file).config.policy.plan == str(tmp_path / "plan.json")


def test_a_file_that_is_no_checkpoint_is_named(run, tmp_path):
    whole = (run / "checkpoints" / "best.pt").read_bytes()
    (tmp_path / "cut.pt").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "empty.pt").touch()
    torch.save({"weight": torch.ones(1)}, tmp_path / "weights.pt")
    torch.save([torch.ones(1)], tmp_path / "list.pt")
    for file in (run / "config.yaml", run / "result.json", *tmp_path.iterdir()):
        with pytest.raises(UserError, match="is not a checkpoint of a run"):
            open_run(file)


def test_data_can_be_swapped_in_a_program_that_uses_hydra_itself(run):
    with initialize_config_module("maml.configs", job_name="theirs", version_base="1.2"):
        theirs = GlobalHydra.instance().hydra
        assert open_run(run, ["data=glyphs", "data.ways=5"]).config.data.name == "glyphs"
        assert GlobalHydra.instance().hydra is theirs
        assert JobRuntime().get("name") == "theirs"
