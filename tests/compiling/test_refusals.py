"""What cannot be replayed runs eagerly, once for each call, and says why."""

import cProfile
import io
import logging
import random
import sys
import time

import numpy as np
import pytest
import torch
from torch import nn

import maml
from maml import torch_private
from maml.compiling import backends
from tests.support.replays import assert_like_eager, replays


def count(s, y):
    s.count += 1
    return y * s.count


def assign_data(s, y):
    s.model.bias.data = s.model.bias.data + 1
    return y


def reseed(s, y):
    torch.manual_seed(3)
    return y + torch.rand(2)


FUNCTIONS = {
    "reads a tensor's value in Python, as item(), float() and `if tensor` do (test_refusals.py, line": (
        lambda s, y: y if y.sum() > 0 else -y
    ),
    "with tolist()": lambda s, y: y * y.tolist()[0],
    "with numpy()": lambda s, y: torch.from_numpy(np.sin(y.numpy())),
    "selects by a mask": lambda s, y: y[y > 0].sum(),
    "aten::nonzero, whose result's shape": lambda s, y: y.relu().nonzero().sum(),
    "it prints": lambda s, y: print("a step"),
    "writes to a file": lambda s, y: s.file.write("a step"),
    "logs a message": lambda s, y: logging.getLogger(__name__).warning("a step"),
    "reads the clock": lambda s, y: y * (time.time() > 0),
    "draws random numbers from Python or NumPy.": lambda s, y: y * (random.random() < 2),
    "draws random numbers from Python or NumPy": lambda s, y: y * int(s.stream.random() < 0.9),
    "changes `count` in each call": count,
    "changes `history` in each call": lambda s, y: s.history.append(y) or len(s.history),
    "changes a tensor's .data": assign_data,
    "did other work in its second call": lambda s, y: y * next(s.numbers),
    "did other work in its second call than": lambda s, y: y * next(s.tensors),
    "gave another result when it was replayed": reseed,
    "can still be differentiated": lambda s, y: s.model(y),
    "computes with a sparse": lambda s, y: y.to_sparse().to_dense(),
    "make that with fused=True": lambda s, y: (s.model(y).sum().backward(), s.adam.step()),
}


class State:
    def __init__(self):
        self.model, self.count, self.history, self.file = nn.Linear(2, 2), 0, [], io.StringIO()
        self.stream, self.adam = np.random.default_rng(0), torch.optim.Adam(self.model.parameters())
        self.numbers, self.tensors = iter(range(100)), iter(torch.randn(100, 2).unbind())


@pytest.mark.parametrize("reason", FUNCTIONS)
def test_it_runs_eagerly_and_says_why(reason):
    def scenario(wrap):
        state, function = State(), FUNCTIONS[reason]
        step = wrap(lambda x: function(state, x.sin()))
        return state.model, lambda index: step(torch.randn(2))

    assert not replays(assert_like_eager(scenario, warns=reason))


def test_a_result_that_cannot_be_rebuilt():
    with pytest.warns(maml.PolicyWarning, match="returns a Normal"):
        assert maml.compile(lambda x: torch.distributions.Normal(x, x, False))(torch.ones(1)).mean == 1


def test_a_list_that_is_an_argument_gets_every_entry():
    append = maml.compile(lambda x, found: found.append(2 * x))
    with pytest.warns(maml.PolicyWarning, match="changes a list"):
        lists = [(found := [], append(torch.ones(1), found))[0] for _ in range(4)]
    assert lists == [[2]] * 4


def test_a_backward_pass_into_the_callers_graph():
    def scenario(wrap):
        body, step = nn.Linear(2, 2), wrap(lambda features: features.square().sum().backward())
        return body, lambda index: step(body(torch.randn(2)).tanh())

    assert not replays(assert_like_eager(scenario, warns="a graph that was built before the call"))


def test_under_a_transform():
    with pytest.warns(maml.PolicyWarning, match="under a transform"):
        assert torch.func.grad(maml.compile(torch.square))(torch.tensor(3.0)) == 6


def test_under_a_profiler_it_waits_to_be_recorded():
    square, x = maml.compile(lambda x: x * x), torch.tensor(3.0)
    sys.setprofile(hook := lambda *_: None)
    try:
        with pytest.warns(maml.PolicyWarning, match="profiler"):
            result = square(x)
        kept = sys.getprofile()
    finally:
        sys.setprofile(None)
    assert (result, kept) == (9, hook)
    with maml.Policy() as policy:
        square(x), square(x)
        assert cProfile.Profile().runcall(square, x) == 9
    assert replays(policy) == 1


def test_without_the_private_calls(monkeypatch, fresh_proofs):
    monkeypatch.delattr(torch.utils._python_dispatch, "_pop_mode_temporarily")
    fresh_proofs()
    with pytest.warns(maml.PolicyWarning, match="cannot be recorded with PyTorch"):
        assert maml.compile(torch.square)(torch.tensor(3.0)) == 9


def spoil_result(run, *inputs):
    first, *rest = run(*inputs)
    return 1.1 * first, *rest


def spoil_gradient(run, *inputs):
    *rest, last = run(*inputs)
    return *rest, 1.5 * last


def skip_writes(run, *inputs):
    return run(*(tensor.clone() for tensor in inputs))


def draw_more(run, *inputs):
    return run(*inputs), torch.rand(1)


@pytest.mark.parametrize(
    "fault", [spoil_result, spoil_gradient, skip_writes, draw_more, lambda run, *_: 1 / 0]
)
def test_a_replay_that_differs_is_dropped_and_leaves_no_trace(fault, monkeypatch):
    def faulty(program, right=backends.as_graph):
        run = right(program)
        return lambda *inputs: fault(run, *inputs)[0] if fault is draw_more else fault(run, *inputs)

    def scenario(wrap):
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(0.1))

        @wrap
        def step(x):
            (loss := model(x).exp().sum()).backward()
            return loss

        return model, lambda index: (model.zero_grad(), step(torch.randn(8, 2)))

    monkeypatch.setattr(backends, "as_graph", faulty)
    assert not replays(assert_like_eager(scenario, warns="when it was replayed as a cleaned graph"))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_while_recording_is_the_users_own_and_leaves_nothing_switched_on(error):
    def step(x, fails):
        if fails:
            raise error
        return x + 1

    compiled, x = maml.compile(step), torch.zeros(1)
    with maml.Policy() as policy:
        with pytest.raises(error):
            compiled(x, True)
        assert (sys.getprofile(), torch_private.dispatch_modes(), maml.Policy.current()) == (None, [], policy)
        assert [compiled(x, False) for _ in range(3)] == [1] * 3
    assert replays(policy) == 1


def test_bad_arguments_are_named():
    with pytest.raises(maml.UserError, match="takes a function, not a Tensor"):
        maml.compile(torch.ones(1))
    with pytest.raises(maml.UserError, match=r"backend cannot be 'grpah'\. Did you mean graph"):
        maml.compile(torch.sin, backend="grpah")
