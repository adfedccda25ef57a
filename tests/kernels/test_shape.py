from itertools import permutations, product

import torch
from torch._prims_common import suggest_memory_format

from maml.kernels.shape import is_channels_last
from tests.support.conv_case import EXAMPLES


def test_channels_last_is_read_from_strides_as_pytorch_reads_it():
    for size, order in product(product((1, 3), repeat=4), permutations(range(4))):
        tensor = torch.empty(size).permute(order)
        expected = suggest_memory_format(tensor) == torch.channels_last
        assert is_channels_last(tensor.shape, tensor.stride()) == expected, (tensor.shape, tensor.stride())


def test_a_shape_names_only_the_settings_that_are_not_the_default():
    case = EXAMPLES["transposed"]
    assert str(case.shape(case.results()[0].shape, torch.float32)) == (
        "conv_transpose2d 2x4x5x4 * 4x3x3x2 stride=2x3 padding=1x0 output_padding=1x2 dilation=1x2 "
        "groups=2 float32 cpu"
    )
    assert str(EXAMPLES["plain"].shape((2, 6, 9, 8), torch.float64)) == (
        "conv2d 2x4x9x8 * 6x4x3x3 padding=1 float64 cpu"
    )
