"""What every source of tasks hands to the trainer, and the units of standardised numbers."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from maml.data.io.images import ImageFormat
from maml.trees import map_tensors, tree_flatten

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Episodes:
    """A batch of few-shot tasks, each with a support set to adapt on and a query set to be scored on.

    `len(episodes)` is the number of tasks, and `episodes[start:stop]` selects some of them.

    Attributes:
        support, query: Each is `(inputs, targets)`, and every tensor has a leading task axis. The inputs may
            be a dict of tensors. For a `maml.Objective`, a set may have any structure.
        ways: The number of classes, if the sampler varies it from draw to draw. Otherwise it is None.

    Example:
        >>> import torch
        >>> from maml.data import Episodes
        >>> x = torch.randn(8, 10, 1)  # 8 tasks of 10 points
        >>> episodes = Episodes(support=(x[:, :3], x[:, :3].sin()), query=(x[:, 3:], x[:, 3:].sin()))
        >>> len(episodes), episodes[:2].query[0].shape
        (8, torch.Size([2, 7, 1]))
    """

    support: Any
    query: Any
    ways: int | None = None

    def __len__(self) -> int:
        """The number of tasks."""
        return next(len(leaf) for leaf in tree_flatten(self.support)[0] if isinstance(leaf, Tensor))

    def __getitem__(self, tasks: slice) -> "Episodes":
        """The tasks in a slice."""
        return self._mapped(lambda tensor: tensor[tasks])

    def to(self, device: torch.device | str) -> "Episodes":
        """The same tasks with every tensor on `device`."""
        return self._mapped(lambda tensor: tensor.to(device))

    def _mapped(self, fn: Callable[[Tensor], Tensor]) -> "Episodes":
        return replace(self, support=map_tensors(fn, self.support), query=map_tensors(fn, self.query))


class TaskSampler(Protocol):
    """The protocol of a source of tasks: any object with this `sample` method is one.

    A sampler must keep no state and draw only from the generator that it is given. A resumed run, and each
    of several processes, relies on that to see the same tasks.

    Example:
        >>> import torch
        >>> from maml.data import Episodes
        >>> class Lines:
        ...     def sample(self, tasks, generator):
        ...         slopes = torch.randn(tasks, 1, 1, generator=generator)
        ...         support, query = torch.randn(2, tasks, 5, 1, generator=generator)
        ...         return Episodes((support, slopes * support), (query, slopes * query))
        >>> len(Lines().sample(4, torch.Generator().manual_seed(0)))
        4
    """

    def sample(self, tasks: int, generator: torch.Generator) -> Episodes:
        """Draw a batch of tasks on the CPU.

        Args:
            tasks: How many tasks to draw.
            generator: A CPU generator, whose state alone decides what is drawn.
        """


@dataclass(frozen=True, eq=False)
class Units:
    """The mean and the deviation of each element of a sample, in float64 on the CPU."""

    means: Tensor
    #: 0 for an element that never varies. It is then restored exactly.
    scales: Tensor

    @classmethod
    def of(cls, samples: Tensor) -> "Units":
        samples = samples.double()
        varies = (samples != samples[0]).any(dim=0)
        return cls(samples.mean(dim=0).where(varies, samples[0]), samples.std(dim=0, correction=0) * varies)

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> "Units | None":
        """From a checkpoint's `data`."""
        return cls(**stored["units"]) if "units" in stored else None

    def standardise(self, samples: Tensor) -> Tensor:
        return ((samples - self.means) / self.scales.where(self.scales > 0, 1)).float()

    def restore(self, samples: Tensor) -> Tensor:
        return samples * self.scales + self.means


@dataclass(frozen=True)
class TableFormat:
    """A table's columns, and the mean and the scale of each input and then of the target."""

    task: str
    inputs: list[str]
    target: str
    means: list[float]
    scales: list[float]
    #: The decimal mark that the table's cells showed, if any did.
    decimal: str | None = field(default=None, compare=False)

    def units(self, columns: int | None = None) -> Units:
        """Of the inputs and then the target, or of only so many `columns`."""
        return Units(*torch.tensor([self.means, self.scales], dtype=torch.float64, device="cpu")[:, :columns])


@dataclass(frozen=True)
class TaskSet:
    """The three splits of a few-shot problem, and what a model must know to fit it.

    The loaders in `maml.data` draw images as float32 from 0 to 1, and never put one example into both sets
    of a task. They assign labels to classes anew for each task, and order a task's examples by label.

    Attributes:
        name: The name of the data.
        train, validation, test: A `TaskSampler` for each split.
        input_shape: The shape of one input. It is empty if the inputs are dicts.
        outputs: The number of outputs that a model needs: the ways, or the length of a regression target.
        classification: True if the targets are class labels, and False for regression.
        synthetic: Whether the data is generated.
        image_format: An `ImageFormat` that turns a new image file into an input, or None for other data.
        remark: How the data departs from what its name suggests, as an incomplete copy does.
        table_format: A table's columns with their means and scales, or None for other data.

    Example:
        >>> from maml.data import load_sinusoid
        >>> tasks = load_sinusoid(shots=10, queries=10)
        >>> tasks.label, tasks.input_shape, tasks.outputs
        ('sinusoid (synthetic)', (1,), 1)
    """

    name: str
    train: TaskSampler
    validation: TaskSampler
    test: TaskSampler
    input_shape: tuple[int, ...]
    outputs: int
    classification: bool
    synthetic: bool
    image_format: ImageFormat | None = None
    remark: str = ""
    table_format: TableFormat | None = None

    @property
    def label(self) -> str:
        """The name to show beside a result, so that generated or partial data is never taken for more."""
        remarks = "; ".join(filter(None, ["synthetic" if self.synthetic else "", self.remark]))
        return f"{self.name} ({remarks})" if remarks else self.name


def trial_batch(tasks: TaskSet) -> Any:
    """One test task's support set, always the same, to try a model on."""
    return map_tensors(lambda tensor: tensor[0], tasks.test.sample(1, torch.Generator()).support)


def draw_seed(generator: torch.Generator) -> int:
    return int(torch.randint(2**62, (), generator=generator, device="cpu"))


# From the support or the query sets of some tasks to what takes their place.
Change = Callable[[Any, torch.Generator], Any]


def with_each_set(tasks: TaskSet, change: Change, splits: Iterable[str]) -> TaskSet:
    samplers: dict[str, Any] = {split: ChangedSampler(getattr(tasks, split), change) for split in splits}
    return replace(tasks, **samplers)


@dataclass(frozen=True)
class ChangedSampler:
    """Applies `change` to the support sets and to the query sets that `sampler` draws."""

    sampler: TaskSampler
    change: Change

    def sample(self, tasks: int, generator: torch.Generator) -> Episodes:
        drawn = self.sampler.sample(tasks, generator)
        return Episodes(
            self.change(drawn.support, generator), self.change(drawn.query, generator), drawn.ways
        )
