"""Hold Triton's convolutions against stock PyTorch in float64, on a GPU or under Triton's interpreter."""

import math
from dataclasses import replace
from unittest.mock import patch

import torch

from maml.kernels import patches
from maml.kernels.shape import ConvShape
from maml.kernels.triton import convolution
from tests.support.conv_case import LAYOUTS, ConvCase, random_case, random_tensor
from tests.support.derivatives import assert_near
from tests.support.kernel_calls import calls

TOLERANCE = {torch.float64: 1e-12, torch.float32: 3e-6, torch.float16: 3e-3, torch.bfloat16: 3e-2}


def random_convolution(random):
    """In 1-D or 2-D, and often with channels that fill a step of the sum or a tile, or spill over."""
    case = random_case(random, sugar=False)
    while len(case.stride) > 2 or math.prod(case.stride) > 6:
        case = random_case(random, sugar=False)
    into, out = random.choice(((1, 1), (1, 5), (2, 3), (3, 2), (8, 4), (16, 3), (3, 16), (35, 2), (2, 67)))
    filters = (case.groups * into, out) if case.transposed else (case.groups * out, into)
    size = (case.input[0], case.groups * into, *case.input[2:])
    return replace(case, input=size, weight=(*filters, *case.weight[2:]))


def among_nans(tensor):
    """The same values and strides, with NaN before, between and after them, which a stray read would meet."""
    if tensor is None:
        return None
    memory = tensor.new_full((tensor.untyped_storage().nbytes() // tensor.itemsize + 128,), math.nan)
    return memory.as_strided(tensor.shape, tensor.stride(), 64).copy_(tensor)


def poisoned(shape, direction, *operands):
    """The kernel's result, in memory that held NaN."""
    empty = ConvShape.empty
    with patch.object(ConvShape, "empty", lambda self, size: empty(self, size).fill_(math.nan)):
        result = convolution.convolve(shape, direction, *operands)
    assert result.dtype == shape.dtype
    assert result.stride() == shape.empty(tuple(result.shape)).stride()
    assert result._base is None
    return result


def check_case(case, dtype, device):
    for (shape, direction, *operands), expected in calls(case, dtype, device):
        result = poisoned(shape, direction, *map(among_nans, operands))
        assert_near([result], [expected], TOLERANCE[dtype])


def check_pairs(case, dtype, device, random):
    """The second pair has other values and layouts, and the bias counts once."""
    for (shape, direction, a, b, bias), first in calls(case, dtype, device):
        pair = [
            random_tensor(t.shape, 7 + i, dtype, random.choice(LAYOUTS), device) for i, t in enumerate((a, b))
        ]
        twin = shape._replace(dtype=torch.float64, device=torch.device("cpu"))
        second = patches.convolve(twin, direction, *(t.cpu().double() for t in pair), None)
        result = poisoned(shape, direction, *map(among_nans, (a, b, bias, *pair)))
        assert_near([result], [first + second], TOLERANCE[dtype])


def check_far_apart(device):
    """Each stride fits 32 bits, but the last image's offset does not. Little of the 4 GiB is touched."""
    case = ConvCase((3, 2, 4, 4), (2, 2, 3, 3), (1, 1), (1, 1), (1, 1))
    memory = torch.empty(2**31 + 1024, dtype=torch.float16, device=device)
    for (shape, direction, a, b, bias), expected in calls(case, torch.float16, device):
        spread = memory.as_strided(a.shape, (2**30 + 64, *a.stride()[1:])).copy_(a)
        assert_near([poisoned(shape, direction, spread, b, bias)], [expected], TOLERANCE[torch.float16])
