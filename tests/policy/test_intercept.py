"""Hooks, tensor subclasses, grad modes, autocast and threads under a policy."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import maml
from maml import Policy, UserError
from tests.support.conv_case import PLAIN, random_tensor
from tests.support.derivatives import assert_near, derivative, stock_differentiates_in_inference_mode
from tests.support.meta_oracle import Wired, check_meta_backward, mse

X = random_tensor((3, 2, 4), 0)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.Tanh(), nn.Conv1d(2, 2, 1)).double()


@pytest.mark.filterwarnings("error::maml.PolicyWarning")
def test_hooks_fire_as_in_stock_over_a_graph_that_is_walked_three_times():
    def run():
        model, x, seen = network(), X.clone().requires_grad_(), []
        model[0].register_forward_hook(lambda module, inputs, output: output * 2)
        model[3].register_full_backward_hook(lambda module, inputs, outputs: seen.append(inputs[0].clone()))
        model[0].weight.register_hook(lambda gradient: seen.append(gradient.clone()))
        logits = model(x)
        logits.register_hook(lambda gradient: seen.append(gradient.clone()))
        logits.retain_grad()
        loss = logits.sin().sum()
        loss.backward(retain_graph=True)
        (dx,) = torch.autograd.grad(loss, x, create_graph=True)
        (loss + dx.square().sum()).backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()
        return *seen, logits.grad, x.grad, *(p.grad for p in model.parameters())

    with Policy():
        actual = run()
    assert_near(actual, run(), 1e-10)


def test_saved_tensor_hooks_stay_in_place_and_in_order():
    packed = []

    def hooks(name):
        return torch.autograd.graph.saved_tensors_hooks(
            lambda t: packed.append(name) or t.detach(), lambda t: t
        )

    with Policy(), hooks("outer"):
        with hooks("inner"):
            PLAIN(*PLAIN.operands())
        PLAIN(*PLAIN.operands())
    assert packed == ["inner", "inner", "outer", "outer"]


def test_a_plain_subclass_is_routed_and_keeps_its_type():
    class Tagged(torch.Tensor):
        pass

    def loss(x, w, bias):
        y = PLAIN(x.as_subclass(Tagged), w, bias)
        assert type(y) is Tagged
        return y.sin().sum()

    with Policy("native") as policy:
        actual = derivative(loss, PLAIN.operands(), 2)
    assert_near(actual, derivative(loss, PLAIN.operands(), 2), 1e-10)
    assert len({row.direction for row in policy.report().rows}) == 3


def test_a_subclass_with_its_own_convolution_keeps_it():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            return result * 2 if func is F.conv2d else result

    x, w, _ = PLAIN.operands()
    with Policy() as policy:
        actual = PLAIN(x, w.as_subclass(Doubling))
    assert_near([actual], [2 * PLAIN(x, w)], 1e-12)
    assert "Doubling has its own __torch_function__" in str(policy.report())


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_without_gradients_and_with_them_afterwards(mode):
    ours, stock = network(), network()
    with Policy() as policy:
        with mode():
            y = ours(X)
            assert (y.requires_grad, y.is_inference()) == (False, mode is torch.inference_mode)
        actual = derivative(lambda *_: ours(X).sin().sum(), list(ours.parameters()), 2)
    assert_near([y], [stock(X)], 1e-12)
    assert_near(actual, derivative(lambda *_: stock(X).sin().sum(), list(stock.parameters()), 2), 1e-10)
    assert_near(ours.buffers(), stock.buffers(), 1e-12)
    assert policy.report().rows


def test_autocast_is_repeated_in_a_checkpoint_and_holds_under_transforms():
    model, x = network()[::3].float(), X.float().requires_grad_()
    with Policy(), torch.autocast("cpu"):
        outputs = model(x), checkpoint(model, x, use_reentrant=False)
        mapped = torch.func.vmap(torch.func.grad(lambda x: model(x).float().square().sum()))(x)
    plain, recomputed = (torch.autograd.grad(y.float().square().sum(), x) for y in outputs)
    assert {y.dtype for y in outputs} == {torch.bfloat16}
    assert_near(recomputed, plain, 0)
    assert_near([mapped], plain, 3e-2)


def test_threads_adapt_checkpointed_models_under_policies_of_their_own():
    def work(pair):
        model, route = pair
        with Policy(route) as policy:
            fast = maml.adapt(model, mse, (X, X.cos()), steps=2)
            gradients = torch.autograd.grad(fast(X).sin().sum(), list(model.parameters()))
        assert {row.route for row in policy.report().rows} == {route}
        return gradients

    def wiring(self, x):
        return checkpoint(self.body, x, use_reentrant=False)

    jobs = [(Wired(wiring, body=network()), route) for route in ("native", "cudnn", "contiguous")]
    # Made first, since a checkpoint in any thread rewinds the random stream from which `network` draws.
    expected = work((network(), "native"))
    with ThreadPoolExecutor(3) as pool:
        for actual in pool.map(work, jobs):
            assert_near(actual, expected, 1e-9)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_direct_call_of_torch_convolution_is_batched_over_tasks(transposed):
    def wiring(self, x):
        return torch.convolution(x, self.weight, self.bias, [1], [1], [1], transposed, [0], groups=2).tanh()

    weight, bias = nn.Parameter(random_tensor((2, 1, 3), 1)), nn.Parameter(random_tensor((2,), 2))
    support = torch.stack((X, X.cos())), torch.stack((X.sin(), X))
    _, policy = check_meta_backward(
        Wired(wiring, weight=weight, bias=bias), mse, support, support[::-1], steps=2
    )
    assert all("groups=4" in str(row.shape) for row in policy.report().rows)


def test_a_counter_lasts_from_step_to_step_as_an_attribute_or_a_buffer():
    seen = []

    def wiring(self, x):
        self.plain += 1
        self.kept += 1
        seen.append((self.plain, int(self.kept)))
        return self.body(x)

    model = Wired(wiring, body=network(), plain=0, kept=nn.Buffer(torch.tensor(0)))
    maml.adapt(model, mse, (X, X), steps=2)(X)
    assert seen == [(1, 1), (2, 2), (3, 3)]
    assert (model.plain, model.kept) == (0, 0)


DERIVATIVES = {
    "grad": lambda f, x: torch.func.grad(f)(x),
    "vjp": lambda f, x: torch.func.vjp(f, x)[1](torch.ones(()))[0],
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (torch.ones(()),))[1],
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "jacfwd": lambda f, x: torch.func.jacfwd(f)(x),
    "vmap of grad": lambda f, x: torch.vmap(torch.func.grad(f))(x[None])[0],
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_a_derivative_in_inference_mode_is_right_or_refused(name):
    stock_is_right = stock_differentiates_in_inference_mode()
    with Policy(), torch.inference_mode():
        if stock_is_right:
            assert DERIVATIVES[name](torch.square, torch.tensor(3.0)) == 6
        else:
            with pytest.raises(UserError, match="gives zero for every derivative"):
                DERIVATIVES[name](torch.square, torch.tensor(3.0))


def test_a_transform_that_stays_in_inference_mode_is_refused(monkeypatch):
    # As PyTorch 2.11 does.
    monkeypatch.setattr(torch, "inference_mode", lambda mode: nullcontext())
    monkeypatch.setattr(torch, "is_inference_mode_enabled", lambda: True)
    with Policy(), pytest.raises(UserError, match=r"Use torch\.no_grad\(\) instead"):
        torch.func.grad(torch.square)(torch.tensor(3.0))


def test_inference_mode_is_no_obstacle_inside_a_derivative_or_without_one():
    def scaled(x):
        with torch.inference_mode():
            factor = float(torch.ones(2).sum())
        return x * factor

    with Policy():
        assert torch.func.grad(scaled)(torch.tensor(3.0)) == 2
        with torch.inference_mode():
            assert torch.vmap(torch.square)(torch.tensor([3.0]).requires_grad_(False)) == 9
