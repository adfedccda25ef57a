"""``maml predict`` without a run, and ``maml export``, whose files give the same labels."""

import csv
import json
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps

import maml
from tests.support.backbones import save_photos, save_timm, save_transformers
from tests.support.commands import main

pytestmark = pytest.mark.slow

onnxruntime = pytest.importorskip("onnxruntime")

SHOTS = {"ant": 3, "bee": 1, "café": 2, "dog": 4, "=eel": 1, "fox": 2, "gnu": 1}
SMALL = ["trainer.tasks_per_step=2", "trainer.validation_tasks=2", "trainer.test_tasks=2", "trainer.steps=2"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    save_timm(folder / "resnet")
    save_transformers(folder / "vit")
    save_photos(folder / "support", SHOTS)
    save_photos(folder / "query", dict.fromkeys(SHOTS, 2), first=50)
    return folder


def predict(files, output, *words):
    places = [f"support={files / 'support'}", f"query={files / 'query'}", f"output={output}"]
    assert main(["predict", *places, *words]) == 0
    with output.open(encoding="utf-8", newline="") as file:
        return [{key: cell.lstrip("'") for key, cell in row.items()} for row in csv.DictReader(file)]


def test_a_backbone_alone_labels_any_number_of_classes(files, tmp_path, capsys):
    rows = predict(files, tmp_path / "labels.csv", f"model={files / 'vit'}")
    assert {row["label"] for row in rows} == SHOTS.keys()
    # Of 14. The network is random.
    assert sum(row["label"] == row["path"].partition("/")[0] for row in rows) >= 11
    assert (
        "Leave-one-out accuracy: 100.0 % (11 of 11 examples; 3 labels have only one)"
        in capsys.readouterr().out
    )
    one_by_one = predict(files, tmp_path / "labels.csv", f"model={files / 'vit'}", "batch_size=1")
    assert [float(row["probability"]) for row in one_by_one] == pytest.approx(
        [float(row["probability"]) for row in rows], abs=1e-4
    )


def test_the_estimate_names_weak_labels_or_says_that_there_is_none(files, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = ["predict", f"model={files / 'vit'}", "support=few", f"query={files / 'query'}"]
    save_photos(tmp_path / "few", {"ant": 1, "bee": 1})
    assert main(command) == 0
    assert "cannot be estimated" in capsys.readouterr().out
    save_photos(tmp_path / "few", {"ant": 4, "bee": 4})
    (tmp_path / "few/ant/3.png").rename(tmp_path / "few/bee/ant.png")
    assert main(command) == 0
    estimate = "87.5 % (7 of 8 examples; 90.0 % if each label counts the same)"
    assert f"{estimate}\n  Weakest: bee (4 of 5)\nWrote predictions.csv" in capsys.readouterr().out


def as_described(path, steps):
    """With nothing of ours, as the manual does it."""
    image = ImageOps.exif_transpose(Image.open(path)).convert(steps["mode"])
    image = ImageOps.fit(image, (steps["size"],) * 2, Image.Resampling[steps["resample"].upper()])
    pixels = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    return (255 - pixels if steps["invert"] else pixels).astype(np.float32) / steps["divide_by"]


PRETRAINED = ["model=pretrained", "model.id={files}/resnet"]
CASES = {
    "a backbone": (None, ["model={files}/resnet"]),
    "a vision transformer": (None, ["model={files}/vit"]),
    "groups and support statistics": (["model.filters=4", "model.head=flatten"], ["rounds=2"]),
    "running statistics": (
        ["model.filters=4", "algorithm=maml_pp", "algorithm.batch_norm=running"],
        ["rounds=1"],
    ),
    "centred drawings": (["model.filters=4", "model.centre=true"], ["rounds=1"]),
    "prototypes": (PRETRAINED, []),
    "heads on one backbone": ([*PRETRAINED, "algorithm=anil", "algorithm.inner_lr=5"], []),
    "LoRA": ([*PRETRAINED, "algorithm=proto_maml", "model.learn=lora"], []),
}


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
@pytest.mark.parametrize("case", CASES)
def test_an_exported_file_gives_predicts_labels_at_any_batch_size(files, tmp_path, case, suffix):
    training, words = (part and [word.format(files=files) for word in part] for part in CASES[case])
    if training:
        maml.train(maml.compose_config([*SMALL, *training]), tmp_path / "run")
        words = [*words, f"run={tmp_path / 'run'}"]
    rows, output = predict(files, tmp_path / "labels.csv", *words), tmp_path / f"out/classifier{suffix}"
    assert main(["export", f"support={files / 'support'}", f"output={output}", *words]) == 0
    assert sorted(path.name for path in output.parent.iterdir()) == [output.name, f"{output.name}.json"]
    about = json.loads(output.with_name(f"{output.name}.json").read_text(encoding="utf-8"))
    images = np.stack([as_described(files / "query" / row["path"], about["preprocessing"]) for row in rows])
    assert b"site-packages" not in output.read_bytes()
    if suffix == ".onnx":
        session = onnxruntime.InferenceSession(output)
        parts = [session.run(None, {about["input"]["name"]: part})[0] for part in np.split(images, [1, 4])]
        logits = torch.from_numpy(np.concatenate(parts))
    else:
        program = torch.export.load(output).module()
        logits = torch.cat([program(torch.from_numpy(part)) for part in np.split(images, [1, 4])])
    assert [about["labels"][place] for place in logits.argmax(1)] == [row["label"] for row in rows]
    assert len({row["label"] for row in rows}) > 2
    assert logits.softmax(1).amax(1).tolist() == pytest.approx(
        [float(r["probability"]) for r in rows], abs=1e-3
    )


def test_prototypes_take_all_labels_at_once_and_leave_the_run_as_it_was(tmp_path):
    tempered = ["algorithm=protonet", "algorithm.learn_temperature=true"]
    maml.train(maml.compose_config([*SMALL, "model.filters=4", *tempered]), tmp_path)
    run, images = maml.load_run(tmp_path), torch.rand(12, 1, 28, 28, generator=torch.Generator())
    found = run.predict((images[:9], range(9)), images[9:]).probabilities
    module = run.learner.adapt(F.cross_entropy, (images[:9], torch.zeros(9).long())).to_module()
    distances = torch.cdist(module[:-1](images[9:]), module[:-1](images[:9]))
    temperature = run.learner.learnt.start.log_temperature.detach().exp()
    torch.testing.assert_close(found, (-distances.square() / temperature).softmax(1), atol=1e-4, rtol=0)
    assert len(run.learner.model.head.weight) == 5


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["output=a.pt"], "must be a .onnx or a .pt2 file"),
        (["output=a.onnx", "steps=3"], "steps needs run=RUN"),
        (["output=a.onnx", "data.size=64"], "data.size needs run=RUN"),
        (["output=a.onnx", "model=meta"], "Write run=meta"),
        (["output=a.onnx", "model=any", "run=meta"], "run or model, not both"),
        (["output=a.onnx", "run=meta", "batch_norm=transductive"], "labels each image by itself"),
        (["output=a.onnx", "run=meta", "steps=0"], "steps must be at least 1"),
        (["output=a.onnx", "without=onnxscript"], "pip install onnxscript"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(
    files, tmp_path, monkeypatch, capsys, request, words, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "meta").symlink_to(request.config.rootpath / "pretrained/omniglot-5w1s")
    if words[-1].startswith("without="):
        monkeypatch.setitem(sys.modules, words[-1].partition("=")[2], None)
        words = words[:-1]
    assert main(["export", f"support={files / 'support'}", *words]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["meta"]
