"""Attention on the vendor's kernel and in closed form: right at every order, and on the route it reports."""

import math
import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, hvp
from torch.func import vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import maml
from maml.ops.attention import closed_form, functions, vendor
from tests.ops.test_attention import CASES, MODELS, NAME, QKV, attention, encoder, padded
from tests.ops.test_attention_blocks import plain_twin, random_call, remarks
from tests.support.derivatives import assert_near, derivative
from tests.support.meta_oracle import Wired, mse
from tests.support.replays import assert_like_eager, replays
from tests.support.substituted import (
    assert_clients,
    assert_like_stock,
    assert_like_stock_in_every_precision,
    assert_penalty,
    assert_transforms,
    curved,
    leaves,
)

FUSED = "first order by PyTorch's flash kernel for CPUs"
CLOSED_FORM = "closed form in blocks"
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def tiny(monkeypatch):
    """Every call takes the kernels, a block has two rows of a few heads, and a launch three heads."""
    monkeypatch.setattr("maml.ops.attention.calls.pays", lambda q, k: True)
    for name, value in (("_CPU_SCORES", 24), ("_CPU_ROWS", 2), ("_FEWEST_ROWS", 1)):
        monkeypatch.setattr(closed_form, name, value)
    monkeypatch.setattr(vendor, "_MOST_HEADS", 3)
    forget = vendor._candidates.cache_clear
    forget()
    yield
    forget()


def seconds(policy):
    return [row.kernel for row in policy.report().rows if row.direction == "second"]


def product(function, inputs):
    """The result, its gradients, and a Hessian-vector product whose own graph is not kept."""
    out = function(*inputs)
    first = torch.autograd.grad((out + 0.3).sin().sum(), inputs, create_graph=True)
    total = sum(g.cos().sum() + g.sum() for g in first)
    return [out, *first, *torch.autograd.grad(total, inputs, materialize_grads=True)]


def assert_like_twin(ours, twin, inputs, tolerance=1e-10):
    with maml.Policy() as policy:
        actual = product(ours, inputs)
    assert_near(actual, product(twin, inputs), tolerance)
    return policy


@pytest.mark.parametrize("fused", [True, False], ids=["vendor", "closed form"])
@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 500), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.filterwarnings("ignore:Lower right causal bias")
def test_random_calls_match_the_plain_twin(seeds, fused, tiny):
    seen = set()
    for seed in seeds:
        torch.manual_seed(seed)
        draw = random.Random(seed)
        ours, twin, inputs = random_call(draw)
        if ours.keywords["dropout_p"]:
            continue
        variables = [t.requires_grad_() for t in draw.sample(inputs[:3], draw.randint(1, 3))]

        def results(function, inputs=inputs, variables=variables, seed=seed):
            order = 3 + (seed % 9 == 0)
            third = [] if seed % 3 else derivative(lambda *_: curved(function)(*inputs), variables, order)
            return [*product(lambda *_: function(*inputs), variables), *third]

        with maml.Policy() as policy, nullcontext() if fused else sdpa_kernel(SDPBackend.MATH):
            actual = results(ours)
        assert seconds(policy) == ["ATen, in blocks"]
        assert_near(actual, results(twin), 1e-9)
        seen |= remarks(policy)
    assert CLOSED_FORM in seen
    assert (FUSED in seen) == fused


@pytest.mark.parametrize("case", [case for case in CASES if case != "dropout"])
def test_values_dtypes_and_layouts_are_stocks(case, tiny):
    function, shapes = CASES[case]
    assert_like_stock(function, leaves(*shapes), NAME)
    assert_like_stock_in_every_precision(function, leaves(*shapes))


@pytest.mark.parametrize(("length", "remark"), [(128, "written out"), (129, FUSED)])
def test_on_a_cpu_the_length_chooses_the_route(length, remark):
    inputs = leaves((1, 4, length, 3), *[(1, 2, length, 3)] * 2)
    ours = partial(attention, is_causal=True, enable_gqa=True)
    twin = partial(plain_twin, sees=torch.ones(length, length).tril(), grouped=True)
    assert remarks(assert_like_twin(ours, twin, inputs)) == {remark}


def test_a_mask_together_with_is_causal(tiny):
    mask = torch.tensor([[False, True, True, False, True]])
    twin = partial(plain_twin, mask=mask, sees=torch.ones(3, 5).tril())
    policy = assert_like_twin(partial(attention, attn_mask=mask, is_causal=True), twin, leaves(*QKV))
    assert remarks(policy) == {FUSED}


@pytest.mark.parametrize("low", [-1e30, torch.finfo(torch.float64).min])
@pytest.mark.parametrize(("hidden", "remark"), [(4, FUSED), (5, "written out")])
def test_a_row_of_huge_finite_values_keeps_its_derivatives(low, hidden, remark, tiny):
    mask = torch.zeros(3, 5, dtype=torch.float64)
    mask[1, :hidden] = low

    def twin(q, k, v):
        return (q @ k.mT / 2 + mask).softmax(-1) @ v

    assert remarks(assert_like_twin(partial(attention, attn_mask=mask), twin, leaves(*QKV))) == {remark}


@pytest.mark.parametrize(
    "axes", [(0, 0, 0, 0), (1, None, None, None), (None, 0, 1, None), (None, None, None, 0)]
)
@pytest.mark.parametrize("batch", [(), (2,), (2, 2)])
def test_nested_vmaps_reach_the_kernels(axes, batch, tiny):
    def mapped(function):
        def call(*inputs):
            masks = (torch.arange(45) % 4 > 0).view(3, 3, 5)
            sliced = [
                t[0] if a is None else t.movedim(0, a) for t, a in zip((*inputs, masks), axes, strict=True)
            ]
            inner = vmap(function, axes)
            return vmap(lambda factor: inner(sliced[0] * factor, *sliced[1:]))(torch.tensor([1.0, -0.5]))

        return call

    inputs = leaves((3, *batch, 3, 4), (3, *batch, 5, 4), (3, *batch, 5, 2))
    policy = assert_like_twin(mapped(attention), mapped(plain_twin), inputs)
    assert (remarks(policy), seconds(policy)) == ({FUSED}, ["ATen, in blocks"])


def test_other_transforms_take_the_formula(tiny):
    assert_transforms(CASES["causal"][0], leaves(*QKV))
    (x,) = leaves((1, 2, 3, 2))
    with maml.Policy() as policy:
        actual = hessian(curved(lambda x: attention(x, x[:, :1], x)), x, vectorize=True)
    assert functions.HIGHER_ORDER in remarks(policy)
    assert_near([actual], [hessian(curved(lambda x: plain_twin(x, x[:, :1], x)), x)], 1e-10)


def test_transformers_in_the_librarys_functions(tiny):
    wiring, core = MODELS["train"]
    model = Wired(wiring, embed=nn.Linear(4, 4), core=core()).double()
    x, y = (t.detach() for t in leaves((2, 4, 3, 4), (2, 4, 4)))
    with maml.Policy() as policy:
        maml.meta_backward(model, mse, (x, y), (x, y), lr=0.1)
    assert (remarks(policy), seconds(policy)) == ({FUSED}, ["ATen, in blocks"])
    model.zero_grad()
    assert_clients(model, (x[:, :2], y[:, :2]), (x[:, 2:], y[:, 2:]), NAME)
    assert_penalty(model, x[0])


def test_under_a_checkpoint(tiny, monkeypatch):
    monkeypatch.setattr(vendor, "_faults", {})  # The comparison then runs in the first pass alone.
    policy = assert_like_twin(partial(checkpoint, attention, use_reentrant=False), plain_twin, leaves(*QKV))
    assert (remarks(policy), seconds(policy)) == ({FUSED}, ["ATen, in blocks"])


@pytest.mark.parametrize("backward", ["batched", "vmap", "dual"])
def test_a_checkpoint_is_recomputed_alike_under_a_transform(backward, tiny):
    inputs, incoming = leaves(*QKV), torch.randn(2, *QKV[0], dtype=torch.float64)

    def gradients(out):
        pull_back = partial(torch.autograd.grad, out, inputs)
        if backward == "batched":
            return pull_back(incoming, is_grads_batched=True)
        if backward == "vmap":
            return vmap(pull_back)(incoming)
        with forward_ad.dual_level():
            return [forward_ad.unpack_dual(g).tangent for g in pull_back(forward_ad.make_dual(*incoming))]

    with maml.Policy():
        actual = gradients(checkpoint(attention, *inputs, use_reentrant=False))
    assert_near(actual, gradients(plain_twin(*inputs)), 1e-10)


def test_a_decoder_may_write_to_its_mask_before_the_backward_pass():
    (x,), mask = leaves((1, 1, 130, 8)), torch.ones(130, 130, dtype=torch.bool).tril()
    attend = partial(nn.functional.scaled_dot_product_attention, x, x, x, mask)
    expected = torch.autograd.grad(attend().sin().sum(), x)
    with maml.Policy() as policy:
        out = attend()
        mask.fill_(True)
        assert_near(torch.autograd.grad(out.sin().sum(), x), expected, 1e-10)
    assert remarks(policy) == {FUSED}


def test_a_compiled_step(tiny):
    def scenario(wrap):
        model = Wired(padded, embed=nn.Linear(4, 4), core=encoder(dropout=0.0)).double()
        step = wrap(lambda tasks: maml.meta_backward(model, mse, tasks, tasks, lr=0.05).loss)
        return model, lambda index: step((torch.randn(2, 2, 3, 4).double(), torch.randn(2, 2, 4).double()))

    assert replays(assert_like_eager(scenario, calls=5)) > 0


def test_a_second_derivative_that_keeps_its_graph_is_routed_too(tiny):
    inputs = tuple(leaves(*QKV))
    with maml.Policy() as policy:
        actual = hvp(curved(attention), inputs, inputs)[1]
    assert seconds(policy) == ["ATen, in blocks"]
    assert_near(actual, hvp(curved(plain_twin), inputs, inputs)[1], 1e-10)


@pytest.mark.parametrize("batch", [(2,), (2, 2)])
def test_the_caller_may_write_to_the_result(batch, tiny):
    inputs = leaves((*batch, 3, 4), (*batch, 5, 4), (*batch, 5, 4))
    assert_like_twin(lambda *qkv: attention(*qkv).mul_(2), lambda *qkv: 2 * plain_twin(*qkv), inputs)


@pytest.fixture
def spoil(monkeypatch, tiny):
    """Passes the results of one direction of the CPU's kernel through a function."""
    monkeypatch.setattr(vendor, "_faults", {})
    monkeypatch.setattr(vendor, "_refusals", {})

    def install(direction, change):
        right = getattr(vendor.CPU_ATTENTION, direction)
        wrong = vendor.CPU_ATTENTION._replace(**{direction: lambda *args: change(*right(*args))})
        monkeypatch.setattr(vendor, "CPU_ATTENTION", wrong)

    return install


@pytest.mark.parametrize(
    ("direction", "change"),
    [
        ("forward", lambda out, lse: (out, lse / math.log(2))),
        ("backward", lambda dq, dk, dv: (dq, dk * 1.01, dv)),
        ("backward", lambda dq, dk, dv: (dq * math.nan, dk, dv)),
    ],
)
def test_a_wrong_kernel_is_never_used(direction, change, spoil):
    spoil(direction, change)
    with pytest.warns(maml.PolicyWarning, match="flash kernel for CPUs differs"):
        assert CLOSED_FORM in remarks(assert_like_twin(attention, plain_twin, leaves(*QKV)))


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_refused_call_takes_the_closed_form(direction, spoil):
    def refuse(*results):
        if results[0].shape[2] == 3:
            raise RuntimeError("No execution plans support the graph")
        return results

    spoil(direction, refuse)
    with pytest.warns(maml.PolicyWarning, match="refused .No execution plans"):
        assert_like_twin(attention, plain_twin, leaves(*QKV))
    assert CLOSED_FORM in remarks(assert_like_twin(attention, plain_twin, leaves(*QKV)))


def test_grouped_heads_reach_the_kernel_uncopied(spoil, monkeypatch):
    heads = []
    monkeypatch.setattr(vendor, "_MOST_HEADS", 100)
    spoil("backward", lambda *gradients: heads.append(gradients[1].shape[1]) or gradients)
    inputs = leaves((2, 6, 3, 4), (2, 3, 5, 4), (2, 3, 5, 4))
    assert_like_twin(partial(attention, enable_gqa=True), partial(plain_twin, grouped=True), inputs)
    assert heads[-1] == 3
