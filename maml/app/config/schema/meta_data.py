"""The ``data`` section of a meta-learning run."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any

from maml.app.config.arguments import as_path
from maml.app.config.schema.run import check_channels
from maml.app.config.targets import check_target, instantiate
from maml.data.own.dataset_tasks import tasks_from_dataset
from maml.data.own.labelled_images import load_folder
from maml.data.sampling.episodes import TaskSet
from maml.data.sampling.training_episodes import vary_training
from maml.data.sets.few_shot_sets import load_cifar_fs, load_mini_imagenet
from maml.data.sets.glyphs import load_glyphs
from maml.data.sets.omniglot import load_omniglot
from maml.data.sets.sinusoid import load_sinusoid
from maml.errors import UserError
from maml.validation import (
    Range,
    Size,
)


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

    def for_training(self, tasks: TaskSet) -> TaskSet:
        return tasks


@dataclass(kw_only=True)
class ClassesConfig(DataConfig):
    train_ways: Annotated[int, Size(1, 10_000)] | None = None
    train_queries: Annotated[int, Size(1, 100_000)] | None = None
    train_shift: Annotated[int, Range(0, 4_096)] = 0
    train_mirror: bool = False

    def __post_init__(self) -> None:
        if self.train_ways is not None and self.train_ways < self.ways:
            raise UserError(
                f"data.ways is {self.ways}, and the head has only data.train_ways = {self.train_ways} "
                "outputs. Lower data.ways, or train with data.train_ways higher or null."
            )

    def for_training(self, tasks: TaskSet) -> TaskSet:
        return vary_training(
            tasks,
            ways=self.train_ways or self.ways,
            queries=self.train_queries or self.queries,
            shift=self.train_shift,
            mirror=self.train_mirror,
        )


@dataclass
class GlyphsConfig(ClassesConfig):
    def load(self) -> TaskSet:
        return load_glyphs(**self._episode())


@dataclass
class OmniglotConfig(ClassesConfig):
    rotate: bool
    split: Annotated[str, ("characters", "alphabets", "lake")] = "characters"

    def load(self) -> TaskSet:
        return load_omniglot(as_path(self.root), **self._episode(), rotate=self.rotate, split=self.split)


@dataclass
class FewShotSetConfig(ClassesConfig):
    size: Annotated[int, Size(1, 4_096)]

    def load(self) -> TaskSet:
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
    size: Annotated[int, Size(1, 4_096)]
    channels: int

    def __post_init__(self) -> None:
        check_channels(self.channels)

    def load(self) -> TaskSet:
        return load_folder(as_path(self.root), **self._episode(), size=self.size, channels=self.channels)


@dataclass
class DatasetConfig(OwnDataConfig):
    dataset: Any
    validation: Any
    test: Any
    size: Annotated[int, Size(1, 4_096)] | None

    def __post_init__(self) -> None:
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
class SinusoidConfig(DataConfig):
    ways: int

    def __post_init__(self) -> None:
        if self.ways != 1:
            raise UserError("data.ways must be 1 for sinusoid, which has no classes. Set data.shots instead.")

    def load(self) -> TaskSet:
        return load_sinusoid(shots=self.shots, queries=self.queries)


DATA_VARIANTS: dict[str, type] = {
    "glyphs": GlyphsConfig,
    "omniglot": OmniglotConfig,
    "sinusoid": SinusoidConfig,
    "cifar_fs": FewShotSetConfig,
    "mini_imagenet": FewShotSetConfig,
    "folder": FolderConfig,
    "dataset": DatasetConfig,
}
