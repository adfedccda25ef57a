"""The examples meta-train unmodified models."""

import ast
import csv
import json
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import maml
from tests.support.commands import main
from tests.support.meta_oracle import check_finite_differences
from tests.support.replays import assert_like_eager, replays
from tests.support.small_runs import learnt

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def _own_random_state():
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(0)
        yield


@pytest.fixture
def resnet_example():
    pytest.importorskip("torchvision")
    return runpy.run_path(str(EXAMPLES / "torchvision_resnet.py"))


def test_the_transformer_learns():
    before, after = runpy.run_path(str(EXAMPLES / "transformer.py"))["main"](15)
    assert after < 0.6 * before


def test_the_lora_example_takes_steps_with_a_tiny_encoder(tmp_path):
    transformers = pytest.importorskip("transformers")
    example = runpy.run_path(str(EXAMPLES / "lora_text.py"))
    words = sorted(set(re.findall(r"\w+", " ".join(example["messages"]()[0]).lower())))
    vocabulary = {
        word: place for place, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])
    }
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(tmp_path)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(vocabulary), **sizes)).save_pretrained(
        tmp_path
    )
    before, after = example["main"](5, 8, str(tmp_path))
    assert 0 < after != before < 1.7


def test_the_test_time_training_example_takes_steps():
    losses = runpy.run_path(str(EXAMPLES / "test_time_training.py"))["main"](3, 8)
    fixed, stepping = (loss for name, loss in losses.items() if name.startswith("meta-trained"))
    assert stepping.shape == (5,)
    assert stepping[-1] < fixed[-1]


def test_optuna_is_told_the_validation_score(tmp_path):
    pytest.importorskip("optuna")
    search = runpy.run_path(str(EXAMPLES / "optuna_search.py"))["main"]
    small = [
        "trainer.steps=1",
        "trainer.tasks_per_step=2",
        "trainer.validation_tasks=2",
        "trainer.test_tasks=2",
    ]
    search(1, tmp_path, small)
    study = search(1, tmp_path, small)
    assert len({trial.params["inner_lr"] for trial in study.trials}) == 2
    for trial in study.trials:
        best = torch.load(tmp_path / str(trial.number) / "checkpoints" / "best.pt", weights_only=True)
        assert trial.value == best["best_score"]
        assert best["config"]["algorithm"]["inner_lr"] == trial.params["inner_lr"]
    assert study.best_value == max(trial.value for trial in study.trials)


def test_the_resnet_example_takes_a_step(resnet_example):
    before, after = resnet_example["main"](1, held_out_tasks=1)
    assert 0 < after != before


def test_the_resnets_meta_gradient_is_that_of_a_loop_written_out(resnet_example):
    """Seeing it learn takes too long for a test."""
    model, rate = resnet_example["resnet18"](num_classes=3).double(), resnet_example["INNER_LR"]
    (xs, ys), (xq, yq) = ((x[:, :4].double(), y[:, :4]) for x, y in resnet_example["draw"](1, "cpu"))
    maml.meta_backward(model, F.cross_entropy, (xs, ys), (xq, yq), lr=rate)

    weights = dict(model.named_parameters())
    gradients = torch.autograd.grad(F.cross_entropy(model(xs[0]), ys[0]), weights.values(), create_graph=True)
    fast = {name: w - rate * g for (name, w), g in zip(weights.items(), gradients, strict=True)}
    loss = F.cross_entropy(torch.func.functional_call(model, fast, xq[0]), yq[0])
    torch.testing.assert_close(
        [w.grad for w in weights.values()], torch.autograd.grad(loss, weights.values())
    )


@pytest.mark.parametrize("name", ["cavia", "navigation", "wrong_labels"])
def test_an_example_of_an_own_method_imports_only_public_names(name):
    public = {f"maml.{key}" for key in maml.__all__} | {f"maml.data.{key}" for key in maml.data.__all__}
    used = set()
    for node in ast.walk(ast.parse((EXAMPLES / f"{name}.py").read_text())):
        if isinstance(node, ast.ImportFrom):
            used |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Attribute):
            used.add(ast.unparse(node))
    assert set() < {key for key in used if key.startswith("maml.")} <= public


@pytest.fixture
def train(monkeypatch):
    monkeypatch.chdir(EXAMPLES.parent)
    return lambda *arguments: main(["train", "--config-dir", "examples/configs", *arguments])


def test_cavia_is_swept_and_resumed(train, tmp_path):
    run = ["task=sinusoid", "algorithm=cavia", "trainer.validation_tasks=4", "trainer.test_tasks=8"]
    sweep = ["-m", *run, "algorithm.context=1,3", f"hydra.sweep.dir={tmp_path / 'sweep'}", "resume=auto"]
    assert train(*sweep, "trainer.steps=3") == train(*sweep, "trainer.steps=6") == 0
    assert train(*run, "algorithm.context=3", "trainer.steps=6", f"hydra.run.dir={tmp_path / 'whole'}") == 0
    resumed, whole = learnt(tmp_path / "sweep" / "1"), learnt(tmp_path / "whole")
    assert all(resumed[key] == whole[key] for key in whole if key.startswith(("model", "optimizer")))
    assert whole["model.context"] == [0, 0, 0]
    with (tmp_path / "sweep" / "summary.csv").open() as table:
        assert [row["algorithm.context"] for row in csv.DictReader(table)] == ["1", "3"]

    learner, x = maml.load_run(tmp_path / "whole", trust=True).learner, torch.randn(10, 1)
    fast = learner.adapt(F.mse_loss, (x, x.sin())).params
    assert [name for name, p in learner.model.named_parameters() if not p.equal(fast[name])] == ["context"]
    assert learner.recipe.inner_lr == 1


def test_navigation_runs_through_the_trainer_and_an_update_raises_the_return(train, tmp_path):
    brief = [
        "trainer.steps=1",
        "trainer.tasks_per_step=2",
        "trainer.validation_tasks=2",
        "trainer.test_tasks=8",
    ]
    assert (
        train("task=navigation", *brief, "algorithm.test_inner_steps=1", f"hydra.run.dir={tmp_path}/a") == 0
    )
    result = json.loads((tmp_path / "a" / "result.json").read_text())
    assert (
        result["test/return_after_0"] < result["test/return_after_1"] == pytest.approx(-result["test/loss"])
    )


def test_navigations_meta_gradient_is_the_slope_of_the_surrogate_on_the_same_rollouts():
    example, rollouts = runpy.run_path(str(EXAMPLES / "navigation.py")), []
    policy, goals = example["GaussianPolicy"](8).double(), torch.tensor([[0.3, -0.2], [-0.4, 0.1]]).double()
    for layer in (1, 3):  # Finite differences need a smooth network.
        policy.mean[layer] = torch.nn.Tanh()
    names = example["policy_loss"].__globals__
    roll_out = names["roll_out"]

    def recording(policy, goal):
        positions, actions, rewards, running = rolled = roll_out(policy, goal)
        weights = example["advantages"](positions, rewards, running)
        rollouts.append((positions, actions, policy.log_density(positions, actions).detach(), weights))
        return rolled

    names["roll_out"] = recording
    maml.meta_backward(policy, example["policy_gradient"], goals, goals, lr=0.5)

    def surrogate(weights, positions, actions, when_sampled, advantages):
        parts = {name.removeprefix("mean."): w for name, w in weights.items() if name != "log_std"}
        mean, log_std = torch.func.functional_call(policy.mean, parts, positions), weights["log_std"]
        log_density = -(((actions - mean) / log_std.exp()).square() / 2 + log_std).sum(-1)
        return -((log_density - when_sampled).exp() * advantages).sum()

    def after_an_update():
        weights, losses = dict(policy.named_parameters()), []
        for before, after in zip(rollouts[::2], rollouts[1::2], strict=True):
            slopes = torch.func.grad(surrogate)(weights, *before)
            losses.append(surrogate({name: w - 0.5 * slopes[name] for name, w in weights.items()}, *after))
        return torch.stack(losses).mean()

    assert len(rollouts) == 4
    check_finite_differences(after_an_update, list(policy.parameters()))


def test_wrong_labels_are_found_and_retraining_is_predicted():
    study, labels = runpy.run_path(str(EXAMPLES / "wrong_labels.py"))["study"], torch.arange(1500) % 10
    images = torch.randn(10, 16)[labels] + 0.5 * torch.randn(1500, 16)
    auc, correlation = study((images[:1000], labels[:1000]), (images[1000:], labels[1000:]), 150, 6)
    assert auc > 0.9
    assert correlation > 0.9


@pytest.fixture
def force_field():
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / "force_field.py")))


def in_float64(batch):
    return type(batch)(*(t.double() if t.is_floating_point() else t for t in batch))


def test_padding_changes_neither_the_force_loss_nor_its_gradient(force_field):
    model, shapes, padded_shapes = force_field.Energy().double(), set(), set()

    def loss_and_gradients(batch):
        loss = force_field.force_loss(model, batch)
        return loss, *torch.autograd.grad(loss, list(model.parameters()))

    for _ in range(30):
        batch = in_float64(force_field.draw())
        padded = force_field.pad(batch)
        torch.testing.assert_close(loss_and_gradients(padded), loss_and_gradients(batch), rtol=0, atol=1e-12)
        shapes.add((len(batch.real), batch.edges.shape[1]))
        padded_shapes.add((len(padded.real), padded.edges.shape[1]))
    assert len(shapes) > 20
    assert padded_shapes == set(force_field.SIZES)


def test_padded_molecules_are_replayed_like_the_eager_step(force_field):
    def scenario(wrap):
        model = force_field.Energy().double()
        step = wrap(lambda batch: force_field.force_loss(model, batch).backward())

        def call(index):
            model.zero_grad()
            step(force_field.pad(in_float64(force_field.draw())))

        return model, call

    assert replays(assert_like_eager(scenario, calls=40)) >= 30


def test_the_force_field_learns_by_replays(force_field, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # A simulated device replays nothing.
    with maml.Policy() as policy:
        before, after = force_field.main(100)
    assert after < 0.2 * before
    assert replays(policy) >= 80
