"""``model=pretrained``, the baseline beside every classification test, and step 0 as a candidate."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F

import maml
from maml.app.prediction.files import LazyInputs
from maml.models.backbone import Backbone, Features
from tests.support.backbones import save_photos, save_timm, save_transformers
from tests.support.commands import main
from tests.support.jobs import checked_config, new_job
from tests.support.small_runs import learnt, stream

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
SMALL = ["trainer.tasks_per_step=2", "trainer.validation_tasks=2", "trainer.test_tasks=4", "trainer.steps=2"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    save_timm(folder / "resnet")
    save_transformers(folder / "vit")
    save_photos(folder / "photos", {f"kind{kind}": 4 for kind in range(12)})
    return folder


def arguments(files, *more, backbone="resnet"):
    data = ["task=folder", f"data.root={files / 'photos'}", "data.ways=3", "data.queries=2"]
    return [*data, "model=pretrained", f"model.id={files / backbone}", *SMALL, *more]


def train(folder, *words):
    assert main(["train", *words, f"hydra.run.dir={folder}"]) == 0
    return json.loads((folder / "result.json").read_text())


def job_of(*words):
    return new_job(words)


@pytest.fixture
def images_seen(monkeypatch):
    seen, forward = [], Features.forward
    monkeypatch.setattr(Features, "forward", lambda self, x: seen.append(len(x)) or forward(self, x))
    return seen


@pytest.mark.parametrize(
    ("backbone", "learn", "algorithm"),
    [
        ("resnet", "last", "protonet"),
        ("vit", "lora", "proto_maml"),
        ("resnet", "nothing", "anil"),
        *(
            (backbone, learn, algorithm)
            for backbone in ("resnet", "vit")
            for learn, algorithm in (("all", "maml"), ("lora", "maml_pp"), ("nothing", "proto_maml"))
        ),
    ],
)
def test_a_run_stores_its_changes_alone_and_opens_again(files, tmp_path, capsys, backbone, learn, algorithm):
    words = arguments(files, f"model.learn={learn}", f"algorithm={algorithm}", backbone=backbone)
    result = train(tmp_path / "run", *words, "optimizer.lr=0.01")
    said = capsys.readouterr()
    assert "First-step check passed" in said.out
    assert "Nearest centroid of the frozen features, on the same tasks" in said.out
    assert "Warning" not in said.out + said.err
    state, run = (
        torch.load(tmp_path / "run/checkpoints/last.pt"),
        maml.load_run(tmp_path / "run", checkpoint="last"),
    )
    model, source = run.learner.model, Backbone.find(str(files / backbone))
    assert (run.input_shape, run.learner.recipe.batch_norm) == ((3, 16, 16), "frozen")
    assert state["model"].keys() == {name for name, p in model.named_parameters() if p.requires_grad}
    pin = {"id": str(files / backbone), "revision": None, "sha256": source.sha256, "version": 2}
    assert state["backbone"] == pin
    images = torch.rand(2, 3, 16, 16, generator=torch.Generator())
    assert torch.equal(model.backbone(images), source.load()(images)) == (learn == "nothing")
    assert main(["evaluate", f"run={tmp_path / 'run'}", f"output={tmp_path / 'again.json'}"]) == 0
    again = json.loads((tmp_path / "again.json").read_text())
    for key in ("test/loss", "test/nearest_centroid"):
        assert again[key] == pytest.approx(result[key], rel=1e-3)


@pytest.mark.parametrize(
    "more", [(), ("data.min_ways=2",), ("data.train_mirror=true",), ("data.rotate=true",)], ids=str
)
def test_features_stand_for_the_images_of_the_same_tasks(files, more):
    job = job_of(*arguments(files, "model.learn=nothing", *more))
    for split in ("train", "validation", "test"):
        images, features = (getattr(t, split).sample(3, stream(0, "any")) for t in (job.tasks, job._fed))
        for (x, y), (found, labels) in ((images.support, features.support), (images.query, features.query)):
            torch.testing.assert_close(found.flatten(0, 1), job.model.backbone(x.flatten(0, 1)))
            assert torch.equal(labels, y)


def test_frozen_features_are_computed_once_for_all_runs(files, tmp_path, monkeypatch, images_seen):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def images_for(*more):
        job = job_of(*arguments(files, "model.learn=nothing", *more))
        images_seen.clear()
        job.step(1), job.step(2), job.validate(), job.test()
        return sum(images_seen)

    assert [images_for(), images_for("seed=1", "algorithm=anil")] == [48, 0]
    assert images_for("data.size=20") == 48
    save_timm(tmp_path / "other", seed=1)
    assert images_for(f"model.id={tmp_path / 'other'}") == 48


def test_another_mode_of_batch_norm_warns_and_takes_the_images(files):
    with pytest.warns(maml.PolicyWarning, match="overrides the running statistics"):
        job = job_of(*arguments(files, "model.learn=nothing", "algorithm.batch_norm=support"))
    assert job._fed is job.tasks


def test_a_run_resumes_exactly_with_its_backbone_moved_and_refuses_another(files, tmp_path, capsys):
    shutil.copytree(files / "resnet", tmp_path / "first")
    words = arguments(
        files, f"model.id={tmp_path / 'first'}", "deterministic=true", "optimizer.schedule=constant"
    )
    train(tmp_path / "whole", *words, "trainer.steps=4", "trainer.validate_every=2")
    train(tmp_path / "cut", *words, "trainer.validate_every=2")
    (tmp_path / "first").rename(tmp_path / "moved")
    save_timm(tmp_path / "first", seed=1)
    run = tmp_path / "cut"
    for command in (["evaluate", f"run={run}"], ["train", f"resume={run}", "trainer.steps=4"]):
        assert main(command) == 2
        assert "are not those that it started from" in capsys.readouterr().err
    assert main(["train", f"resume={run}", "trainer.steps=4", f"model.id={tmp_path / 'moved'}"]) == 0
    assert learnt(run) | {"backbone.id": ""} == learnt(tmp_path / "whole") | {"backbone.id": ""}
    assert main(["train", *words, f"model.state_dict={run}", f"hydra.run.dir={tmp_path / 'new'}"]) == 2


def test_a_new_run_starts_from_an_old_ones_changes(files, tmp_path):
    train(tmp_path / "old", *arguments(files, "optimizer.lr=0.01"))
    start = tmp_path / "old/checkpoints/last.pt"
    train(tmp_path / "new", *arguments(files, "model.learn=nothing", f"model.state_dict={start}"))
    old, new = (maml.load_run(tmp_path / name, checkpoint="last").learner.model for name in ("old", "new"))
    torch.testing.assert_close(new.backbone.state_dict(), old.backbone.state_dict(), rtol=0, atol=0)
    assert not new.is_as_published


def test_a_stored_run_asks_the_hub_for_the_commit_that_it_started_from(files, tmp_path, monkeypatch):
    asked = []

    def download(name, revision, **options):
        asked.append(revision)
        return files / "resnet"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    train(tmp_path, *arguments(files, "model.id=some/name", "trainer.steps=1"))
    maml.load_run(tmp_path)
    assert main(["train", f"resume={tmp_path}", "trainer.steps=2"]) == 0
    assert asked == [None, "resnet", "resnet"]


def test_a_run_of_version_1_keeps_its_features_and_shares_none_with_a_new_run(files, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    save_transformers(tmp_path / "ijepa", "IJepaModel")
    words = arguments(files, f"model.id={tmp_path / 'ijepa'}", "model.learn=lora")
    with monkeypatch.context() as old:
        old.setattr("maml.app.config.schema.meta_model.VERSION", 1)
        old.setattr(Backbone, "pin", lambda self: {"id": self.id, "revision": None, "sha256": self.sha256})
        result = train(tmp_path / "old", *words)
    job = job_of(*words)
    images, features = (t.test.sample(1, stream(0, "any")).query[0][0] for t in (job.tasks, job._frozen))
    torch.testing.assert_close(features, job.model.backbone(images))
    output = tmp_path / "again.json"
    assert main(["evaluate", f"run={tmp_path / 'old'}", "trainer.test_tasks=4", f"output={output}"]) == 0
    assert json.loads(output.read_text())["test/loss"] == pytest.approx(result["test/loss"], rel=1e-4)
    assert main(["train", f"resume={tmp_path / 'old'}", "trainer.steps=3"]) == 0
    assert maml.load_run(tmp_path / "old", checkpoint="last").learner.model.source.version == 1


def test_only_a_pretrained_model_has_a_size_of_its_own(files):
    with pytest.raises(maml.UserError, match=r"data\.size must be a number"):
        checked_config(["task=folder", "data.size=null"])
    assert job_of("model=pretrained", f"model.id={files / 'resnet'}").model.size == 28


def centroid_accuracy(episodes, vectors):
    right = []
    for x, y, asked, answers in zip(*episodes.support, *episodes.query, strict=True):
        centres = torch.stack([vectors(x)[y == label].mean(0) for label in y.unique()])
        right.append((torch.cdist(vectors(asked), centres).argmin(1) == answers).float().mean())
    return torch.stack(right).mean().item()


def test_the_baseline_is_the_nearest_centroid_on_the_tests_own_tasks(files):
    scratch = job_of(*SMALL, "model.filters=4", "data.shots=2", "trainer.test_tasks=20")
    tuned = job_of(
        *SMALL, "model=pretrained", f"model.id={files / 'resnet'}", "trainer.test_tasks=20", "data.shots=2"
    )
    published = tuned.model.source.load()
    at_first = tuned.test().metrics
    assert at_first["accuracy"] == pytest.approx(at_first["nearest_centroid"])
    with torch.no_grad():
        for parameter in tuned.model.parameters():
            parameter.mul_(1 - parameter.requires_grad)
    for job, vectors in ((scratch, lambda x: x.flatten(1)), (tuned, lambda x: F.normalize(published(x)))):
        expected = centroid_accuracy(job.tasks.test.sample(20, stream(0, "test", 0)), vectors)
        assert job.test().metrics["nearest_centroid"] == pytest.approx(expected)
        assert 0.2 < expected < 1


def test_training_that_only_harms_ends_with_the_starting_weights(tmp_path, capsys):
    words = [*SMALL, "task=sinusoid", "optimizer.lr=0.3", "trainer.checkpoint_every=1"]
    result, untrained = train(tmp_path / "a", *words), train(tmp_path / "b", *words, "trainer.steps=0")
    assert (result["step"], result["best_step"]) == (2, 0)
    assert result["test/loss"] == pytest.approx(untrained["test/loss"], rel=1e-4)
    assert "with the weights of step 0" in capsys.readouterr().out
    assert main(["train", f"resume={tmp_path / 'a'}", "trainer.steps=3"]) == 0
    assert maml.load_run(tmp_path / "a").step == 0


def test_a_frozen_backbone_takes_the_support_images_a_batch_at_a_time(files, tmp_path, monkeypatch):
    train(tmp_path / "run", *arguments(files, "model.learn=nothing"))
    sizes, fetch = [], LazyInputs.__getitem__
    monkeypatch.setattr(
        LazyInputs, "__getitem__", lambda self, rows: sizes.append(len(got := fetch(self, rows))) or got
    )
    maml.load_run(tmp_path / "run").predict(files / "photos", files / "photos/kind0", batch_size=4)
    assert max(sizes) == 4
    assert sum(sizes) >= 48 + 4
