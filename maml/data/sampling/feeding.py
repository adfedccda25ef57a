"""From a sampler to the device. Where a GPU can hold the examples, the host only draws their numbers.

Axes: T tasks, W ways, K examples of one class, P pixels.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maml.data.sampling.classes import TURNS, ClassSampler, scaled
from maml.data.sampling.episodes import Batch, Episodes, TaskSampler
from maml.data.sampling.training_episodes import Varied
from maml.trees import upload

# The examples may take this share of a GPU's free memory.
_SHARE_OF_MEMORY = 1 / 16
# A thread that gets fewer numbers of a batch than this mostly spins.
_NUMBERS_PER_THREAD = 2**16


@dataclass(frozen=True)
class Feed:
    """`sampler` draws on the host. Once a support or query set is uploaded, `read` makes a batch of it."""

    sampler: TaskSampler
    read: Callable[[Any], Any] = lambda batch: batch

    def episodes(self, drawn: Episodes, device: torch.device) -> Episodes:
        support, query = upload((drawn.support, drawn.query), device)
        return Episodes(self.read(support), self.read(query), drawn.ways)


@dataclass
class Feeds:
    """A feed for each sampler, which gives that sampler's tasks. `say` is told how a GPU gets them."""

    device: torch.device
    say: Callable[[str], None]
    # Both are keyed by an id, and keep its owner alive.
    _feeds: dict[int, tuple[TaskSampler, Feed]] = field(default_factory=dict)
    _copies: dict[int, tuple[Any, Tensor]] = field(default_factory=dict)

    def of(self, sampler: TaskSampler) -> Feed:
        if self.device.type != "cuda":
            return Feed(sampler)
        if id(sampler) not in self._feeds:
            self._feeds[id(sampler)] = sampler, self._new(sampler)
        return self._feeds[id(sampler)][1]

    def _new(self, sampler: TaskSampler) -> Feed:
        if isinstance(sampler, Varied):
            feed = self._new(sampler.sampler)
            return replace(feed, sampler=Varied(feed.sampler, sampler.ranges))
        if type(sampler) is not ClassSampler or not isinstance(sampler.examples, Tensor | np.ndarray):
            self.say("drew examples on the host, as they are changed or made as they are drawn")
            return Feed(sampler)
        if (examples := self._copy(sampler.examples)) is None:
            self.say("drew examples on the host, as they would take too much of the device's memory")
            return Feed(sampler)
        self.say("kept the examples on the device")
        levels = scaled(torch.arange(256, dtype=torch.uint8, device="cpu"))
        tables = sampler.targets, levels, _turned_pixels(examples.shape[-1]) if sampler.rotate else None
        numbering = _Numbering(**{key.name: getattr(sampler, key.name) for key in fields(sampler)})
        return Feed(numbering, _Store(examples, *upload(tables, self.device)).read)

    def _copy(self, examples: Tensor | np.ndarray) -> Tensor | None:
        """On the device, if there is room. Splits share their examples, and so their copy."""
        if id(examples) not in self._copies:
            if examples.nbytes > _SHARE_OF_MEMORY * torch.cuda.mem_get_info(self.device)[0]:
                return None
            try:
                copy = torch.asarray(examples, device=self.device, copy=True).contiguous()
            except torch.OutOfMemoryError:
                return None
            self._copies[id(examples)] = examples, copy
        return self._copies[id(examples)][1]


class _Numbering(ClassSampler):
    """Draws as a `ClassSampler` does, but gives one number for each example's row and turns."""

    def sample(self, tasks: int, generator: torch.Generator) -> Episodes:
        numbers_TWK = self._rows(tasks, generator) * TURNS
        if self.rotate:
            numbers_TWK += self._turns(tasks, generator)[..., None]
        support, query = numbers_TWK.split_with_sizes((self.shots, self.queries), -1)
        return Episodes(support, query)


@dataclass(frozen=True, eq=False)
class _Store:
    """A `ClassSampler`'s examples on a device. Reading only looks values up, so they are the host's."""

    examples: Tensor
    targets: Tensor | None
    #: The float of each byte. A GPU's division by 255 would round otherwise.
    levels: Tensor
    #: For each number of turns, where each pixel comes from. None if images are not turned.
    turned: Tensor | None

    def read(self, numbers_TWK: Tensor) -> Batch:
        rows_TWK = numbers_TWK // TURNS
        inputs = self.examples[rows_TWK]
        if self.turned is not None:
            sources_TWP = self.turned[numbers_TWK[:, :, 0] - TURNS * rows_TWK[:, :, 0]]
            planes = inputs.flatten(-2).flatten(2, -2)
            inputs = planes.gather(-1, sources_TWP[:, :, None].expand_as(planes)).view(inputs.shape)
        if inputs.dtype == torch.uint8:
            inputs = self.levels[inputs.int()]
        if self.targets is None:
            targets = torch.arange(rows_TWK.shape[1], device=rows_TWK.device)[:, None].expand_as(rows_TWK)
        else:
            targets = scaled(self.targets[rows_TWK])
        return inputs.flatten(1, 2), targets.flatten(1, 2).contiguous()


def _turned_pixels(side: int) -> Tensor:
    pixels = torch.arange(side * side, device="cpu").view(side, side)
    return torch.stack([pixels.rot90(turns).flatten() for turns in range(TURNS)])


@contextmanager
def threads_for(numbers: int) -> Iterator[None]:
    """No more of PyTorch's threads than batches of so many `numbers` keep busy.

    Changing the count rebuilds a pool of threads, so this goes around many draws.
    """
    before, enough = torch.get_num_threads(), max(1, numbers // _NUMBERS_PER_THREAD)
    if before <= enough:
        yield
        return
    try:
        torch.set_num_threads(enough)
        yield
    finally:
        torch.set_num_threads(before)
