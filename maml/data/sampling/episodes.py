"""What every source of tasks hands to the trainer."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

if TYPE_CHECKING:
    from maml.data.io.images import ImageFormat

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Episodes:
    """Several tasks. Each set is `(inputs, targets)`, and every tensor has a leading task axis."""

    support: Batch
    query: Batch

    def __len__(self) -> int:
        return len(self.support[0])

    def __getitem__(self, tasks: slice) -> "Episodes":
        return Episodes(
            (self.support[0][tasks], self.support[1][tasks]), (self.query[0][tasks], self.query[1][tasks])
        )

    def to(self, device: torch.device | str) -> "Episodes":
        return Episodes(
            (self.support[0].to(device), self.support[1].to(device)),
            (self.query[0].to(device), self.query[1].to(device)),
        )


class TaskSampler(Protocol):
    """Draws tasks on the CPU. It keeps no state, so the generator alone decides what is drawn."""

    def sample(self, tasks: int, generator: torch.Generator) -> Episodes: ...


@dataclass(frozen=True)
class TaskSet:
    """The three splits of a few-shot problem, and what a model must know to fit it.

    `image_format` turns a new image file into an input like those drawn here. It is None for other data.
    `remark` says how the data departs from what its name suggests.
    """

    name: str
    train: TaskSampler
    validation: TaskSampler
    test: TaskSampler
    input_shape: tuple[int, ...]
    outputs: int
    classification: bool
    synthetic: bool
    image_format: "ImageFormat | None" = None
    remark: str = ""

    @property
    def label(self) -> str:
        """The name to show beside a result, so that generated or partial data is never taken for more."""
        remarks = "; ".join(filter(None, ["synthetic" if self.synthetic else "", self.remark]))
        return f"{self.name} ({remarks})" if remarks else self.name
