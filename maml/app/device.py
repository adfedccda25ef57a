"""The ``device`` key, which every command has."""

import re

import torch

from maml.errors import UserError
from maml.training.torchrun import local_place


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device(name)
    match = re.fullmatch(r"cuda(?::(\d+))?", name)
    if match is None:
        raise UserError(f"device cannot be {name!r}. The choices are: auto, cpu, cuda, cuda:N.")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if count:
        index = _own_gpu(match[1], count)
    if index >= count:
        other = "device=cuda:0" if count else "device=cpu"
        raise UserError(f"device={name}, but the number of CUDA devices here is {count}. Use {other}.")
    return torch.device("cuda", index)


def _own_gpu(asked: str | None, gpus: int) -> int:
    """Under torchrun, each process of a machine needs a GPU to itself."""
    # The checks are the same on every process, so that all stop and none waits for the others.
    rank, processes = local_place()
    if processes == 1:
        return int(asked or 0)
    if asked is not None:
        raise UserError(
            f"device=cuda:{asked} would put {processes} processes on one GPU. Use device=cuda, which gives "
            "each its own, and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    if processes > gpus:
        raise UserError(
            f"{processes} processes run on this machine, but its number of CUDA devices is {gpus}. "
            f"Use torchrun --nproc-per-node={gpus}, or device=cpu."
        )
    return rank
