"""`task=table`, from a CSV file through to `maml predict`."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

import maml
from tests.support.commands import main

pytestmark = pytest.mark.slow

HEADING = ["site", "dose (mg)", "noise", "yield"]
KEYS = ["task=table", "data.task_column=site", "data.target_column=yield"]


def rows(sites, count, seed=0):
    """Lines of one slope, far from 0, at a height that only a site's own rows tell."""
    draw = np.random.default_rng(seed)
    return [
        [site, dose, draw.normal(), 5000 + height - 3 * dose]
        for site, height in sites.items()
        for dose in draw.uniform(-50, 50, count).tolist()
    ]


def save(path, table, heading=HEADING, columns=slice(None)):
    lines = (";".join(str(cell).replace(".", ",") for cell in row[columns]) for row in [heading, *table])
    Path(path).write_text("\r\n".join(lines), encoding="utf-8-sig")


SITES = {
    f"site {n}": height for n, height in enumerate(np.random.default_rng(1).uniform(-300, 300, 40).tolist())
}
NEW = {"=new": 200.0, "007": -150.0}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    save(folder / "t.csv", rows(SITES, 12))
    brief = ["trainer.steps=150", "optimizer.lr=0.005", "trainer.validation_tasks=8", "trainer.test_tasks=32"]
    maml.train(maml.compose_config([*KEYS, f"data.root={folder / 't.csv'}", *brief]), folder / "run")
    return folder / "run"


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def predict(run):
    return main(["predict", f"run={run}", "support=s.csv", "query=q.csv", "output=out.csv"])


def test_it_learns_to_adapt(run):
    result = json.loads((run / "result.json").read_text())
    assert result["test/loss"] < 0.05 * result["test/loss_after_0"]
    assert 0.1 < result["test/mean_absolute_error"] < 30


def test_predictions_are_per_task_in_the_tables_units_and_in_the_querys_order(run):
    asked = rows(NEW, 3, seed=2)[::-1]
    save("s.csv", rows(NEW, 5), columns=slice(None, None, -1))
    save("q.csv", asked, columns=slice(3))
    assert predict(run) == 0
    heading, *written = csv.reader(Path("out.csv").read_text().splitlines())
    assert heading == [*HEADING[:3], "prediction"]
    assert [row[0] for row in written] == ["007"] * 3 + ["'=new"] * 3
    assert [float(row[1]) for row in written] == [row[1] for row in asked]
    assert [float(row[3]) for row in written] == pytest.approx([row[3] for row in asked], abs=60)

    save("s.csv", rows(NEW, 5)[5:], columns=slice(1, None))
    save("q.csv", asked[:3], columns=slice(1, None))
    alone = maml.load_run(run).predict("s.csv", "q.csv").values
    assert alone.tolist() == [float(row[3]) for row in written[:3]]


@pytest.mark.parametrize(
    ("query", "columns", "message"),
    [
        ([["other", 1, 2]], slice(3), "have no row in s.csv:\n  'other', in row 2"),
        ([["007", 1, "?"]], slice(3), "row 2, column 'noise' holds '?'"),
        ([["007", 1, 2]], slice(2), "q.csv has no column 'noise'"),
        ([["007", 1, 2]], slice(1, 3), "q.csv needs the column 'site' too"),
    ],
)
def test_a_bad_query_is_named_and_nothing_is_written(run, capsys, query, columns, message):
    save("s.csv", rows(NEW, 5))
    save("q.csv", query, columns=columns)
    assert predict(run) == 2
    assert message in capsys.readouterr().err
    assert not Path("out.csv").exists()


def test_changed_data_keeps_the_runs_splits_columns_and_units(run, capsys):
    splits = json.loads((run / "data.json").read_text())["splits"]
    moved = [[*row[:3], row[3] + 1e4 * (row[0] in splits["train"])] for row in rows(SITES, 12)]
    save("other.csv", moved, columns=slice(None, None, -1))
    command = ["evaluate", f"run={run}", "data.root=other.csv", "output=a.json"]
    assert main(command) == 2
    assert "accept_changed_data=true" in capsys.readouterr().err
    assert main([*command, "accept_changed_data=true"]) == 0
    before, after = (
        json.loads(path.read_text())["test/loss"] for path in (run / "result.json", Path("a.json"))
    )
    assert after == pytest.approx(before, rel=1e-3)


def test_unclear_cells_have_the_runs_decimal_mark(run):
    save("s.csv", [["a", 1, 0, 5000], ["a", 2, 1, 4997]])
    Path("q.csv").write_text("dose (mg)\tnoise\tplace\n1,200\t1.500\t-3,5")
    assert predict(run) == 0
    assert list(csv.reader(Path("out.csv").read_text().splitlines()))[1][:3] == ["1.2", "1500", "-3,5"]


def test_a_task_far_from_the_training_data_gets_smaller_steps(run, caplog):
    far = [["far", dose, 0, 5000 + dose] for dose in range(500, 3000, 500)]
    save("s.csv", far)
    values = maml.load_run(run).predict("s.csv", "s.csv").values
    assert values.tolist() == pytest.approx([row[3] for row in far], abs=5000)
    assert "the task 'far' raised its loss" in caplog.text


@pytest.mark.parametrize(
    "output", ["s.csv", "q.csv", "new/../s.csv", "link.csv", "hard.csv", "here/s.csv", None]
)
def test_no_input_is_overwritten(run, capsys, output):
    for name in ("s.csv", "q.csv"):
        save(name, rows(NEW, 5))
    Path("link.csv").symlink_to("s.csv")
    Path("hard.csv").hardlink_to("s.csv")
    Path("here").symlink_to(".")
    inputs = [Path("s.csv"), Path("q.csv"), run.parent / "t.csv"]
    before = [path.read_bytes() for path in inputs]
    assert (
        main(["predict", f"run={run}", "support=s.csv", "query=q.csv", f"output={output or inputs[2]}"]) == 2
    )
    assert "would replace the input" in capsys.readouterr().err
    assert [path.read_bytes() for path in inputs] == before


def test_other_commands_keep_the_data_and_the_result(run, capsys):
    save("t.csv", rows(SITES, 12), columns=slice(1, None))
    keys = ["task=gan_table", "data.root=t.csv", "trainer.steps=1"]
    maml.train(maml.compose_config(keys), "gan")
    for command, folder, kept in (("sample", "gan", Path("t.csv")), ("evaluate", run, run / "result.json")):
        before = kept.read_bytes()
        assert main([command, f"run={folder}", f"output={kept}"]) == 2
        assert "would replace the input" in capsys.readouterr().err
        assert kept.read_bytes() == before
