"""A tokenizer's and an image processor's results, in a data set and in the trainer."""

import json

import pytest
import torch

from maml.data import tasks_from_dataset
from tests.support.commands import main
from tests.support.hugging_face import texts, transformers

OWN = "tests.support.hugging_face"


def drawn(dataset):
    tasks = tasks_from_dataset(dataset, ways=2, shots=1, queries=2)
    return tasks.train.sample(3, torch.Generator().manual_seed(0)).query


def test_every_form_of_an_encoding_gives_the_same_tasks():
    encodings, labels = map(list, zip(*texts(), strict=True))
    columns = {key: torch.cat([encoding[key] for encoding in encodings]) for key in encodings[0]}
    expected, kind = drawn((columns, labels)), transformers.BatchEncoding
    assert expected[0]["input_ids"].shape == (3, 4, 5)
    for dataset in (
        texts(),
        (kind(columns), labels),
        (encodings, labels),
        [kind({**encoding, "label": label}) for encoding, label in texts()],
        [{"input": encoding, "label": label} for encoding, label in texts()],
        [(kind({key: row[0].tolist() for key, row in encoding.items()}), y) for encoding, y in texts()],
    ):
        torch.testing.assert_close(drawn(dataset), expected)


@pytest.mark.parametrize(("kind", "shape"), [(transformers.BatchFeature, (3, 2, 2)), (dict, (1, 3, 2, 2))])
def test_only_a_processors_batch_of_one_loses_its_axis(kind, shape):
    dataset = [(kind({"pixel_values": torch.full((1, 3, 2, 2), i / 48)}), i % 12) for i in range(48)]
    assert drawn(dataset)[0]["pixel_values"].shape == (3, 4, *shape)


@pytest.mark.filterwarnings("error::maml.PolicyWarning")
@pytest.mark.parametrize(
    "data",
    [
        ["data=dataset", f"data.dataset._target_={OWN}.texts", "data.ways=3", "data.queries=2"],
        ["data=custom", f"data._target_={OWN}.Sentences"],
    ],
    ids=["dataset", "sampler"],
)
def test_the_trainer_batches_them(data, tmp_path):
    parts = ["model=custom", f"model._target_={OWN}.classifier", f"loss._target_={OWN}.on_logits"]
    brief = [
        "trainer.steps=2",
        "trainer.tasks_per_step=2",
        "trainer.validation_tasks=2",
        "trainer.test_tasks=2",
    ]
    assert (
        main(["train", *data, *parts, *brief, "algorithm.inner_lr=0.01", f"hydra.run.dir={tmp_path}/run"])
        == 0
    )
    assert json.loads((tmp_path / "run/result.json").read_text())["test/loss"] > 0
    assert "2 per kernel call" in (tmp_path / "run/kernels.txt").read_text()


@pytest.mark.parametrize(
    ("model", "more"), [("classifier", ["loss._target_=torch.nn.CrossEntropyLoss"]), ("decoder", [])]
)
def test_a_stock_loss_reads_the_logits_and_the_baseline_the_heads_features(model, more, tmp_path, capsys):
    data = ["data=dataset", f"data.dataset._target_={OWN}.texts", "data.ways=3", "data.queries=2"]
    brief = [f"trainer.{key}=2" for key in ("steps", "tasks_per_step", "validation_tasks", "test_tasks")]
    parts = ["model=custom", f"model._target_={OWN}.{model}", "algorithm.inner_lr=0.01", *more]
    assert main(["train", *data, *parts, *brief, f"hydra.run.dir={tmp_path}/run"]) == 0
    said = capsys.readouterr().out
    assert "Test accuracy" in said
    assert "Nearest centroid of the trained features" in said
