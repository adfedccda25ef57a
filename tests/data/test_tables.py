"""Regression tasks from a table, however it was saved."""

import numpy as np
import pytest
import torch

from maml import UserError
from maml.data import load_table
from maml.data.io.tables import read_table

COLUMNS = ["dose", "weight", "yield"]
VALUES = [[0.5, 1234.5, -2.0], [1e-3, 20.0, 1234567.25]]


def read(tmp_path, text, decimal="auto", encoding="utf-8"):
    (path := tmp_path / "t.csv").write_bytes(text.encode(encoding))
    table = read_table(path, ["site", "yield"])
    return table.numbers([table.column(name, "") for name in COLUMNS], decimal).tolist()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "site,dose,weight,yield\na,0.5,1234.5,-2\nb,1e-3,20,1234567.25\n",
        "site;dose;weight;yield\r\na;0,5;1234,5;-2\r\nb;1,0E-03;20;1234567,25",
        "sep=;\nsite;dose;weight;yield\na;,5;1.234,5;\u22122\nb;0,001;+20;1.234.567,25\n",
        'site,dose,weight,yield\na,"0,5","1\u00a0234,5",-2\nb,"0,001",20,"1\u202f234\u202f567,25"\n',
        'site,dose,weight,yield\na,.5,"1,234.5",-2.\nb,0.001,20,"1,234,567.25"\n',
        "Yields, by site\n\n Site \tDOSE\tWeight\tYield\t\n"
        "a\t0.5\t1'234.5\t-2\t\n\t\t\n# a remark\nb\t0.001\t20\t1234567.25\n",
        "yield|site|weight|dose\n-2|a|1234.5|0.5\nyield|site|weight|dose\n1234567.25|b|20|0.001\n",
    ],
)
def test_as_people_save_them(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding=encoding) == VALUES


@pytest.mark.parametrize(
    ("row", "auto"),
    [("a;1;1,234;2", 1.234), ("a,1,1.234,2", 1.234), ("a;1;1.234;2", None), ('a,1,"1,234",2', None)],
)
def test_a_mark_that_could_part_thousands(tmp_path, row, auto):
    text = f"site,dose,weight,yield\n{row}".replace(",", row[1], 3)
    if auto is None:
        with pytest.raises(UserError, match=r"row 2, column 'weight' holds 1.234.*data.decimal=point"):
            read(tmp_path, text)
    else:
        assert read(tmp_path, text)[0][1] == auto
    assert read(tmp_path, text, "point")[0][1] == (1.234 if "1.234" in row else 1234)


def test_one_slip_does_not_multiply_the_other_cells_by_a_thousand(tmp_path):
    text = "site;dose;weight;yield\na;1,234;2,500;5.5"
    with pytest.raises(UserError, match="too few cells show"):
        read(tmp_path, text)
    with pytest.raises(UserError, match=r"column 'yield' holds '5.5', but data.decimal is comma"):
        read(tmp_path, text, "comma")
    assert read(tmp_path, f"{text}\nb;0.5;0.25;1") == [[1234, 2500, 5.5], [0.5, 0.25, 1]]


@pytest.mark.parametrize("text", ["dose\n51,25\n1,125", 'dose\n"51,25"\n"1,125"', "dose\n51.25\n1.125"])
def test_a_lone_column(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    assert read_table(tmp_path / "t.csv", ["dose"]).numbers(["dose"]).tolist() == [[51.25], [1.125]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("b;1,5;;3", "row 4, column 'weight' is empty"),
        ("b;1,5;2", "row 4, column 'yield' is empty"),
        *(
            (f"b;{cell};2;3", f"row 4, column 'dose' holds '{cell}', which is not a number")
            for cell in ("n/a", "NaN", "inf", "1e999", "5%", "1_0", "12 34")
        ),
        ("b;1.5;2;3", "row 4, column 'dose' holds '1.5', but other cells have a decimal comma"),
        ("b;1;2;3;4", "more cells than the heading:\n  row 4"),
    ],
)
def test_a_bad_cell_is_named(tmp_path, row, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, f"site;dose;weight;yield\na;0,5;2,5;3\n\n{row}\n")


@pytest.mark.parametrize("total", ["Total;2;5;6", "GRAND TOTAL:;2;5;6", ";Sum;5;6"])
def test_a_row_of_totals_is_refused_and_a_task_of_that_name_is_not(tmp_path, total):
    top = "site;dose;weight;yield\n"
    with pytest.raises(UserError, match=r"row 4, '.*', may sum up the others"):
        read(tmp_path, f"{top}a;1;2;3\nb;1;3;3\n{total}\n")
    assert read(tmp_path, f"{top}Total;1;2;3\nTotal;1;3;3\n") == [[1, 2, 3], [1, 3, 3]]


def write(path, tasks=10, rows=6):
    values = np.random.default_rng(0).normal(size=(tasks * rows, 2)) * [100, 1] + [1000, 0]
    names = [f"{row % tasks:03}" for row in range(len(values))]
    lines = [
        f"{n},{name},{x},7,text,{int(name) * 50 + y}"
        for n, (name, (x, y)) in enumerate(zip(names, values, strict=True))
    ]
    path.write_text("\n".join([",site,x,constant,remark,y", *lines]))
    return names, np.column_stack(
        [values[:, 0], np.full(len(values), 7), 50 * np.array(names, float) + values[:, 1]]
    )


def load(path, **changes):
    options = {
        "task_column": "site",
        "target_column": "y",
        "shots": 2,
        "queries": 3,
        "ignore_columns": ["remark"],
    }
    return load_table(path, **options | changes)


def test_tasks_are_split_whole_and_standardised_by_the_training_ones(tmp_path, caplog):
    names, values = write(tmp_path / "t.csv")
    tasks = load(tmp_path / "t.csv")
    assert "Column 1" in caplog.text
    splits = [set(sampler.names) for sampler in (tasks.train, tasks.validation, tasks.test)]
    assert (list(map(len, splits)), set.union(*splits)) == ([6, 2, 2], set(names))
    trained, form = values[[name in splits[0] for name in names]], tasks.table_format
    assert form.means == pytest.approx(trained.mean(0))
    assert form.scales == pytest.approx([trained[:, 0].std(), 1, trained[:, 2].std()])

    drawn = tasks.test.sample(5, torch.Generator())
    rows = form.units().restore(torch.cat([torch.cat(drawn.support, -1), torch.cat(drawn.query, -1)], 1))
    distances, nearest = torch.cdist(rows, torch.from_numpy(values)[None]).min(-1)
    assert distances.max() < 1e-3
    for task in nearest.tolist():
        assert len(set(task)) == 5
        (name,) = {names[row] for row in task}
        assert name in splits[2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task_column": "sites"}, "no column 'sites', which data.task_column names. Did you mean site"),
        ({"target_column": "SITE"}, "both 'site'"),
        ({"ignore_columns": []}, r"(?s)row 2, column 'remark' holds 'text'.*data.ignore_columns"),
        ({"ignore_columns": ["remark", "x", "constant"]}, "no column left"),
        ({"shots": 4}, "10 of the 10 tasks"),
        ({"task_column": "constant"}, "another to test on"),
    ],
)
def test_mistakes(tmp_path, changes, message):
    write(tmp_path / "t.csv")
    with pytest.raises(UserError, match=message):
        load(tmp_path / "t.csv", **changes)


@pytest.mark.parametrize(
    ("text", "known", "wanted"),
    [
        ('dose\n"1,200"', ["point", None], 1200),
        ("dose\n1,200", [None, "point"], 1200),
        ("dose\n1,200", ["comma"], 1.2),
        ("dose\n1.200", ["comma"], 1200),
        ("dose\n1.200", [], 1.2),
        ("dose\n1,200\n0,5", ["point"], 1.2),
        ("dose;site\n1,200;a", ["point", "point"], 1200),
        ("dose,site\n1.200,a", ["comma", "point"], 1.2),
        ('dose\n"1,200"', [], None),
        ("dose\n1.200", ["point", "comma"], None),
        ("dose;site\n1,200;a", ["point", None], None),
    ],
)
def test_related_tables_settle_a_mark_or_it_is_refused(tmp_path, text, known, wanted):
    (tmp_path / "t.csv").write_text(text)
    table = read_table(tmp_path / "t.csv", ["dose"])
    if wanted is None:
        with pytest.raises(UserError, match=r"row 2.*data.decimal=point"):
            table.numbers(["dose"], known=known)
    else:
        assert table.numbers(["dose"], known=known)[0, 0] == wanted
