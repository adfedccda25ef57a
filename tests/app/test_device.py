import pytest
import torch

from maml import UserError
from maml.app.config.device import choose_device


@pytest.fixture
def under_torchrun(monkeypatch):
    def place(rank, processes, gpus):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)

    return place


@pytest.mark.parametrize(
    ("place", "name", "expected"),
    [
        ((1, 2, 4), "auto", "cuda:1"),
        ((3, 4, 4), "cuda", "cuda:3"),
        ((0, 1, 4), "cuda:2", "cuda:2"),
        ((1, 2, 4), "cpu", "cpu"),
        ((1, 2, 0), "auto", "cpu"),
    ],
)
def test_each_process_gets_its_own_gpu(under_torchrun, place, name, expected):
    under_torchrun(*place)
    assert choose_device(name) == torch.device(expected)


@pytest.mark.parametrize(
    ("place", "name", "message"),
    [
        ((0, 4, 2), "auto", "--nproc-per-node=2"),
        ((3, 4, 2), "cuda", "--nproc-per-node=2"),
        ((0, 2, 2), "cuda:0", "2 processes on one GPU"),
        ((1, 2, 0), "cuda", "device=cpu"),
        (("x", 2, 2), "cuda", "LOCAL_RANK"),
    ],
)
def test_processes_never_share_a_gpu(under_torchrun, place, name, message):
    under_torchrun(*place)
    with pytest.raises(UserError, match=message):
        choose_device(name)
