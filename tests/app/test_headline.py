"""A run's headline takes each query alone, and a stored run keeps its protocol and its head."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import maml
from tests.support.commands import main

SMALL = [
    *("trainer.steps=1", "trainer.tasks_per_step=2", "trainer.validation_tasks=2", "trainer.test_tasks=16"),
    *("trainer.compile=false", "trainer.tasks_per_batch=1", "algorithm.test_inner_steps=1"),
]
OWN = [*SMALL, "model=custom", f"model._target_={__name__}.HeadFirst"]


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(6, 5)
        self.body = nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(16, 6), nn.BatchNorm1d(6))

    def forward(self, x):
        return self.out(self.body(x))


def evaluated(run, *overrides):
    assert main(["evaluate", f"run={run}", "trust=true", f"output={run / 'again.json'}", *overrides]) == 0
    return json.loads((run / "again.json").read_text())


def figures(result):
    return {key: value for key, value in result.items() if key.startswith("test/")}


def test_both_figures_are_reported_and_each_query_alone_is_the_headline(tmp_path, capsys):
    result = maml.train(maml.compose_config(OWN), tmp_path)
    alone, together = result["test/accuracy_alone"], result["test/accuracy_together"]
    assert (result["test/accuracy"], result["batch_norm"]) == (alone, "support")
    assert alone != together
    shown = capsys.readouterr().out
    assert f"alone: {100 * alone:.2f}" in shown
    assert f"together: {100 * together:.2f}" in shown
    assert figures(evaluated(tmp_path)) == figures(result)
    asked = evaluated(tmp_path, "algorithm.batch_norm=transductive")
    assert (asked["test/accuracy"], asked["test/accuracy_alone"]) == (together, alone)


@pytest.mark.parametrize(
    "file", sorted((Path(__file__).parents[2] / "configs/experiment").glob("maml_*s.yaml"))
)
def test_a_papers_preset_keeps_its_protocol(file):
    assert maml.compose_config([f"experiment={file.stem}"]).trainer.headline == "as_trained"


def test_a_run_finds_its_head_names_it_and_stores_it(tmp_path, capsys):
    maml.train(maml.compose_config([*OWN, "algorithm=anil", "algorithm.learn_lr=layer"]), tmp_path)
    assert "whose head is 'out'" in capsys.readouterr().out
    assert maml.load_run(tmp_path, trust=True).learner.adapting == ("out.weight", "out.bias")


def test_a_run_that_records_neither_keeps_the_last_declared_layer_and_its_protocol(tmp_path):
    command = [*OWN, "algorithm=anil", "algorithm.learn_lr=layer"]
    former = [*command, "algorithm.head=body.3", "trainer.headline=as_trained"]
    result = maml.train(maml.compose_config(former), run := tmp_path / "run")
    for file in (run / "checkpoints").glob("*.pt"):
        state = torch.load(file)
        del state["head"], state["config"]["trainer"]["headline"]
        state["config"]["algorithm"]["head"] = None
        torch.save(state, file)
    assert figures(evaluated(run)) == figures(result)
    for steps in (2, 3):
        longer = maml.train(maml.compose_config([*command, f"trainer.steps={steps}"]), run, resume=True)
        assert (longer["batch_norm"], longer["test/accuracy"]) == (
            "transductive",
            longer["test/accuracy_together"],
        )
    assert maml.load_run(run, checkpoint="last", trust=True).learner.head == "body.3"


def test_starting_weights_leave_out_the_layer_that_gives_the_output(tmp_path, capsys):
    saved = Square()
    saved.out = nn.Linear(5, 7)
    torch.save(saved.state_dict(), file := tmp_path / "weights.pt")
    own = [f"model._target_={__name__}.Square", f"model.state_dict={file}", "trainer.steps=0"]
    maml.train(maml.compose_config([*OWN, *own]), tmp_path / "run")
    assert "starts afresh: out.weight is (7, 5)" in capsys.readouterr().out


class Square(HeadFirst):
    """A layer of its body also has a row for each output."""

    def __init__(self):
        super().__init__()
        self.out, self.body[2], self.body[3] = nn.Linear(5, 5), nn.Linear(16, 5), nn.Tanh()
