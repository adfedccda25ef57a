"""Compiled functions on a CUDA device. A simulated one captures a graph, and its replay does nothing."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maml
from tests.conftest import _is_simulated
from tests.support.replays import assert_like_eager, remarks, replays
from tests.support.waits import counting_waits

pytestmark = pytest.mark.cuda


def scenario(wrap, p=0.2):
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Dropout(p), nn.Flatten(), nn.Linear(16, 2)
    learner = maml.MetaLearner(nn.Sequential(*layers).to("cuda", torch.float64), inner_lr=0.1)
    step = wrap(lambda support, query: learner.backward(F.mse_loss, support, query))

    def call(index):
        learner.zero_grad(set_to_none=index < 3)
        sets = [[torch.randn(3, 4, *size).double().cuda() for size in ((1, 4, 4), (2,))] for _ in range(2)]
        result = step(*sets)
        for parameter in learner.parameters():
            parameter.data -= 0.1 * parameter.grad
        return vars(result), learner.get_extra_state(), torch.cuda.get_rng_state()

    return learner, call


def test_the_cleaned_graph():
    assert replays(assert_like_eager(scenario, calls=7, tolerance=1e-9), "a cleaned graph") == 3


def test_a_cuda_graph_is_replayed_if_it_gives_the_eager_result_and_never_otherwise():
    warns = "another result when it was replayed as a CUDA graph" if _is_simulated() else None
    # The simulated device cannot draw during a capture.
    captured = partial(scenario, p=0.0) if _is_simulated() else scenario
    policy = assert_like_eager(captured, calls=7, backend="auto", warns=warns, tolerance=1e-9)
    assert remarks(policy, "made a CUDA graph")
    assert replays(policy, "a CUDA graph") == (0 if warns else 3)


def test_a_cuda_graphs_copies_in_and_out(working_graphs):
    assert replays(assert_like_eager(scenario, calls=7, backend="auto", tolerance=1e-9), "a CUDA graph") == 3

    weight = torch.ones(2, device="cuda")
    step = maml.compile(lambda x, row: (x.mul_(weight) + row, x[1:], weight))
    for number in range(1, 8):
        if number == 5:
            weight.data = 2 * weight
        x = torch.full((2, 2), float(number), device="cuda")
        total, view, held = step(x, torch.ones(2, device="cuda").expand(2, 2))
        assert (x == number * weight).all()
        assert (total == x + 1).all()
        assert view.data_ptr() == x[1:].data_ptr()
        assert held is weight


def test_a_replay_does_not_wait():
    model = nn.Linear(2, 2).cuda()
    step, x = maml.compile(lambda x: model(x).sum().backward(), backend="graph"), torch.ones(2, device="cuda")
    with maml.Policy() as policy:
        step(x), step(x), step(x)
        with counting_waits() as waits:
            step(x)
    assert (waits, replays(policy)) == ([], 1)
