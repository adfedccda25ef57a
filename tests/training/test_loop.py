"""The loop, driven by a job that has nothing to do with meta-learning."""

import io
import json
import math
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from maml import PolicyWarning, UserError
from maml.training.job import Evaluation
from maml.training.updates import NonFinite
from tests.support.counter import Counter, checkpoint, run, scalars
from tests.support.refusing import refusing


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
    assert events.Tensors("result/text_summary")[0].tensor_proto.string_val == [
        b"    Test weight 4.0, with the weights of step 4"
    ]


def test_only_the_headline_of_a_test_gets_charts(tmp_path):
    job = Counter()
    job.test = lambda: Evaluation({"loss": 1.0, "loss_after_0": 2.0}, -1.0, "one", headline=("loss",))
    assert run(job, tmp_path)["test/loss_after_0"] == 2
    tags = EventAccumulator(str(tmp_path)).Reload().Tags()["scalars"]
    assert [tag for tag in tags if tag.startswith("test/")] == ["test/loss"]


class Convolver(Counter):
    """Each step convolves two shapes."""

    def launch(self, step):
        with self.policy:
            for length in (5, 6):
                torch.conv1d(torch.ones(1, 1, length), torch.ones(1, 1, 2))
        return super().launch(step)


def test_tensorboard_counts_routes_and_fallbacks(tmp_path):
    with (
        refusing("CUDNN_STATUS_NOT_SUPPORTED", lambda shape, _: shape.input[-1] == 5),
        pytest.warns(PolicyWarning),
    ):
        run(Convolver(), tmp_path, steps=4, log_every=2)

    for name in ("calls_cudnn", "calls_native", "fallbacks"):
        assert scalars(tmp_path, f"policy/{name}") == {2: 2, 4: 4}
    events = EventAccumulator(str(tmp_path)).Reload()
    assert "policy/calls_contiguous" not in events.Tags()["scalars"]
    shown = events.Tensors("kernels/text_summary")[-1].tensor_proto.string_val[0].decode()
    assert [line[4:] for line in shown.splitlines()] == (tmp_path / "kernels.txt").read_text().splitlines()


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
    with pytest.raises(UserError, match=r"diverged by step 4: model.weight is not finite.*Count slower"):
        run(Counter(diverges_at=4), tmp_path, log_every=100, validate_every=100, checkpoint_every=2)

    assert checkpoint(tmp_path, "last")["model"]["weight"] == 2
    assert not (tmp_path / "result.json").exists()


def _overflow():
    raise NonFinite("the loss is inf")


def test_steps_that_are_not_finite_are_skipped_and_counted(tmp_path, capsys):
    job = Counter(peak=9, during=dict.fromkeys((2, 3, 5, 6), _overflow))
    result = run(job, tmp_path, steps=9, log_every=1, skip_limit=3)

    assert (result["step"], result["train/skipped_steps"], result["test/weight"]) == (9, 4, 5)
    assert scalars(tmp_path, "train/loss") == {1: 1, 4: 2, 7: 3, 8: 4, 9: 5}
    assert scalars(tmp_path, "train/skipped_steps")[9] == 4
    shown = capsys.readouterr().out
    assert "step 2: skipped, as the loss is inf" in shown
    assert "Skipped 4 of 9 steps" in shown


@pytest.mark.parametrize(("steps", "limit", "last"), [(100, 3, 5), (7, 10, 6)])
def test_skipped_steps_in_a_row_end_the_run_with_advice(tmp_path, steps, limit, last):
    job = Counter(during=dict.fromkeys(range(3, 101), _overflow))
    with pytest.raises(UserError, match=rf"diverged by step {last}: the loss is inf.*Count slower"):
        run(job, tmp_path, steps=steps, checkpoint_every=2, skip_limit=limit)
    assert checkpoint(tmp_path, "last")["model"]["weight"] == 2


def test_a_mask_that_was_never_finite_is_saved(tmp_path):
    job = Counter()
    job.state_dict = lambda: {"model": {"weight": job.weight, "mask": torch.tensor(-math.inf)}}
    assert run(job, tmp_path)["step"] == 7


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


@pytest.mark.parametrize(
    ("late", "expected"),
    [(range(3), "cannot hold model.late"), (torch.tensor(complex(0, math.nan)), "model.late is not finite")],
)
def test_a_state_that_turns_unusable_replaces_no_checkpoint(tmp_path, late, expected):
    job = Counter()
    job.state_dict = lambda: {"model": {"weight": job.weight, "late": late if job.weight > 2 else None}}
    with pytest.raises(UserError, match=expected):
        run(job, tmp_path, checkpoint_every=1)
    assert checkpoint(tmp_path, "last")["step"] == 2
