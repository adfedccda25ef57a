"""Users' own ways of swapping weights, on a checkpointed model. The oracle is the model without it."""

import gc
import weakref
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.func import functional_call

from maml import Policy, UserError
from tests.policy.test_recomputation import WIRINGS, X, Y, keep, models, reentrant
from tests.support.derivatives import assert_near
from tests.support.meta_oracle import Wired, mse, snapshot


@contextmanager
def swapped(model, weights, put):
    places = [(model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]) for name in weights]
    before = [getattr(module, key) for module, key in places]
    for place, weight in zip(places, weights.values(), strict=True):
        put(*place, weight)
    yield
    for place, weight in zip(places, before, strict=True):
        put(*place, weight)


def in_the_table(module, key, weight):
    module._parameters[key] = weight


def in_a_new_table(module, key, weight):
    module._parameters = module._parameters | {key: weight}


def as_an_attribute(module, key, weight):
    delattr(module, key)
    setattr(module, key, weight)


def by_hand(put, model, weights, x):
    with swapped(model, weights, put):
        return model(x)


CALLS = {"functional_call": functional_call} | {
    put.__name__: partial(by_hand, put) for put in (in_the_table, in_a_new_table, as_an_attribute)
}


@pytest.fixture(params=CALLS)
def call(request):
    return CALLS[request.param]


def halved(model):
    return {name: p / 2 for name, p in model.named_parameters()}


def gradients(model, output):
    return torch.autograd.grad(mse(output, Y), list(model.parameters()))


@pytest.mark.parametrize("wiring", WIRINGS)
def test_maml_by_hand(wiring, call):
    def run(model):
        weights = dict(model.named_parameters())
        with Policy():
            for _ in range(2):
                loss = mse(call(model, weights, X), Y)
                steps = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
                weights = {name: w - 0.1 * g for (name, w), g in zip(weights.items(), steps, strict=True)}
            output = call(model, weights, Y)
        del weights
        before = snapshot(model)
        result = gradients(model, output)
        assert snapshot(model) == before
        return *result, *model.buffers()

    assert_near(*map(run, models(WIRINGS[wiring])), 1e-9)


@pytest.mark.parametrize("way", ["inside", "around", "around a part"])
def test_higher(way):
    higher = pytest.importorskip("higher")

    def run(model, wrap):
        def forward(fast, x):
            if way == "around a part":
                return wrap(fast.block, fast.stem(x))
            return wrap(fast, x) if way == "around" else fast(x)

        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with Policy(), higher.innerloop_ctx(model, optimizer, copy_initial_weights=False) as (fast, inner):
            for _ in range(2):
                inner.step(mse(forward(fast, X), Y))
            return gradients(model, forward(fast, Y))

    ours, plain = models(WIRINGS["block"], spectral=False)
    assert_near(run(ours, keep), run(plain, lambda block, x: block(x)), 1e-9)


def test_torchopt():
    torchopt = pytest.importorskip("torchopt")

    def run(model):
        state, inner = torchopt.extract_state_dict(model), torchopt.MetaSGD(model, lr=0.1)
        with Policy():
            for _ in range(2):
                inner.step(mse(model(X), Y))
            output = model(Y)
        torchopt.recover_state_dict(model, state)
        return gradients(model, output)

    assert_near(*map(run, models(WIRINGS["block"], spectral=False)), 1e-9)


BLOCKS = {
    "a method": lambda block: keep(block.forward, X),
    "a partial": lambda block: keep(partial(block.__call__), X),
    "an argument": lambda block: keep(lambda module, x: module(x), block, X),
    "a default": lambda block: keep(lambda x, module=block: module(x), X),
    "a global": lambda block: keep(eval("lambda x: block(x)", {"block": block}), X),
    "a field": lambda block: keep(lambda owner, x: owner.parts[0](x), SimpleNamespace(parts=[block]), X),
    "no arguments": lambda block: keep(lambda: block(X)),
}


@pytest.mark.parametrize("way", BLOCKS)
def test_the_ways_in_which_a_block_reaches_its_module(way):
    def run(model, forward):
        with Policy(), swapped(model, halved(model), in_the_table):
            output = forward(model)
        return gradients(model, output)

    ours, plain = (model.block for model in models(None))
    assert_near(run(ours, BLOCKS[way]), run(plain, lambda block: block(X)), 1e-10)


def test_functional_call_covers_a_module_that_the_block_does_not_own():
    def run(wrap):
        model = models(lambda self, x: wrap(self.block, x))[0]
        model.block.register_forward_pre_hook(lambda _, args: model.stem(*args))
        with Policy():
            return gradients(model, functional_call(model, halved(model), X))

    assert_near(run(keep), run(lambda block, x: block(x)), 1e-10)


@pytest.mark.parametrize("device_mode", [False, True])
def test_a_block_that_swaps_weights_itself_and_then_uses_the_old_ones(call, device_mode):
    def run(wrap):
        model = models(None)[1]
        weights = halved(model)
        with Policy(), torch.device("cpu") if device_mode else Policy():
            return gradients(model, wrap(lambda x: model(call(model, weights, x)), X))

    assert_near(run(keep), run(lambda block, x: block(x)), 1e-10)


def test_a_recurrent_layer_called_twice(call):
    def run(wrap):
        torch.manual_seed(0)
        model = Wired(lambda self, x: wrap(self.rnn, wrap(self.rnn, x)[0])[0], rnn=nn.GRU(4, 4)).double()
        with Policy():
            return gradients(model, call(model, halved(model), X))

    assert_near(run(keep), run(lambda block, x: block(x)), 1e-10)


def test_the_mode_of_the_first_pass_and_a_lazy_layer():
    def run(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.LazyBatchNorm1d(), nn.Tanh()).double()
        with Policy():
            output = wrap(model, X)
        return gradients(model.eval(), output)

    assert_near(run(keep), run(lambda block, x: block(x)), 1e-10)


def test_an_activation_kept_on_the_module_does_not_keep_earlier_steps_alive():
    def wiring(self, x):
        self.size = self.stem(x).norm()
        return self.stem(x)

    model, inputs = Wired(wiring, stem=nn.Linear(4, 4)).double(), []
    with Policy():
        for _ in range(3):
            x = X.clone()
            keep(partial(model, x)).sum().backward()
            inputs.append(weakref.ref(x))
    gc.collect()
    assert inputs[0]() is None


def test_a_reentrant_checkpoint_refuses_swapped_weights(call):
    model = models(reentrant)[0]
    with Policy():
        output = call(model, halved(model), X)
    with pytest.raises(UserError, match=r"Sequential.*use_reentrant=False"):
        output.sum().backward()
