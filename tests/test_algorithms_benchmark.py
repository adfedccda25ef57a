import itertools

import pytest

from benchmarks import algorithms

pytestmark = pytest.mark.slow


def test_each_algorithm_gets_the_same_time(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(algorithms, "process_time", itertools.count().__next__)
    tiny = ["task=glyphs", "model.filters=2", "trainer.tasks_per_step=1", "trainer.validation_tasks=2"]
    options = [
        "--seconds",
        "3",
        "--points",
        "1",
        "--algorithms",
        "maml",
        "anil",
        "--plot",
        str(tmp_path / "a.png"),
    ]
    algorithms.main([*options, "--set", *tiny, "trainer.test_tasks=2"])

    rows = [line.replace(" ", "").split("|") for line in capsys.readouterr().out.splitlines() if "`" in line]
    assert {row[1]: row[2] for row in rows} == {"`maml`": "3", "`anil`": "3"}
    assert (tmp_path / "a.png").stat().st_size
