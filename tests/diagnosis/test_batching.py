"""The comparison of batched tasks with the plain loop: it finds faults, and cries wolf at nothing else."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maml
from maml.diagnosis.checking import batching
from tests.support.meta_oracle import Wired, snapshot
from tests.support.misbatched import Misbatched


def batch(*size):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(5, *size, generator=generator), torch.randn(5, 2, generator=generator)


def sandwich(layer):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), layer, nn.Tanh(), nn.Linear(4, 2))


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (Misbatched(1.001), "off by"),
        (Misbatched(3, only=torch.float32), "though not in float64"),
        (Misbatched(torch.nan, only=torch.float32), "not finite"),
        (nn.Sequential(nn.Dropout(), Misbatched(1.1)), "off by"),
    ],
)
def test_check_finds_a_fault_that_only_batching_has(layer, words):
    result = maml.check(sandwich(layer), F.mse_loss, batch(3))
    assert (result.policy.status, result.batched.status, result.ok) == ("ok", "wrong", False)
    assert words in result.batched.message
    assert "tasks_per_batch=1" in str(result)


NOISY = {
    "dropout": nn.Dropout(),
    "noise": Wired(lambda _, x: x + torch.randn_like(x) + torch.rand(x.shape)),
    "drop path": Wired(lambda _, x: x * x.new_empty(len(x), 1).bernoulli_(0.5)),
    "attention": nn.TransformerEncoderLayer(4, 2, 4, dropout=0.5),
    "recurrent": Wired(lambda self, x: self.lstm(x)[0], lstm=nn.LSTM(4, 4, 2, dropout=0.5)),
}


@pytest.mark.parametrize("name", NOISY)
def test_noise_is_no_fault_and_nothing_changes(name):
    model, scale = sandwich(NOISY[name]), torch.ones((), requires_grad=True)
    before, state = snapshot(model), torch.get_rng_state()
    result = maml.check(model, lambda output, y: F.mse_loss(output * scale, y), batch(3))
    assert result.batched.ok, result
    assert snapshot(model) == before
    assert torch.equal(state, torch.get_rng_state())
    assert all(tensor.grad is None for tensor in (scale, *model.parameters()))


@pytest.mark.parametrize("noise", [lambda x: x[torch.randperm(len(x))], lambda x: x * random.random()])
def test_noise_that_cannot_be_held_fixed_is_not_called_a_fault(noise):
    result = maml.check(sandwich(Wired(lambda _, x: noise(x))), F.mse_loss, batch(3))
    assert result.batched.status in ("ok", "inconclusive")
    assert result.ok


def test_a_gap_that_float64_closes_is_a_tie(monkeypatch):
    """A flipped ReLU moves a float32 gradient by some per cent, as this layer does."""
    passes, both = [], batching._loop_and_batch
    monkeypatch.setattr(
        batching, "_loop_and_batch", lambda *a, wide: passes.append(wide) or both(*a, wide=wide)
    )
    assert maml.check(sandwich(Misbatched(1.03, only=torch.float32)), F.mse_loss, batch(3)).batched.ok
    assert passes == [False, True]
