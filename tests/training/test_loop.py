"""The loop, driven by a job that has nothing to do with meta-learning."""

import io
import json
import math
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from maml.errors import PolicyWarning, UserError
from maml.policy.policy import Policy
from maml.training.job import Evaluation
from maml.training.loop import Schedule, run_job
from maml.training.run_folder import RunFolder
from tests.support.refusing import refusing


class Counter:
    """Its one weight is the number of steps taken, and it is at its best at ``peak``."""

    description = "a counter"
    unit = "beans"
    units_per_step = 3
    divergence_advice = "Count slower."

    def __init__(self, peak=4, diverges_at=None):
        self.policy = Policy()
        self.weight = torch.zeros(())
        self.peak, self.diverges_at = peak, diverges_at
        self.draws = []

    def step(self, step):
        self.weight = self.weight + (math.nan if step == self.diverges_at else 1)
        self.draws.append(torch.rand(()).item())
        return {"loss": self.weight, **({"rare": 10 * self.weight} if step % 3 == 0 else {})}

    def validate(self):
        torch.rand(5)
        weight = self.weight.item()
        return Evaluation({"weight": weight}, -abs(weight - self.peak), f"weight {weight}", {"data": "beans"})

    test = validate

    def pictures(self):
        return {"bean": torch.zeros(3, 4, 4, dtype=torch.uint8)}

    def state_dict(self):
        return {"model": {"weight": self.weight}}

    def load_state_dict(self, state):
        self.weight = state["model"]["weight"]


def run(job, path, steps=7, log_every=3, validate_every=2, checkpoint_every=5):
    folder = RunFolder(path)
    folder.claim("note: <b>*as typed*</b>\n")
    schedule = Schedule(steps, log_every, validate_every, checkpoint_every)
    config = {"trainer": {"steps": steps}, "sizes": [1, 2], "root": None}
    return run_job(job, schedule, folder, config=config, seed=0, device=torch.device("cpu"))


def checkpoint(path, name):
    return torch.load(path / "checkpoints" / f"{name}.pt", weights_only=True)


def scalars(path, tag):
    return {event.step: event.value for event in EventAccumulator(str(path)).Reload().Scalars(tag)}


def test_the_best_weights_are_tested_and_the_last_are_kept(tmp_path):
    result = run(Counter(peak=4), tmp_path)

    assert json.loads((tmp_path / "result.json").read_text()) == result
    assert (result["step"], result["best_step"], result["test/weight"]) == (7, 4, 4)
    best, last = checkpoint(tmp_path, "best"), checkpoint(tmp_path, "last")
    assert (best["step"], best["model"]["weight"]) == (4, 4)
    assert (last["step"], last["model"]["weight"], last["best_step"]) == (7, 7, 4)
    assert (last["format_version"], last["config"]["trainer"]) == (1, {"steps": 7})


def test_each_chore_keeps_its_own_period_and_follows_the_last_step(tmp_path):
    run(Counter(), tmp_path, steps=10, log_every=4, validate_every=8, checkpoint_every=100)

    assert scalars(tmp_path, "validation/weight") == {8: 8, 10: 10}
    assert scalars(tmp_path, "train/loss") == {4: 2.5, 8: 6.5, 10: 9.5}
    assert scalars(tmp_path, "train/rare") == {4: 30, 8: 60, 10: 90}
    assert list(scalars(tmp_path, "train/beans_per_second")) == [4, 8, 10]


def test_tensorboard_gets_pictures_text_and_hyperparameters(tmp_path):
    run(Counter(), tmp_path)

    events = EventAccumulator(str(tmp_path)).Reload()
    assert events.Tags()["images"] == ["validation/bean"]
    assert "kernels/text_summary" in events.Tags()["tensors"]
    assert events.Tensors("config/text_summary")[0].tensor_proto.string_val == [
        b"    note: <b>*as typed*</b>"
    ]
    assert b"trainer.steps" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    assert scalars(tmp_path, "test/weight") == {7: 4}


def test_only_the_headline_of_a_test_gets_charts(tmp_path):
    job = Counter()
    job.test = lambda: Evaluation({"loss": 1.0, "loss_after_0": 2.0}, -1.0, "one", headline=("loss",))
    assert run(job, tmp_path)["test/loss_after_0"] == 2
    tags = EventAccumulator(str(tmp_path)).Reload().Tags()["scalars"]
    assert [tag for tag in tags if tag.startswith("test/")] == ["test/loss"]


class Convolver(Counter):
    """Each step convolves two shapes."""

    def step(self, step):
        with self.policy:
            for length in (5, 6):
                torch.conv1d(torch.ones(1, 1, length), torch.ones(1, 1, 2))
        return super().step(step)


def test_tensorboard_counts_routes_and_fallbacks(tmp_path):
    with (
        refusing("CUDNN_STATUS_NOT_SUPPORTED", lambda shape, _: shape.input[-1] == 5),
        pytest.warns(PolicyWarning),
    ):
        run(Convolver(), tmp_path, steps=4, log_every=2)

    for name in ("calls_cudnn", "calls_native", "fallbacks"):
        assert scalars(tmp_path, f"policy/{name}") == {2: 2, 4: 4}
    assert scalars(tmp_path, "policy/calls_contiguous") == {2: 0, 4: 0}


def test_no_steps_tests_the_initial_weights(tmp_path):
    result = run(Counter(), tmp_path, steps=0)
    assert (result["step"], result["test/weight"]) == (0, 0)


def test_a_steps_random_numbers_do_not_depend_on_validation(tmp_path):
    often, never = Counter(), Counter()
    before = torch.get_rng_state()
    run(often, tmp_path / "often", validate_every=1)
    run(never, tmp_path / "never", validate_every=100)

    assert often.draws == never.draws
    assert len(set(often.draws)) == 7
    assert torch.equal(torch.get_rng_state(), before)


def test_divergence_stops_the_run_before_it_reaches_a_checkpoint(tmp_path):
    with pytest.raises(UserError, match=r"diverged by step 4: loss is nan.*Count slower"):
        run(Counter(diverges_at=4), tmp_path, log_every=100, validate_every=100, checkpoint_every=2)

    assert checkpoint(tmp_path, "last")["model"]["weight"] == 2
    assert not (tmp_path / "result.json").exists()


def test_a_score_that_is_not_a_number_still_ends_in_valid_json(tmp_path):
    job = Counter(peak=math.nan)
    job.test = lambda: Evaluation({"loss": math.nan}, math.nan, "nothing")
    run(job, tmp_path)
    assert json.loads((tmp_path / "result.json").read_text())["test/loss"] is None


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_a_bar_only_on_a_terminal(tmp_path, monkeypatch, terminal):
    class Screen(io.StringIO):
        def isatty(self):
            return terminal

    monkeypatch.setattr(sys, "stdout", Screen())
    run(Counter(), tmp_path)

    shown = sys.stdout.getvalue()
    assert ("\r" in shown) == terminal
    for expected in ("7/7", " left", "beans/s", "Test weight 4.0", "data: beans", str(tmp_path)):
        assert expected in shown
