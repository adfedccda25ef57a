"""Seeded cases for the vectorised kernels, each against stock PyTorch in float64.

As a program it runs them for a processor of the given width and registers, whatever the real one is.
"""

import gc
import random
import sys
from dataclasses import replace

import torch
import torch.nn.functional as F

from maml import Policy
from maml.kernels.vectorised import convolution, launch
from maml.ops.norm.batch_norm import Running
from maml.ops.norm.block import run_block
from maml.ops.norm.selections import MaxPool
from maml.policy.policy import chooser_of
from tests.support.conv_case import LAYOUTS, ConvCase, random_case, random_tensor
from tests.support.derivatives import assert_near
from tests.support.kernel_calls import calls, check

LAST = ("channels_last",) * 3


def _with_channels(case, groups, into, out, images):
    weight = (groups * into, out) if case.transposed else (groups * out, into)
    return replace(
        case,
        input=(images, groups * into, *case.input[2:]),
        weight=(*weight, *case.weight[2:]),
        groups=groups,
    )


def dense_case(random):
    into, out = (random.choice((1, 2, 7, 16, 17, 33, 70, 130)) for _ in range(2))
    return _with_channels(
        random_case(random, sugar=False), random.choice((1, 1, 2, 3)), into, out, random.randint(1, 4)
    )


def depthwise_case(random):
    return _with_channels(
        random_case(random, sugar=False), random.choice((2, 8, 19, 70)), 1, 1, random.randint(1, 3)
    )


def planes_case(random):
    axes = []
    for _ in range(random.randint(1, 2)):
        kernel, dilation = random.choice((1, 2, 3, 3, 5)), random.choice((1, 1, 2))
        reach = dilation * (kernel - 1) + 1
        axes.append((reach + random.choice((0, 1, 6, 15, 30, 90)), kernel, random.randrange(reach), dilation))
    (size, kernel, padding, dilation), groups = zip(*axes, strict=True), random.choice((1, 2, 17))
    layouts = (random.choice(("dense", "sliced")), "dense", random.choice(LAYOUTS))
    sizes = (random.randint(1, 3), groups, *size), (groups, 1, *kernel)
    return ConvCase(*sizes, (1,) * len(axes), padding, dilation, groups, None, random.random() < 0.5, layouts)


def winograd_case(random):
    size, padding = (
        (random.randint(14, 19), random.randint(14, 23)),
        (random.randint(0, 2), random.randint(0, 2)),
    )
    layouts = ("channels_last", random.choice(LAYOUTS), random.choice(LAYOUTS))
    extra = random.choice((None, None, (0, 0)))
    case = ConvCase(
        (1, 1, *size), (1, 1, 3, 3), (1, 1), padding, (1, 1), 1, extra, random.random() < 0.5, layouts
    )
    into, out = (random.choice((32, 33, 48, 70)) for _ in range(2))
    return _with_channels(case, random.choice((1, 2, 3)), into, out, random.randint(4, 5))


def banded_case(random):
    """Images of many bands, and batches of several chunks."""
    size, stride = (random.randint(20, 40), random.randint(1, 50)), (random.randint(1, 2),) * 2
    case = ConvCase(
        (1, 1, *size), (1, 1, 3, 3), stride, (1, 1), (1, 1), layouts=random.choice((LAST, ("dense",) * 3))
    )
    return _with_channels(case, random.randint(1, 2), random.choice((1, 3, 20)), 24, random.choice((1, 6, 7)))


CONVOLUTIONS = {
    case.__name__.removesuffix("_case"): case
    for case in (dense_case, depthwise_case, planes_case, winograd_case, banded_case)
}


def check_convolution(kind, seed, dtype):
    for arguments, expected in calls(CONVOLUTIONS[kind](random.Random(seed)), dtype):
        assert convolution.takes(arguments[0])
        check(convolution.convolve, arguments, expected)


def check_norm(seed, dtype, window, order=2):
    pick = random.Random(seed).choice
    images, channels, slope = pick((1, 2, 7)), pick((2, 5, 16, 19, 48)), pick((None, 0, 0.2))
    size = (images, channels, *(side + pick((0, 1, 4, 25)) for side in window or (1, 2)))
    # Values that float32 holds exactly and that differ, so that both dtypes keep the same pixels.
    count = images * channels * size[2] * size[3]
    values = (
        torch.randperm(count, generator=torch.Generator().manual_seed(seed)) / 2 ** count.bit_length() + 3
    )
    x = values.double().view(images, *size[2:], channels).movedim(-1, 1)
    scale, shift = (random_tensor((channels,), seed + n, torch.float32).double() for n in (1, 2))
    scale[0] *= pick((0, 1))
    affine, layout, policy = pick((0, 1, 2, 2)), pick(LAYOUTS), Policy("native")

    def ours(x, scale, shift, mean, var):
        pool = window and MaxPool(window)
        return run_block(chooser_of(policy), x, scale, shift, 0.01, Running(mean, var, 0.1), pool, slope)

    def written_out(x, scale, shift, mean, var):
        F.batch_norm(x.detach().contiguous(), mean, var, training=True)
        y = (x - x.mean((0, 2, 3), keepdim=True)) / (
            x.var((0, 2, 3), correction=0, keepdim=True) + 0.01
        ).sqrt()
        y = y if scale is None else y * scale[:, None, None]
        y = y if shift is None else y + shift[:, None, None]
        y = y if slope is None else F.leaky_relu(y, slope)
        return F.max_pool2d(y, window) if window else y

    def derivatives(block, dtype):
        leaves = [t.to(dtype).detach().requires_grad_() for t in (x, scale, shift)[: 1 + affine]]
        statistics = torch.zeros(channels, dtype=dtype), torch.ones(channels, dtype=dtype)
        results = [block(*[*leaves, None, None][:3], *statistics)]
        found = [*results, *statistics]
        for taken in range(1, order + 1):
            total = sum((r.tanh() * random_tensor(r.shape, taken, dtype, layout)).sum() for r in results)
            results = torch.autograd.grad(total, leaves, create_graph=taken < order, materialize_grads=True)
            found += results
        return found

    assert_near(
        derivatives(ours, dtype),
        derivatives(written_out, torch.float64),
        1e-9 if dtype == torch.float64 else 2e-3,
    )
    assert launch.description() in [row.kernel for row in policy.report().rows]


if __name__ == "__main__":
    gc.freeze()  # Or every full collection would walk PyTorch while Numba compiles.
    gc.set_threshold(20_000)
    pretended = launch.Processor("pretended", int(sys.argv[1]), int(sys.argv[2]))
    launch.processor = lambda: pretended
    for seed in range(18):
        torch.set_num_threads(1 + seed % 3)
        for kind in CONVOLUTIONS:
            check_convolution(kind, seed, torch.float32)
        check_norm(seed, torch.float32, (2, 2))
