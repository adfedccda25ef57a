"""The ``device`` key, which every command has."""

import re

import torch

from maml.errors import UserError


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device(name)
    match = re.fullmatch(r"cuda(?::(\d+))?", name)
    if match is None:
        raise UserError(f"device cannot be {name!r}. The choices are: auto, cpu, cuda, cuda:N.")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        other = "device=cuda:0" if count else "device=cpu"
        raise UserError(f"device={name}, but the number of CUDA devices here is {count}. Use {other}.")
    return torch.device("cuda", index)
