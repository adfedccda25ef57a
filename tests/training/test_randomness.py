import itertools
import os

import pytest
import torch

from maml.randomness import seeded, stream
from maml.training.precision import deterministic_algorithms


def test_a_stream_depends_on_each_of_its_three_values_and_nothing_else():
    keys = list(itertools.product([-1, 0, 1, 2**70], ["train", "test"], [0, 1, 2]))
    first, second = ([torch.rand((), generator=stream(*key)).item() for key in keys] for _ in range(2))
    assert first == second
    assert len(set(first)) == len(keys)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_seeding_repeats_and_leaves_the_global_stream_where_it_was(device):
    def draw(index):
        with seeded(torch.device(device), 0, "train", index):
            return torch.rand((), device=device).item()

    with seeded(torch.device(device), 0, "outer"):
        expected = torch.rand((), device=device)
    with seeded(torch.device(device), 0, "outer"):
        assert draw(1) == draw(1) != draw(2)
        assert torch.rand((), device=device) == expected


def test_deterministic_mode_ends_with_the_block_even_after_an_error():
    def state():
        return torch.are_deterministic_algorithms_enabled(), os.environ.get("CUBLAS_WORKSPACE_CONFIG")

    before = state()
    with pytest.raises(RuntimeError, match="True"), deterministic_algorithms():
        raise RuntimeError(state())
    assert state() == before
