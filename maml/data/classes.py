"""N-way, K-shot episodes from labelled examples.

Axes: T tasks, W ways, K examples of one class, C classes in the split, M the largest class's size.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from maml.data.episodes import Batch, Episodes, TaskSet, check_count
from maml.data.images import ImageFormat
from maml.errors import UserError


@dataclass(frozen=True, eq=False)
class ClassSampler:
    """Draws `ways` classes for each task, then disjoint support and query examples of each.

    Row c of `members` (C, M) holds the indices in `examples` of class c, padded with -1. Splits can
    therefore share one tensor, of which only the rows drawn are read. Bytes are scaled to [0, 1].

    A task's examples are ordered by label; which class gets which label is drawn anew for every task.
    With `rotate`, each class of each task is turned by one multiple of 90 degrees.
    """

    examples: Tensor
    members: Tensor
    ways: int
    shots: int
    queries: int
    rotate: bool = False

    def __post_init__(self) -> None:
        sizes = (self.members >= 0).sum(1)
        smallest = int(sizes.min()) if len(sizes) else 0
        check_episode_fits(self.ways, self.shots, self.queries, {"the split": len(sizes)}, smallest)
        shape = tuple(self.examples.shape[1:])
        if self.rotate and (len(shape) < 2 or shape[-1] != shape[-2]):
            raise UserError(f"Only square images can be rotated, and these have shape {shape}.")

    def sample(self, tasks: int, generator: torch.Generator) -> Episodes:
        check_count("tasks", tasks)
        # The highest of independent uniform scores are a draw without replacement, in random order.
        classes_TW = _scores((tasks, len(self.members)), generator).topk(self.ways).indices
        members_TWM = self.members[classes_TW]
        scores_TWM = _scores(members_TWM.shape, generator).masked_fill_(members_TWM < 0, -1)
        rows_TWK = members_TWM.gather(2, scores_TWM.topk(self.shots + self.queries).indices)
        inputs_TWK = self.examples.index_select(0, rows_TWK.flatten()).unflatten(0, rows_TWK.shape)
        if self.rotate:
            turns_TW = torch.randint(4, classes_TW.shape, generator=generator, device="cpu")
            for turns in (1, 2, 3):
                chosen = turns_TW == turns
                inputs_TWK[chosen] = inputs_TWK[chosen].rot90(turns, (-2, -1))
        support, query = inputs_TWK.split([self.shots, self.queries], dim=2)
        return Episodes(_labelled(support), _labelled(query))


def check_episode_fits(ways: int, shots: int, queries: int, classes: Mapping[str, int], size: int) -> None:
    """Refuse an episode too large for a split in `classes`, or for a class of `size` examples."""
    check_count("ways", ways, least=2)
    check_count("shots", shots)
    check_count("queries", queries)
    split = min(classes, key=classes.__getitem__)
    if ways > classes[split]:
        raise UserError(f"ways is {ways}, but {split} has only {classes[split]} classes. Lower ways.")
    if shots + queries > size:
        raise UserError(
            f"shots + queries is {shots} + {queries} = {shots + queries}, "
            f"but the smallest class has only {size} examples. Lower shots or queries."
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
) -> TaskSet:
    """Make tasks of drawings (classes, examples, 1, size, size) with ink high, given each split's classes."""
    members = torch.arange(images.shape[0] * images.shape[1], device="cpu").view(images.shape[:2])
    train, validation, test = (
        ClassSampler(images.flatten(0, 1), members[splits[split]], ways, shots, queries, rotate)
        for split in ("train", "validation", "test")
    )
    shape = tuple(images.shape[2:])
    ink = ImageFormat(shape[-1], 1, invert=True)
    return TaskSet(
        name, train, validation, test, shape, ways, classification=True, synthetic=synthetic, image_format=ink
    )


def _scores(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")


def _labelled(inputs_TWK: Tensor) -> Batch:
    tasks, ways, count = inputs_TWK.shape[:3]
    if inputs_TWK.dtype == torch.uint8:
        inputs_TWK = inputs_TWK.float().div_(255)
    labels = torch.arange(ways, device="cpu").repeat_interleave(count).repeat(tasks, 1)
    return inputs_TWK.flatten(1, 2).contiguous(), labels
