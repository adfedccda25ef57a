"""A model that is trained on more ways than it is tested on."""

import copy

import pytest
import torch
import torch.nn.functional as F

import maml
from tests.support.commands import main
from tests.support.jobs import checked_config, new_job
from tests.support.small_runs import stream

pytestmark = pytest.mark.slow

WIDE = ["data.ways=3", "data.train_ways=6", "model.filters=4", "model.normalize=true", "trainer.steps=1"]
WIDE += ["algorithm.test_inner_steps=1", "trainer.tasks_per_step=1", "trainer.validation_tasks=1"]
WIDE += ["trainer.test_tasks=1"]


def adapted_logits(model, episodes, ways):
    """By hand, in float64: one step of 0.4 on a loss that is summed, then divided by data.ways."""
    model = copy.deepcopy(model).double()
    (xs, ys), (xq, _) = ((x[0].double(), y[0]) for x, y in (episodes.support, episodes.query))
    (F.cross_entropy(model(xs)[:, :ways], ys, reduction="sum") / 3).backward()
    torch.optim.SGD(model.parameters(), lr=0.4).step()
    return model(xq)[:, :ways].detach()


def test_each_example_weighs_the_same_in_training_and_in_the_test():
    job = new_job(WIDE)
    job.headline = "as_trained"  # As the plain loop normalises.
    for split, ways, measure in (
        ("test", 3, lambda: job.test().metrics["loss"]),
        ("train", 6, lambda: job.step(1)["loss"].item()),
    ):
        episodes = getattr(job.tasks, split).sample(1, stream(0, split, int(split == "train")))
        expected = F.cross_entropy(adapted_logits(job.model, episodes, ways), episodes.query[1][0])
        assert measure() == pytest.approx(expected.item(), rel=1e-3)


def test_the_run_is_evaluated_and_predicts_at_any_ways_up_to_its_head(tmp_path, capsys):
    assert main(["train", *WIDE, f"hydra.run.dir={tmp_path}"]) == 0
    assert [main(["evaluate", f"run={tmp_path}", f"data.ways={ways}"]) for ways in (2, 6, 7)] == [0, 0, 2]
    assert "head has only data.train_ways = 6" in capsys.readouterr().err

    run = maml.load_run(tmp_path)
    data = checked_config(WIDE).data
    episodes = data.for_training(data.load()).train.sample(1, stream(0, ""))
    support, query = (episodes.support[0][0], episodes.support[1][0]), episodes.query[0][0]
    ours = run.predict(support, query, rounds=1, batch_norm="transductive").probabilities
    expected = adapted_logits(run.learner.model, episodes, 6).softmax(dim=1).float()
    torch.testing.assert_close(ours, expected, rtol=1e-2, atol=1e-4)


def test_fewer_ways_in_training_are_refused(capsys):
    assert main(["train", "data.train_ways=3"]) == 2
    assert "data.ways is 5, and the head has only data.train_ways = 3" in capsys.readouterr().err
