import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from maml import Policy, UserError
from tests.support.conv_case import PLAIN, ROUTES, random_tensor
from tests.support.derivatives import assert_near, derivative
from tests.support.dispatch import Recorder


def calls(policy):
    return sum(row.calls for row in policy.report().rows)


def convolve():
    return PLAIN(*PLAIN.operands())


def intercepted():
    return type(convolve().grad_fn).__name__ != "ConvolutionBackward0"


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


class Bystander(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("route", ROUTES)
def test_an_unmodified_model_gives_stocks_second_derivative(route):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        stock = nn.Sequential(
            nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"),
            nn.BatchNorm2d(4),
            nn.ReLU(inplace=True),
            nn.ConvTranspose2d(4, 2, 2, stride=2),
            nn.Flatten(2),
            nn.Conv1d(2, 2, 3, padding="same", groups=2),
        ).double()
    ours, x = copy.deepcopy(stock), random_tensor((3, 2, 4, 4), 0)
    with Policy(route) as policy:
        actual = derivative(lambda *_: ours(x).sin().sum(), list(ours.parameters()), 2)
    assert_near(actual, derivative(lambda *_: stock(x).sin().sum(), list(stock.parameters()), 2), 1e-10)
    assert_near(ours.buffers(), stock.buffers(), 1e-12)
    assert len(policy.report().rows) == 8  # The first layer has no input gradient.


@pytest.mark.parametrize("where", ["later", "another thread", "another policy"])
def test_the_backward_pass_keeps_the_policy_of_its_forward_pass(where):
    x, w, _ = PLAIN.operands()
    with Policy("native") as policy:
        loss = PLAIN(x, w).pow(3).sum()
    other = Policy("cudnn")

    def backward():
        with Recorder() as recorder:
            (dx,) = torch.autograd.grad(loss, x, create_graph=True)
            dx.pow(2).sum().backward()
        return recorder

    if where == "another policy":
        with other:
            recorder = backward()
    else:
        recorder = backward() if where == "later" else on_another_thread(backward)
    assert "bmm" in recorder.names()
    assert not recorder.convolutions()
    assert (calls(policy), calls(other)) == (6, 0)


@pytest.mark.parametrize("backward", [torch.Tensor.backward, torch.autograd.backward])
def test_kernels_are_not_intercepted_again_in_a_backward_pass_inside_the_block(backward):
    x, w, _ = PLAIN.operands()
    with Policy("cudnn") as policy:
        (dx,) = torch.autograd.grad(PLAIN(x, w).pow(3).sum(), x, create_graph=True)
        backward(dx.pow(2).sum())
    assert calls(policy) == 6


def test_a_policy_rules_only_the_thread_that_entered_it():
    with Policy() as policy:
        assert on_another_thread(Policy.current) is not policy
        assert not on_another_thread(intercepted)


def test_threads_can_share_a_policy():
    policy = Policy()

    def work(_):
        with policy:
            return [convolve() for _ in range(10)]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert calls(policy) == 40


@pytest.mark.parametrize("between", [torch.enable_grad, Bystander], ids=["directly", "around another mode"])
@pytest.mark.parametrize("route", ["native", "stock"])
def test_the_innermost_policy_rules(route, between):
    with Policy("cudnn") as outer:
        with between(), Policy(route) as inner:
            assert Policy.current() is inner
            assert intercepted() == (route != "stock")
        assert calls(outer) == 0
        assert Policy.current() is outer
        assert intercepted()
    assert (calls(outer), calls(inner)) == (1, int(route != "stock"))
    assert not intercepted()


def test_a_policy_can_be_entered_again_also_inside_itself():
    policy = Policy()
    for _ in range(2):
        with policy:
            with Policy("stock"), policy:
                convolve()
            convolve()
    assert [row.calls for row in policy.report().rows] == [4]


def test_an_exception_leaves_no_policy_active():
    lasting = Policy.current()
    with pytest.raises(KeyError), Policy("native"), Bystander(), Policy("cudnn"), Policy():
        raise KeyError
    assert Policy.current() is lasting
    assert lasting.route == "auto"
    assert not intercepted()
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_an_unknown_route_lists_the_known_ones():
    with pytest.raises(UserError, match=r"'fast'.*auto, cudnn, contiguous, native, stock"):
        Policy("fast")
