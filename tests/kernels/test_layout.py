"""Operands of any strides reach ATen's kernels with the usual ones, and give the values of dense ones."""

import random
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import maml
from maml.kernels.layout import dense
from maml.ops.norm.channelwise import has_fused_kernels
from tests.support.dispatch import Recorder
from tests.support.networks import LAYOUTS, plain_copy, restrided

aten = torch.ops.aten


@pytest.mark.parametrize("size", [*product([1, 3], repeat=4), (1, 1, 2, 1, 3)], ids=str)
def test_dense_has_the_strides_of_a_fresh_tensor_and_copies_only_if_it_must(size):
    last = torch.channels_last if len(size) == 4 else torch.channels_last_3d
    for layout, memory_format in product(LAYOUTS, (torch.contiguous_format, last)):
        tensor = restrided(torch.randn(size), layout, random.Random(layout))
        result = dense(tensor, memory_format == last)
        assert result.stride() == torch.empty(size, memory_format=memory_format).stride()
        assert torch.equal(result, tensor)
        if tensor.numel() > 1:
            assert (result.data_ptr() == tensor.data_ptr()) == tensor.is_contiguous(
                memory_format=memory_format
            )


def conv(x, *operands, transposed=False, groups=1):
    w = operands[0].view(-1, *(1,) * (x.ndim - 1)) * x.new_ones(1, x.shape[1] // groups, *(2,) * (x.ndim - 2))
    w = w.movedim(1, -1).contiguous().movedim(-1, 1)
    return getattr(F, f"conv{'_transpose' * transposed}{x.ndim - 2}d")(
        x, w, operands[1], padding=1 - transposed, groups=groups
    )


LAYERS = {
    "batch": lambda x, w, b, mean, var: F.batch_norm(x, None, None, w, b, True, eps=0.05),
    "running": lambda x, w, b, mean, var: F.batch_norm(x, mean, var, w, b),
    "exported": lambda x, *t: aten._native_batch_norm_legit_no_training(x, *t, 0.1, 1e-5)[0],
    "mapped": lambda x, w, b, mean, var: torch.vmap(lambda x: F.batch_norm(x[None], mean, var, w, b)[0])(x),
    "instance": lambda x, w, b, mean, var: F.instance_norm(x, None, None, w, b, eps=0.05),
    "running instance": lambda x, w, b, mean, var: F.instance_norm(x, mean, var, w, b, False),
    "group": lambda x, w, b, mean, var: F.group_norm(x, 1, w, b, 0.05),
    "convolution": conv,
    "depthwise": lambda x, *operands: conv(x, *operands, groups=x.shape[1]),
    "transposed": lambda x, *operands: conv(x, *operands, transposed=True),
}


@pytest.mark.parametrize("count", [25, pytest.param(500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", LAYERS)
def test_a_users_strides_change_no_derivative(name, count):
    rng, generator = random.Random(name), torch.Generator().manual_seed(0)

    def odd(size, dtype):
        return restrided(torch.rand(size, generator=generator, dtype=dtype) + 0.5, rng.choice(LAYOUTS), rng)

    def derivatives(layer, operands, g, directions):
        leaves = [tensor.detach().requires_grad_() for tensor in (*operands[:3], g)]
        y = layer(*leaves[:3], *operands[3:])
        first = torch.autograd.grad(y, leaves[:3], leaves[3], create_graph=True)
        return y, *first, *torch.autograd.grad(first, leaves, directions, materialize_grads=True)

    for _ in range(count):
        pixels = [rng.choice([1, 2, 3]) for _ in range(rng.choice([0, 1, 1, 2]))]
        pixels.insert(rng.randint(0, len(pixels)), 2)
        size, dtype = (
            (rng.choice([1, 1, 2]), rng.choice([1, 2, 4]), *pixels),
            rng.choice([torch.float32, torch.float64]),
        )
        operands = tuple(odd(s, dtype) for s in (size, *[size[1:2]] * 4))
        g = odd(LAYERS[name](*plain_copy(operands)).shape, dtype)
        given = operands, g, tuple(odd(tensor.shape, dtype) for tensor in operands[:3])
        expected = derivatives(LAYERS["running" if name == "mapped" else name], *plain_copy(given))
        with maml.Policy():
            results = derivatives(LAYERS[name], *given)
        tolerance = 1e-9 if dtype == torch.float64 else 1e-3
        torch.testing.assert_close(plain_copy(results), plain_copy(expected), rtol=tolerance, atol=tolerance)


class SavingTheVariance(TorchDispatchMode):
    """The convention of Apple's MPS."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        args = list(args)
        if func is aten.native_batch_norm_backward.default and args[7]:
            args[6] = (args[6] + args[8]).rsqrt()
        result = func(*args, **(kwargs or {}))
        if func is aten.native_batch_norm.default and args[5]:
            return result[0], result[1], 1 / result[2].square() - args[7]
        return result


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.LayerNorm])
def test_kernels_with_another_convention_get_the_formula(norm):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), norm(4), nn.Tanh(), nn.Linear(4, 1)).double()
    batch, vector = (torch.randn(6, 3).double(), torch.randn(6, 1).double()), dict(model.named_parameters())
    with maml.Policy("stock"):
        expected = maml.hvp(model, F.mse_loss, batch, vector)
    with SavingTheVariance():
        torch.testing.assert_close(maml.hvp(model, F.mse_loss, batch, vector), expected)
    with Recorder() as recorder:
        torch.testing.assert_close(maml.hvp(model, F.mse_loss, batch, vector), expected)
    assert "native_batch_norm_backward" in recorder.names()


def test_only_known_devices_get_the_fused_kernels():
    known = [name for name in ("cpu", "cuda", "mps", "xpu") if has_fused_kernels(torch.device(name))]
    assert known == ["cpu", "cuda"]
