"""N-way, K-shot episodes from labelled examples. For regression, a task is one such class.

Axes: T tasks, W ways, K examples of one class.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from maml.data.io.images import ImageFormat
from maml.data.io.marks import Marks
from maml.data.sampling.episodes import Episodes, TaskSet
from maml.errors import UserError
from maml.trees import tree_map
from maml.validation import check_count

# Up to this many candidates, giving each a random score is as quick as picking them one by one.
MOST_SCORED = 2048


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
    """

    examples: Examples
    members: Sequence[Tensor] | Tensor
    ways: int
    shots: int
    queries: int
    rotate: bool = False
    #: Each class's name, and how to mark the examples, if not by their values.
    names: Sequence[str] = ()
    marks: Marks | None = None
    #: For regression, each example's target, in the place of a label.
    targets: Tensor | None = None

    def __post_init__(self) -> None:
        smallest = min(map(len, self.members), default=0)
        classes, regression = {"the split": len(self.members)}, self.targets is not None
        check_episode_fits(self.ways, self.shots, self.queries, classes, smallest, regression=regression)
        shape = tuple(self.examples.shape[1:])
        if self.rotate and (len(shape) < 2 or shape[-1] != shape[-2]):
            raise UserError(f"Only square images can be rotated, and these have shape {shape}.")

    def sample(self, tasks: int, generator: torch.Generator) -> Episodes:
        check_count("tasks", tasks)
        rows, starts, _ = self._index
        classes_TW, places_TWK = self._choose(tasks, generator)
        rows_TWK = rows[starts[classes_TW, None] + places_TWK]
        inputs_TWK = tree_map(
            lambda t: t.unflatten(0, rows_TWK.shape), self._read(rows_TWK.flatten(), generator)
        )
        if self.rotate:
            turns_TW = self._turns(tasks, generator)
            for turns in (1, 2, 3):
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

    def _choose(self, tasks: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Each task's classes, and the places of its examples among their members."""
        sizes = self._index[2]
        classes_TW = distinct(torch.full((tasks,), len(sizes), device="cpu"), self.ways, generator)
        return classes_TW, distinct(sizes[classes_TW], self.shots + self.queries, generator)

    def _turns(self, tasks: int, generator: torch.Generator) -> Tensor:
        return torch.randint(4, (tasks, self.ways), generator=generator, device="cpu")

    @functools.cached_property
    def _index(self) -> tuple[Tensor, Tensor, Tensor]:
        return joined(list(self.members))

    def _read(self, rows: Tensor, generator: torch.Generator) -> Any:
        if isinstance(self.examples, Tensor):
            return self.examples.index_select(0, rows)
        if isinstance(self.examples, np.ndarray):
            return torch.from_numpy(self.examples[rows.numpy()])
        return self.examples.read(rows, generator)


def check_episode_fits(
    ways: int, shots: int, queries: int, classes: Mapping[str, int], size: int, *, regression: bool = False
) -> None:
    """Refuse an episode too large for a split in `classes`, or for a class of `size` examples."""
    check_count("ways", ways, least=1 if regression else 2)
    check_count("shots", shots)
    check_count("queries", queries)
    split = min(classes, key=classes.__getitem__)
    if ways > classes[split]:
        most = classes[split]
        raise UserError(f"ways is {ways}, but {split} has only {most} classes. Lower ways to {most} at most.")
    if shots + queries > size:
        raise UserError(
            f"shots + queries is {shots} + {queries} = {shots + queries}, "
            f"but the smallest {'task' if regression else 'class'} has only {size} examples. "
            "Lower shots or queries."
        )


def split_classes(
    name: str,
    images: Tensor,
    splits: Mapping[str, Tensor],
    *,
    ways: int,
    shots: int,
    queries: int,
    rotate: bool,
    synthetic: bool,
    names: Sequence[str] = (),
) -> TaskSet:
    """Make tasks of drawings (classes, examples, 1, size, size) with ink high, given each split's classes."""
    members = torch.arange(images.shape[0] * images.shape[1], device="cpu").view(images.shape[:2])
    train, validation, test = (
        ClassSampler(
            *(images.flatten(0, 1), members[splits[split]], ways, shots, queries, rotate),
            names=[names[index] for index in splits[split].tolist() if names],
        )
        for split in ("train", "validation", "test")
    )
    shape = tuple(images.shape[2:])
    ink = ImageFormat(shape[-1], 1, invert=True)
    return TaskSet(
        name, train, validation, test, shape, ways, classification=True, synthetic=synthetic, image_format=ink
    )


def joined(groups: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """The members of all groups in one row, where each group starts in it, and each group's size."""
    sizes = torch.tensor([len(group) for group in groups], device="cpu")
    return torch.cat(groups), sizes.cumsum(0) - sizes, sizes


def distinct(sizes: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """For each of `sizes`, `count` different numbers below it, in random order, along a new last axis."""
    largest = int(sizes.max())
    if largest <= MOST_SCORED:
        # The highest of independent uniform scores are a draw without replacement, in random order.
        absent = torch.arange(largest, device="cpu") >= sizes[..., None]
        return _scores(absent.shape, generator).masked_fill_(absent, -1).topk(count).indices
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
    values = values_TWK[:, :, places].flatten(1, 2)
    return (values.float().div_(255) if values.dtype == torch.uint8 else values).contiguous()
