import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from maml.training.jobs.meta import MetaJob
from tests.support.commands import main
from tests.support.refusing import refusing

QUICK = ["trainer.steps=2", "trainer.tasks_per_step=2", "trainer.validation_tasks=2", "trainer.test_tasks=4"]
TINY = [*QUICK, "model.filters=4"]
SINUSOID = ["task=sinusoid", *QUICK]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def result_of(folder):
    return json.loads((Path(folder) / "result.json").read_text())


def convolutions_of(folder):
    """The kernel report, up to its norms."""
    return (Path(folder) / "kernels.txt").read_text().partition("direction")[2].partition("batch_norm")[0]


def last_checkpoint(folder):
    return torch.load(Path(folder) / "checkpoints" / "last.pt", weights_only=True)


@pytest.mark.renders
def test_the_default_task_learns_and_leaves_a_whole_run(capsys):
    small = ["trainer.tasks_per_step=8", "trainer.validation_tasks=8", "trainer.test_tasks=96"]
    assert main(["train", *small, "trainer.steps=0", "hydra.run.dir=untrained"]) == 0
    assert main(["train", *small, "trainer.steps=100", "optimizer.lr=0.003"]) == 0

    (folder,) = Path("outputs").iterdir()
    result, untrained = result_of(folder), result_of("untrained")
    margin = result["test/accuracy_ci95"] + untrained["test/accuracy_ci95"]
    assert result["test/accuracy"] > untrained["test/accuracy"] + margin
    assert (result["step"], result["data"]) == (100, "glyphs (synthetic)")
    checkpoint = last_checkpoint(folder)
    assert checkpoint["config"] == yaml.safe_load((folder / "config.yaml").read_text())
    assert checkpoint["optimizer"]["state"][0]["step"] == 100
    assert "head.weight" in checkpoint["model"]
    shown = capsys.readouterr().out
    assert f"{100 * result['test/accuracy']:.2f} +/- " in shown
    assert "batch_norm: support" in shown
    assert str(folder) in shown


def test_the_route_reaches_the_kernels():
    assert main(["train", *QUICK, "model.filters=4", "policy.route=native", "hydra.run.dir=run"]) == 0
    report = Path("run/kernels.txt").read_text()
    assert report.count("native") >= 4
    assert "cudnn" not in report


def test_a_pin_reaches_only_its_own_calls():
    pins = "policy.pins=[{route: native, direction: weight_gradient, input: [null, null, 28, 28]}]"
    assert main(["train", *TINY, pins, "deterministic=true", "hydra.run.dir=run"]) == 0
    lines = [line.split()[:2] for line in convolutions_of("run").splitlines()]
    assert {words[0] for words in lines if "native" in words} == {"weight_gradient"}
    assert ["weight_gradient", "cudnn"] in lines
    assert json.loads(Path("run/kernel_plan.json").read_text())["pins"][0]["input"] == [None, None, 28, 28]
    tags = EventAccumulator("run").Reload().Tags()["scalars"]
    assert {"test/accuracy", "test/accuracy_ci95", "test/accuracy_alone", "test/accuracy_together"} <= {*tags}


@pytest.mark.slow
def test_a_run_follows_an_earlier_runs_plan_unless_it_cannot(capsys):
    def warnings_of(folder, *arguments):
        assert main(["train", *TINY, "deterministic=true", *arguments, f"hydra.run.dir={folder}"]) == 0
        return [line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning: ")]

    with refusing("CUDNN_STATUS_NOT_SUPPORTED"):
        assert "CUDNN_STATUS_NOT_SUPPORTED" in warnings_of("run (1)")[0]
    plan = Path("run (1)/kernel_plan.json")
    assert not warnings_of("planned", f"policy.plan={plan}")
    assert "cudnn" not in Path("planned/kernels.txt").read_text()

    assert "nothing to choose" in warnings_of("forced", f"policy.plan={plan}", "policy.route=cudnn")[0]
    plan.write_text(plan.read_text().replace(torch.__version__, "0.3"))
    assert "stale" in warnings_of("stale", f"policy.plan={plan}")[0]
    plan.write_text("{")
    assert "damaged" in warnings_of("damaged", f"policy.plan={plan}")[0]
    for folder in ("forced", "stale", "damaged"):
        assert "native" not in convolutions_of(folder)


@pytest.mark.real_data
@pytest.mark.slow
def test_real_omniglot_trains(real_data_root):
    assert main(["train", "task=omniglot", f"data.root={real_data_root}", *QUICK, "hydra.run.dir=run"]) == 0
    result = result_of("run")
    assert (result["data"], result["step"]) == ("omniglot", 2)
    assert 0 < result["test/accuracy"] <= 1


def test_a_path_needs_no_quotes_and_a_run_is_never_overwritten(capsys):
    folder = "Zoë's runs (a=1, b)"
    assert main(["train", *SINUSOID, f"hydra.run.dir={folder}"]) == 0
    files = {path: path.read_bytes() for path in Path(folder).rglob("*.*")}

    assert main(["train", *SINUSOID, "seed=1", f"hydra.run.dir={folder}"]) == 2
    assert "already holds a run" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path(folder).rglob("*.*")} == files


def test_users_add_their_own_task():
    Path("mine/task").mkdir(parents=True)
    Path("mine/task/five.yaml").write_text(
        "# @package _global_\ndefaults: [sinusoid, _self_]\ntask: five\ndata: {shots: 5}\n"
    )
    assert main(["train", "--config-dir", "mine", "task=five", *QUICK, "hydra.run.dir=run"]) == 0
    data = last_checkpoint("run")["config"]["data"]
    assert (data["name"], data["shots"]) == ("sinusoid", 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "Did you mean train?"),
        ("train task=omniglott", "Did you mean omniglot?"),
        ("train trainer.step=3", "Did you mean trainer.steps?"),
        ("train tsk=omniglot", "Did you mean task?"),
        ("train omniglot", "Write KEY=VALUE"),
        ("train seed=1,2", "--multirun"),
        ("train resume=auto", "add hydra.run.dir=DIR"),
        ("train -m seed=0,1 resume=auto", "add hydra.sweep.dir=DIR"),
        ("train -m seed=0,1 resume=run", "resume=auto hydra.sweep.dir=DIR"),
        ("train -m algorithm=maml,fomamll", "Did you mean fomaml?"),
        ("train -m seed=0,1 hydra.sweep.subdir=same", "its own folder"),
        ("train -m seed=0,1 device=cuda:99", "CUDA devices"),
        ("train -m hydra.launcher.n_jobs=2", "There is no key hydra.launcher.n_jobs"),
        ("train device=gpu", "auto, cpu, cuda"),
        ("train device=cuda:99", "CUDA devices"),
        ("train data.ways=5000", "5000"),
        ("train task=sinusoid model=conv4", "Use model=mlp"),
        ("train --config-dir nowhere", "nowhere"),
        ("train task=sinusoid policy.plan=nowhere.json", "Cannot read the kernel plan nowhere.json"),
        ("doctor ful=true", "Did you mean full?"),
        ("doctor full=maybe", "auto, true, false"),
        ("doctor cpu", "Write KEY=VALUE"),
        ("doctor device=cuda:99", "CUDA devices"),
    ],
)
def test_a_mistake_gets_a_few_lines_and_leaves_no_run(capsys, arguments, message):
    assert main(arguments.split()) == 2
    error = capsys.readouterr().err
    assert message in error
    assert len(error.splitlines()) <= 5
    assert not list(Path().glob("outputs/*"))


def test_a_task_file_that_is_no_yaml_is_named(capsys):
    Path("task").mkdir()
    Path("task/own.yaml").write_text("defaults: [\n")
    assert main(["train", "--config-dir", ".", "task=own"]) == 2
    assert "own.yaml" in capsys.readouterr().err


def test_resume_auto_starts_a_run_and_then_goes_on_with_it(capsys):
    command = ["train", *SINUSOID, "resume=auto", "hydra.run.dir=run"]
    assert main(command) == 0
    assert main([*command, "trainer.steps=3"]) == 0
    assert "Resuming after step 2" in capsys.readouterr().out
    assert result_of("run")["step"] == 3
    assert last_checkpoint("run")["choices"]["model"] == "mlp"


def test_a_job_that_slurm_requeues_finds_its_own_folder(monkeypatch, capsys):
    monkeypatch.setenv("SLURM_JOB_ID", "71")
    with monkeypatch.context() as patch:
        patch.setattr(MetaJob, "test", lambda job: int("the node fails"))
        with pytest.raises(ValueError, match="the node fails"):
            main(["train", *SINUSOID])
    (first,) = Path("outputs").iterdir()

    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert main(["train", *SINUSOID]) == 0
    assert "Resuming after step 2" in capsys.readouterr().out
    assert list(Path("outputs").iterdir()) == [first]
    assert main(["train", *SINUSOID, "seed=1"]) == 0  # The script's next command.
    assert len(list(Path("outputs").iterdir())) == 2


def test_under_torchrun_only_the_first_process_makes_a_folder(monkeypatch, capsys):
    seen = []
    monkeypatch.setattr(
        "maml.app.runs.launch.train", lambda *_, **options: seen.append(list(Path().iterdir())) or {}
    )
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "10":
        monkeypatch.setenv("RANK", rank)
        assert main(["train", "hydra.run.dir=run", "hydra.output_subdir=.hydra"]) == 0
    assert seen == [[], [Path("run")]]
    assert main(["train", "-m", "seed=0,1"]) == 2
    assert "torchrun once for each job" in capsys.readouterr().err


def test_a_config_is_shown_and_nothing_is_trained(capsys):
    assert main(["train", "seed=5", "--cfg", "job", "resume=auto", "data.root=é (1)"]) == 0
    shown = yaml.safe_load(capsys.readouterr().out)
    assert (shown["seed"], shown["data"]["root"]) == (5, "é (1)")
    assert not list(Path().iterdir())


def test_a_fault_in_the_code_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr(MetaJob, "launch", lambda job, step: int("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        main(["train", *SINUSOID])


@pytest.mark.parametrize(
    ("script", "arguments"), [("scripts/train.py", ["--help"]), ("maml/__main__.py", ["train", "--help"])]
)
def test_every_entry_point_is_the_same_command(monkeypatch, capsys, script, arguments):
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(Path(__file__).parents[2] / script), run_name="__main__")
    assert stop.value.code == 0
    shown = capsys.readouterr().out
    assert "maml train resume=RUN" in shown
    (tasks,) = (line for line in shown.splitlines() if line.startswith("task: cifar_fs"))
    assert {"gan_toy", "glyphs", "omniglot", "sinusoid"} <= set(tasks.split(", "))


def test_the_help_lists_the_groups_and_the_values(capsys):
    assert main(["train", "task=gan_toy", "algorithm=r3gan", "--help"]) == 0
    groups, values = capsys.readouterr().out.split("Groups and their choices:")[1].split("Keys and their")
    listed = [line.partition(":")[0] for line in groups.splitlines() if line]
    assert " ".join(listed) == "algorithm data experiment inner_loop model optimizer task trainer tuning"
    assert "penalty_weight: 0.02\n" in values


@pytest.mark.parametrize("arguments", [["trainer.steps=-1"], ["-m", "trainer.steps=-1,-2"]])
def test_a_mistake_shows_no_line_of_hydras(arguments, capsys):
    assert main(["train", *arguments]) == 2
    lines = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("Job ")]
    assert lines == ["Error: trainer.steps must be a whole number of at least 0, not -1."]
