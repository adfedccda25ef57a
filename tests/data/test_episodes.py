import subprocess
import sys

import pytest
import torch

from maml.data import load_sinusoid


def test_episodes_slice_and_move_as_one():
    episodes = load_sinusoid(shots=2, queries=3).train.sample(5, torch.Generator())
    part = episodes[1::2]
    assert (len(episodes), len(part)) == (5, 2)
    for whole, sliced in zip((*episodes.support, *episodes.query), (*part.support, *part.query), strict=True):
        assert torch.equal(sliced, whole[[1, 3]])
    moved = episodes.to("meta")
    assert all(tensor.is_meta for tensor in (*moved.support, *moved.query))


@pytest.mark.slow
def test_importing_data_and_models_leaves_torchvision_out():
    code = "import sys, maml.data, maml.models; sys.exit('torchvision' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
