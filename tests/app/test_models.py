"""Choosing a model on the command line: built in or the user's own, with or without starting weights."""

import json
import sys

import pytest
import torch
from torch import nn

from maml import UserError
from maml.app.config.model_fit import check_fit
from maml.app.config.starting_weights import load_starting_weights
from maml.app.runs.stored import open_run
from maml.data import load_glyphs
from maml.models import MLP, Conv4
from tests.support.commands import main

pytestmark = pytest.mark.slow

SMALL = ["trainer.steps=1", "trainer.tasks_per_step=2", "trainer.validation_tasks=2", "trainer.test_tasks=2"]
CPU = torch.device("cpu")
NETS = """
from torch import nn

class Net(nn.Module):
    def __init__(self, classes, name="net", pair=False):
        super().__init__()
        self.last, self.pair = nn.LazyLinear(classes), pair

    def forward(self, images):
        logits = self.last(images.flatten(1))
        return (logits, images) if self.pair else logits
"""


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_nets.py").write_text(NETS)
    yield lambda *arguments, folder="run": main(["train", *SMALL, f"hydra.run.dir={folder}", *arguments])
    sys.modules.pop("my_nets", None)


def weights(folder, name="last"):
    return torch.load(folder / "checkpoints" / f"{name}.pt")["model"]


@pytest.mark.parametrize(
    ("choice", "name", "shape"),
    [
        ("model=resnet12 model.widths=[2,3,4,6]", "head.weight", (5, 6)),
        ("model=lstm model.units=7 model.layers=2", "lstm.weight_ih_l1", (28, 7)),
        ("model=conv4_pool model.filters=4", "head.weight", (5, 4)),
        ("model=custom model._target_=my_nets.Net +model.classes=${data.ways}", "last.weight", (5, 784)),
    ],
)
def test_each_model_trains(train, tmp_path, choice, name, shape):
    assert train(*choice.split()) == 0
    assert weights(tmp_path / "run")[name].shape == shape
    assert json.loads((tmp_path / "run" / "result.json").read_text())["test/loss"] > 0


@pytest.mark.parametrize("extra", ["", "name: mine\n"])
def test_a_file_needs_only_the_target_and_its_arguments(train, tmp_path, extra):
    (tmp_path / "conf" / "model").mkdir(parents=True)
    (tmp_path / "conf" / "model" / "mine.yaml").write_text(f"_target_: my_nets.Net\nclasses: 3\n{extra}")
    assert train("model=mine", "model.classes=5", "--config-dir", "conf") == 0
    with pytest.raises(UserError, match="trust=true"):
        open_run(tmp_path / "run")
    run = open_run(tmp_path / "run", trust=True)
    assert run.config.model.arguments == {"classes": 5, **({"name": "mine"} if extra else {})}
    torch.testing.assert_close(run.restore(CPU).model.state_dict(), run.state["model"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("+model._target_=my_nets.Net", "write model=custom model._target_="),
        ("model._target_=my_nets.Net", "write model=custom model._target_="),
        ("model=custom", "no value for model._target_"),
        ("model=custom model._target_=my_nets.Net", "missing a required argument: 'classes'"),
        ("model=custom model._target_=my_nets.Net model.classes=5", "write +model.classes"),
        ("model=custom model._target_=my_nets.Nett", "was not found"),
        ("model=custom model._target_=torch.nn.ReLU", "no parameter"),
        ("model=custom model._target_=my_nets.Net +model.classes=9", "must be (5, 5), as data.ways is 5"),
        ("model=custom model._target_=my_nets.Net +model.classes=5 +model.pair=true", "returns a tuple"),
        ("task=sinusoid model=custom model._target_=my_nets.Net +model.classes=2", "the targets' shape"),
        ("model=custom model._target_=torchvision.models.resnet18 +model.num_classes=5", "have 3 channels"),
        ("task=sinusoid model=resnet12", "takes images"),
        ("model=resnet12 model.widths=[4]", "four blocks"),
        ("model.state_dict=absent(1).pt", "cannot read absent(1).pt"),
        ("model.state_dict=my_nets.py", "is damaged"),
    ],
)
def test_a_mistake_stops_before_the_run_starts(train, tmp_path, capsys, arguments, message):
    assert train(*arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_trying_a_model_changes_nothing():
    model = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(784), nn.LazyLinear(5), nn.Dropout().eval())
    check_fit(model, load_glyphs(ways=5, shots=1, queries=1), CPU)
    assert (model[1].num_batches_tracked, model[1].running_mean.abs().sum()) == (0, 0)
    assert [layer.training for layer in model] == [True, True, True, False]


def test_a_run_starts_from_another_and_opens_without_it(train, tmp_path, capsys):
    assert train("model.filters=4", folder="first") == 0
    again = ["model.filters=4", "model.state_dict=first", "trainer.steps=0", "seed=1", "data.ways=3"]
    assert train(*again, folder="second") == 0
    assert "but for the head" in capsys.readouterr().out
    first, second = weights(tmp_path / "first", "best"), weights(tmp_path / "second")
    assert torch.equal(first["conv2.weight"], second["conv2.weight"])
    assert second["head.weight"].shape == (3, 4)

    (tmp_path / "first").rename(tmp_path / "moved")
    torch.testing.assert_close(open_run(tmp_path / "second").restore(CPU).model.state_dict(), second)
    with pytest.raises(UserError, match="starts a new run"):
        open_run(tmp_path / "second", ["model.state_dict=moved"])


@pytest.mark.parametrize(
    "saved_as",
    [
        lambda state: state,
        lambda state: {"epoch": 3, "state_dict": state},
        lambda state: {f"module.{name}": value for name, value in state.items()},
    ],
)
def test_a_state_dict_loads_as_people_save_it(tmp_path, capsys, saved_as):
    source, model = MLP((3,), 2), MLP((3,), 2)
    torch.save(saved_as(source.state_dict()), tmp_path / "start.pt")
    load_starting_weights(model, tmp_path / "start.pt", 2)
    torch.testing.assert_close(model.state_dict(), source.state_dict())
    assert "head" not in capsys.readouterr().out.replace(str(tmp_path), "")


def test_a_body_alone_leaves_the_head_fresh(tmp_path, capsys):
    source, model = MLP((3,), 2), MLP((3,), 2)
    head = model.head.weight.clone()
    torch.save(source[:-1].state_dict(), tmp_path / "start.pt")
    load_starting_weights(model, tmp_path / "start.pt", 2)
    assert torch.equal(model.linear2.weight, source.linear2.weight)
    assert torch.equal(model.head.weight, head)
    assert "the file has none" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: MLP((4,), 2).state_dict(), r"size mismatch for linear1.weight.*40, 4.*40, 3"),
        (lambda: MLP((3,), 2, hidden=[40]).state_dict(), "Missing key.*linear2.weight"),
        (lambda: Conv4((1, 8, 8), 2).state_dict(), "Unexpected key.*conv1.weight"),
        (lambda: MLP((3,), 2), "whole pickled model"),
        (lambda: [torch.ones(1)], "holds no state dict"),
    ],
)
def test_any_other_mismatch_is_named(tmp_path, content, message):
    torch.save(content(), tmp_path / "start.pt")
    with pytest.raises(UserError, match=message):
        load_starting_weights(MLP((3,), 2), tmp_path / "start.pt", 2)


def test_a_layer_that_refuses_the_data_is_a_mistake_and_a_fault_keeps_its_traceback():
    class Faulty(nn.Linear):
        def forward(self, images):
            return [][0]

    tasks = load_glyphs(ways=5, shots=1, queries=1)
    with pytest.raises(UserError, match="Linear cannot take the inputs of glyphs"):
        check_fit(nn.Linear(3, 5), tasks, CPU)
    with pytest.raises(IndexError, match="Faulty was being tried on the inputs of glyphs"):
        check_fit(Faulty(3, 5), tasks, CPU)
