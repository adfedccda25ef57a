"""The table of a sweep, and `maml evaluate -m`."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from scipy import stats

from maml.app.sweep.formats import Table
from maml.training.jobs.meta import MetaJob
from tests.support.commands import main
from tests.support.jobs import skip_pictures
from tests.support.small_runs import GAN

pytestmark = pytest.mark.slow

SMALL = ["trainer.steps=1", "trainer.tasks_per_step=1", "trainer.validation_tasks=2", "trainer.test_tasks=6"]
SMALL += ["algorithm.inner_steps=1", "algorithm.test_inner_steps=1"]
IMAGES = [*SMALL, "model.filters=4", "data.queries=2"]
SINES = ["train", "-m", "task=sinusoid", *SMALL, "algorithm.inner_lr=0.001,0.01", "hydra.sweep.dir=sweep"]
AGAIN = ["evaluate", "-m", "run=sweep", "output=out"]


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    skip_pictures(monkeypatch)


def rows(path):
    return list(csv.DictReader(Path(path).read_text("utf-8").splitlines()))


def read(path):
    return json.loads(Path(path).read_text())


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_paired(row, ours, theirs):
    low, high = stats.ttest_rel(ours, theirs).confidence_interval()
    found = float(row["difference_mean"]), float(row["difference_ci95"])
    assert found == pytest.approx(((low + high) / 2, (high - low) / 2), rel=1e-5)


def test_each_setting_has_its_own_best_and_the_figures_of_a_single_test():
    assert main([*SINES, "seed=0,1"]) == 0
    before = files("sweep")
    assert main([*AGAIN, "data.shots=2,5"]) == 0
    assert files("sweep") == before
    table, losses = rows("out/summary.csv"), [float(job["test/loss"]) for job in rows("out/jobs.csv")]
    assert [(row["data.shots"], row["seeds"]) for row in table] == [("2", "2")] * 2 + [("5", "2")] * 2
    for first in (0, 2):
        best, other = sorted((first, first + 1), key=lambda row: float(table[row]["test/loss_mean"]))
        assert table[best]["best_row"] == table[other]["best_row"] == str(best + 1)
        assert_paired(table[other], losses[2 * other :][:2], losses[2 * best :][:2])
    assert main(["evaluate", "run=sweep/3", "data.shots=5", "output=one.json"]) == 0
    assert read("one.json")["test/loss"] == losses[7]


def test_one_seed_is_paired_over_its_tasks_and_other_tasks_are_not_compared():
    assert main([*SINES, "data.train_shots=3", "data.shots=2,5"]) == 0
    table = rows("sweep/summary.csv")
    scores = [read(f"sweep/{job}/task_scores.json")["scores"] for job in range(4)]
    others = [job for job, row in enumerate(table) if row["paired_over"] == "tasks"]
    assert len(others) == 2
    assert "leaves out the variation between seeds" in Path("sweep/summary.md").read_text("utf-8")
    for job in others:
        assert int(table[job]["best_row"]) - 1 == (job + 2) % 4
        assert_paired(table[job], scores[job], scores[(job + 2) % 4])
    assert main([*AGAIN, "data.shots=1,3"]) == 0
    assert [(row["train/data.shots"], row["data.shots"]) for row in rows("out/summary.csv")[3:5]] == [
        ("5", "1"),
        ("2", "3"),
    ]


def test_it_goes_on_after_a_stop_and_keeps_only_what_still_holds(monkeypatch):
    assert main(SINES) == 0
    made, test = [], MetaJob.test

    def counted(job):
        made.append(job)
        if len(made) == 2:
            raise KeyboardInterrupt
        return test(job)

    monkeypatch.setattr(MetaJob, "test", counted)
    command = [*AGAIN[:3], "data.shots=2"]
    assert (main(command), main(command), len(made)) == (130, 0, 3)
    (folder,) = Path("outputs").iterdir()
    assert (main(command), len(made)) == (0, 3)
    shutil.copy("sweep/0/checkpoints/best.pt", "sweep/1/checkpoints/best.pt")
    assert (main(command), len(made)) == (0, 4)
    assert len({row["test/loss_mean"] for row in rows(folder / "summary.csv")}) == 1
    assert (main([*command, "seed=7", f"output={folder}"]), len(made)) == (0, 6)


def test_unfinished_jobs_are_named_and_bad_commands_change_nothing(capsys):
    assert main([*SINES, "seed=0,1"]) == 0
    Path("sweep/3/result.json").unlink()
    assert main([*AGAIN, "data.shots=0,2"]) == 2
    found = [(row["seeds"], row["failed"]) for row in rows("out/summary.csv")]
    assert found == [("0", "0 1"), ("0", "2 3"), ("2", ""), ("1", "3")]
    assert "unfinished" in rows("out/jobs.csv")[-1]["error"]
    before = files(".")
    for word, message in {
        "output=sweep": "holds a sweep",
        "output=sweep/0/more": "holds a run",
        "output=a.json": "must be a folder",
        "data.shot=1,2": "Did you mean data.shots",
        "data.shots=range(3,3)": "0 tests",
    }.items():
        assert main([*AGAIN, word]) == 2
        assert message in capsys.readouterr().err
    assert files(".") == before


def test_the_two_headlines_share_no_mean_and_untrained_weights_are_flagged():
    command = ["train", "-m", *IMAGES, "trainer.steps=0", "hydra.sweep.dir=sweep", "resume=auto"]
    assert main([*command, "seed=0", "trainer.headline=as_trained"]) == 0
    # As the first release left it.
    older = {k: v for k, v in read("sweep/0/result.json").items() if "alone" not in k and "together" not in k}
    Path("sweep/0/result.json").write_text(json.dumps(older))
    assert main([*command, "seed=0,1"]) == main(AGAIN) == 0
    for folder in ("sweep", "out"):
        table = rows(f"{folder}/summary.csv")
        found = [(row["batch_norm"], row["seeds"], row["untrained"], row["best_row"]) for row in table]
        assert found == [("transductive", "1", "0", "1"), ("support", "1", "1", "2")]
        assert float(table[0]["test/accuracy_together_mean"]) == older["test/accuracy"]
        assert bool(table[0]["test/accuracy_alone_mean"]) == (folder == "out")
        assert len(table[0]) <= 20
        for name in ("summary.md", "summary.tex"):
            text = Path(folder, name).read_text("utf-8")
            assert all(part in text for part in ("untrained: job 1", f"{100 * older['test/accuracy']:.2f}"))


def test_a_single_run_of_a_gan():
    assert main(["train", *GAN, "trainer.steps=1", "hydra.run.dir=sweep"]) == 0
    assert main([*AGAIN, "seed=0,1"]) == 0
    own, other = rows("out/summary.csv")
    assert (own["test/seed"], other["test/seed"]) == ("0", "1")
    assert (
        float(own["test/swd_mean"]) == read("sweep/result.json")["test/swd"] != float(other["test/swd_mean"])
    )


def test_names_stay_text():
    names = ["a|b", r"a\|b", "*a* _b_ c_d", "[a](b)", "<b>&amp;", "`a` ~~b~~", r"\input{a}", "$a^^5c%#"]
    table = Table(["name"], [[[name] for name in [*names, "a\nb"]]], "")
    cells = [t.children for t in MarkdownIt("js-default").parse(table.markdown()) if t.type == "inline"]
    assert [[(part.type, part.content) for part in cell] for cell in cells[1:]] == [
        [("text", name)] for name in [*names, r"a\nb"]
    ]
    lines = table.latex().splitlines()
    assert lines[8] == r"{[}a{]}(b) \\"
    assert lines[11] == r"\textbackslash{}input\{a\} \\"
    assert lines[12] == r"\$a\textasciicircum{}\textasciicircum{}5c\%\# \\"
