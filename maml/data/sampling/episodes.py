"""What every source of tasks hands to the trainer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from maml.torch_private import tree_flatten, tree_map

if TYPE_CHECKING:
    from maml.data.io.images import ImageFormat

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Episodes:
    """Several tasks. Each set is `(inputs, targets)`, and every tensor has a leading task axis.

    Inputs may be a dict of tensors, and for an `Objective` a set may have any structure.
    `ways` is the number of classes, for a sampler that draws it anew.
    """

    support: Any
    query: Any
    ways: int | None = None

    def __len__(self) -> int:
        return next(len(leaf) for leaf in tree_flatten(self.support)[0] if isinstance(leaf, Tensor))

    def __getitem__(self, tasks: slice) -> "Episodes":
        return self._mapped(lambda tensor: tensor[tasks])

    def to(self, device: torch.device | str) -> "Episodes":
        return self._mapped(lambda tensor: tensor.to(device))

    def _mapped(self, fn: Callable[[Tensor], Tensor]) -> "Episodes":
        sets = tree_map(
            lambda leaf: fn(leaf) if isinstance(leaf, Tensor) else leaf, (self.support, self.query)
        )
        return replace(self, support=sets[0], query=sets[1])


class TaskSampler(Protocol):
    """Draws tasks on the CPU. It keeps no state, so the generator alone decides what is drawn."""

    def sample(self, tasks: int, generator: torch.Generator) -> Episodes: ...


@dataclass(frozen=True)
class TableFormat:
    """A table's columns, and the mean and the scale of each input and then of the target."""

    task: str
    inputs: list[str]
    target: str
    means: list[float]
    scales: list[float]

    def standardise(self, values: Tensor) -> Tensor:
        """From the table's units to the model's, in float32. The target may be left out."""
        means, scales = self._units(values)
        return ((values - means) / scales).float()

    def restore(self, values: Tensor) -> Tensor:
        """Back to the table's units, in float64."""
        means, scales = self._units(values)
        return values * scales + means

    def _units(self, values: Tensor) -> Tensor:
        units = torch.tensor([self.means, self.scales], dtype=torch.float64, device=values.device)
        return units[:, : values.shape[-1]]


@dataclass(frozen=True)
class TaskSet:
    """The three splits of a few-shot problem, and what a model must know to fit it.

    `image_format` turns a new image file into an input like those drawn here. It is None for other data.
    `table_format` does the same for a table's row. `input_shape` is empty if inputs are dicts.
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
    table_format: TableFormat | None = None

    @property
    def label(self) -> str:
        """The name to show beside a result, so that generated or partial data is never taken for more."""
        remarks = "; ".join(filter(None, ["synthetic" if self.synthetic else "", self.remark]))
        return f"{self.name} ({remarks})" if remarks else self.name


# From the support or the query sets of some tasks to what takes their place.
Change = Callable[[Any, torch.Generator], Any]


def with_each_set(tasks: TaskSet, change: Change, splits: Iterable[str]) -> TaskSet:
    samplers: dict[str, Any] = {split: _Changed(getattr(tasks, split), change) for split in splits}
    return replace(tasks, **samplers)


@dataclass(frozen=True)
class _Changed:
    sampler: TaskSampler
    change: Change

    def sample(self, tasks: int, generator: torch.Generator) -> Episodes:
        drawn = self.sampler.sample(tasks, generator)
        return Episodes(
            self.change(drawn.support, generator), self.change(drawn.query, generator), drawn.ways
        )
