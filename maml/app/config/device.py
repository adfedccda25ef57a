"""The ``device`` key, which every command has."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from maml.errors import UserError
from maml.meta.engine.memory import JOBS_ON_A_GPU
from maml.training.distributed.processes import local_place

_slot = ContextVar("slot", default=0)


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
        return int(asked or _slot.get() % gpus)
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


@contextmanager
def side_by_side(slot: int, slots: int, device: str) -> Iterator[None]:
    """For one of ``slots`` jobs that run at once. They get the GPUs in turn, unless ``device`` names one."""
    gpus = 1 if ":" in device else max(1, torch.cuda.device_count())
    tokens = _slot.set(slot), JOBS_ON_A_GPU.set(max(1, len(range(slot % gpus, slots, gpus))))
    try:
        yield
    finally:
        _slot.reset(tokens[0])
        JOBS_ON_A_GPU.reset(tokens[1])
