"""``maml predict`` and ``maml.load_run``."""

import csv
import io
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import maml
from maml.app.prediction.classifier import Predictions
from maml.app.runs.stored import open_run
from tests.support.commands import main
from tests.support.recipes import DISTINCT_RECIPES

pytestmark = pytest.mark.slow

SMALL = ["trainer.tasks_per_step=2", "trainer.validation_tasks=2", "trainer.test_tasks=2"]


def trained(folder, *arguments):
    assert main(["train", "trainer.steps=1", *SMALL, f"hydra.run.dir={folder}", *arguments]) == 0
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("predict") / "run", "model.filters=16", "model.head=flatten")


def picture(kind, variant=0):
    """Each kind is its own pattern of blocks, and a variant adds a little noise."""
    blocks = torch.rand(7, 7, generator=torch.Generator().manual_seed(kind)) < 0.5
    noise = torch.rand(56, 56, generator=torch.Generator().manual_seed(100 * kind + variant))
    return Image.fromarray((blocks.float().kron(torch.ones(8, 8)) * 235 + noise * 20).byte().numpy())


def save(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def lay_out(folder, shots):
    """One query for each label. Returns the right label by path."""
    for kind, (label, count) in enumerate(shots.items()):
        for variant in range(count):
            save(picture(kind, variant), folder / "support" / label / f"{variant}.png")
        save(picture(kind, 99), folder / "query" / f"{kind}.png")
    return {f"{kind}.png": label for kind, label in enumerate(shots)}


def command(run, folder, *arguments):
    places = [f"{key}={folder / key}" for key in ("support", "query")]
    return main(["predict", f"run={run}", *places, f"output={folder / 'labels.csv'}", *arguments])


def rows(folder):
    with (folder / "labels.csv").open(encoding="utf-8", newline="") as file:
        header, *rest = csv.reader(file)
    assert header == ["path", "label", "probability"]
    return rest


@pytest.mark.parametrize("classes", [2, 5, 8])
def test_any_number_of_classes_with_unequal_shots(run, tmp_path, classes):
    truth = lay_out(tmp_path, {f"kind {kind}": 1 if kind else 6 for kind in range(classes)})
    assert command(run, tmp_path) == 0
    assert {path: label for path, label, _ in rows(tmp_path)} == truth
    assert all(1 / classes < float(share) <= 1 for *_, share in rows(tmp_path))


def test_one_round_on_the_runs_own_shape_is_plain_adaptation(run):
    loaded, generator = maml.load_run(run), torch.Generator().manual_seed(0)
    inputs, queries = torch.rand(2, 5, 1, 28, 28, generator=generator)
    predictions = loaded.predict((inputs, torch.arange(5)), queries, rounds=1, batch_norm="transductive")
    adapted = maml.adapt(loaded.learner.model, F.cross_entropy, (inputs, torch.arange(5)), steps=3, lr=0.4)
    torch.testing.assert_close(predictions.probabilities, adapted(queries).softmax(dim=1), atol=1e-4, rtol=0)
    torch.testing.assert_close(
        loaded.learner.model.state_dict(), maml.load_run(run).learner.model.state_dict()
    )


def test_a_query_does_not_depend_on_the_others_unless_asked(run, tmp_path):
    lay_out(tmp_path, {"a": 1, "b": 2, "c": 1})
    for variant in range(6):
        save(picture(1, variant), tmp_path / "query" / "more" / f"{variant}.png")
    loaded, support = maml.load_run(run), tmp_path / "support"
    alone = loaded.predict(support, tmp_path / "query" / "0.png")
    among = loaded.predict(support, tmp_path / "query", batch_size=4)
    asked = loaded.predict(support, tmp_path / "query", batch_norm="transductive")
    assert (alone.paths, alone.labels, among.labels) == (["0.png"], ["a"], ["a", "b", "c", *"b" * 6])
    torch.testing.assert_close(alone.probabilities[0], among.probabilities[0], atol=1e-4, rtol=0)
    assert not torch.allclose(asked.probabilities[0], among.probabilities[0], atol=1e-3)


def test_folders_zips_and_tensors_give_the_same(run, tmp_path):
    lay_out(tmp_path, {"a": 2, "b": 1})
    loaded = maml.load_run(run)
    wanted = loaded.predict(tmp_path / "support", tmp_path / "query")

    def read(files):
        return torch.stack([loaded.image_format.read(file.read_bytes()) for file in files])

    files, queries = sorted(tmp_path.glob("support/*/*")), read(sorted(tmp_path.glob("query/*")))
    from_tensors = loaded.predict((read(files).double().numpy(), [7, 7, 9]), queries)
    assert (from_tensors.labels, from_tensors.paths) == ([7, 9], None)

    (tmp_path / "support" / "__MACOSX").mkdir()
    for litter in ("support/.DS_Store", "support/a/Thumbs.db", "query/._0.png"):
        (tmp_path / litter).write_bytes(b"litter")
    zipped = shutil.make_archive(tmp_path / "support", "zip", tmp_path, "support")
    for result in (
        from_tensors,
        *(loaded.predict(s, tmp_path / "query") for s in (zipped, tmp_path / "support")),
    ):
        torch.testing.assert_close(result.probabilities, wanted.probabilities, atol=1e-4, rtol=0)


def test_labels_and_paths_stay_text(run, tmp_path):
    labels = ["007", "NA", "猫, é", "=1+1", "-5"]
    lay_out(tmp_path, dict.fromkeys(labels, 1))
    (tmp_path / "query" / "4.png").rename(tmp_path / "query" / "@SUM(1).PNG")
    assert command(run, tmp_path) == 0
    assert [row[:2] for row in rows(tmp_path)] == [
        *(["0.png", "007"], ["1.png", "NA"], ["2.png", "猫, é"], ["3.png", "'=1+1"], ["'@SUM(1).PNG", "-5"])
    ]


def test_every_start_of_a_formula_is_guarded(tmp_path):
    guarded, plain = ["=a", "+a", "-a", "@a", "\ta", "\ra", " =a", "'=a"], ["a=b", "'a", 'a"\n=b', "1e3"]
    guarded += ["-1-1", "-1+A1", "+1e", "-2+3+cmd|' /C calc'!A0", "-1\n=a", "\t-1", "-", "=1", "'-1"]
    plain += ["-3.5", "+2", "-3,5", "-1,200.5", "-1 200,5", "-.5", "-1e-3", "-5%"]
    texts = [*guarded, *plain, os.fsdecode(b"\xff.png")]
    Predictions(texts, torch.eye(len(texts)), texts).write_csv(tmp_path / "labels.csv")
    wanted = [*(f"'{text}" for text in guarded), *plain, "\\udcff.png"]
    assert rows(tmp_path) == [[text, text, "1.000000"] for text in wanted]


@pytest.mark.parametrize("algorithm", DISTINCT_RECIPES)
def test_each_kind_of_algorithm_predicts_with_what_it_has_learnt(tmp_path, algorithm):
    steps = ["algorithm.inner_steps=2", "algorithm.test_inner_steps=2"]
    folder = trained(tmp_path / "run", f"algorithm={algorithm}", "model.filters=4", *steps)
    loaded, state = maml.load_run(folder), torch.load(folder / "checkpoints" / "best.pt")
    torch.testing.assert_close(dict(loaded.learner.learnt.state_dict()), dict(state["algorithm"]))
    inputs = torch.rand(7, 1, 28, 28, generator=torch.Generator().manual_seed(0))
    one, swapped = (loaded.predict((x, range(7)), inputs[0], rounds=1) for x in (inputs, inputs.flip(0)))
    torch.testing.assert_close(one.probabilities.sum(dim=1), torch.ones(1))
    assert not torch.equal(one.probabilities, swapped.probabilities)


def test_it_needs_no_training_data(run, tmp_path):
    state = torch.load(run / "checkpoints" / "best.pt")
    state["config"]["data"] = vars(open_run(run, ["data=omniglot"]).config.data)
    state["config"]["data"]["root"] = str(tmp_path / "gone")
    torch.save(state, tmp_path / "weights.pt")
    truth = lay_out(tmp_path, {"a": 1, "b": 1})
    assert command(tmp_path / "weights.pt", tmp_path) == 0
    assert {path: label for path, label, _ in rows(tmp_path)} == truth


def cut_short():
    picture(0).save(file := io.BytesIO(), "PNG")
    return file.getvalue()[:200]


@pytest.mark.parametrize(
    ("spoil", "arguments", "message"),
    [
        (lambda f: (f / "query" / "cut.png").write_bytes(cut_short()), "", "cut.png: it is damaged"),
        (lambda f: (f / "support" / "a" / "empty.jpg").touch(), "", "a/empty.jpg: the file is empty"),
        (lambda f: save(picture(0), f / "support" / "loose.png"), "", "have no label:\n  loose.png"),
        (lambda f: (f / "support" / "c").mkdir(), "", "have no image:\n  c"),
        (lambda f: shutil.rmtree(f / "support" / "b"), "", "only the label 'a'"),
        (lambda f: shutil.rmtree(f / "query"), "", "does not exist"),
        (lambda f: (f / "query" / "1.png").unlink(), "batch_norm=transductive", "several queries"),
        (lambda f: None, "algorithm.batch_norm=transductive", "Set batch_norm"),
        (None, "batch_norm=running", "only training with it keeps"),
        (None, "batch_norm=suport", "Did you mean support?"),
        (None, "rounds=0", "rounds must be"),
        (None, "algorithm.inner_lr=1e30", "diverged"),
        (None, "output=labels.xlsx", "must be a .csv file"),
    ],
)
def test_a_mistake_is_named_and_an_earlier_file_is_kept(run, tmp_path, capsys, spoil, arguments, message):
    lay_out(tmp_path, {"a": 1, "b": 1})
    (tmp_path / "labels.csv").write_text("earlier")
    if spoil:
        spoil(tmp_path)
    assert command(run, tmp_path, *arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "labels.csv").read_text() == "earlier"


IMAGES = torch.zeros(2, 1, 28, 28)


@pytest.mark.parametrize(
    ("support", "query", "message"),
    [
        (IMAGES, IMAGES, "a pair"),
        ((IMAGES, [0]), IMAGES, "2 inputs and 1 labels"),
        ((IMAGES, [0, 0]), IMAGES, "only the label 0"),
        ((IMAGES, torch.eye(2)), IMAGES, "one number each"),
        ((IMAGES, [0, 1]), IMAGES[:, 0], r"shape \(1, 28, 28\)"),
        ((IMAGES, [0, 1]), IMAGES[:0], "one or more"),
        ((IMAGES, [0, 1]), IMAGES.byte(), "floats from 0 to 1"),
        ((IMAGES, [0, 1]), IMAGES / 0, "NaN"),
    ],
)
def test_tensors_that_do_not_fit_are_named(run, support, query, message):
    with pytest.raises(maml.UserError, match=message):
        maml.load_run(run).predict(support, query)


def test_a_regression_run_adapts_but_gives_no_labels(tmp_path):
    loaded, x = maml.load_run(trained(tmp_path / "run", "task=sinusoid")), torch.linspace(-2, 2, 9)[:, None]
    adapted = loaded.learner.adapt(F.mse_loss, (x, x.sin()))
    assert F.mse_loss(adapted(x), x.sin()) < F.mse_loss(loaded.learner(x), x.sin())
    with pytest.raises(maml.UserError, match="regression"):
        loaded.predict((x, x.sin()), x)


def test_threads_that_share_a_run_get_the_answers_of_one(run):
    loaded, state = maml.load_run(run), torch.get_rng_state()
    images = torch.rand(8, 6, 1, 28, 28, generator=torch.Generator().manual_seed(0))

    def predict(images):
        return loaded.predict((images[:3], [0, 1, 2]), images[3:], rounds=1).probabilities

    expected = list(map(predict, images))
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(predict, images)), expected)
    assert torch.equal(state, torch.get_rng_state())
