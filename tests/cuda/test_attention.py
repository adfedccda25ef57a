"""Attention on CUDA: the vendor's kernels, and the route of the second derivative."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import maml
from maml.kernels import triton
from maml.kernels.refusals import BUILD_FAILED
from maml.kernels.shape import AttentionShape
from maml.ops.attention import closed_form, vendor
from tests.ops.test_attention_kernels import product, seconds
from tests.support.derivatives import assert_near
from tests.support.replays import replays

pytestmark = pytest.mark.cuda
attention = F.scaled_dot_product_attention
TOLERANCES = {torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def fake_triton(monkeypatch):
    """Puts the closed form in the Triton kernel's place, with its results passed through a function."""

    def install(change=lambda results: results):
        def run(shape, direction, *operands):
            return change(closed_form.second(shape, *operands))

        def takes(shape):
            return isinstance(shape, AttentionShape)

        fake = replace(triton.KERNELS[-1], run=run, takes=takes, obstacle=lambda *tensors: None)
        monkeypatch.setattr(triton, "KERNELS", (fake,))

    return install


def operands(queries=20, keys=20, heads=2, key_heads=2, size=8, batch=1, dtype=torch.float32):
    sizes = ((queries, heads), (keys, key_heads), (keys, key_heads))
    return [torch.randn(batch, *each, size).to(dtype).transpose(1, 2) for each in sizes]


def checked(inputs, route="auto", mask=None, function=attention, **options):
    """The policy under which `function` matched stock's math kernel in float64, to second order."""

    def run(function, device, dtype):
        placed = mask if mask is None else mask.to(device, dtype if mask.is_floating_point() else None)
        leaves = [t.to(device, dtype).requires_grad_() for t in inputs]
        return product(partial(function, attn_mask=placed, enable_gqa=True, **options), leaves)

    with maml.Policy(route) if isinstance(route, str) else route as policy:
        actual = run(function, "cuda", inputs[0].dtype)
    with sdpa_kernel(SDPBackend.MATH):
        expected = run(attention, "cpu", torch.float64)
    assert_near([t.cpu().double() for t in actual], expected, TOLERANCES[inputs[0].dtype])
    return policy


def remarks(policy):
    return " ".join(note.remark for note in policy.report().notes)


def padding(keys):
    """The second example sees no key."""
    return torch.arange(keys) < torch.tensor([keys - 3, 0]).view(2, 1, 1, 1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        return self.attention(x, x, x, need_weights=False)[0]


def test_a_cuda_graph_keeps_the_kernels(fake_triton, working_graphs):
    fake_triton()
    model, tasks = Block().cuda(), tuple(torch.randn(2, 2, 1, 6, 8, device="cuda"))

    def step(tasks):
        model.zero_grad()
        maml.meta_backward(model, F.mse_loss, tasks, tasks, lr=0.1)
        return [p.grad.clone() for p in model.parameters()]

    compiled = maml.compile(step)
    with maml.Policy("native") as policy:
        for _ in range(5):
            tasks[0].normal_()
            assert_near(compiled(tasks), step(tasks), 1e-5)
    assert replays(policy, "a CUDA graph") > 0
    assert set(seconds(policy)) == {"Triton, tf32x3"}


def test_a_long_sequence_takes_triton_at_once(fake_triton):
    fake_triton()
    assert seconds(checked(operands(513, 513), is_causal=True)) == ["Triton, tf32x3"]


def test_a_short_sequence_is_measured_once_it_recurs_and_then_planned(fake_triton, tmp_path):
    fake_triton()
    policy = checked(operands(), is_causal=True)
    assert seconds(policy) == ["ATen, in blocks"]
    for _ in range(21):
        checked(operands(), policy, is_causal=True)
    assert policy.report().rows[-1].reason.startswith("measured")
    policy.save(tmp_path / "plan.json")
    (row,) = checked(operands(), maml.Policy.load(tmp_path / "plan.json"), is_causal=True).report().rows
    assert row.reason.startswith("plan")


@pytest.mark.parametrize("place", range(4))
def test_a_wrong_kernel_is_dropped_before_use(place, fake_triton):
    fake_triton(lambda results: [t * 1.002 if i == place else t for i, t in enumerate(results)])
    with pytest.warns(maml.PolicyWarning, match="dropped the triton kernel, as it differs"):
        assert seconds(checked(operands(), "native")) == ["ATen, in blocks"]


def test_a_refusal_falls_back_to_blocks(fake_triton):
    calls = []

    def refuse_after_the_comparison(results):
        calls.append(None)
        if calls[1:]:
            raise RuntimeError(BUILD_FAILED)
        return results

    fake_triton(refuse_after_the_comparison)
    with pytest.warns(maml.PolicyWarning, match="refused the second"):
        assert seconds(checked(operands(513, 513))) == ["ATen, in blocks"]


MASKS = {
    "none": lambda queries, keys: None,
    "causal": lambda queries, keys: None,
    "padding": lambda queries, keys: padding(keys),
    "dense": lambda queries, keys: torch.randn(queries, keys).half().where(torch.rand(keys) > 0.2, -math.inf),
}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("queries", "keys", "key_heads", "size"), [(197, 197, 4, 64), (70, 131, 2, 20)])
def test_the_vendor_serves_the_first_order(queries, keys, key_heads, size, mask, dtype):
    inputs = operands(queries, keys, 4, key_heads, size, 2, dtype)
    said = remarks(checked(inputs, "cudnn", MASKS[mask](queries, keys), is_causal=mask == "causal"))
    assert ("first order by" if mask in ("none", "causal") else "by the memory-efficient") in said
    assert "closed form in blocks" not in said
    assert "failed" not in said


@pytest.mark.gpu
@pytest.mark.parametrize("masked", [False, True])
def test_scores_near_minus_120_stay_finite(masked):
    q, k, v = operands(72, 72, size=64, batch=2, dtype=torch.float16)
    q[..., 0], k[..., 0] = -120, 8
    inputs = [t.cuda().requires_grad_() for t in (q, k, v)]
    with maml.Policy():
        results = product(partial(attention, attn_mask=padding(72).cuda() if masked else None), inputs)
    assert all(t.isfinite().all() for t in results)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "heads"), [(1, 65536), (65536, 1)])
def test_more_heads_than_one_launch_takes(batch, heads):
    inputs = operands(4, 4, heads, heads, 8, batch, torch.float16)
    assert "first order by" in remarks(checked(inputs, "native"))


@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_the_private_operators_take_our_arguments(kernel):
    """PyTorch's shape functions stand in for the kernels."""
    shape = AttentionShape(2, 4, 2, 9, 9, 12, 5, 0, "none", (), 0.3, torch.float16, torch.device("meta"))
    sizes = (2, 4, 9, 12), (2, 2, 9, 12), (2, 2, 9, 5)
    inputs = [torch.empty(size, dtype=shape.dtype, device="meta") for size in sizes]
    out, lse = vendor.forward(getattr(vendor, kernel), shape, *inputs, None)
    gradients = vendor.gradient(getattr(vendor, kernel), shape, *inputs, None, out, lse, out)
    assert [t.shape for t in (out, vendor.log_sums(shape, lse), *gradients)] == [
        (2, 4, 9, 5),
        (2, 4, 9),
        *sizes,
    ]
