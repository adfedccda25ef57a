from itertools import permutations, product

import torch
from torch._prims_common import suggest_memory_format

from maml.kernels.shape import is_channels_last


def test_channels_last_is_read_from_strides_as_pytorch_reads_it():
    for size, order in product(product((1, 3), repeat=4), permutations(range(4))):
        tensor = torch.empty(size).permute(order)
        expected = suggest_memory_format(tensor) == torch.channels_last
        assert is_channels_last(tensor.shape, tensor.stride()) == expected, (tensor.shape, tensor.stride())
