"""A half-precision linear layer whose width is no multiple of 8, on CUDA."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maml

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def _small_layers_are_padded(monkeypatch):
    monkeypatch.setattr("maml.ops.linear.FEWEST_PRODUCTS", 2**18)


def was_padded(policy):
    return "padded 67 outputs to 128" in str(policy.report())


def derivatives(device, dtype, bias):
    torch.manual_seed(0)
    sizes = [(2, 32, 64), (67, 64), (67,)][: 2 + bias]
    operands = [(torch.randn(size) / 4).to(device, dtype).requires_grad_() for size in sizes]
    y = F.linear(*operands)
    first = torch.autograd.grad(y.view(-1).double().sin().sum(), operands, create_graph=True)
    return y, *first, *torch.autograd.grad(sum(t.double().sin().sum() for t in first), operands)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_results_and_layouts_are_stocks(dtype, bias):
    with torch.autocast("cuda", torch.float16, dtype is torch.float32):
        stock = derivatives("cuda", dtype, bias)
        with maml.Policy() as policy:
            found = derivatives("cuda", dtype, bias)
    assert was_padded(policy)
    for ours, theirs, right in zip(found, stock, derivatives("cpu", torch.float64, bias), strict=True):
        assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
        assert (ours.cpu() - right).norm() < 0.03 * right.norm()


@pytest.mark.parametrize(
    ("rows", "width", "dtype"), [(64, 67, torch.float32), (64, 72, torch.float16), (8, 67, torch.float16)]
)
def test_other_layers_are_left_alone(rows, width, dtype):
    with maml.Policy() as policy:
        F.linear(*(torch.ones(size, 64, device="cuda", dtype=dtype) for size in (rows, width)))
    assert not policy.report().notes


def test_batched_tasks():
    def gradient(device, dtype):
        torch.manual_seed(0)
        model = nn.Linear(64, 67).to(device, dtype)
        tasks = torch.randn(2, 64, 64).to(device, dtype), torch.randint(67, (2, 64)).to(device)
        with maml.Policy() as policy, torch.autocast("cuda", torch.float16):
            maml.meta_backward(model, F.cross_entropy, tasks, tasks, steps=2, lr=1.0)
        return model.weight.grad.cpu(), policy

    (found, policy), (right, _) = gradient("cuda", torch.float32), gradient("cpu", torch.float64)
    assert was_padded(policy)
    assert "2 per kernel call" in str(policy.report())
    assert (found - right).norm() < 0.01 * right.norm()
