"""What is concluded from an error on a GPU."""

import pytest
import torch

from maml.kernels import refusals
from maml.kernels.triton import launch


def test_a_refusal_counts_only_if_the_cuda_context_is_healthy(monkeypatch):
    error, device = RuntimeError("GET was unable to find an engine"), torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    assert refusals.classify(error, device) is refusals.Refusal.UNEXPLAINED

    def poisoned(device):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(torch.cuda, "synchronize", poisoned)
    assert refusals.classify(error, device) is None


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("error", "lasts"), [(torch.OutOfMemoryError("out of memory"), False), (OSError("bad library"), True)]
)
def test_a_failed_probe_gives_a_reason_which_lasts_unless_memory_ran_out(error, lasts, monkeypatch):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(launch, "_missing", {})
    monkeypatch.setattr(launch, "launch", fail)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    assert ("bad library" if lasts else "memory ran out") in launch.obstacle(torch.ones(1, device="cuda"))
    assert bool(launch._missing) == lasts
