"""Which calls get the time loop, and what the report says."""

import re

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from maml import Policy, PolicyWarning
from tests.support.conv_case import random_tensor
from tests.support.derivatives import assert_near
from tests.support.dispatch import Recorder, has_onednn
from tests.support.rnn_case import DEEP, RnnCase, remarks, seeded

needs_onednn = pytest.mark.skipif(not has_onednn(), reason="needs oneDNN")


class Refusing(Recorder):
    def __init__(self, text):
        super().__init__()
        self.text = text

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "rnn" in func.__name__:
            raise RuntimeError(self.text)
        return super().__torch_dispatch__(func, types, args, kwargs)


@needs_onednn
@pytest.mark.parametrize(
    ("grad_mode", "weights", "inputs", "purpose"),
    [
        (False, True, True, "no gradient can be asked for"),
        (True, False, False, "no gradient can be asked for"),
        (True, False, True, "for the first derivative too"),
        (True, True, False, "for the first derivative too"),
    ],
)
def test_the_vendor_kernel_runs_with_and_without_gradients(grad_mode, weights, inputs, purpose):
    layer, x = nn.LSTM(3, 4, 2).requires_grad_(weights), torch.ones(5, 2, 3, requires_grad=inputs)
    with Policy() as policy, torch.set_grad_enabled(grad_mode), Recorder() as recorder:
        layer(x)
    assert "mkldnn_rnn_layer" in recorder.names()
    (note,) = policy.report().notes
    assert note.subject == "LSTM 3 -> 4, 2 layers"
    assert note.remark == f"kept oneDNN's RNN: {purpose}"


@pytest.mark.parametrize(("kind", "form"), [("gru", "dense"), ("lstm", "packed"), ("lstm", "cell")])
def test_the_report_names_no_vendor_where_none_ran(kind, form):
    case = RnnCase(kind, form, dtype=torch.float32)
    with Policy() as policy, torch.no_grad(), Recorder() as recorder:
        case(*case.inputs)
    assert "mkldnn_rnn_layer" not in recorder.names()
    assert remarks(policy)[0].startswith("kept PyTorch's")


@needs_onednn
def test_a_refused_vendor_kernel_gives_way_to_the_loop_but_a_fault_does_not():
    exact, case = RnnCase("lstm"), RnnCase("lstm", dtype=torch.float32)
    with Policy(), torch.no_grad():
        with (
            Refusing("could not create a primitive descriptor"),
            pytest.warns(PolicyWarning, match="refused"),
        ):
            actual = case(*case.inputs)
        with Refusing("CUDA error: an illegal memory access"), pytest.raises(RuntimeError, match="illegal"):
            case(*case.inputs)
    assert_near(actual, exact(*exact.inputs), 1e-6)


@pytest.mark.parametrize("form", ["dense", "batch_first", "packed"])
def test_dropout_masks_do_not_depend_on_grad_mode(form):
    case = RnnCase("lstm", form, DEEP, training=True, dtype=torch.float32)
    with Policy() as policy:
        looped = case(*case.inputs)
        with torch.no_grad():
            assert_near(case(*case.inputs), looped, 1e-6)
    assert sorted(remark.split()[0] for remark in remarks(policy)) == ["kept", "time"]


def test_keyword_calls():
    layer, x, h = seeded(nn.GRU(3, 4)), random_tensor((2, 2, 3), 0), random_tensor((1, 2, 4), 1)
    settings = {"hx": h, "params": list(layer.parameters()), "has_biases": True, "num_layers": 1}
    settings |= {"dropout": 0.0, "train": False, "bidirectional": False}
    output, state = layer(x, h)
    with Policy() as policy:
        dense = torch.gru(input=x, batch_first=False, **settings)
        packed = torch.gru(x.flatten(0, 1), torch.tensor([2, 2]), **settings)
    assert_near([*dense, *packed], [output, state, output.flatten(0, 1), state], 1e-13)
    assert [note.subject for note in policy.report().notes] == ["GRU 3 -> 4", "GRU 3 -> 4, packed"]


def _packed(features=3, sizes=(2, 2, 1)):
    return PackedSequence(torch.ones(5, features), torch.tensor(sizes))


@pytest.mark.parametrize(
    "call",
    [
        lambda: nn.GRU(3, 4)(torch.ones(0, 2, 3)),
        lambda: nn.GRU(3, 4)(torch.ones(2, 2, 3), torch.ones(1, 2, 4, dtype=torch.float64)),
        lambda: nn.LSTM(3, 4)(_packed(features=5)),
        lambda: nn.LSTM(3, 4)(_packed(sizes=(2, 2, 2))),
        lambda: nn.LSTM(3, 4)(_packed(), (torch.ones(2, 2, 4), torch.ones(2, 2, 4))),
        lambda: nn.GRUCell(3, 4)(torch.ones(2, 3), torch.ones(1, 4)),
        lambda: nn.LSTMCell(3, 4)(torch.ones(2, 3), (torch.ones(2, 4), torch.ones(2, 1))),
        lambda: nn.RNNCell(3, 4)(torch.ones(2, 5)),
    ],
)
def test_an_invalid_call_gets_pytorchs_own_error(call):
    with pytest.raises(RuntimeError) as stock:
        call()
    with Policy() as policy, pytest.raises(RuntimeError, match=re.escape(str(stock.value))):
        call()
    assert not remarks(policy)


@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_a_trace_holds_for_other_lengths():
    layer, longer = nn.GRU(3, 4), torch.ones(5, 2, 3)
    with Policy():
        traced = torch.jit.trace(layer, longer[:2], check_trace=False)
    assert_near(traced(longer), layer(longer), 1e-6)
