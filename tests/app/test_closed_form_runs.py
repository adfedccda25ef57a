"""R2-D2, and ProtoNet on a backbone without a head, from training to export."""

import json

import pytest
import torch

import maml
from tests.support.commands import main

OWN = "tests.support.ridge"
BRIEF = [
    "deterministic=true",
    "trainer.tasks_per_step=2",
    "trainer.validation_tasks=2",
    "trainer.test_tasks=3",
]
BRIEF += ["trainer.compile=false", "optimizer.schedule=constant", "optimizer.lr=0.01"]
BRIEF += ["model=custom", f"model._target_={OWN}.backbone"]
R2D2 = ["+model.width=5", "algorithm._target_=maml.MetaLearner", f"+algorithm.start._target_={OWN}.Ridge"]
R2D2 += ["algorithm.inner_steps=0"]
PROTONET = ["algorithm=protonet", "algorithm.learn_temperature=true"]

pytestmark = pytest.mark.slow


def train(folder, steps, *arguments):
    return maml.train(
        maml.compose_config([*BRIEF, f"trainer.steps={steps}", *arguments]), folder, resume=True
    )


@pytest.mark.parametrize(
    "arguments",
    [R2D2, [*PROTONET, "trainer.curvature_every=2"], [*PROTONET, "+model.width=3"]],
    ids=["r2d2", "features", "embedding"],
)
def test_a_run_resumes_is_tested_again_predicts_and_exports(arguments, tmp_path):
    whole = train(tmp_path / "whole", 4, *arguments)
    train(run := tmp_path / "run", 2, *arguments)
    assert train(run, 4, *arguments)["test/loss"] == whole["test/loss"]
    assert "test/loss_after_1" not in whole
    output = tmp_path / "again.json"
    assert main(["evaluate", f"run={run}", "trust=true", f"output={output}"]) == 0
    assert json.loads(output.read_text())["test/loss"] == pytest.approx(whole["test/loss"], rel=1e-5)

    trained, other = (maml.load_run(f, trust=True, checkpoint="last") for f in (run, tmp_path / "whole"))
    torch.testing.assert_close(trained.learner.state_dict(), other.learner.state_dict(), rtol=0, atol=0)
    first = next(trained.learner.learnt.parameters())
    assert first.item() not in (0, 0.5)
    images = torch.rand(7, *trained.input_shape)
    predictions = trained.predict((images, list("abcdefg")), images)
    assert predictions.labels == list("abcdefg")
    trained.export((images, list("abcdefg")), tmp_path / "model.pt2", rounds=1)
    logits = torch.export.load(tmp_path / "model.pt2").module()(images)
    expected = trained.predict((images, list("abcdefg")), images, rounds=1).probabilities
    torch.testing.assert_close(logits.softmax(1), expected, rtol=1e-3, atol=1e-4)


def test_no_steps_need_a_start(tmp_path):
    for own in ([], ["algorithm._target_=maml.MetaLearner"]):
        with pytest.raises(maml.UserError, match="inner_steps must be at least 1"):
            train(tmp_path, 1, "+model.width=5", "algorithm.inner_steps=0", *own)
