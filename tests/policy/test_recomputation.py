"""Activation checkpointing inside the user's model. The oracle is the same model without it."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential, create_selective_checkpoint_contexts

import maml
from maml import Policy, UserError
from tests.support.conv_case import random_tensor
from tests.support.derivatives import assert_near, derivative
from tests.support.dispatch import Recorder
from tests.support.meta_oracle import Wired, batching, mse, snapshot

X, Y = random_tensor((3, 2, 4), 0), random_tensor((3, 2, 4), 1)
keep = partial(checkpoint, use_reentrant=False)


def offloaded(block, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda t: t):
        x = block[0](x)
    return block[1:](x)


WIRINGS = {
    "block": lambda self, x: keep(self.block, self.stem(x)),
    "everything": lambda self, x: keep(lambda x: self.block(self.stem(x)), x),
    "sequential": lambda self, x: checkpoint_sequential(self.block, 3, self.stem(x), use_reentrant=False),
    "nested": lambda self, x: keep(lambda x: keep(self.block, keep(self.stem, x)), x),
    "other hooks inside": lambda self, x: keep(offloaded, self.block, self.stem(x)),
    "no early stop": lambda self, x: keep(self.block, self.stem(x), early_stop=False),
}


def reentrant(self, x):
    return checkpoint(self.block, self.stem(x), use_reentrant=True)


def models(wiring, spectral=True):
    """The model with checkpoints and its twin without. Spectral norm reads the buffers that it writes."""
    torch.manual_seed(0)
    wrap = nn.utils.parametrizations.spectral_norm if spectral else lambda layer: layer
    layers = (
        nn.Conv1d(2, 2, 3, padding=1),
        nn.BatchNorm1d(2),
        nn.Tanh(),
        wrap(nn.Linear(4, 4)),
        nn.LayerNorm(4),
    )
    ours = Wired(wiring, stem=nn.Linear(4, 4), block=nn.Sequential(*layers)).double()
    plain = copy.deepcopy(ours)
    plain.wiring = lambda self, x: self.block(self.stem(x))
    return ours, plain


@pytest.fixture(params=WIRINGS)
def wiring(request):
    return WIRINGS[request.param]


def test_third_order_under_a_policy(wiring):
    with Policy():
        actual, expected = (
            derivative(lambda *_, model=model: mse(model(X), Y), list(model.parameters()), 3)
            for model in models(wiring, spectral=False)
        )
    assert_near(actual, expected, 1e-9)


@pytest.mark.parametrize("wiring", [WIRINGS["block"], reentrant], ids=["non-reentrant", "reentrant"])
def test_a_later_backward_pass_on_another_thread_recomputes_under_the_policy(wiring):
    ours, plain = models(wiring, spectral=False)
    with Policy("native"):
        loss = mse(ours(X), Y)

    def backward():
        with Recorder() as recorder:
            loss.backward()
        return recorder.convolutions(), Policy.current().route

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(backward).result() == ([], "auto")
    mse(plain(X), Y).backward()
    assert_near([p.grad for p in ours.parameters()], [p.grad for p in plain.parameters()], 1e-10)


def test_a_policy_entered_inside_a_checkpoint_rules_only_its_own_part():
    def wiring(self, x):
        with Policy("native"):
            x = self.block[0](self.stem(x))
        return self.block[1:](x)

    ours, plain = models(lambda self, x: keep(wiring, self, x), spectral=False)
    assert_near(*(torch.autograd.grad(mse(m(X), Y), list(m.parameters())) for m in (ours, plain)), 1e-10)


@pytest.mark.parametrize("route", ["auto", "stock"])
def test_adapt_recomputes_with_the_fast_weights_and_moves_buffers_once(wiring, route):
    def run(model):
        before = snapshot(model)
        with Policy(route):
            fast = maml.adapt(model, mse, (X, Y), steps=2, lr=0.1)
            loss = mse(fast(Y), X)
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        assert snapshot(model) == before
        return *gradients, *fast.buffers.values()

    assert_near(*map(run, models(wiring)), 1e-9)


def test_hvp(wiring):
    def run(model):
        vector = {name: p.detach().cos() for name, p in model.named_parameters()}
        return maml.hvp(model, mse, (X, Y), vector).values()

    assert_near(*map(run, models(wiring)), 1e-9)


@pytest.mark.parametrize("first_order", [False, True])
def test_meta_backward_runs_checkpointed_tasks_one_at_a_time(first_order):
    def run(model):
        support = torch.stack((X, Y)), torch.stack((Y, X))
        settings = {"steps": 2, "lr": 0.1, "first_order": first_order, "update_buffers": True}
        maml.meta_backward(model, mse, support, support[::-1], **settings)
        return *(p.grad for p in model.parameters()), *model.buffers()

    ours, plain = models(WIRINGS["block"])
    with (
        Policy() as policy,
        pytest.warns(maml.PolicyWarning, match="activation checkpointing|_NoopSaveInputs"),
    ):
        actual = run(ours)
    assert "one at a time" in batching(policy)[0]
    assert_near(actual, run(plain), 1e-9)


def test_the_recomputation_sees_attributes_set_in_the_forward_pass_and_the_same_dropout():
    def run(call):
        def wiring(self, x):
            self.gain = self.stem.weight.sum()
            return call(lambda x: nn.functional.dropout(self.block(x)) * self.gain, self.stem(x))

        model = models(wiring)[0]
        loss = mse(maml.adapt(model, mse, (X, Y), lr=0.1)(Y), X)
        model.eval()
        return torch.autograd.grad(loss, list(model.parameters()))

    assert_near(run(keep), run(lambda block, x: block(x)), 1e-9)


def test_the_fast_weights_are_freed_without_the_garbage_collector():
    model = models(WIRINGS["block"], spectral=False)[0]
    gc.disable()
    try:
        fast = maml.adapt(model, mse, (X, Y))
        fast(X).sum().backward()
        weight = weakref.ref(fast.params["stem.weight"])
        del fast
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "call",
    [
        lambda model: maml.adapt(model, mse, (X, Y)),
        lambda model: maml.adapt(model, mse, (X, Y), first_order=True),
        lambda model: maml.adapt(model, mse, (X, Y), steps=0)(X),
        lambda model: maml.meta_backward(model, mse, [(X, Y)], [(Y, X)]),
        lambda model: maml.hvp(model, mse, (X, Y), dict(model.named_parameters())),
    ],
)
def test_fast_weights_refuse_a_reentrant_checkpoint_by_name(call):
    model = models(reentrant)[0]
    before = snapshot(model)
    with pytest.raises(UserError, match=r"block \(Sequential\).*use_reentrant=False"):
        call(model)
    assert snapshot(model) == before


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize(
    "call", [lambda m: m(X).sum().backward(create_graph=True), lambda m: maml.gradient_penalty(m, X, Y)]
)
def test_a_reentrant_checkpoint_is_never_first_order_in_silence(call):
    with Policy(), pytest.raises(UserError, match=r"Sequential.*use_reentrant=False"):
        call(models(reentrant)[0])


def test_a_selective_checkpoint_stays_right_past_the_call_that_would_measure_kernels():
    model = nn.Sequential(*(m for _ in range(3) for m in (nn.Conv1d(2, 2, 1), nn.Tanh()))).double()
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.convolution.default])
    expected = torch.autograd.grad(mse(model(X), Y), list(model.parameters()))
    with Policy() as policy:
        for _ in range(8):
            loss = mse(keep(model, X, context_fn=contexts), Y)
            assert_near(torch.autograd.grad(loss, list(model.parameters())), expected, 1e-10)
    assert "in a selective checkpoint" in str(policy.report())


@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_traced_layer_may_stand_beside_a_checkpointed_block():
    gradients = []
    for model in models(WIRINGS["block"]):
        model.stem = torch.jit.trace(model.stem, X)
        loss = mse(maml.adapt(model, mse, (X, Y), lr=0.1)(X), Y)
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    torch.testing.assert_close(*gradients)
