"""PyTorch's global random streams, as dropout uses them, for running something again."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class RandomState:
    states: dict[torch.device, Tensor]

    @staticmethod
    def of(tensors: Iterable[Tensor]) -> "RandomState":
        """Of the CPU, and of the devices that hold `tensors`."""
        devices = {torch.device("cpu"), *(t.device for t in tensors if t.device.type != "meta")}
        return RandomState({device: _read(device) for device in devices})

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Draw from this state, then put the streams back where they were."""
        present = {device: _read(device) for device in self.states}
        try:
            _write(self.states)
            yield
        finally:
            _write(present)


def _read(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def _write(states: dict[torch.device, Tensor]) -> None:
    for device, state in states.items():
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)
