"""The ``data`` section of a meta-learning run."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Annotated, Any

from maml.app.config.schema.run import load_with
from maml.app.config.targets import (
    check_target,
    instantiate,
    instantiate_function,
    named_targets,
    signature_of,
)
from maml.data.io.images import check_channels
from maml.data.io.tables import DECIMALS
from maml.data.own.dataset_tasks import tasks_from_dataset
from maml.data.own.labelled_images import load_folder
from maml.data.own.number_tables import load_table
from maml.data.own.sources import tasks_of_source
from maml.data.sampling.episodes import TaskSet
from maml.data.sampling.training_episodes import Transform, augment_training, resize_training, with_transform
from maml.data.sets.few_shot_sets import load_cifar_fs, load_mini_imagenet
from maml.data.sets.glyphs import load_glyphs
from maml.data.sets.omniglot import load_omniglot
from maml.data.sets.sinusoid import load_sinusoid
from maml.errors import UserError
from maml.validation import Fraction, Range, Size

_LOADERS: dict[str, Callable[..., TaskSet]] = {
    "glyphs": load_glyphs,
    "omniglot": load_omniglot,
    "sinusoid": load_sinusoid,
    "cifar_fs": load_cifar_fs,
    "mini_imagenet": load_mini_imagenet,
    "folder": load_folder,
    "table": load_table,
}


@dataclass
class DataConfig:
    name: str
    root: str | None
    ways: Annotated[int, Size(2, 10_000)]
    shots: Annotated[int, Size(1, 100_000)]
    queries: Annotated[int, Size(1, 100_000)]

    def load(self) -> TaskSet:
        return load_with(_LOADERS[self.name], self)

    @property
    def scored_ways(self) -> int | None:
        """The classes of a test task, if this section knows them."""
        return self.ways

    def for_training(self, tasks: TaskSet) -> TaskSet:
        return tasks

    def input_transform(self) -> Transform | None:
        """What every input goes through, in a prediction too."""
        return None


@dataclass(kw_only=True)
class SampledConfig(DataConfig):
    """Data whose episodes this package draws."""

    train_shots: Annotated[int, Size(1, 100_000)] | None = None
    min_shots: Annotated[int, Range(1, 100_000)] | None = None

    def for_training(self, tasks: TaskSet) -> TaskSet:
        return resize_training(tasks, {"shots": self.train_shots}, {"shots": self.min_shots})


@dataclass(kw_only=True)
class ClassesConfig(SampledConfig):
    train_ways: Annotated[int, Size(1, 10_000)] | None = None
    min_ways: Annotated[int, Range(2, 10_000)] | None = None
    train_queries: Annotated[int, Size(1, 100_000)] | None = None
    train_shift: Annotated[int, Range(0, 4_096)] = 0
    train_mirror: bool = False
    train_warp: Fraction = 0.0
    transform: Annotated[Any, named_targets] = None
    train_transform: Annotated[Any, named_targets] = None

    def __post_init__(self) -> None:
        if self.train_ways is not None and self.train_ways < self.ways:
            raise UserError(
                f"data.ways is {self.ways}, and the head has only data.train_ways = {self.train_ways} "
                "outputs. Lower data.ways, or train with data.train_ways higher or null."
            )

    def for_training(self, tasks: TaskSet) -> TaskSet:
        if not tasks.classification and (self.train_ways or self.min_ways):
            raise UserError(f"data.train_ways and data.min_ways need classes, which {tasks.label} has not.")
        sizes = {"ways": self.train_ways, "shots": self.train_shots, "queries": self.train_queries}
        tasks = resize_training(tasks, sizes, {"ways": self.min_ways, "shots": self.min_shots})
        tasks = augment_training(
            tasks, shift=self.train_shift, mirror=self.train_mirror, warp=self.train_warp
        )
        if transform := _chained("data.train_transform", self.train_transform):
            return with_transform(tasks, transform, "data.train_transform", ["train"])
        return tasks

    def input_transform(self) -> Transform | None:
        return _chained("data.transform", self.transform)


def _chained(key: str, specs: Any) -> Transform | None:
    steps = [instantiate_function(place, spec) for place, spec in named_targets(key, specs).items()]
    return (lambda value: reduce(lambda so_far, step: step(so_far), steps, value)) if steps else None


@dataclass
class OmniglotConfig(ClassesConfig):
    rotate: bool
    split: Annotated[str, ("characters", "alphabets", "lake")] = "characters"
    within_alphabet: bool = False


@dataclass
class FewShotSetConfig(ClassesConfig):
    # None stands for a pretrained model's own.
    size: Annotated[int, Size(1, 4_096)] | None


@dataclass
class OwnDataConfig(ClassesConfig):
    rotate: bool
    # Stored as a number, so that a run which is later tested at other ways keeps its splits.
    split_ways: Annotated[int, Range(2, 10_000)]
    min_examples: Annotated[int, Range(0, 1_000_000)]
    resplit: bool


@dataclass
class FolderConfig(OwnDataConfig):
    # None stands for a pretrained model's own.
    size: Annotated[int, Size(1, 4_096)] | None
    channels: Annotated[int, check_channels]


@dataclass
class DatasetConfig(OwnDataConfig):
    # 1 for regression.
    ways: Annotated[int, Size(1, 10_000)]
    split_ways: Annotated[int, Range(1, 10_000)]
    dataset: Annotated[Any, check_target]
    validation: Annotated[Any, check_target] | None
    test: Annotated[Any, check_target] | None
    size: Annotated[int, Size(1, 4_096)] | None

    def load(self) -> TaskSet:
        specs = {"dataset": self.dataset, "validation": self.validation, "test": self.test}
        sets = {key: spec and instantiate(f"data.{key}", spec) for key, spec in specs.items()}
        return load_with(tasks_from_dataset, self, **sets, name=self.dataset["_target_"].rpartition(".")[2])


@dataclass
class RegressionConfig(SampledConfig):
    ways: int

    def __post_init__(self) -> None:
        if self.ways != 1:
            raise UserError(
                f"data.ways must be 1 for {self.name}, which has no classes. Set data.shots instead."
            )


@dataclass
class TableConfig(RegressionConfig):
    task_column: str
    target_column: str
    # A name, or a list of them.
    ignore_columns: Any
    decimal: Annotated[str, DECIMALS]
    min_examples: Annotated[int, Range(0, 1_000_000)]


@dataclass
class CustomDataConfig(DataConfig):
    ways: Annotated[int, Size(1, 10_000)]
    _target_: str
    arguments: Any

    @property
    def scored_ways(self) -> None:
        return None

    def load(self) -> TaskSet:
        taken = signature_of("data", self._target_).parameters
        root = self.root and os.path.expanduser(self.root)
        ours = {"ways": self.ways, "shots": self.shots, "queries": self.queries, "root": root}
        spec = {key: v for key, v in ours.items() if key in taken and v is not None} | self.arguments
        source = instantiate("data", spec | {"_target_": self._target_})
        return tasks_of_source(source, self._target_.rpartition(".")[2])


DATA_VARIANTS: dict[str, type] = {
    "glyphs": ClassesConfig,
    "omniglot": OmniglotConfig,
    "sinusoid": RegressionConfig,
    "cifar_fs": FewShotSetConfig,
    "mini_imagenet": FewShotSetConfig,
    "folder": FolderConfig,
    "dataset": DatasetConfig,
    "table": TableConfig,
    "custom": CustomDataConfig,
}
