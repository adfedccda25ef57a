"""Random streams, for running something again or taking it back."""

import pickle
import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# A device stands for its global generator.
Stream = torch.device | torch.Generator


@dataclass(frozen=True)
class RandomState:
    """Of PyTorch's generators."""

    states: dict[Stream, Tensor]

    @staticmethod
    def of(tensors: Iterable[Tensor]) -> "RandomState":
        """Of the CPU, and of the devices that hold `tensors`."""
        devices = {torch.device("cpu"), *(t.device for t in tensors if t.device.type != "meta")}
        return RandomState({device: _read(device) for device in devices})

    def watching(self) -> TorchFunctionMode:
        """Within this, a `generator=` argument joins the state, as it was before its first draw."""
        return _Watcher(self.states)

    def has_moved(self) -> bool:
        """Whether any of these streams has drawn since."""
        return not all(torch.equal(state, _read(stream)) for stream, state in self.states.items())

    def restore(self) -> None:
        # The global ones last: one that was also passed by name may have drawn before it was seen.
        for stream, state in reversed(self.states.items()):
            _write(stream, state)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Draw from this state, then put the streams back where they were."""
        present = RandomState({stream: _read(stream) for stream in self.states})
        try:
            self.restore()
            yield
        finally:
            present.restore()


class _Watcher(TorchFunctionMode):
    def __init__(self, states: dict[Stream, Tensor]) -> None:
        super().__init__()
        self._states = states

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for value in (*args, *kwargs.values()):
            if type(value) is torch.Generator and value not in self._states:
                self._states[value] = value.get_state()
        return func(*args, **kwargs)


class ForeignRandomState:
    """Of the global streams of Python and NumPy, as they are now."""

    def __init__(self) -> None:
        # NumPy is optional, and loads its random module on first use.
        modules = [(random.getstate, random.setstate)]
        if numpy := sys.modules.get("numpy.random"):
            modules.append((lambda: numpy.get_state(legacy=False), numpy.set_state))
        self._streams = [(read, write, read()) for read, write in modules]

    def restore(self) -> bool:
        """Whether there was any draw to take back."""
        moved = [
            (write, was) for read, write, was in self._streams if pickle.dumps(read()) != pickle.dumps(was)
        ]
        for write, was in moved:
            write(was)
        return bool(moved)


def _read(stream: Stream) -> Tensor:
    if isinstance(stream, torch.Generator):
        return stream.get_state()
    if stream.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(stream).get_rng_state(stream)


def _write(stream: Stream, state: Tensor) -> None:
    if isinstance(stream, torch.Generator):
        stream.set_state(state)
    elif stream.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(stream).set_rng_state(state, stream)
