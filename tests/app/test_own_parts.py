"""A user's own algorithm, loss, metrics, tasks, transforms and callbacks, through the commands."""

import json
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import maml
from tests.support.commands import main
from tests.support.jobs import new_job
from tests.support.small_runs import GAN, learnt, stream

pytestmark = pytest.mark.slow

OWN = "tests.support.own_parts"
BRIEF = ["deterministic=true", "trainer.steps=4", "trainer.tasks_per_step=2", "trainer.log_every=2"]
BRIEF += ["trainer.validation_tasks=2", "trainer.test_tasks=3", "algorithm.test_inner_steps=2"]
SINUSOID, GLYPHS = ["task=sinusoid", *BRIEF], ["model.filters=4", *BRIEF]


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(*arguments, folder="run"):
    assert main(["train", *arguments, f"hydra.run.dir={folder}"]) == 0
    return json.loads(Path(folder, "result.json").read_text())


def job_of(*arguments):
    return new_job(arguments)


def own_file(text, name="foanil"):
    Path("mine/algorithm").mkdir(parents=True)
    Path(f"mine/algorithm/{name}.yaml").write_text(text)


@pytest.mark.parametrize(
    "text",
    [
        "defaults: [anil, _self_]\nname: foanil\nfirst_order: true\ninner_lr: 0.02\n",
        "name: foanil\nadapt: head\ninner_steps: 5\nfirst_order: true\ninner_lr: 0.02\n",
        "# @package _global_\nalgorithm:\n"
        "  {name: foanil, adapt: [head], inner_steps: 5, first_order: true, inner_lr: 0.02}",
    ],
)
def test_a_file_of_existing_keys_under_any_name_beats_the_tasks_inner_loop(text, capsys):
    own_file(text)
    own = train("--config-dir", "mine", "algorithm=foanil", *SINUSOID)
    assert "foanil on sinusoid" in capsys.readouterr().out
    same = train(
        "algorithm=anil", "algorithm.first_order=true", "algorithm.inner_lr=0.02", *SINUSOID, folder="b"
    )
    assert own["test/loss"] == pytest.approx(same["test/loss"], rel=1e-5)
    assert main(["evaluate", "run=run"]) == 0
    assert maml.compose_config(["algorithm=foanil", "algorithm.inner_lr=3"], "mine").algorithm.inner_lr == 3


def test_a_file_keeps_the_values_of_an_own_algorithm_that_it_builds_on():
    own_file("defaults: [anil, _self_]\nname: foanil\ninner_lr: 0.003\n")
    Path("mine/algorithm/child.yaml").write_text("defaults: [foanil, _self_]\ninner_steps: 2\n")
    algorithm = maml.compose_config(["task=sinusoid", "algorithm=child"], "mine").algorithm
    assert (algorithm.inner_lr, algorithm.inner_steps, algorithm.adapt) == (0.003, 2, "head")


def test_a_file_with_a_built_in_name_still_yields_to_the_task():
    own_file("defaults: [maml, _self_]\ninner_lr: 0.3\n", "faster")
    assert maml.compose_config(["task=sinusoid", "algorithm=faster"], "mine").algorithm.inner_lr == 0.01


def test_a_gans_algorithm_takes_any_name_too():
    assert train(*GAN, "trainer.steps=1", "algorithm.name=mine")["step"] == 1


def test_an_own_algorithm_is_trained_stored_and_resumed_whole(capsys):
    run = [*SINUSOID, f"algorithm._target_={OWN}.Tempered", "+algorithm.start=2.0"]
    whole = train(*run, folder="whole")
    train(*run, "trainer.steps=2", "trainer.validate_every=500", folder="parts")
    assert main(["train", "resume=parts", "trainer.steps=4"]) == 2
    assert "add trust=true" in capsys.readouterr().err
    assert main(["train", "resume=parts", "trainer.steps=4", "trust=true"]) == 0
    first, second = learnt(Path("whole")), learnt(Path("parts"))
    weights = [key for key in first if key.startswith(("model", "algorithm", "learner", "optimizer"))]
    assert [first[key] for key in weights] == [second[key] for key in weights]
    assert 0 < abs(first["learner.temperature"] - 2) < 0.1
    assert main(["evaluate", "run=whole", "trust=true", "output=again.json"]) == 0
    assert json.loads(Path("again.json").read_text())["test/loss"] == whole["test/loss"]
    learner = maml.load_run("whole", trust=True).learner
    assert learner.temperature.item() == first["learner.temperature"]
    assert learner.learnt.optimizer.gate.item() == first["algorithm.optimizer.gate"]


@pytest.mark.parametrize(
    "loss",
    [
        ["loss._target_=torch.nn.SmoothL1Loss", "+loss.beta=0.0"],
        ["+loss._target_=torch.nn.L1Loss"],
        ["loss._target_=torch.nn.functional.l1_loss"],
    ],
)
def test_an_own_loss_and_metric_are_those_of_a_loop_written_out(loss):
    metric = [
        f"+metrics.worst._target_={OWN}.largest_error",
        "+metrics.worst.power=2",
        "trainer.score=-worst",
    ]
    result = train(*SINUSOID, *loss, *metric)
    model, l1 = maml.load_run("run", trust=True).learner.model, torch.nn.functional.l1_loss
    drawn, errors = maml.data.load_sinusoid(shots=10, queries=10).test.sample(3, stream(0, "test")), []
    for x, y, queries, targets in zip(*drawn.support, *drawn.query, strict=True):
        errors.append((maml.adapt(model, l1, (x, y), steps=2, lr=0.01)(queries) - targets).abs().detach())
    assert result["test/loss"] == pytest.approx(torch.stack(errors).mean().item(), rel=1e-5)
    assert result["test/worst"] == pytest.approx(
        torch.stack(errors).amax((1, 2)).square().mean().item(), rel=1e-5
    )
    board = EventAccumulator("run").Reload()
    assert result["validation/score"] == pytest.approx(
        -min(p.value for p in board.Scalars("validation/worst"))
    )


def test_an_own_loss_sees_only_the_classes_of_its_task():
    results = [
        train(*GLYPHS, "data.train_ways=7", *loss, folder=folder)
        for folder, loss in (("a", []), ("b", ["loss._target_=torch.nn.CrossEntropyLoss"]))
    ]
    assert results[0]["test/loss"] == results[1]["test/loss"]


@pytest.mark.parametrize("base", [["task=sinusoid"], ["data=custom", "model=mlp"], ["model=mlp"]])
def test_an_own_sampler_gets_the_keys_that_it_names(base):
    arguments = [*base, *BRIEF, f"data._target_={OWN}.Lines", "data.shots=4", "+data.slope=0.0"]
    drawn = job_of(*arguments).tasks.train.sample(2, torch.Generator())
    assert (drawn.support[0].shape, drawn.support[1].abs().max()) == ((2, 4, 2), 0)
    assert train(*arguments)["data"] == "Lines"
    assert main(["evaluate", "run=run", "trust=true", "data.shots=7"]) == 0


def test_an_own_task_set_is_remembered_and_tested_at_fewer_ways():
    train(f"data._target_={OWN}.blobs", "model=mlp", "data.ways=3", *BRIEF)
    assert Path("run/data.json").exists()
    assert main(["evaluate", "run=run", "trust=true", "output=a.json"]) == 0
    assert json.loads(Path("a.json").read_text())["test/accuracy"] > 0.5


@pytest.mark.parametrize("as_dict", [False, True])
def test_dict_inputs_reach_the_model_as_keywords(as_dict):
    data = ["data=dataset", f"data.dataset._target_={OWN}.texts", "data.queries=2"]
    model = ["model=custom", f"model._target_={OWN}.TextModel", f"+model.as_dict={as_dict}"]
    result = train(*data, *model, *BRIEF, *[f"loss._target_={OWN}.loss_of_logits"] * as_dict)
    assert result["test/accuracy"] > 0.3
    assert result["test/nearest_centroid"] > 0.3
    assert result["test/loss_after_2"] < result["test/loss_after_0"]


def test_a_dataset_with_float_targets_is_a_regression():
    data = ["data=dataset", f"data.dataset._target_={OWN}.readings", "data.shots=3", "data.min_shots=1"]
    result = train(*data, "model=mlp", *BRIEF, "algorithm.inner_lr=0.01")
    assert "test/accuracy" not in result
    assert main(["evaluate", "run=run", "trust=true", "output=a.json"]) == 0
    assert json.loads(Path("a.json").read_text())["test/loss"] == result["test/loss"]


def test_ways_and_shots_vary_in_training_alone():
    ranges = ["data.min_ways=2", "data.train_ways=6", "data.min_shots=1", "data.train_shots=2"]
    job = job_of(*GLYPHS, *ranges, "data.train_mirror=true")
    drawn = [job.tasks.train.sample(2, stream(0, "train", step)) for step in range(80)]
    assert {(one.ways, one.support[1].shape[1] // one.ways) for one in drawn} == {
        (w, s) for w in range(2, 7) for s in (1, 2)
    }
    assert all(one.query[1].max() == one.ways - 1 for one in drawn)
    assert job.tasks.test.sample(2, torch.Generator()).support[1].shape == (2, 5)
    step, two = next((step, one) for step, one in enumerate(drawn) if step and one.ways == 2)
    job.step(step)
    assert (job.model.head.weight.grad.abs().sum(1) > 0).tolist() == [True] * two.ways + [False] * 4
    assert train(*GLYPHS, *ranges)["step"] == 4


def test_transforms_are_seeded_per_image_and_reach_the_right_splits():
    v2 = "torchvision.transforms.v2"
    normal = f"data.transform={{_target_: {v2}.Normalize, mean: [0.5], std: [0.25]}}"
    flip = f"data.train_transform=[{{_target_: {v2}.RandomVerticalFlip}}]"
    plain, changed = job_of(*GLYPHS).tasks, job_of(*GLYPHS, normal, flip).tasks

    def images(tasks, split):
        return getattr(tasks, split).sample(4, stream(0, "any")).support[0].flatten(0, 1)

    torch.testing.assert_close(images(changed, "test"), 4 * images(plain, "test") - 2)
    assert torch.equal(images(changed, "train"), images(changed, "train"))
    before, after = 4 * images(plain, "train") - 2, images(changed, "train")
    kept, flipped = ((after - one).abs().amax((1, 2, 3)) < 1e-5 for one in (before, before.flip(-2)))
    assert (kept | flipped).all()
    assert 2 < kept.sum() < 18

    train(*GLYPHS, normal, flip)
    run, seen = maml.load_run("run", trust=True), []
    run.learner.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    run.predict((torch.zeros(2, *run.input_shape), ["a", "b"]), torch.zeros(3, *run.input_shape), rounds=1)
    assert {len(batch) for batch in seen} == {2, 3}
    assert all((batch == -2).all() for batch in seen)


def events(path="events.jsonl"):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize("run", [SINUSOID, [*GAN, "trainer.steps=4"]], ids=["meta", "gan"])
def test_a_callback_gets_every_scalar_that_tensorboard_does(run):
    result = train(
        *run, "trainer.curvature_every=4", f"callbacks=[{{_target_: {OWN}.Tracker, path: events.jsonl}}]"
    )
    first, *middle, last = events()
    assert (first, last) == (["start", str(Path("run").absolute()), 0, 0], ["end", result])
    assert any(event[0] == "pictures" for event in middle)
    told = {(tag, step): v for kind, step, values in middle if kind == "log" for tag, v in values.items()}
    board = EventAccumulator("run").Reload()
    shown = {
        (tag, point.step): point.value for tag in board.Tags()["scalars"] for point in board.Scalars(tag)
    }
    del shown["validation/score", 4]
    assert told == pytest.approx(shown, rel=1e-5, nan_ok=True)
    assert torch.load("run/checkpoints/last.pt")["config"]["seed"] == 0


def test_a_resumed_run_may_change_its_callbacks_and_one_that_fails_costs_nothing(capsys):
    train(*SINUSOID)
    tracker = [
        f"+callbacks.mine.{key}" for key in (f"_target_={OWN}.Tracker", "path=events.jsonl", "failing=log")
    ]
    assert main(["train", "resume=run", "trainer.steps=8", *tracker]) == 0
    assert capsys.readouterr().err.count("on_log of callbacks.mine failed") == 1
    assert (events()[0][-1], events()[-1][1]["step"]) == (4, 8)
    assert main(["train", "resume=run", "trainer.steps=9", "trust=true", "callbacks=null"]) == 0
    assert main(["evaluate", "run=run"]) == 0


@pytest.mark.parametrize(
    "part",
    [
        "loss._target_=torch.nn.L1Loss",
        "algorithm._target_=maml.MetaLearner",
        f"data._target_={OWN}.Lines",
        f"+metrics.worst._target_={OWN}.largest_error",
        f"callbacks=[{{_target_: {OWN}.Tracker, path: events.jsonl}}]",
    ],
)
def test_a_stored_run_imports_no_part_unless_it_is_trusted(part, capsys):
    train(*SINUSOID, part, "trainer.steps=0")
    for command in (["evaluate", "run=run"], ["hessian", "run=run"], ["train", "resume=run"]):
        assert main(command) == 2
        assert "add trust=true" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["algorithm._target_=torch.nn.Identity"], "must make a maml.MetaLearner, not a Identity"),
        ([f"algorithm._target_={OWN}.Tempered", "+algorithm.strat=1"], "unexpected keyword argument 'strat'"),
        (["algorithm.adapt=[nothing]"], "matches no parameter"),
        (["loss._target_=torch.nn.L1Los"], "was not found"),
        (["+loss.reduction=sum"], "loss needs an import path"),
        (["loss._target_=torch.nn.PReLU"], "loss has trainable parameters"),
        (["+metrics._target_=torch.nn.L1Loss"], "+metrics.NAME._target_"),
        (["+metrics.loss._target_=torch.nn.L1Loss"], "would hide the loss"),
        (["trainer.score=loss"], "Did you mean -loss"),
        (["+callbacks.a._target_=torch.nn.Identity"], "none of a callback's methods"),
        (["callbacks=wandb"], "+callbacks.NAME._target_"),
        ([f"data._target_={OWN}.Flat"], "Each needs a leading task axis"),
        ([f"data._target_={OWN}.texts"], "For a Dataset, use data=dataset"),
        (["data.min_shots=11"], "training has at most 10"),
        (["data=dataset", f"data.dataset._target_={OWN}.texts"], "model=mlp takes one tensor"),
        (["data=glyphs", "data.transform={_target_: torchvision.transforms.ToTensor}"], "need no ToTensor"),
        (
            ["data=glyphs", "data.transform={_target_: torchvision.transforms.CenterCrop, size: 3}"],
            "must return",
        ),
    ],
)
def test_mistakes_are_named_before_anything_is_written(arguments, message, capsys):
    assert main(["train", *SINUSOID, *arguments, "hydra.run.dir=run"]) == 2
    assert message in capsys.readouterr().err
    assert not Path("run").exists()


def test_a_gan_refuses_a_loss_of_meta_learning(capsys):
    assert main(["train", *GAN, "loss._target_=torch.nn.L1Loss"]) == 2
    assert "algorithm.loss" in capsys.readouterr().err
