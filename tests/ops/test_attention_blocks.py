"""Long attention works in blocks: the same derivatives at every order, in memory linear in the length."""

import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.functional import hessian
from torch.func import grad, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import maml
from maml.functional.profiling import saved_bytes
from maml.ops.attention import closed_form, formula, functions
from tests.ops.test_attention import CASES, MODELS, NAME, QKV, encoder, padded
from tests.support.derivatives import assert_near, derivative, stock_differentiates_in_inference_mode
from tests.support.live_bytes import LiveBytes
from tests.support.meta_oracle import Wired, assert_batched, mse
from tests.support.replays import assert_like_eager, replays
from tests.support.substituted import (
    assert_clients,
    assert_like_stock,
    assert_like_stock_in_every_precision,
    assert_penalty,
    assert_slope,
    assert_transforms,
    curved,
    leaves,
    noted,
    seeded,
)

WRITTEN_OUT = "written out"
IN_BLOCKS = "written out in blocks of queries, which each derivative recomputes"
attention = F.scaled_dot_product_attention
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Every call is long, and a block has two rows. Gives the first row of each block that has run."""
    starts, block = [], formula._block
    monkeypatch.setattr("maml.ops.attention.calls.is_long", lambda queries, keys: True)
    monkeypatch.setattr(formula, "_CPU_BLOCK_SCORES", 0)
    monkeypatch.setattr(formula, "_FEWEST_ROWS", 2)
    monkeypatch.setattr(formula, "_block", lambda *args: starts.append(args[-2]) or block(*args))
    yield starts
    assert starts


def remarks(policy):
    return {note.remark for note in policy.report().notes if note.subject == NAME}


def plain_twin(q, k, v, mask=None, *, sees=None, kept=1, scale=None, grouped=False):
    if grouped:
        k, v = (t[..., torch.arange(q.shape[-3]) * t.shape[-3] // q.shape[-3], :, :] for t in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = scores + (mask if mask.is_floating_point() else mask.double().log())
    powers = scores.exp() if sees is None else scores.exp() * sees
    total = powers.sum(-1, keepdim=True)
    return (powers / (total + (total == 0)) * kept) @ v


def oddly_strided(draw, *shape):
    order = draw.sample(range(len(shape)), len(shape))
    step = draw.choice([1, 1, 2])
    memory = torch.randn([shape[axis] * step for axis in order], dtype=torch.float64)
    spaced = memory[(slice(step - 1, None, step),) * len(shape)]
    return spaced.permute([order.index(axis) for axis in range(len(shape))])


def random_call(draw):
    """Ours, its twin, and the inputs that both take."""
    from torch.nn.attention.bias import causal_lower_right

    queries, keys, width, out = (draw.choice(sizes) for sizes in ([1, 2, 3, 5, 8],) * 2 + ([1, 3],) * 2)
    batch = [draw.choice([1, 2, 4]) for _ in range(draw.choice([0, 1, 2, 2, 3]))]

    def broadcast(shape):
        return [draw.choice([size, size, 1]) for size in shape][draw.choice([0, 0, 1]) :]

    grouped = bool(batch) and draw.random() < 0.3
    shared = [*batch[:-1], max(1, batch[-1] // 2)] if grouped else broadcast(batch)
    shapes = (*batch, queries, width), (*shared, keys, width), (*shared, keys, out)
    inputs = [oddly_strided(draw, *shape) for shape in shapes]
    scale, dropout = draw.choice([None, 0.4]), draw.choice([0, 0, 0.3])
    ours = partial(attention, scale=scale, enable_gqa=grouped, dropout_p=dropout)
    twin = partial(plain_twin, scale=scale, grouped=grouped)
    if dropout:
        # With equal scores and a unit matrix of values, the result is the mask.
        with maml.Policy():
            unit = torch.eye(keys, dtype=torch.float64).expand(*shared, -1, -1)
            twin = partial(twin, kept=keys * seeded(ours, 0 * inputs[0], inputs[1], unit))
    mask = oddly_strided(draw, *broadcast([*batch, queries, keys]))
    hidden, everything = torch.rand(mask.shape) < 0.4, torch.ones(queries, keys)
    match draw.choice(["none", "causal", "lower right", "boolean", "additive", "learnt"]):
        case "causal":
            ours, twin = partial(ours, is_causal=True), partial(twin, sees=everything.tril())
        case "lower right":
            ours = partial(ours, attn_mask=causal_lower_right(queries, keys))
            twin = partial(twin, sees=everything.tril(keys - queries))
        case "boolean" | "additive" as kind:
            mask = mask > 0 if kind == "boolean" else mask.masked_fill_(hidden, -math.inf)
            ours, twin = partial(ours, attn_mask=mask), partial(twin, mask=mask)
        case "learnt":
            inputs.append(mask.masked_fill_(hidden, -math.inf))
    return ours, twin, inputs


@pytest.mark.parametrize(
    "seeds", [range(25), pytest.param(range(25, 400), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.filterwarnings("ignore:Lower right causal bias")
def test_random_calls_match_the_plain_twin_to_fourth_order(seeds, tiny_blocks):
    for seed in seeds:
        torch.manual_seed(seed)
        draw = random.Random(seed)
        ours, twin, inputs = random_call(draw)
        variables = [t.requires_grad_() for t in draw.sample(inputs, draw.randint(1, len(inputs)))]

        def results(function, inputs=inputs, variables=variables, seed=seed):
            found = [seeded(function, *inputs)]
            for order in (1, 2, 3 + (seed % 4 == 0)):
                found += derivative(lambda *_: curved(function)(*inputs), variables, order)
            return found

        with maml.Policy() as policy:
            actual = results(ours)
        assert remarks(policy) == {IN_BLOCKS}
        assert_near(actual, results(twin), 1e-9)


@pytest.mark.parametrize("case", [case for case in CASES if case != "dropout"])
def test_values_dtypes_and_layouts_are_stocks(case, tiny_blocks):
    function, shapes = CASES[case]
    assert_like_stock(function, leaves(*shapes), NAME)
    assert_like_stock_in_every_precision(function, leaves(*shapes))


def test_a_mask_together_with_is_causal(tiny_blocks):
    mask, inputs = torch.tensor([[False, True, True, False, True]]), leaves(*QKV)
    with maml.Policy():
        actual = derivative(curved(partial(attention, attn_mask=mask, is_causal=True)), inputs, 2)
    twin = partial(plain_twin, mask=mask, sees=torch.ones(3, 5).tril())
    assert_near(actual, derivative(curved(twin), inputs, 2), 1e-10)


@pytest.mark.parametrize("case", ["causal", "learnt mask", "fully masked row", "broadcast keys"])
def test_every_nesting_of_forward_and_reverse_mode(case, tiny_blocks):
    function, shapes = CASES[case]
    assert_transforms(function, leaves(*shapes))


def test_dual_tensors(tiny_blocks):
    q, k, v, tangent = (t.detach() for t in leaves(*QKV, QKV[0]))
    _, expected = torch.func.jvp(lambda q: plain_twin(q, k, v), (q,), (tangent,))
    with maml.Policy(), forward_ad.dual_level():
        dual = forward_ad.unpack_dual(attention(forward_ad.make_dual(q, tangent), k, v)).tangent
    assert_near([dual], [expected], 1e-12)


@pytest.mark.skipif(not stock_differentiates_in_inference_mode(), reason="the policy refuses this")
def test_forward_mode_in_inference_mode(tiny_blocks):
    q, k, v, tangent = (t.detach() for t in leaves(*QKV, QKV[0]))
    _, expected = torch.func.jvp(lambda q: plain_twin(q, k, v), (q,), (tangent,))
    with maml.Policy(), torch.inference_mode():
        _, inferred = torch.func.jvp(lambda q: attention(q, k.clone(), v), (q.clone(),), (tangent,))
    assert_near([inferred], [expected], 1e-12)


@pytest.mark.parametrize(
    "second",
    [
        lambda f, x: torch.func.hessian(f)(x),
        lambda f, x: torch.func.jacrev(torch.func.jacrev(f))(x),
        partial(hessian, vectorize=True),
        partial(hessian, vectorize=True, outer_jacobian_strategy="forward-mode"),
    ],
    ids=["jacfwd", "jacrev", "vectorised", "vectorised forward"],
)
def test_whole_hessians(second, tiny_blocks):
    (x,) = leaves((2, 3, 2))
    with maml.Policy():
        actual = second(curved(lambda x: attention(x, x[0], x)), x)
    assert_near([actual], [hessian(curved(lambda x: plain_twin(x, x[0], x)), x)], 1e-10)


def test_each_sample_gets_its_own_gradient_of_a_shared_operand(tiny_blocks):
    inputs = leaves((3, 4, 2), (5, 2), (5, 2), (5,))

    def per_sample(function):
        return vmap(grad(curved(function), (1, 3)), (1, None, None, None))(*inputs)

    with maml.Policy():
        actual = per_sample(attention)
    assert_near(actual, per_sample(plain_twin), 1e-10)


@pytest.mark.parametrize("case", ["train", pytest.param("decoder", marks=pytest.mark.slow)])
def test_transformers_in_the_librarys_functions(case, tiny_blocks):
    wiring, core = MODELS[case]
    model = Wired(wiring, embed=nn.Linear(4, 4), core=core()).double()
    x, y = (t.detach() for t in leaves((2, 4, 3, 4), (2, 4, 4)))
    assert_clients(model, (x[:, :2], y[:, :2]), (x[:, 2:], y[:, 2:]), NAME)
    assert_penalty(model, x[0])


def dropout_masks(rate, heads, length):
    q, unit = torch.zeros(heads, length, 1), torch.eye(length)
    with maml.Policy():
        return attention(q, q, unit, dropout_p=rate) * length


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_masks_are_fresh_and_unrelated(rate):
    masks = torch.cat([dropout_masks(rate, 2, 520) for _ in range(2)])
    assert_near(
        [masks[masks != 0].aminmax()[end] for end in (0, 1)], [torch.tensor(1 / (1 - rate))] * 2, 1e-5
    )
    # Independent entries of this have mean 0 and variance 1, and so have their products.
    z = ((masks == 0).float() - rate) / math.sqrt(rate * (1 - rate))
    rows, columns = z[:, ::2] * z[:, 1::2], z[..., ::2] * z[..., 1::2]
    for product in (
        z,
        z[0] * z[1],
        z[0] * z[2],
        z[0].tril(-1) * z[0].T,
        rows,
        columns,
        rows[..., ::2] * rows[..., 1::2],
    ):
        assert product.mean().abs() < 5 / math.sqrt(product.numel())
    for side in (z[0], z[0].T):
        correlations = (side @ side.T / math.sqrt(520))[~torch.eye(520, dtype=torch.bool)]
        assert correlations.std().item() == pytest.approx(1, abs=0.03)


def test_a_dropout_mask_does_not_depend_on_the_blocks(tiny_blocks, monkeypatch):
    thin = seeded(dropout_masks, 0.5, 2, 7)
    monkeypatch.setattr(formula, "_FEWEST_ROWS", 5)
    assert torch.equal(seeded(dropout_masks, 0.5, 2, 7), thin)
    assert not dropout_masks(1.0, 2, 7).any()


def test_dropout_follows_vmaps_randomness(tiny_blocks):
    def run(randomness):
        return vmap(lambda x: x * dropout_masks(0.5, 2, 7), randomness=randomness)(torch.ones(2))

    assert torch.equal(*run("same"))
    assert not torch.equal(*run("different"))
    with pytest.raises(RuntimeError, match="randomness"):
        run("error")


def test_batched_tasks_draw_their_own_dropout_masks(tiny_blocks):
    model = Wired(padded, embed=nn.Linear(4, 4), core=encoder(dropout=0.0)).double()
    model.core.layers[0].self_attn.dropout = 0.3
    twins = tuple(torch.stack([t.detach()] * 2) for t in leaves((2, 3, 4), (2, 4)))

    def run(model):
        return seeded(partial(maml.meta_backward, model, mse, twins, twins, lr=0.05))

    with maml.Policy() as policy:
        losses = run(model).losses
    assert_batched(policy)
    assert losses[0] != losses[1]
    assert_slope(model, lambda m: run(m).loss, [p.grad.clone() for p in model.parameters()])


def test_under_a_checkpoint(tiny_blocks):
    function, inputs = partial(attention, dropout_p=0.3, is_causal=True), leaves(*QKV)
    with maml.Policy():
        actual = derivative(curved(partial(checkpoint, function, use_reentrant=False)), inputs, 2)
        assert_near(actual, derivative(curved(function), inputs, 2), 1e-12)


def test_a_memory_count_sees_nothing_of_a_blocks_graph(tiny_blocks):
    inputs, incoming = leaves(*QKV), torch.ones(QKV[0], dtype=torch.float64)
    with maml.Policy(), saved_bytes([*inputs, incoming]) as saved:
        torch.autograd.grad(attention(*inputs), inputs, incoming, create_graph=True)
    assert saved.total == 0


@pytest.mark.parametrize("mode", [partial(torch.autocast, "cpu", torch.bfloat16), torch.inference_mode])
def test_the_mode_around_a_backward_pass_changes_nothing(mode, tiny_blocks):
    inputs = leaves(*QKV, dtype=torch.float32)
    with maml.Policy():
        total = attention(*inputs).square().sum()
    expected = torch.autograd.grad(total, inputs, retain_graph=True)
    with mode():
        assert_near(torch.autograd.grad(total, inputs), expected, 0)


def test_a_compiled_step_draws_the_eager_steps_masks(tiny_blocks):
    def scenario(wrap):
        model = Wired(padded, embed=nn.Linear(4, 4), core=encoder(dropout=0.3)).double()
        step = wrap(lambda tasks: maml.meta_backward(model, mse, tasks, tasks, lr=0.05).loss)
        return model, lambda index: step((torch.randn(2, 2, 3, 4).double(), torch.randn(2, 2, 4).double()))

    assert replays(assert_like_eager(scenario, calls=5)) > 0


@pytest.mark.parametrize(
    ("queries", "keys", "remark"),
    [(512, 512, WRITTEN_OUT), (513, 512, IN_BLOCKS), (8, 40_000, WRITTEN_OUT), (40_000, 8, WRITTEN_OUT)],
)
def test_with_a_learnt_mask_the_lengths_choose_the_path(queries, keys, remark):
    inputs = leaves((1, 4, queries, 2), *[(1, 4, keys, 2)] * 2, (1, keys))
    with maml.Policy() as policy:
        output = attention(*inputs)
    assert remarks(policy) == {remark}
    assert_near([output], [attention(*inputs)], 1e-12)


@pytest.mark.parametrize(("length", "need_weights"), [(513, True), (513, False), (16, True)])
def test_the_report_says_where_returned_weights_rule_out_blocks(length, need_weights):
    layer, x = nn.MultiheadAttention(2, 1), torch.randn(length, 2)
    with maml.Policy() as policy:
        layer(x, x, x, need_weights=need_weights)
    assert ("MultiheadAttention" in noted(policy)) == (need_weights and length > 512)
    assert bool(remarks(policy)) != need_weights


@pytest.mark.parametrize("order", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "settings",
    [
        lambda length: {"is_causal": True, "dropout_p": 0.1},
        lambda length: {"attn_mask": (torch.arange(length) > 3).expand(length, length)},
    ],
    ids=["causal with dropout", "expanded padding mask"],
)
def test_memory_grows_linearly(settings, order, monkeypatch):
    """At these small lengths, the scores outweigh the rest only with narrow heads and thin blocks."""
    monkeypatch.setattr(formula, "_MOST_WHOLE_SCORES", 0)
    monkeypatch.setattr(functions, "_MOST_HELD_CPU_SCORES", 0)
    monkeypatch.setattr(closed_form, "_CPU_SCORES", 0)
    monkeypatch.setattr(closed_form, "_CPU_ROWS", 32)
    monkeypatch.setattr(formula, "_CPU_BLOCK_SCORES", 0)

    def peak(length):
        inputs = leaves(*[(length, 2)] * 3)
        with maml.Policy(), LiveBytes() as live, sdpa_kernel(SDPBackend.MATH):
            derivative(curved(partial(attention, **settings(length))), inputs, order)
        return live.peak

    assert peak(384) < 4.2 * peak(96)
