"""The vendor's kernel for a layer's forward pass and first derivative, and the loop for higher ones."""

import gc
import weakref
from functools import partial
from itertools import product

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.graph import disable_saved_tensors_hooks, saved_tensors_hooks
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import maml
from maml import Policy, PolicyWarning
from maml.ops.rnn import calls, comparison
from tests.support.derivatives import assert_near, derivative
from tests.support.dispatch import Recorder, has_onednn
from tests.support.meta_oracle import Wired, mse
from tests.support.rnn_case import DEEP, KINDS, RnnCase, remarks, score

pytestmark = [
    pytest.mark.skipif(not has_onednn(), reason="needs oneDNN"),
    pytest.mark.filterwarnings("ignore:LSTM with projections is not supported"),
]

KEPT = "kept oneDNN's RNN: for the first derivative too"
HIGHER = "time loop: a higher derivative was asked for"


@pytest.fixture(autouse=True)
def nothing_compared_yet(monkeypatch):
    monkeypatch.setattr(comparison, "_faults", {})


def pair(form="batch_first", settings=DEEP):
    """oneDNN takes the second of these LSTMs, and not its float64 twin."""
    return RnnCase("lstm", form, settings), RnnCase("lstm", form, settings, dtype=torch.float32)


class Tampering(Recorder):
    def __init__(self, name, change):
        super().__init__()
        self.name, self.change = name, change

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        return self.change(result) if func.__name__ == f"{self.name}.default" else result


@pytest.mark.parametrize("settings", [DEEP, {"bias": False}], ids=str)
@pytest.mark.parametrize("form", ["dense", "batch_first", "unbatched"])
def test_first_derivatives_run_no_loop_even_with_a_graph_or_twice(form, settings):
    exact, case = pair(form, settings)
    expected = derivative(exact.loss, exact.inputs, 1)
    with Policy() as policy:
        case(*case.inputs)
        with Recorder() as recorder:
            loss = case.loss(*case.inputs)
            for options in ({"create_graph": True}, {"retain_graph": True}, {}):
                assert_near(torch.autograd.grad(loss, case.inputs, **options), expected, 1e-5)
    names = recorder.names()
    assert names.count("mkldnn_rnn_layer_backward") == 3 * names.count("mkldnn_rnn_layer") > 0
    assert "sigmoid" not in names
    assert remarks(policy) == [KEPT]


@pytest.mark.parametrize(("kind", "form"), list(product(KINDS, ("batch_first", "packed"))))
def test_every_kind_of_layer_to_third_order(kind, form, monkeypatch):
    """PyTorch's own layer stands in for cuDNN's, which takes all of these."""
    monkeypatch.setattr(calls, "has_kernel", lambda _: True)
    case = RnnCase(kind, form, DEEP)
    for order in (1, 2, 3):
        with Policy() as policy:
            actual = derivative(case.loss, case.inputs, order)
        assert_near(actual, derivative(case.loss, case.inputs, order), 1e-11)
        assert remarks(policy) == ["kept PyTorch's RNN: for the first derivative too", HIGHER][:order]


@pytest.mark.parametrize("kind", KINDS)
def test_autocast_holds_for_the_kernel_and_for_the_loop(kind, monkeypatch):
    monkeypatch.setattr(calls, "has_kernel", lambda _: True)
    exact, case = RnnCase(kind, "packed"), RnnCase(kind, "packed", dtype=torch.float32)

    def loss(*inputs):
        with torch.autocast("cpu", torch.bfloat16):
            return score([t.float() for t in case(*inputs)])

    with Policy() as policy, Recorder() as recorder:
        actual = derivative(loss, case.inputs, 2)
    assert remarks(policy)[1] == HIGHER
    assert {call.args[-1].dtype for call in recorder.calls if call.name.endswith("mm")} == {torch.bfloat16}
    assert_near(actual, derivative(exact.loss, exact.inputs, 2), 0.1)


@pytest.mark.parametrize(("result", "wanted"), list(product(range(3), (0, 2, 4))))
def test_one_result_and_one_input_alone(result, wanted):
    def second(case):
        (g,) = torch.autograd.grad(case(*case.inputs)[result].sum(), case.inputs[wanted], create_graph=True)
        return torch.autograd.grad(g.square().sum(), case.inputs)

    exact, case = pair()
    with Policy():
        actual = second(case)
    assert_near(actual, second(exact), 1e-4)


def test_shared_and_expanded_operands_and_results_that_are_written_to():
    def loss(case, x, h, *weights):
        state = h[:, :1].expand_as(h)
        once = case(x, state, state, *weights)
        return score([t.mul_(2) for t in case(x, once[1], once[1], *weights)])

    exact, case = pair()
    with Policy():
        actual = derivative(partial(loss, case), case.inputs[:2] + case.inputs[3:], 2)
    assert_near(actual, derivative(partial(loss, exact), exact.inputs[:2] + exact.inputs[3:], 2), 1e-4)


def test_hooks_on_the_operands_fire_once_with_the_whole_gradient():
    _, case = pair()
    seen = [[] for _ in case.inputs]
    for tensor, gradients in zip(case.inputs, seen, strict=True):
        tensor.register_hook(gradients.append)
    with Policy():
        first = torch.autograd.grad(case.loss(*case.inputs), case.inputs, create_graph=True)
        second = torch.autograd.grad(score(first), case.inputs)
    for gradients, *expected in zip(seen, first, second, strict=True):
        assert_near(gradients, expected, 0)


def test_products_over_a_retained_graph_share_one_loop():
    def products(case):
        first = torch.autograd.grad(case.loss(*case.inputs), case.inputs, create_graph=True)
        for g, retain in zip(first, (True, True, False), strict=False):
            with Recorder() as recorder:
                product = torch.autograd.grad(g.sin().sum(), case.inputs, retain_graph=retain)
            yield product, "sigmoid" in recorder.names()

    exact, case = pair()
    with Policy():
        actual, looped = zip(*products(case), strict=True)
    assert looped == (True, False, False)
    for found, (expected, _) in zip(actual, products(exact), strict=True):
        assert_near(found, expected, 1e-4)


def test_a_backward_pass_frees_all_that_the_kernel_saved():
    _, case = pair()
    storages = []

    def pack(tensor):
        if tensor.dtype == torch.uint8:  # oneDNN's workspace.
            storages.append(weakref.ref(tensor.untyped_storage()))
        return tensor.detach()

    with Policy(), saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = case.loss(*case.inputs)
    assert [storage() is not None for storage in storages] == [True] * 4
    gc.disable()
    try:
        loss.backward()
        assert [storage() for storage in storages] == [None] * 4
    finally:
        gc.enable()


def test_a_weight_that_changed_since_the_forward_pass_is_refused():
    _, case = pair()
    with Policy():
        loss = case.loss(*case.inputs)
    case.inputs[3].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def _keeping_products():
    def rule(_, operator, *args, **kwargs):
        saves = operator is torch.ops.aten.mm.default
        return CheckpointPolicy.MUST_SAVE if saves else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(rule)


@pytest.mark.parametrize(
    ("options", "order", "remark"),
    [
        ({"use_reentrant": False}, 1, KEPT),
        ({"use_reentrant": False}, 2, HIGHER),
        ({"use_reentrant": True}, 1, KEPT),
        ({"use_reentrant": False, "context_fn": _keeping_products}, 1, "time loop: its operators are"),
    ],
)
def test_activation_checkpoints(options, order, remark):
    exact, case = pair()
    passes = []

    def block(x):
        passes.append(x)
        return score(case.module(x)[0][None])

    def gradient(function, x):
        value = function(x)
        if order == 2:
            value = torch.autograd.grad(value, x, create_graph=True)[0].square().sum()
        value.backward()
        return [x.grad]

    with Policy() as policy:
        actual = gradient(partial(checkpoint, block, **options), case.inputs[0])
    assert_near(actual, gradient(lambda x: score(exact.module(x)[0][None]), exact.inputs[0]), 1e-4)
    assert len(passes) == 1 + order
    assert any(text.startswith(remark) for text in remarks(policy))


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("how", ["is_grads_batched", "vmap"])
def test_a_backward_pass_that_maps_over_gradients(how, checkpointed):
    def rows(case):
        x, layer = case.inputs[0], lambda x: case.module(x)[0].sum((1, 2))
        y = checkpoint(layer, x, use_reentrant=False) if checkpointed else layer(x)
        eye = torch.eye(len(y), dtype=y.dtype)
        if how == "vmap":
            return torch.vmap(lambda g: torch.autograd.grad(y, x, g))(eye)
        return torch.autograd.grad(y, x, eye, is_grads_batched=True)

    exact, case = pair()
    with Policy() as policy:
        actual = rows(case)
    assert_near(actual, rows(exact), 1e-5)
    assert remarks(policy) == [KEPT, "time loop: a backward pass ran under a transform"]


def test_a_vectorised_hessian():
    exact, case = pair("dense", {})
    hessian = partial(torch.autograd.functional.hessian, vectorize=True)
    with Policy():
        actual = hessian(lambda x: case.loss(x, *case.inputs[1:]), case.inputs[0])
    assert_near([actual], [hessian(lambda x: exact.loss(x, *exact.inputs[1:]), exact.inputs[0])], 1e-5)


def test_a_tangent_of_the_incoming_gradient():
    exact, case = pair()
    with Policy():
        loss = case.loss(*case.inputs)
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(torch.tensor(2.0), torch.tensor(1.0))
            tangents = [
                forward_ad.unpack_dual(g).tangent for g in torch.autograd.grad(loss, case.inputs, dual)
            ]
    assert_near(tangents, derivative(exact.loss, exact.inputs, 1), 1e-5)


def test_disabled_hooks_mean_the_loop():
    exact, case = pair()
    with Policy() as policy, disable_saved_tensors_hooks("No hooks here."):
        actual = derivative(case.loss, case.inputs, 1)
    assert_near(actual, derivative(exact.loss, exact.inputs, 1), 1e-5)
    assert remarks(policy) == ["time loop: saved-tensor hooks are disabled"]


@pytest.mark.parametrize("name", ["mkldnn_rnn_layer", "mkldnn_rnn_layer_backward"])
@pytest.mark.parametrize("factor", [1.1, float("nan")])
def test_a_wrong_kernel_is_dropped_on_first_use(name, factor):
    exact, case = pair()
    wrong = Tampering(name, lambda results: (results[0] * factor, *results[1:]))
    with Policy() as policy, wrong, pytest.warns(PolicyWarning, match="oneDNN's RNN differs"):
        actual = derivative(case.loss, case.inputs, 1)
    assert_near(actual, derivative(exact.loss, exact.inputs, 1), 1e-5)
    assert KEPT not in remarks(policy)


@pytest.mark.filterwarnings("ignore::maml.PolicyWarning")
@pytest.mark.parametrize("name", ["mkldnn_rnn_layer", "mkldnn_rnn_layer_backward"])
@pytest.mark.parametrize("compared", [False, True])
def test_a_kernel_that_refuses_gives_way_to_the_loop(name, compared):
    def refuse(_):
        raise RuntimeError("could not create a primitive descriptor")

    exact, case = pair()
    with Policy() as policy:
        if compared:
            case(*case.inputs)
        with Tampering(name, refuse):
            actual = derivative(case.loss, case.inputs, 2)
    assert_near(actual, derivative(exact.loss, exact.inputs, 2), 1e-4)
    assert any("time loop" in text and "primitive descriptor" in text for text in remarks(policy))


def test_the_comparison_draws_from_no_stream_of_the_users():
    _, case = pair()
    before = torch.get_rng_state()
    with Policy():
        case.module(case.inputs[0])
    assert torch.equal(torch.get_rng_state(), before)


def test_a_compiled_step_replays_the_loop():
    exact, case = pair("dense", {})

    def step(module, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(module(x)[0].sin().sum(), x)

    compiled = maml.compile(partial(step, case.module))
    with Policy() as policy:
        for scale in range(1, 6):
            actual = compiled(case.inputs[0].detach() * scale)
            assert_near(actual, step(exact.module, exact.inputs[0] * scale), 1e-5)
    assert "time loop: its operators are being recorded" in remarks(policy)
    assert any("replayed" in text for text in remarks(policy))


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("tool", ["hvp", "penalty"])
def test_tools_that_need_a_second_derivative_start_on_the_loop(tool, checkpointed):
    def compute(case):
        def read(self, x):
            block = partial(checkpoint, self.rnn, use_reentrant=False) if checkpointed else self.rnn
            return block(x)[0][:, -1, 0]

        model, x = Wired(read, rnn=case.module), case.inputs[0].detach()
        if tool == "penalty":
            return torch.autograd.grad(maml.gradient_penalty(model, x, x), list(model.parameters()))
        return maml.hvp(model, mse, (x, x[:, 0, 0]), dict(model.named_parameters())).values()

    exact, case = pair()
    with Policy() as policy:
        actual = compute(case)
        assert remarks(policy) == [HIGHER]
        case(*case.inputs)
    assert remarks(policy) == [HIGHER, KEPT]
    assert_near(actual, compute(exact), 1e-4)


def test_meta_gradient_of_one_task():
    def gradients(dtype):
        torch.manual_seed(0)
        model = nn.LSTM(3, 4).to(dtype)
        x, y = torch.randn(1, 5, 2, 3).to(dtype), torch.randn(1, 5, 2, 4).to(dtype)
        fast = maml.adapt(model, lambda out, y: (out[0] - y).square().mean(), (x[0], y[0]), steps=2, lr=0.5)
        return torch.autograd.grad(fast(-x[0])[0].sin().sum(), list(model.parameters()))

    with torch.random.fork_rng(devices=[]), Policy() as policy:
        assert_near(gradients(torch.float32), gradients(torch.float64), 1e-5)
    assert {KEPT, HIGHER} <= set(remarks(policy))


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("tool", ["adapt", "meta_backward"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, {HIGHER: 2, KEPT: 1}), ({"first_order": True}, {KEPT: 3}), ({"adapt": ["head"]}, {KEPT: 3})],
    ids=["second order", "first order", "head"],
)
def test_an_inner_step_runs_the_layer_in_one_way(options, expected, tool, checkpointed):
    def read(self, x):
        block = partial(checkpoint, self.rnn, use_reentrant=False) if checkpointed else self.rnn
        return self.head(block(x)[0]).tanh()

    def gradients(dtype):
        torch.manual_seed(0)
        model = Wired(read, rnn=nn.LSTM(3, 4), head=nn.Linear(4, 1)).to(dtype)
        x, y = torch.randn(1, 5, 2, 3).to(dtype), torch.randn(1, 5, 2, 1).to(dtype)
        if tool == "adapt":
            fast = maml.adapt(model, mse, (x[0], y[0]), steps=2, lr=0.5, **options)
            mse(fast(-x[0]), y[0]).backward()
        else:
            maml.meta_backward(model, mse, (x, y), (-x, y), steps=2, lr=0.5, **options)
        return [parameter.grad for parameter in model.parameters()]

    with torch.random.fork_rng(devices=[]):
        exact = gradients(torch.float64)
        with Policy() as policy:
            assert_near(gradients(torch.float32), exact, 1e-5)
    runs = {note.remark: note.calls for note in policy.report().notes if note.subject.startswith("LSTM")}
    assert runs.keys() == expected.keys()
    assert runs == expected or checkpointed  # A checkpoint runs its block again in each backward pass.
