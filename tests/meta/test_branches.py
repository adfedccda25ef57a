"""Tasks go through an `if` on a mask together only if each of them would take the same path alone."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maml
from tests.support.meta_oracle import batching, check_meta_backward
from tests.support.replays import assert_like_eager, replays

pytestmark = pytest.mark.filterwarnings("error::maml.PolicyWarning")

QUESTIONS = {
    "all": lambda mask, x: mask.all(),
    "sum": lambda mask, x: mask.sum() == mask.numel(),
    "item": lambda mask, x: mask.bool().all().item(),
    "in": lambda mask, x: 0 not in mask,
    "an integer": lambda mask, x: mask.min(),
    "is_nonzero": lambda mask, x: torch.is_nonzero(mask.amin((0, 1), keepdim=True)),
    "a cast float": lambda mask, x: mask.double().bool().all(),
    "beside a comparison": lambda mask, x: (x > 0).ndim and mask.all(),
}


class Forked(nn.Module):
    """Its two paths compute different things, so the wrong one cannot go unnoticed."""

    def __init__(self, question=QUESTIONS["all"]):
        super().__init__()
        self.first, self.left, self.right = nn.Linear(3, 3), nn.Linear(3, 1), nn.Linear(3, 1)
        self.question = question

    def forward(self, x, mask):
        x = self.first(x).tanh()
        return self.left(x) if self.question(mask, x) else self.right(x * mask).sin()


def tasks(full, examples=2):
    """One task for each flag, whose mask is all ones if the flag is set."""
    mask = torch.ones(3, examples, len(full), dtype=torch.int64).permute(2, 1, 0)
    mask[:, -1, 1] = torch.tensor(full)
    return (torch.randn(mask.shape), mask), torch.randn(len(full), examples, 1)


def was_divided(policy):
    return any(note.subject == "branches of Forked" for note in policy.report().notes)


@pytest.mark.parametrize("question", QUESTIONS)
@pytest.mark.parametrize(("full", "together"), [([1] * 4, 4), ([0] * 4, 4), ([0, 1, 1, 0], 2)])
def test_tasks_that_agree_stay_together(question, full, together):
    model = Forked(QUESTIONS[question])
    _, policy = check_meta_backward(model, F.mse_loss, tasks(full), tasks(full), steps=2)
    assert batching(policy) == [f"{together} per kernel call"]
    assert was_divided(policy) == (together < 4)


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.usefixtures("lone_tasks_are_batched")
def test_generated_tasks(seed):
    draw = random.Random(seed)
    count, model = draw.choice([1, 2, 3, 7]), Forked(draw.choice([*QUESTIONS.values()]))
    support, query = (tasks(draw.choices([0, 1], k=count), draw.choice([1, 1, 3])) for _ in range(2))
    settings = {"limit": draw.choice([None, 2, 3]), "first_order": draw.random() < 0.3}
    check_meta_backward(model, F.mse_loss, support, query, steps=draw.choice([1, 3]), **settings)


def test_a_model_that_catches_errors_takes_no_wrong_path():
    def careless(mask, x):
        try:
            return bool(mask.all())
        except Exception:
            return False

    _, policy = check_meta_backward(Forked(careless), F.mse_loss, tasks([1, 0, 1]), tasks([1, 0, 1]))
    assert was_divided(policy)


@pytest.mark.parametrize(
    "question",
    [lambda mask, x: x.sum() > 0, lambda mask, x: ((x > 0) & mask.bool()).sum() > 2, lambda mask, x: x.sum()],
)
def test_a_branch_on_floats_runs_task_by_task(question):
    with pytest.warns(maml.PolicyWarning, match="control flow"):
        check_meta_backward(Forked(question), F.mse_loss, tasks([1, 1]), tasks([1, 1]), batched=False)


def test_a_loss_with_side_effects_is_not_run_again():
    loss = maml.Objective(lambda model, batch: F.mse_loss(model(*batch[0]), batch[1]), side_effects=True)
    with pytest.raises(Exception, match="the tasks take different branches"):
        maml.meta_backward(Forked(), loss, tasks([1, 0]), tasks([1, 0]), tasks_per_batch=2)


def scenario_of(patterns, model_of=Forked):
    def scenario(wrap):
        model = model_of()
        step = wrap(lambda support, query: maml.meta_backward(model, F.mse_loss, support, query).loss)
        return model, lambda index: step(tasks(patterns[index]), tasks(patterns[index]))

    return scenario


def test_a_replay_asks_again():
    patterns = [[0, 0]] * 4 + [[1, 1]] * 3 + [[0, 0]]
    assert replays(assert_like_eager(scenario_of(patterns), calls=8)) == 3


def test_a_replay_may_raise_on_a_path_that_is_closed():
    class Guarded(Forked):
        def forward(self, x, mask):
            return self.left(x[:, 3 * (1 - mask[-1])]) if mask.all() else self.right(x)

    assert replays(assert_like_eager(scenario_of([[1, 1]] * 4 + [[0, 0]], Guarded), calls=5)) == 1


def test_tasks_that_differ_end_the_replays():
    patterns = [[0, 0]] * 4 + [[0, 1], [1, 0]]
    assert replays(assert_like_eager(scenario_of(patterns), warns="reads a tensor's values")) == 1
