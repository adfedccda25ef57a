"""Code that the policy cannot see into: users' Functions, and compiled or scripted modules."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

import maml
from maml import Policy, UserError
from tests.support.conv_case import random_tensor
from tests.support.cube import Cube
from tests.support.derivatives import assert_near, derivative
from tests.support.meta_oracle import Wired, mse, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")

X, Y = random_tensor((3, 2, 4), 0), random_tensor((3, 2, 4), 1)


class OnceCube(Cube):
    backward = staticmethod(once_differentiable(Cube.backward))


class CutCube(Cube):
    @staticmethod
    def backward(ctx, g):
        return Cube.backward(ctx, g).detach()


class Flat(Cube):
    @staticmethod
    def backward(ctx, g):
        return torch.zeros_like(g)


def around(activation):
    torch.manual_seed(0)
    parts = {"first": nn.Conv1d(2, 2, 1), "last": nn.Linear(4, 4), "inner": activation}
    return Wired(lambda self, x: self.last(self.inner(self.first(x))), **parts).double()


def hvp(model):
    return maml.hvp(model, mse, (X, Y), {n: p.detach().cos() for n, p in model.named_parameters()}).values()


def meta_gradient(model, **settings):
    support = torch.stack((X, Y)), torch.stack((Y, X))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*one at a time")
        maml.meta_backward(model, mse, support, support[::-1], steps=2, lr=0.01, **settings)
    return [p.grad for p in model.parameters()]


def penalty(model):
    torch.manual_seed(0)
    return torch.autograd.grad(maml.gradient_penalty(model, X, Y), model.first.weight)


def by_hand(model, order=2):
    return derivative(lambda *_: mse(model(X), Y), list(model.parameters()), order)


def by_func(model):
    return [torch.func.grad(lambda x: torch.func.grad(lambda x: model(x).sum())(x).square().sum())(X)]


CLIENTS = [hvp, meta_gradient, penalty, by_hand, by_func]


@pytest.mark.filterwarnings("error::maml.PolicyWarning")
@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize(
    ("function", "twin"), [(Cube, lambda x: x**3), (Flat, lambda x: x.detach() ** 3 + 0 * x)]
)
def test_a_function_that_is_differentiable_twice_just_works(client, function, twin):
    with Policy():
        assert_near(client(around(function.apply)), client(around(twin)), 1e-10)


@pytest.mark.parametrize("client", CLIENTS)
def test_once_differentiable_is_refused_by_name(client):
    with Policy(), pytest.raises(UserError, match="OnceCube is marked once_differentiable"):
        client(around(OnceCube.apply))


def test_once_differentiable_is_refused_also_as_the_last_operator():
    x = X.clone().requires_grad_()
    with Policy():
        (gradient,) = torch.autograd.grad(OnceCube.apply(x).sum() + x.square().sum(), x, create_graph=True)
    assert_near([gradient], [3 * X**2 + 2 * X], 1e-12)
    with pytest.raises(UserError, match="OnceCube"):
        gradient.sum().backward()


def test_once_differentiable_is_fine_at_first_order():
    twins = around(OnceCube.apply), around(lambda x: x**3)
    assert_near(*(meta_gradient(model, first_order=True) for model in twins), 1e-10)
    with Policy():
        assert_near(*([torch.func.grad(lambda x, m=model: m(x).sum())(X)] for model in twins), 1e-10)


@pytest.mark.parametrize("client", CLIENTS[:4])
def test_a_backward_that_leaves_the_graph_is_refused_by_name(client):
    with Policy(), pytest.raises(UserError, match="CutCube: its backward leaves autograd's graph"):
        client(around(CutCube.apply))


def block():
    torch.manual_seed(1)
    return nn.Sequential(nn.Conv1d(2, 2, 1), nn.Tanh()).double()


def in_place(module):
    module.compile(backend="aot_eager")
    return module


@pytest.mark.parametrize("client", [hvp, meta_gradient])
@pytest.mark.parametrize("compile", [lambda module: torch.compile(module, backend="aot_eager"), in_place])
def test_compiled_modules_run_uncompiled_with_fast_weights(client, compile):
    model = around(compile(block()))
    before = snapshot(model)
    with Policy() as policy:
        assert_near(client(model), client(around(block())), 1e-10)
    assert "torch.compile of inner" in str(policy.report())
    assert snapshot(model) == before


def test_compiled_code_under_a_policy_is_right_once_and_refuses_twice():
    model = around(torch.compile(block(), backend="aot_eager", fullgraph=True))
    with Policy():
        with pytest.raises(UserError, match=r"torch\.compile has no second derivative"):
            penalty(model)
        assert_near(by_hand(model, 1), by_hand(around(block()), 1), 1e-10)


def test_the_eager_backend_is_right_twice():
    with Policy():
        actual = by_hand(around(torch.compile(block(), backend="eager", fullgraph=True)))
    assert_near(actual, by_hand(around(block())), 1e-10)


@pytest.mark.torchscript
@pytest.mark.parametrize("client", CLIENTS[:4])
@pytest.mark.parametrize(
    "convert", [lambda m: torch.jit.script(m), lambda m: torch.jit.trace(m, X)], ids=["script", "trace"]
)
def test_scripted_modules_run_on_stock_derivatives(client, convert):
    with Policy() as policy:
        actual = client(around(convert(block())))
    assert_near(actual, client(around(block())), 1e-10)
    assert "ran outside the policy" in str(policy.report())


@pytest.mark.torchscript
@pytest.mark.parametrize(
    ("layer", "name", "order"),
    [
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), "weight_norm", 2),
        (nn.Hardsigmoid, "hardsigmoid", 2),
        (lambda: nn.LayerNorm(4), "layer_norm", 3),
        (lambda: nn.BatchNorm1d(2), "batch_norm", 3),
    ],
)
def test_a_stock_fault_inside_a_traced_module_is_refused_at_its_order(layer, name, order):
    layer = layer().double()
    traced = around(torch.jit.trace(copy.deepcopy(layer), X, check_trace=False))
    with Policy():
        assert_near(by_hand(traced, order - 1), by_hand(around(layer), order - 1), 1e-7)
        with pytest.raises(UserError, match=f"derivative of {name}.*plain module"):
            by_hand(traced, order)


def test_batch_norm_in_eval_mode_is_not_refused():
    model = around(nn.BatchNorm1d(2).eval())
    with Policy():
        actual = by_hand(model, 3)
    assert_near(actual, by_hand(model, 3), 1e-10)


@pytest.mark.torchscript
def test_a_checkpoint_around_a_scripted_block_recomputes_with_the_fast_weights():
    # As in stock PyTorch, TorchScript cannot be stopped early.
    def wiring(self, x):
        return checkpoint(self.block, x, use_reentrant=False, early_stop=False)

    scripted = torch.jit.script(nn.Linear(4, 4).double())
    plain = nn.Linear(4, 4).double()
    plain.load_state_dict(scripted.state_dict())
    assert_near(meta_gradient(Wired(wiring, block=scripted)), meta_gradient(plain), 1e-10)


def test_a_compiled_function_is_right_or_refused_under_task_batching():
    model = around(torch.compile(lambda x: x.sin() * x, backend="aot_eager"))
    try:
        actual = meta_gradient(model)
    except UserError as error:
        assert "torch.compile" in str(error)  # noqa: PT017
    else:
        assert_near(actual, meta_gradient(around(lambda x: x.sin() * x)), 1e-10)
