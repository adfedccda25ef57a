import csv
import json
import logging
import multiprocessing
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hydra import compose, initialize_config_dir, version
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from omegaconf import OmegaConf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import maml
from tests.support import victim
from tests.support.commands import main
from tests.support.jobs import skip_pictures
from tests.support.small_runs import GAN, learnt

pytestmark = pytest.mark.slow

SMALL = ["task=sinusoid", "deterministic=true", "trainer.steps=6", "trainer.tasks_per_step=2"]
SMALL += ["trainer.validation_tasks=2", "trainer.test_tasks=2", "algorithm.test_inner_steps=1"]
FOLDER = Path("Zoë's sweep (a=1, b)")
SWEEP = ["train", "-m", f"hydra.sweep.dir={FOLDER}"]
OWN = ["--config-dir", "mine", *SMALL, "model=moody"]


@pytest.fixture(autouse=True)
def _a_users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    skip_pictures(monkeypatch)
    Path("mine/model").mkdir(parents=True)
    model = "name: custom\n_target_: tests.support.moody.Moody\nstate_dict: null\nmood: fine\n"
    Path("mine/model/moody.yaml").write_text(f"{model}once: {tmp_path / 'once'}\n", encoding="utf-8")


def rows(name):
    with (FOLDER / name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def result(job):
    return json.loads((FOLDER / str(job) / "result.json").read_text())


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def unbroken():
    """Of the same job, alone and in this process."""
    maml.train(maml.compose_config([*SMALL, "model=moody"], "mine"), "unbroken")
    return learnt(Path("unbroken"))


def test_a_job_is_the_same_in_either_order_and_alone_and_leaves_no_global_state():
    def global_state():
        flags = torch.are_deterministic_algorithms_enabled(), torch.get_rng_state().tolist()
        handlers = list(logging.root.handlers), signal.getsignal(signal.SIGTERM)
        return flags, handlers, list(sys.argv), dict(os.environ), Path.cwd()

    unbroken()  # PyTorch's first optimiser sets a variable.
    before = global_state()
    assert main(["train", *OWN, "-m", "seed=0,1", "hydra.sweep.dir=up"]) == 0
    assert main(["train", *OWN, "-m", "seed=1,0", "hydra.sweep.dir=down"]) == 0
    assert global_state() == before
    assert learnt(Path("up/0")) == learnt(Path("down/1")) == learnt(Path("unbroken"))
    assert learnt(Path("up/1")) == learnt(Path("down/0")) != learnt(Path("unbroken"))


def test_the_table_has_each_settings_mean_and_interval_and_names_failures(capsys):
    assert main([*SWEEP, *SMALL, "data.shots=0,2", "seed=0,1,2"]) == 2
    losses = torch.tensor([result(job)["test/loss"] for job in (3, 4, 5)], dtype=torch.float64)
    mean, half = losses.mean().item(), 4.302653 * losses.std().item() / 3**0.5
    none, two = rows("summary.csv")
    assert [none[key] for key in ("data.shots", "seeds", "failed", "test/loss_mean")] == [
        "0",
        "0",
        "0 1 2",
        "",
    ]
    assert (two["data.shots"], two["seeds"], two["failed"]) == ("2", "3", "")
    assert (float(two["test/loss_mean"]), float(two["test/loss_ci95"])) == pytest.approx((mean, half))
    assert [float(row["test/loss"]) for row in rows("jobs.csv")[3:]] == losses.tolist()

    shown = capsys.readouterr().out
    assert f"{mean:.4f} +/- {half:.4f}" in shown
    assert "Job 1 (data.shots=0 seed=1) failed: data.shots must be" in shown
    tags = EventAccumulator(str(FOLDER / "4")).Reload().PluginTagToContent("hparams")
    start = metadata.parse_session_start_info_plugin_data(tags[metadata.SESSION_START_INFO_TAG])
    assert (start.hparams["seed"].number_value, start.hparams["data.shots"].number_value) == (1, 2)


def test_gans_get_their_own_measure_and_a_repeated_seed_counts_once(capsys):
    # Hydra alone would look for a GAN's keys in the default task.
    arguments = [word.replace("task=gan_toy", "task=choice(gan_toy)") for word in GAN]
    assert main([*SWEEP, *arguments, "trainer.steps=1", "seed=3,3"]) == 0
    (row,) = rows("summary.csv")
    assert (row["seeds"], float(row["test/swd_mean"]), row["test/swd_ci95"]) == (
        "1",
        result(0)["test/swd"],
        "",
    )
    assert f"{result(0)['test/swd']:.4f}" in capsys.readouterr().out


def test_a_mistake_or_a_fault_loses_no_other_job(capsys):
    assert main([*SWEEP, *OWN, "model.mood=fault,mistake,'=fine'"]) == 1
    assert [row["error"] for row in rows("jobs.csv")] == [
        "ZeroDivisionError: a fault of the model's",
        "a mistake of the user's",
        "",
    ]
    assert not rows("summary.csv")[2]["model.mood"].startswith("=")
    errors = capsys.readouterr().err
    assert errors.count("Traceback") == 1
    assert "moody.py" in errors


def test_a_stopped_sweep_goes_on_and_grows_but_is_never_overwritten_or_mixed(capsys):
    assert main([*SWEEP, *OWN, "model.mood=fine,SIGTERM,calm"]) == 128 + signal.SIGTERM
    assert "resume=auto" in capsys.readouterr().err
    assert not (FOLDER / "2").exists()
    stopped = files(FOLDER)

    again = [*SWEEP, *OWN, "model.mood=new,calm,SIGTERM,fine"]
    for arguments, message in [
        ([], "already holds a sweep"),
        (["resume=auto", "optimizer.lr=0.5"], "optimizer.lr is 0.001 there"),
        (["resume=auto", "model.mood=fine,calm"], "lacks its job 1"),
    ]:
        assert main([*again, *arguments]) == 2
        assert message in capsys.readouterr().err
    with FileLock(FOLDER / ".lock"):
        assert main([*again, "resume=auto"]) == 2
    assert "Another job is writing" in capsys.readouterr().err
    assert files(FOLDER) == stopped

    assert main([*again, "resume=auto"]) == 0
    assert "Resuming after step" in capsys.readouterr().out
    numbers = {row["model.mood"]: row["job"] for row in rows("jobs.csv")}
    assert numbers == {"fine": "0", "SIGTERM": "1", "calm": "2", "new": "3"}
    assert files(FOLDER / "0").items() <= stopped.items()
    assert (FOLDER / "multirun.yaml").read_bytes() == stopped[FOLDER / "multirun.yaml"]
    assert learnt(FOLDER / "1") == learnt(FOLDER / "0")

    assert main([*again, "resume=auto", "trainer.steps=7"]) == 0
    assert [result(job)["step"] for job in range(4)] == [7] * 4
    (FOLDER / "multirun.yaml").unlink()
    assert main(again) == 2


def test_a_job_keeps_its_number_when_others_are_not_launched():
    assert main([*SWEEP, *SMALL, "data.shots=0,1", "seed=${hydra:job.num}"]) == 2
    assert OmegaConf.load(FOLDER / "1" / "config.yaml").seed == 1


def test_joblibs_workers_save_on_a_signal_and_outlast_a_fault_and_a_death(monkeypatch, capsys):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    from joblib.externals.loky import get_reusable_executor

    # Each death costs new workers. These are forked from a server that has done the imports.
    multiprocessing.set_forkserver_preload(victim.PRELOADED)
    monkeypatch.setattr("joblib.externals.loky.backend.context._DEFAULT_START_METHOD", "forkserver")
    command = [*SWEEP, *OWN, "hydra/launcher=parallel"]
    try:
        assert main([*command, "model.mood=parent:SIGTERM"]) == 128 + signal.SIGTERM
        assert "resume=auto" in capsys.readouterr().err
        assert 0 < learnt(FOLDER / "0")["step"] < 6
        assert main([*command, "model.mood=parent:SIGTERM,death,fault,mistake", "resume=auto"]) == 1
    finally:
        get_reusable_executor().shutdown(kill_workers=True)
    errors = [row["error"].partition(" ")[0] for row in rows("jobs.csv")]
    assert errors == ["", "Its", "ZeroDivisionError:", "a"]
    assert "moody.py" in capsys.readouterr().err
    assert "Resuming after step" in (FOLDER / "logs" / "0.log").read_text(encoding="utf-8")
    assert learnt(FOLDER / "0") == unbroken()


def test_submitit_requeues_a_signalled_job_and_outlasts_a_fault_and_a_death(monkeypatch, capsys):
    submitit = pytest.importorskip("submitit")
    monkeypatch.setattr(submitit.Job, "_results_timeout_s", 0)  # It waits for a network's file system.
    assert main([*SWEEP, *OWN, "hydra/launcher=local", "model.mood=death,fault,SIGUSR2"]) == 1
    assert [row["error"].partition(" ")[0] for row in rows("jobs.csv")] == ["Its", "ZeroDivisionError:", ""]
    assert "moody.py" in capsys.readouterr().err
    logs = "".join(log.read_text(encoding="utf-8") for log in FOLDER.glob("logs/*/*.out"))
    assert "Requeued job" in logs
    assert "Resuming after step" in logs
    assert "Resuming after step 6" not in logs
    assert learnt(FOLDER / "2") == unbroken()


def test_slurm_is_asked_for_a_signal_and_a_requeue(monkeypatch, capsys, tmp_path):
    pytest.importorskip("submitit")
    command = [*SWEEP, *SMALL, "hydra/launcher=slurm", "seed=0,1", "device=cuda"]
    shell = shutil.which("sh")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(command) == 2
    assert "no Slurm here" in capsys.readouterr().err
    assert not FOLDER.exists()

    for program in ("srun", "sbatch"):
        Path(program).write_text(f"#!{shell}\necho 'no such partition' >&2\nexit 1\n")
        Path(program).chmod(0o755)
    assert main(command) == 2
    assert "could not be submitted" in capsys.readouterr().err
    (script,) = FOLDER.rglob("*.sh")
    asked = {f"#SBATCH --{option}" for option in ("signal=USR2@120", "requeue", "array=0-1%2", "time=240")}
    assert asked <= set(script.read_text(encoding="utf-8").splitlines())


@pytest.mark.parametrize(
    ("launcher", "extra"),
    [("parallel", "joblib"), ("joblib", "joblib"), ("slurm", "slurm"), ("local", "slurm")],
)
def test_a_launcher_that_is_not_installed_names_its_extra(monkeypatch, capsys, launcher, extra):
    Plugins.instance()
    group = ConfigStore.instance().repo["hydra"]
    monkeypatch.setitem(group, "launcher", {"basic.yaml": group["launcher"]["basic.yaml"]})
    assert main([*SWEEP, f"hydra/launcher={launcher}"]) == 2
    assert f"pip install 'maml-trainer[{extra}]'" in capsys.readouterr().err


def test_a_launcher_without_a_sweep_is_refused(capsys):
    pytest.importorskip("submitit")
    assert main(["train", *SMALL, "hydra/launcher=slurm"]) == 2
    assert "needs -m" in capsys.readouterr().err


def test_a_sweeper_plugin_gets_each_result(monkeypatch):
    values = []

    class Search(Sweeper):
        def setup(self, **context):
            pass

        def sweep(self, arguments):
            for number in range(2):
                (returned,) = self.launcher.launch([[*arguments, f"seed={number}"]], number)
                values.append((float(returned.return_value), dict(returned.return_value)))

    monkeypatch.setattr(Plugins, "instantiate_sweeper", lambda *_, **context: Search())
    assert main([*SWEEP, *SMALL, "hydra.sweeper._target_=hydra_plugins.search.Search"]) == 0
    assert values == [(result(job)["validation/score"], result(job)) for job in range(2)]
    assert rows("summary.csv")[0]["seeds"] == "2"


def test_python_composes_and_trains_inside_another_hydra_program(tmp_path):
    Path("theirs.yaml").write_text("time: ${now:x}\n")
    with initialize_config_dir(str(tmp_path), version_base="1.2"):
        OmegaConf.register_new_resolver("now", lambda pattern: "theirs", replace=True)
        theirs = GlobalHydra.instance().hydra
        config = maml.compose_config([*SMALL, "model=moody"], config_dir="mine")
        assert GlobalHydra.instance().hydra is theirs
        assert (str(version.getbase()), compose("theirs").time) == ("1.2", "theirs")
        config.trainer.steps = 1
        assert maml.train(config, "run") == maml.train(config, "run", resume=True)
    assert learnt(Path("run"))["step"] == 1
    for overrides, message in [
        (["task=omniglott"], "Did you mean omniglot?"),
        ("seed=1", "must be a list"),
        (["hydra.run.dir=run"], "takes the run's folder"),
    ]:
        with pytest.raises(maml.UserError, match=message):
            maml.compose_config(overrides)
