"""N-way, K-shot episodes from labelled examples. For regression, a task is one such class.

Axes: T tasks, W ways, K examples of one class.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from maml.data.io.marks import Marks
from maml.data.sampling.episodes import Episodes
from maml.errors import UserError
from maml.trees import tree_map
from maml.validation import check_count

# Up to this many candidates, giving each a random score is as quick as picking them one by one.
MOST_SCORED = 2048
# Quarter turns in a whole one.
TURNS = 4


class ExampleReader(Protocol):
    """Examples that are made on demand, perhaps with random transforms."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of examples, then the shape of one."""

    def read(self, rows: Tensor, generator: torch.Generator) -> Any:
        """A tensor, or a dict of them."""


Examples = Tensor | np.ndarray | ExampleReader


@dataclass(frozen=True, eq=False)
class ClassSampler:
    """Draws `ways` classes for each task, then disjoint support and query examples of each.

    `members[c]` holds the indices in `examples` of class c. Splits can therefore share one array, which
    may be memory-mapped: only the rows drawn are read. Bytes are scaled to [0, 1].

    A task's examples are ordered by label; which class gets which label is drawn anew for every task.
    With `rotate`, each class of each task is turned by one multiple of 90 degrees.

    `within_alphabet` gives Lake's tasks, of classes named "alphabet/character" whose examples are in the
    order of their drawers. A task then has one alphabet, and one drawer for each shot and each query. It is
    turned as a whole, so that its characters stay as alike as they were.
    """

    examples: Examples
    members: Sequence[Tensor]
    ways: int
    shots: int
    queries: int
    rotate: bool = False
    #: Each class's name, and how to mark the examples, if not by their values.
    names: Sequence[str] = ()
    marks: Marks | None = None
    #: For regression, each example's target, in the place of a label.
    targets: Tensor | None = None
    split: str = "train"
    within_alphabet: bool = False

    def __post_init__(self) -> None:
        smallest = min(map(len, self.members), default=0)
        check_episode_fits(self, f"{self.split} split", len(self.members), smallest)
        if self.within_alphabet and self.ways > (most := max(map(len, self._alphabets))):
            raise UserError(
                f"ways is {self.ways}, but within_alphabet draws from one alphabet, and the largest in the "
                f"{self.split} split has only {most} characters. Lower ways. Of the splits, only lake keeps "
                "every alphabet whole."
            )
        shape = tuple(self.examples.shape[1:])
        if self.rotate and (len(shape) < 2 or shape[-1] != shape[-2]):
            raise UserError(f"Only square images can be rotated, and these have shape {shape}.")

    def sample(self, tasks: int, generator: torch.Generator) -> Episodes:
        rows_TWK = self._rows(tasks, generator)
        inputs = read_rows(self.examples, rows_TWK.flatten(), generator)
        inputs_TWK = tree_map(lambda values: values.unflatten(0, rows_TWK.shape), inputs)
        if self.rotate:
            turns_TW = self._turns(tasks, generator)
            for turns in range(1, TURNS):
                chosen = turns_TW == turns
                inputs_TWK[chosen] = inputs_TWK[chosen].rot90(turns, (-2, -1))
        if self.targets is None:
            targets_TWK = torch.arange(self.ways, device="cpu")[:, None].expand(rows_TWK.shape)
        else:
            targets_TWK = self.targets[rows_TWK]
        support, query = (
            tree_map(functools.partial(_examples, places), (inputs_TWK, targets_TWK))
            for places in (slice(self.shots), slice(self.shots, None))
        )
        return Episodes(support, query)

    def _rows(self, tasks: int, generator: torch.Generator) -> Tensor:
        check_count("tasks", tasks)
        rows, starts, _ = self._index
        classes_TW, places_TWK = self._choose(tasks, generator)
        return rows.take(starts.take(classes_TW)[..., None] + places_TWK)

    def _turns(self, tasks: int, generator: torch.Generator) -> Tensor:
        shape = (tasks, 1 if self.within_alphabet else self.ways)
        return torch.randint(TURNS, shape, generator=generator, device="cpu").expand(-1, self.ways)

    def _choose(self, tasks: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Each task's classes, and the places of its examples among their members."""
        sizes, count = self._index[2], self.shots + self.queries
        if not self.within_alphabet:
            classes_TW = distinct(torch.full((tasks,), len(sizes), device="cpu"), self.ways, generator)
            return classes_TW, distinct(sizes.take(classes_TW), count, generator)
        classes, starts, lengths = self._large_alphabets
        alphabets_T = torch.randint(len(lengths), (tasks,), generator=generator, device="cpu")
        classes_TW = classes[starts[alphabets_T, None] + distinct(lengths[alphabets_T], self.ways, generator)]
        return classes_TW, distinct(sizes[classes_TW[:, :1]], count, generator).expand(-1, self.ways, -1)

    @functools.cached_property
    def _index(self) -> tuple[Tensor, Tensor, Tensor]:
        return joined(list(self.members))

    @functools.cached_property
    def _alphabets(self) -> list[list[int]]:
        classes = defaultdict(list)
        for number, name in enumerate(self.names):
            classes[name.partition("/")[0]].append(number)
        return list(classes.values())

    @functools.cached_property
    def _large_alphabets(self) -> tuple[Tensor, Tensor, Tensor]:
        return joined([torch.tensor(one, device="cpu") for one in self._alphabets if len(one) >= self.ways])


def check_episode_fits(episode: Any, split: str, classes: int, size: int) -> None:
    """Refuse a plan or a sampler whose episode needs more than so many `classes` of `size` examples."""
    ways, shots, queries = episode.ways, episode.shots, episode.queries
    if ways > classes:
        raise UserError(
            f"ways is {ways}, but the {split} has only {classes} classes. Lower ways to {classes} at most."
        )
    if shots + queries > size:
        raise UserError(
            f"shots + queries is {shots} + {queries} = {shots + queries}, "
            f"but the smallest {'task' if ways == 1 else 'class'} has only {size} examples. "
            "Lower shots or queries."
        )


def read_rows(examples: Examples, rows: Tensor, generator: torch.Generator) -> Any:
    if isinstance(examples, Tensor):
        return examples.index_select(0, rows)
    if isinstance(examples, np.ndarray):
        return torch.from_numpy(examples[rows.numpy()])
    return examples.read(rows, generator)


def scaled(values: Tensor) -> Tensor:
    """Bytes as floats from 0 to 1. Other values stay as they are."""
    return values.float().div_(255) if values.dtype == torch.uint8 else values


def joined(groups: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """The members of all groups in one row, where each group starts in it, and each group's size."""
    sizes = torch.tensor([len(group) for group in groups], device="cpu")
    return torch.cat(groups), sizes.cumsum(0) - sizes, sizes


def distinct(sizes: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """For each of `sizes`, `count` different numbers below it, in random order, along a new last axis."""
    smallest, largest = map(int, sizes.aminmax())
    if largest <= MOST_SCORED:
        # The highest of independent uniform scores are a draw without replacement, in random order.
        scores = _scores((*sizes.shape, largest), generator)
        if smallest < largest:
            scores.masked_fill_(torch.arange(largest, device="cpu") >= sizes[..., None], -1)
        return scores.topk(count).indices
    # Floyd's algorithm, whose cost does not grow with the sizes. It draws a fair set in an unfair order.
    tops = sizes[..., None] - count + torch.arange(count, device="cpu")
    drawn = torch.randint(2**62, tops.shape, generator=generator, device="cpu") % (tops + 1)
    for step in range(1, count):
        taken = (drawn[..., :step] == drawn[..., step, None]).any(-1)
        drawn[..., step] = torch.where(taken, tops[..., step], drawn[..., step])
    return drawn.gather(-1, _scores(drawn.shape, generator).argsort(-1))


def _scores(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")


def _examples(places: slice, values_TWK: Tensor) -> Tensor:
    return scaled(values_TWK[:, :, places].flatten(1, 2)).contiguous()
