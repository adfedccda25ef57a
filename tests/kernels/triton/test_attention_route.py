"""Users' calls reach attention's Triton kernels, and get right derivatives from them."""

import os
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import maml
from tests.conftest import _is_simulated
from tests.cuda.test_attention import Block, attention, checked, operands, padding
from tests.ops.test_attention_kernels import seconds
from tests.support.derivatives import assert_near

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def _triton():
    if _is_simulated() and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("a simulated device runs Triton only in its interpreter")
    pytest.importorskip("triton")
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_native_route_takes_triton(dtype):
    inputs = operands(queries=9, heads=4, size=12, batch=2, dtype=dtype)
    assert "Triton" in seconds(checked(inputs, "native", padding(20)))[0]


def test_a_checkpoint_reaches_triton():
    function = partial(checkpoint, attention, use_reentrant=False)
    assert "Triton" in seconds(checked(operands(), "native", function=function, is_causal=True))[0]


def test_batched_tasks_under_autocast_reach_triton():
    model, tasks, found = Block().cuda(), tuple(torch.randn(2, 3, 1, 6, 8, device="cuda")), []
    for route in ("native", "cudnn"):
        model.zero_grad()
        with maml.Policy(route) as policy, torch.autocast("cuda", torch.float16):
            maml.meta_backward(model, F.mse_loss, tasks, tasks, lr=0.5)
        found.append([p.grad for p in model.parameters()])
        (row,) = policy.report().rows
        assert row.shape == "attention 3x2x6x4 float16 cuda:0"
        assert ("Triton" in row.kernel) == (route == "native")
    assert_near(*found, 1e-2)
