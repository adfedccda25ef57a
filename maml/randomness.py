"""Random streams: saving and rewinding them, and seeding them as functions of (seed, purpose, index).

No stream of a run carries state from one step to the next. So a step does not depend on how often the run was
validated, and a checkpoint needs only the seed and the step to fix all that follows.
"""

import hashlib
import pickle
import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, Self

import torch
from torch import Tensor

from maml.observing import observing

# A device stands for PyTorch's global generator there, and a module for Python's or NumPy's.
Stream = torch.device | torch.Generator | ModuleType


class RandomState:
    """Some streams as they are now. As a context manager, it puts them back when the block ends."""

    def __init__(self, streams: Iterable[Stream] = ()) -> None:
        self._states = {stream: _read(stream) for stream in streams}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.restore()

    def watching(self) -> observing:
        """Within this, a `generator=` argument joins the state, as it was before its first draw."""

        def notice(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
            for value in (*args, *kwargs.values()):
                if type(value) is torch.Generator and value not in self._states:
                    self._states[value] = value.get_state()

        return observing(notice)

    def has_moved(self) -> bool:
        """Whether any of these streams has drawn since."""
        return not all(_is_at(stream, state) for stream, state in self._states.items())

    def restore(self) -> None:
        # The global ones last: one that was also passed by name may have drawn before it was seen.
        for stream, state in reversed(self._states.items()):
            _write(stream, state)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Draw from this state, then put the streams back where they were."""
        with RandomState(self._states):
            self.restore()
            yield


def torch_streams(tensors: Iterable[Tensor]) -> list[Stream]:
    """PyTorch's global generators on the CPU and on the devices that hold `tensors`."""
    return [*{torch.device("cpu"), *(t.device for t in tensors if not t.is_meta)}]


def foreign_streams() -> list[Stream]:
    """The global generators of Python and, once something has loaded its random module, of NumPy."""
    return [random, *filter(None, [sys.modules.get("numpy.random")])]


def stream(seed: int, purpose: str, index: int = 0) -> torch.Generator:
    """A fresh CPU generator that depends on these three values alone."""
    return torch.Generator().manual_seed(_mix(seed, purpose, index))


@contextmanager
def seeded(device: torch.device, seed: int, purpose: str, index: int = 0) -> Iterator[None]:
    """Seed the global generators, which initialisers and dropout use, and restore them afterwards."""
    generators, value = [torch.default_generator], _mix(seed, f"global {purpose}", index)
    if device.type == "cuda":
        torch.cuda.init()
        position = torch.cuda.current_device() if device.index is None else device.index
        generators.append(torch.cuda.default_generators[position])
    with _seeding(generators, value, value % 2**32, value):
        yield


@contextmanager
def seeded_for_transforms(seed: int) -> Iterator[None]:
    """Like `seeded`, for a data set's random transforms on the CPU."""
    from numpy.random import SeedSequence

    # Seeded alike, the three libraries would give the same numbers.
    with _seeding([torch.default_generator], *SeedSequence(seed).generate_state(3).tolist()):
        yield


@contextmanager
def _seeding(
    generators: list[torch.Generator], for_torch: int, for_numpy: int, for_python: int
) -> Iterator[None]:
    import numpy.random  # Not above: the library runs on PyTorch alone.

    # A user's model or data set may draw from any of them, and a resumed run must draw the same.
    with RandomState([*generators, *foreign_streams()]):
        for generator in generators:
            generator.manual_seed(for_torch)
        numpy.random.seed(for_numpy)
        random.seed(for_python)
        yield


def _mix(seed: int, purpose: str, index: int) -> int:
    # A hash, because under seed + index the runs of a sweep over seeds would share their episodes.
    digest = hashlib.sha256(f"{seed}/{purpose}/{index}".encode()).digest()
    return int.from_bytes(digest[:8], "little")


def _read(stream: Stream) -> Any:
    if isinstance(stream, torch.Generator):
        return stream.get_state()
    if isinstance(stream, ModuleType):
        return random.getstate() if stream is random else stream.get_state(legacy=False)
    return (
        torch.get_rng_state()
        if stream.type == "cpu"
        else torch.get_device_module(stream).get_rng_state(stream)
    )


def _write(stream: Stream, state: Any) -> None:
    if stream is random:
        random.setstate(state)
    elif isinstance(stream, torch.Generator | ModuleType):
        stream.set_state(state)
    elif stream.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(stream).set_rng_state(state, stream)


def _is_at(stream: Stream, state: Any) -> bool:
    now = _read(stream)
    return torch.equal(now, state) if isinstance(now, Tensor) else pickle.dumps(now) == pickle.dumps(state)
