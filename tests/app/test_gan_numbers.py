"""GANs on tables and signals, which keep their shapes and their units."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import maml
from maml.data import from_dataset
from maml.data.own.number_tables import load_table_rows
from tests.support.commands import main
from tests.support.jobs import new_job, stored_job
from tests.support.own_parts import signals

pytestmark = pytest.mark.slow

QUICK = [
    "trainer.batch_size=32",
    "trainer.validation_samples=32",
    "trainer.test_samples=32",
    "model.width=16",
]
HEADING = ["income, €", "age", "stamp", "flag"]
SIGNALS = ["task=gan_toy", "data=gan_dataset", "data.dataset._target_=tests.support.own_parts.signals"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_table(path="people.csv", shift=0, order=slice(None)):
    noise = np.random.default_rng(0).normal(size=(200, 4)) * [9000, 10, 3, 0]
    values = noise + np.array([50_000 + shift, 40, 1.7e9, 0.1])
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["name", *HEADING[order]], *(["A", *row[order]] for row in values)])
    return values


def train(*words, steps=2):
    return main(["train", *QUICK, f"trainer.steps={steps}", *words, "hydra.run.dir=run"])


TABLE = ["task=gan_table", "data.root=people.csv", "data.ignore_columns=name"]


@pytest.mark.renders
def test_a_tables_samples_have_its_headings_and_its_units():
    real = save_table()
    assert train(*TABLE, "optimizer.lr=0.003", steps=60) == 0
    Path("people.csv").unlink()
    assert main(["sample", "run=run", "count=500"]) == 0
    with open("run/samples.csv", encoding="utf-8", newline="") as file:
        heading, *rows = csv.reader(file)
    fake = np.array(rows, dtype=float)
    assert heading == HEADING
    assert (abs(fake.mean(0) - real.mean(0))[:3] < real.std(0)[:3]).all()
    assert (abs(np.log(fake.std(0)[:3] / real.std(0)[:3])) < 1.5).all()
    assert (fake[:, 3] == 0.1).all()
    assert np.array_equal(maml.load_run("run").sample(500), fake)
    assert EventAccumulator("run").Reload().Tags()["images"] == ["validation/samples"]


def test_a_run_keeps_its_units_and_columns_when_its_table_changes(capsys):
    save_table()
    assert train(*TABLE) == 0
    resume = ["train", "resume=run", "trainer.steps=3"]
    save_table(shift=1e6)
    assert main(resume) == 2
    assert main([*resume, "accept_changed_data=true"]) == 0
    assert maml.load_run("run", checkpoint="last").sample(100)[:, 0].mean() < 2e5
    save_table(order=slice(None, None, -1))
    assert main(["evaluate", "run=run", "accept_changed_data=true"]) == 2
    assert "Put them in the run's order" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "more", "message"),
    [
        ("a,b\n1,x\n2,y\n3,z\n", [], "data.ignore_columns"),
        ("1,2\n3,4\n5,6\n7,8\n", [], "names each column"),
        ("a,b\n1,2\n3,4\n", [], "3 samples"),
        ("a,b\n1,2\n3,4\n5,6\n", ["algorithm.augment=true"], "is for images"),
    ],
)
def test_an_unusable_table_is_refused(capsys, text, more, message):
    Path("t.csv").write_text(text)
    assert train("task=gan_table", "data.root=t.csv", *more) == 2
    assert message in capsys.readouterr().err


@pytest.mark.renders
def test_a_signal_keeps_its_shape_and_its_peak():
    drawn = from_dataset(signals()).train.sample(8, torch.Generator())[0]
    assert (drawn.shape, drawn.max()) == ((8, 1, 64), pytest.approx(1.35, abs=0.01))
    assert train(*SIGNALS) == 0
    assert main(["sample", "run=run", "trust=true"]) == 0
    assert np.load("run/samples.npy").shape == (64, 1, 64)
    assert EventAccumulator("run").Reload().Tags()["images"] == ["validation/samples"]


def test_clipping_an_image_is_said_once(caplog):
    samples = from_dataset(torch.linspace(0, 1.1, 64).expand(20, 64, 64))
    assert samples.train.sample(8, torch.Generator())[0].shape == (8, 1, 64, 64)
    assert len(caplog.messages) == 1
    assert "clipped" in caplog.text
    assert from_dataset(torch.full((20, 8, 8), 5.0), images=False).shape == (8, 8)


@pytest.mark.parametrize(
    ("shape", "is_image"), [((2, 4), False), ((12, 500), False), ((4, 4), True), ((8, 40), True)]
)
def test_an_oblong_input_is_never_made_an_image_in_silence(shape, is_image, caplog):
    assert from_dataset(torch.zeros(9, *shape)).shape == (1,) * is_image + shape
    assert ("data.images" in caplog.text) == (shape == (8, 40))


@pytest.mark.parametrize(
    ("more", "standardised"),
    [
        ([], True),
        (["data.standardise=false"], False),
        (["model=gan_custom"], False),
        (["model=gan_custom", "+data.dataset.peak=500"], False),
        (["model=gan_custom", "data.standardise=true"], True),
    ],
)
def test_own_networks_get_standardised_data_only_on_request(more, standardised, caplog):
    own = [f"model.{role}._target_=torch.nn.PReLU" for role in ("generator", "critic")]
    job = new_job([*SIGNALS, *more, *own * ("model=gan_custom" in more)])
    assert (job.units is not None) == standardised
    assert ("Add data.standardise=true" in caplog.text) == ("+data.dataset.peak=500" in more)


def test_starting_weights_keep_their_units_and_their_columns(capsys):
    assert train(*SIGNALS, "+data.dataset.peak=9", "data.standardise=false") == 0
    Path("run").rename("raw")
    assert train(*SIGNALS, "+data.dataset.peak=9", "model.state_dict=raw", steps=0) == 0
    old, new = (maml.load_run(name, trust=True).sample(3) for name in ("raw", "run"))
    assert torch.equal(old, new)
    shutil.rmtree("run")
    save_table()
    assert train(*TABLE) == 0
    Path("run").rename("table")
    save_table(order=slice(None, None, -1))
    assert train(*TABLE, "model.state_dict=table") == 2
    assert "in another order" in capsys.readouterr().err


def rows_in(text):
    Path("t.csv").write_text(text)
    return load_table_rows(Path("t.csv"), ignore_columns=[], decimal="auto")


def test_copies_of_a_row_are_spread_over_the_splits():
    data = rows_in("a,b\n" + "0,0\n1,0\n" * 500)
    for split in (data.train, data.validation, data.test):
        assert 0.3 < split.sample(split.size, torch.Generator())[0][:, 0].mean() < 0.7


@pytest.mark.parametrize(
    ("top", "row", "columns", "values"),
    [
        ("Weight, kg;Height, cm", "60,5;150", ("Weight, kg", "Height, cm"), [60.5, 150]),
        ("a;b", "60,5;1,25", ("a", "b"), [60.5, 1.25]),
        ("Sales by year,,\n\nall,2019,2020", "1,2,3", ("all", "2019", "2020"), [1, 2, 3]),
        ("Exported by Lab, Tuesday\na,b,c", "1,2,3", ("a", "b", "c"), [1, 2, 3]),
        ("temp,400,410", "1,2e-05,3e-05", ("temp", "400", "410"), [1, 2e-5, 3e-5]),
        (",0,1", "7,0.5,0.25", ("0", "1"), [0.5, 0.25]),
        ("# A remark\nweight", "60,5", ("weight",), [60.5]),
    ],
)
def test_the_heading_is_found_without_any_columns_name(top, row, columns, values):
    data = rows_in("\n".join([top, *[row] * 9]))
    assert (data.columns, data.train.size) == (columns, 7)
    assert data.train.sample(1, torch.Generator())[0][0].tolist() == values


@pytest.mark.parametrize("then", ["data.images=true", "data.standardise=false"])
def test_a_run_from_before_these_keys_reads_its_data_as_it_did(then):
    assert train(*SIGNALS, "+data.dataset.peak=0.1", then) == 0
    shutil.copy("run/checkpoints/best.pt", "run/checkpoints/last.pt")
    for file in Path("run/checkpoints").glob("*.pt"):
        state = torch.load(file)
        del state["config"]["data"]["images"], state["config"]["data"]["standardise"]
        torch.save(state, file)
    assert main(["train", "resume=run", "trainer.steps=3", "trust=true"]) == 0
    job = stored_job("run", checkpoint="last", trust=True)
    assert (job.units, job.data.shape) == (None, (1, 1, 64) if "images" in then else (1, 64))
