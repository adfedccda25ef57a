"""The runs that come with the clone."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import maml
from benchmarks import lake
from maml.app.config.validate import check_config
from maml.data import load_glyphs, load_omniglot
from tests.support.commands import main, publish
from tests.support.small_runs import stream

ROOT = Path(__file__).parents[1]
BEST = "checkpoints/best.pt"
RUN = ROOT / "pretrained" / "omniglot-5w1s"
LAKE = ROOT / "pretrained" / "omniglot-lake"


@pytest.mark.parametrize(("run", "experiment"), [(RUN, "fast_omniglot_5w1s"), (LAKE, "omniglot_lake")])
def test_it_is_a_small_run_of_its_preset(run, experiment):
    state = torch.load(run / BEST, weights_only=True)
    assert "optimizer" not in state
    assert sum(file.stat().st_size for file in run.rglob("*")) < 3e6
    preset = check_config(maml.compose_config([f"experiment={experiment}"]))
    stored = check_config(state["config"])
    # Only iMAML reads these.
    stored.algorithm.cg_steps, stored.algorithm.cg_damping = (
        preset.algorithm.cg_steps,
        preset.algorithm.cg_damping,
    )
    assert stored == preset


def features(weights, images):
    x = images.double()
    for block in range(1, 5):
        conv, norm = (
            (weights[f"{name}{block}.weight"], weights[f"{name}{block}.bias"]) for name in ("conv", "norm")
        )
        x = F.max_pool2d(
            F.batch_norm(F.conv2d(x, *conv, padding=1), None, None, *norm, training=True).relu(), 2
        )
    x = F.batch_norm(x.flatten(1), None, None, weights["norm5.weight"], weights["norm5.bias"], training=True)
    return x / (x.square().mean(dim=1, keepdim=True) + 1e-5).sqrt()


@pytest.mark.real_data
def test_its_test_agrees_with_plain_pytorch_in_float64(tmp_path, real_data_root):
    output = tmp_path / "test.json"
    overrides = [f"data.root={real_data_root}", "trainer.test_tasks=32", f"output={output}"]
    assert main(["evaluate", f"run={RUN}", *overrides]) == 0

    weights = {
        name: value.double() for name, value in torch.load(RUN / BEST, weights_only=True)["model"].items()
    }
    episodes = load_omniglot(real_data_root, ways=5, shots=1, queries=1).test.sample(32, stream(0, "test"))
    logits = []
    for support, labels, query in zip(*episodes.support, episodes.query[0], strict=True):
        head = [weights[name][:5].clone().requires_grad_() for name in ("head.weight", "head.bias")]
        gradients = torch.autograd.grad(
            F.cross_entropy(F.linear(features(weights, support), *head), labels), head
        )
        logits.append(
            F.linear(features(weights, query), *(w - 0.9 * g for w, g in zip(head, gradients, strict=True)))
        )
    logits, labels = torch.cat(logits).detach(), episodes.query[1].flatten()

    result = json.loads(output.read_text())
    assert result["test/loss"] == pytest.approx(F.cross_entropy(logits, labels).item(), rel=1e-2)
    assert result["test/accuracy"] == pytest.approx((logits.argmax(dim=1) == labels).double().mean().item())
    assert result["test/accuracy"] > 0.97


@pytest.mark.real_data
@pytest.mark.slow
def test_the_lake_run_labels_unseen_alphabets_a_query_at_a_time(real_data_root):
    assert maml.load_run(LAKE).default_batch_norm == "support"
    assert lake.errors(LAKE, 30, root=real_data_root).mean() < 0.18


def test_it_labels_handwriting_of_another_kind_without_its_data(tmp_path):
    episodes = load_glyphs(ways=8, shots=2, queries=3).test.sample(1, stream(0, "glyphs"))
    for name, (images, labels) in (("support", episodes.support), ("query", episodes.query)):
        for index, (image, label) in enumerate(zip(images[0], labels[0].tolist(), strict=True)):
            path = tmp_path / name / str(label) / f"{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((255 - 255 * image[0]).byte().numpy()).save(path)
    places = [f"{key}={tmp_path / key}" for key in ("support", "query")]
    assert main(["predict", f"run={RUN}", *places, f"output={tmp_path / 'labels.csv'}"]) == 0

    rows = list(csv.DictReader((tmp_path / "labels.csv").read_text().splitlines()))
    assert sum(Path(row["path"]).parent.name == row["label"] for row in rows) >= 20


def test_a_published_run_keeps_its_weights_and_is_not_resumed(tmp_path, capsys):
    run = shutil.copytree(ROOT / "tests" / "fixtures" / "format_1" / "meta", tmp_path / "run")
    (run / "result.json").write_text("{}")
    copy = tmp_path / "copy"
    publish(run, copy)

    ours, theirs = (maml.load_run(folder).learner.state_dict() for folder in (copy, run))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert main(["train", f"resume={copy}", "trainer.steps=9"]) == 2
    assert "has no optimizer" in capsys.readouterr().err
