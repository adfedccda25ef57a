"""An autograd Function whose backward calls its module again finds the fast weights there."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maml
from maml import torch_private
from tests.support.meta_oracle import TOLERANCE, Wired, reference, regression_tasks, snapshot


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, module, x, *weights):
        ctx.module = module
        ctx.save_for_backward(x, *weights)
        return module(x)

    @staticmethod
    def backward(ctx, g):
        twice, inputs = torch.is_grad_enabled(), ctx.saved_tensors
        with torch.enable_grad():
            x = inputs[0].view_as(inputs[0])
            y = ctx.module(x)
        return None, *torch.autograd.grad(y, (x, *inputs[1:]), g, create_graph=twice, materialize_grads=True)


class WithSetup(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(module, x, *weights):
        return F.linear(x * module.gain, *weights).tanh()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.module = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    backward = Recompute.backward


def network(apply):
    def wiring(self, x):
        self.block.gain = 0.5  # Set for this pass, and read again in the backward pass.
        self.last = apply(self.block, self.first(x))
        return self.head(self.last)

    torch.manual_seed(0)
    block = Wired(lambda self, x: self.layer(x * self.gain).tanh(), layer=nn.Linear(4, 4))
    return Wired(wiring, first=nn.Linear(3, 4), block=block, head=nn.Linear(4, 2)).double()


def through(function):
    return network(lambda block, x: function.apply(block, x, *block.parameters()))


def tasks():
    return [(x.double(), y.double()) for x, y in regression_tasks((3,), tasks=2)]


@pytest.mark.parametrize("first_order", [True, False])
@pytest.mark.parametrize("function", [Recompute, WithSetup])
def test_the_meta_gradient_is_that_of_the_plain_block(function, first_order):
    model, plain, (support, query) = through(function), network(lambda block, x: block(x)), tasks()
    settings, before = {"steps": 2, "lr": 0.3, "first_order": first_order}, snapshot(model)
    losses, _ = reference(plain, F.mse_loss, support, query, **settings)
    expected = torch.autograd.grad(losses.mean(), list(plain.parameters()))
    with maml.Policy(), pytest.warns(maml.PolicyWarning, match="one at a time"):
        maml.meta_backward(model, F.mse_loss, support, query, **settings)
    torch.testing.assert_close([p.grad for p in model.parameters()], list(expected), **TOLERANCE)

    model.zero_grad()
    for task in range(2):
        fast = maml.adapt(model, F.mse_loss, (support[0][task], support[1][task]), **settings)
        (F.mse_loss(fast(query[0][task]), query[1][task]) / 2).backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], list(expected), **TOLERANCE)
    assert snapshot(model) == before


def test_a_function_from_before_the_pass_keeps_the_models_own_weights():
    def gradients(model):
        model.block.gain, (x, y) = 0.5, (t[0] for t in tasks()[0])
        features = model.wiring(model, x)
        fast = maml.adapt(model, F.mse_loss, (x, y), lr=0.3, first_order=True)
        return torch.autograd.grad(fast(torch.cat([features, x[:, :1]], 1)).sum(), list(model.parameters()))

    expected = gradients(network(lambda block, x: block(x)))
    torch.testing.assert_close(gradients(through(Recompute)), expected, **TOLERANCE)


def test_the_graph_is_freed_though_the_model_stores_its_output():
    model, (x, y) = through(Recompute), (t[0] for t in tasks()[0])
    gc.disable()
    try:
        fast = maml.adapt(model, F.mse_loss, (x, y), first_order=True)
        weight, output = weakref.ref(fast.params["block.layer.weight"]), fast(x)
        del fast
        assert weight() is not None
        del output
        assert weight() is None
    finally:
        gc.enable()


def test_a_neural_ode_adapts_by_the_adjoint_method():
    odes = pytest.importorskip("torchdiffeq")

    def gradient(solve):
        torch.manual_seed(0)
        field = Wired(lambda self, t, h: self.layer(h).tanh(), layer=nn.Linear(3, 3))
        times, options = torch.tensor([0.0, 1.0]).double(), {"method": "rk4", "options": {"step_size": 0.1}}
        model = Wired(lambda self, x: solve(self.field, x, times, **options)[1, :, :2], field=field).double()
        maml.meta_backward(model, F.mse_loss, *tasks(), steps=2, first_order=True, tasks_per_batch=1)
        return field.layer.weight.grad

    torch.testing.assert_close(gradient(odes.odeint_adjoint), gradient(odes.odeint), rtol=1e-4, atol=1e-6)


def test_it_is_refused_where_pytorch_does_not_let_us_in(monkeypatch, fresh_self_tests):
    monkeypatch.setattr(torch_private.graph, "setattr", lambda *arguments: None, raising=False)
    with pytest.raises(maml.UserError, match="cannot give fast weights to the backward pass"):
        maml.adapt(through(Recompute), F.mse_loss, tuple(t[0] for t in tasks()[0]))


@pytest.mark.filterwarnings("ignore::maml.PolicyWarning")
def test_the_backward_pass_has_the_modes_of_a_learners_evaluation():
    def losses(apply):
        model = network(apply)
        model.block.layer = nn.Sequential(nn.Dropout(), model.block.layer, nn.BatchNorm1d(4).double())
        return maml.MetaLearner(model).evaluate(F.mse_loss, *tasks(), batch_norm="frozen").step_losses

    found = losses(lambda block, x: Recompute.apply(block, x, *block.parameters()))
    torch.testing.assert_close(found, losses(lambda block, x: block(x)), **TOLERANCE)
