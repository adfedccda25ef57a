"""What happens to fast weights on CUDA only: these tests tell one function that its tensors are on a GPU."""

import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode

import maml
from maml import Policy
from tests.support.meta_oracle import assert_batched, mse
from tests.support.rnn_case import Reader, reading_tasks, seeded


class SeemingCuda(TorchFunctionMode):
    def __init__(self, caller):
        super().__init__()
        self.caller = caller

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func == torch.Tensor.is_cuda.__get__:
            frame = sys._getframe()
            while frame is not None and frame.f_code.co_name != self.caller:
                frame = frame.f_back
            return frame is not None
        return func(*args, **(kwargs or {}))


@pytest.fixture
def flattened(monkeypatch):
    """The lists of weights that were handed to cuDNN to be moved."""
    calls = []
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda _: True)
    monkeypatch.setattr("torch.backends.cudnn.rnn.get_cudnn_mode", lambda _: 0)
    monkeypatch.setattr(torch, "_use_cudnn_rnn_flatten_weight", lambda: True)
    monkeypatch.setattr(torch, "_cudnn_rnn_flatten_weight", lambda weights, *_: calls.append(weights))
    with SeemingCuda("flatten_parameters"):
        yield calls


def test_one_fast_weight_among_the_modules_own_stops_the_flattening(flattened):
    model, x = Reader("gru"), torch.ones(2, 4, 3)
    fast = {"rnn.weight_hh_l0": model.rnn.weight_hh_l0 * 2}
    flattened.clear()
    with Policy():
        torch.func.functional_call(model, fast, x)
    assert not flattened
    torch.func.functional_call(model, fast, x)
    assert flattened


def test_meta_training_stays_batched_and_moves_no_weight(flattened):
    model, (support, query) = seeded(Reader("lstm")), reading_tasks()
    flattened.clear()
    with Policy() as policy:
        maml.meta_backward(model, mse, support, query, steps=1, lr=0.1)
    assert_batched(policy)
    maml.adapt(model, mse, (support[0][0], support[1][0]), steps=1, lr=0.1)(query[0][0])
    assert not flattened


def test_a_modules_own_weights_are_still_flattened(flattened):
    with Policy():
        model = Reader("lstm")
    assert [list(map(id, weights)) for weights in flattened] == [list(map(id, model.rnn.parameters()))]


def test_other_callers_get_the_real_address():
    tensor = torch.ones(2)
    with Policy():
        address = tensor.data_ptr()
    assert address == tensor.data_ptr() != 0
