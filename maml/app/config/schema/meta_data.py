"""The ``data`` section of a meta-learning run."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from functools import reduce
from typing import Annotated, Any

from maml.app.config.arguments import as_names, as_path
from maml.app.config.schema.run import check_channels
from maml.app.config.targets import (
    arguments_of,
    check_target,
    gather_arguments,
    instantiate,
    instantiate_function,
    named_targets,
)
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


@dataclass
class DataConfig(ABC):
    name: str
    root: str | None
    ways: Annotated[int, Size(2, 10_000)]
    shots: Annotated[int, Size(1, 100_000)]
    queries: Annotated[int, Size(1, 100_000)]

    def _episode(self) -> dict[str, Any]:
        return {"ways": self.ways, "shots": self.shots, "queries": self.queries}

    @abstractmethod
    def load(self) -> TaskSet: ...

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
    transform: Any = None
    train_transform: Any = None

    def __post_init__(self) -> None:
        named_targets("data.transform", self.transform)
        named_targets("data.train_transform", self.train_transform)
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
class GlyphsConfig(ClassesConfig):
    def load(self) -> TaskSet:
        return load_glyphs(**self._episode())


@dataclass
class OmniglotConfig(ClassesConfig):
    rotate: bool
    split: Annotated[str, ("characters", "alphabets", "lake")] = "characters"
    within_alphabet: bool = False

    def load(self) -> TaskSet:
        keys = {key: getattr(self, key) for key in ("rotate", "split", "within_alphabet")}
        return load_omniglot(as_path(self.root), **self._episode(), **keys)


@dataclass
class FewShotSetConfig(ClassesConfig):
    # None stands for a pretrained model's own.
    size: Annotated[int, Size(1, 4_096)] | None

    def load(self) -> TaskSet:
        assert self.size is not None
        load = load_cifar_fs if self.name == "cifar_fs" else load_mini_imagenet
        return load(as_path(self.root), **self._episode(), size=self.size)


@dataclass
class OwnDataConfig(ClassesConfig):
    rotate: bool
    # Stored as a number, so that a run which is later tested at other ways keeps its splits.
    split_ways: Annotated[int, Range(2, 10_000)]
    min_examples: Annotated[int, Range(0, 1_000_000)]
    resplit: bool

    def _episode(self) -> dict[str, Any]:
        keys = ("rotate", "split_ways", "min_examples", "resplit")
        return super()._episode() | {key: getattr(self, key) for key in keys}


@dataclass
class FolderConfig(OwnDataConfig):
    # None stands for a pretrained model's own.
    size: Annotated[int, Size(1, 4_096)] | None
    channels: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_channels(self.channels)

    def load(self) -> TaskSet:
        assert self.size is not None
        return load_folder(as_path(self.root), **self._episode(), size=self.size, channels=self.channels)


@dataclass
class DatasetConfig(OwnDataConfig):
    # 1 for regression.
    ways: Annotated[int, Size(1, 10_000)]
    split_ways: Annotated[int, Range(1, 10_000)]
    dataset: Any
    validation: Any
    test: Any
    size: Annotated[int, Size(1, 4_096)] | None

    def __post_init__(self) -> None:
        super().__post_init__()
        for key, spec in self._specs().items():
            check_target(f"data.{key}", spec)

    def load(self) -> TaskSet:
        sets = {key: instantiate(f"data.{key}", spec) for key, spec in self._specs().items()}
        name = self.dataset["_target_"].rpartition(".")[2]
        return tasks_from_dataset(**sets, **self._episode(), size=self.size, name=name)

    def _specs(self) -> dict[str, Any]:
        others = {"validation": self.validation, "test": self.test}
        return {"dataset": self.dataset} | {key: spec for key, spec in others.items() if spec is not None}


@dataclass
class RegressionConfig(SampledConfig):
    ways: int

    def __post_init__(self) -> None:
        if self.ways != 1:
            raise UserError(
                f"data.ways must be 1 for {self.name}, which has no classes. Set data.shots instead."
            )


@dataclass
class SinusoidConfig(RegressionConfig):
    def load(self) -> TaskSet:
        return load_sinusoid(shots=self.shots, queries=self.queries)


@dataclass
class TableConfig(RegressionConfig):
    task_column: str
    target_column: str
    # A name, or a list of them.
    ignore_columns: Any
    decimal: Annotated[str, DECIMALS]
    min_examples: Annotated[int, Range(0, 1_000_000)]

    def load(self) -> TaskSet:
        keys = ("task_column", "target_column", "shots", "queries", "decimal", "min_examples")
        return load_table(
            as_path(self.root),
            ignore_columns=as_names(self.ignore_columns),
            **{key: getattr(self, key) for key in keys},
        )


@dataclass
class CustomDataConfig(DataConfig):
    ways: Annotated[int, Size(1, 10_000)]
    _target_: Any
    arguments: Any

    def __post_init__(self) -> None:
        check_target("data", {"_target_": self._target_})

    @property
    def scored_ways(self) -> None:
        return None

    def load(self) -> TaskSet:
        taken = arguments_of("data", self._target_)
        ours = self._episode() | ({} if self.root is None else {"root": os.path.expanduser(self.root)})
        spec = {key: value for key, value in ours.items() if key in taken} | self.arguments
        source = instantiate("data", spec | {"_target_": self._target_})
        return tasks_of_source(source, self._target_.rpartition(".")[2])


def own_data(section: dict[str, Any]) -> dict[str, Any]:
    """A section with a ``_target_``, as the schema has it. It may have been written over a task's own."""
    name, ours = section.get("name"), {known.name for known in fields(CustomDataConfig)}
    replaced = DATA_VARIANTS.get(name) if isinstance(name, str) else None
    unset = {known.name for known in fields(replaced or DataConfig) if not section.get(known.name)} - ours
    section = {"root": None, "ways": 5, "shots": 5, "queries": 5} | section
    kept = {key: value for key, value in section.items() if key not in unset}
    return gather_arguments("data", kept, ours) | {"name": "custom"}


DATA_VARIANTS: dict[str, type] = {
    "glyphs": GlyphsConfig,
    "omniglot": OmniglotConfig,
    "sinusoid": SinusoidConfig,
    "cifar_fs": FewShotSetConfig,
    "mini_imagenet": FewShotSetConfig,
    "folder": FolderConfig,
    "dataset": DatasetConfig,
    "table": TableConfig,
    "custom": CustomDataConfig,
}
