"""What cannot be replayed runs eagerly, once for each call, and says why."""

import contextlib
import cProfile
import ctypes
import functools
import io
import logging
import os
import pathlib
import queue
import random
import sys
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode

import maml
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


def root_or_zero(s, y):
    try:
        return torch.linalg.cholesky(-y.abs().diag())
    except RuntimeError:
        return 0 * y


def with_flags(s, y):
    with torch.backends.cudnn.flags(enabled=False):
        return 2 * y


FUNCTIONS = {
    "reads a tensor's value in Python, as item(), float() and `if tensor` do (test_refusals.py, line": (
        lambda s, y: y if y.sum() > 0 else -y
    ),
    "with tolist()": lambda s, y: y * y.tolist()[0],
    "to make another of it": lambda s, y: torch.tensor([[y[0] > 9]]),
    "to make another of it (torch.stack": lambda s, y: torch.Tensor([y[0] * 0, y[1] * 0]),
    "validate_args=False": lambda s, y: torch.distributions.Normal(y, 1, validate_args=True).rsample(),
    "with numpy()": lambda s, y: torch.from_numpy(np.sin(y.numpy())),
    "selects by a mask": lambda s, y: y[y > 0].sum(),
    "aten::nonzero, whose result's shape": lambda s, y: y.relu().nonzero().sum(),
    "it prints": lambda s, y: print("a step"),
    "uses `file`, a _io.StringIO": lambda s, y: s.file.write("a step"),
    "logs a message": lambda s, y: logging.getLogger(__name__).warning("a step"),
    "reads the clock": lambda s, y: y * (time.time() > 0),
    "draws random numbers from Python or NumPy (": lambda s, y: y * (random.random() < 2),
    "draws random numbers from Python or NumPy": lambda s, y: y * int(s.stream.random() < 0.9),
    "changes `count` in each call": count,
    "changes `history` in each call": lambda s, y: s.history.append(y) or len(s.history),
    "changes a tensor's .data": assign_data,
    "uses `numbers`, an iterator": lambda s, y: y * next(s.numbers),
    "uses `tensors`, an iterator": lambda s, y: sum(y * t for _, t in zip("a", s.tensors, strict=False)),
    "seeds a random generator": reseed,
    "calls torch.serialization.save": lambda s, y: torch.save(y, os.devnull),
    "calls pathlib": lambda s, y: pathlib.Path(__file__).exists(),
    "calls posix.getpid" if os.name == "posix" else "calls nt.getpid": lambda s, y: y * os.getpid(),
    "uses `queue`, a _queue.SimpleQueue": lambda s, y: s.queue.put(y),
    "uses `buffer`, a builtins.bytearray": lambda s, y: y * s.buffer[0],
    "uses `large`, a numpy.ndarray": lambda s, y: y * s.large[0],
    "uses `library`, a ctypes": lambda s, y: y * s.library.value,
    "reads the clock (": lambda s, y: y * (s.clock() > 0),
    "prints (": lambda s, y: list(map(print, "a")) and y,
    "calls threading.Thread": lambda s, y: threading.Thread(target=int).start(),
    "looks at a tensor's memory with data_ptr()": lambda s, y: y * (y.data_ptr() > 0),
    "catches an error of": root_or_zero,
    "which calls torch._C._set_": with_flags,
    "can still be differentiated": lambda s, y: s.model(y),
    "computes with a sparse": lambda s, y: y.to_sparse().to_dense(),
    "make that with fused=True": lambda s, y: (s.model(y).sum().backward(), s.adam.step()),
}


class State:
    def __init__(self):
        self.model, self.count, self.history, self.file = nn.Linear(2, 2), 0, [], io.StringIO()
        self.stream, self.adam = np.random.default_rng(0), torch.optim.Adam(self.model.parameters())
        self.numbers, self.tensors = iter(range(100)), iter(torch.randn(100, 2).unbind())
        self.queue, self.buffer, self.large = queue.SimpleQueue(), bytearray(1), np.ones(2**18)
        self.library, self.clock = ctypes.c_int(2), functools.partial(time.time)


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


def test_under_a_mode_of_the_users():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (2 if func is torch.neg else 1) * func(*args, **kwargs or {})

    negate, x = maml.compile(lambda x: torch.neg(x)), torch.ones(())
    assert [negate(x) for _ in range(3)] == [-1] * 3
    with pytest.warns(maml.PolicyWarning, match="under a function mode"), Doubling():
        result = negate(x)
    assert result == -2


def test_a_setting_that_the_function_leaves_changed():
    switch = maml.compile(lambda: bool(torch.set_grad_enabled(False)))

    def is_switched():
        with torch.enable_grad():
            return switch() and not torch.is_grad_enabled()

    with pytest.warns(maml.PolicyWarning, match="changes one of PyTorch's settings"):
        assert [is_switched() for _ in range(4)] == [True] * 4


@pytest.mark.parametrize("catching", ["try", "suppress"])
def test_an_error_that_first_comes_in_a_replay_reaches_the_handler_and_writes_once(catching):
    def with_try(total, matrix):
        total.add_(1)
        try:
            return torch.linalg.cholesky(matrix)
        except RuntimeError:
            return -matrix

    def with_suppress(total, matrix):
        total.add_(1)
        with contextlib.suppress(RuntimeError):
            return torch.linalg.cholesky(matrix)
        return -matrix

    root, total = maml.compile(with_try if catching == "try" else with_suppress), torch.zeros(())
    with maml.Policy() as policy:
        assert [root(total, torch.full((1, 1), 4.0)) for _ in range(3)] == [2] * 3
        with pytest.warns(maml.PolicyWarning, match="catches an error"):
            assert root(total, torch.full((1, 1), -4.0)) == 4
    assert (total, replays(policy)) == (4, 1)


def test_an_object_whose_state_cannot_be_read():
    class Sealed:
        rate, __dict__ = 2, property(lambda self: 1 / 0)

    double, sealed = maml.compile(lambda x: x * sealed.rate), Sealed()
    with pytest.warns(maml.PolicyWarning, match="uses `sealed`, whose state cannot be read"):
        assert [double(torch.ones(())) for _ in range(3)] == [2] * 3


def test_a_debuggers_trace_function_is_put_back():
    before, hook = sys.gettrace(), lambda *_: None
    sys.settrace(hook)
    try:
        maml.compile(torch.square)(torch.ones(1))
        kept = sys.gettrace()
    finally:
        sys.settrace(before)
    assert kept is hook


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


def test_without_the_private_calls(monkeypatch, fresh_self_tests):
    monkeypatch.delattr(torch.utils._python_dispatch, "_pop_mode_temporarily")
    fresh_self_tests()
    with pytest.warns(maml.PolicyWarning, match="cannot be recorded with PyTorch"):
        assert maml.compile(torch.square)(torch.tensor(3.0)) == 9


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
        assert (sys.getprofile(), _get_current_dispatch_mode(), maml.Policy.current()) == (None, None, policy)
        assert [compiled(x, False) for _ in range(3)] == [1] * 3
    assert replays(policy) == 1


def test_bad_arguments_are_named():
    with pytest.raises(maml.UserError, match="takes a function, not a Tensor"):
        maml.compile(torch.ones(1))
    with pytest.raises(maml.UserError, match=r"backend cannot be 'grpah'\. Did you mean graph"):
        maml.compile(torch.sin, backend="grpah")
