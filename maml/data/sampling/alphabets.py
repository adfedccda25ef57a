"""Lake's tasks: characters of one alphabet, with one person's drawings for each shot and each query.

Axes: T tasks, W ways, K examples of one class.
"""

import functools
from collections import defaultdict
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from maml.data.sampling.classes import ClassSampler, distinct, joined
from maml.data.sampling.episodes import TaskSet
from maml.data.sampling.samples import SPLITS
from maml.errors import UserError


@dataclass(frozen=True, eq=False)
class AlphabetSampler(ClassSampler):
    """For classes named "alphabet/character", whose examples are in the order of their drawers.

    Every alphabet with at least `ways` characters is as likely as any other. With `rotate`, a whole task is
    turned, so that its characters stay as alike as they were.
    """

    split: str = "given"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ways > (most := max(map(len, self._alphabets))):
            raise UserError(
                f"ways is {self.ways}, but within_alphabet draws from one alphabet, and the largest in the "
                f"{self.split} split has only {most} characters. Lower ways. Of the splits, only lake keeps "
                "every alphabet whole."
            )

    @functools.cached_property
    def _alphabets(self) -> list[list[int]]:
        classes = defaultdict(list)
        for number, name in enumerate(self.names):
            classes[name.partition("/")[0]].append(number)
        return list(classes.values())

    @functools.cached_property
    def _usable(self) -> tuple[Tensor, Tensor, Tensor]:
        return joined([torch.tensor(one, device="cpu") for one in self._alphabets if len(one) >= self.ways])

    def _choose(self, tasks: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        classes, starts, sizes = self._usable
        alphabets_T = torch.randint(len(sizes), (tasks,), generator=generator, device="cpu")
        classes_TW = classes[starts[alphabets_T, None] + distinct(sizes[alphabets_T], self.ways, generator)]
        drawers = torch.full((tasks, 1), len(self.members[0]), device="cpu")
        return classes_TW, distinct(drawers, self.shots + self.queries, generator).expand(-1, self.ways, -1)

    def _turns(self, tasks: int, generator: torch.Generator) -> Tensor:
        return torch.randint(4, (tasks, 1), generator=generator, device="cpu").expand(-1, self.ways)


def within_alphabets(tasks: TaskSet) -> TaskSet:
    """Only training tasks stay rotated, since Lake's test is upright."""
    samplers: dict[str, Any] = {}
    for split in SPLITS:
        given = {field.name: getattr(getattr(tasks, split), field.name) for field in fields(ClassSampler)}
        given["rotate"] &= split == "train"
        samplers[split] = AlphabetSampler(**given, split=split)
    return replace(tasks, **samplers, remark=", ".join(filter(None, [tasks.remark, "within one alphabet"])))
