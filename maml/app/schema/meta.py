"""The config of a meta-learning run."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from maml.app.checks import as_path, check_choice, check_range, read_bytes
from maml.app.schema.optimizer import OPTIMIZERS
from maml.app.schema.run import RunConfig, TrainerConfig, Variants
from maml.data.episodes import TaskSet
from maml.data.glyphs import load_glyphs
from maml.data.omniglot import load_omniglot
from maml.data.sinusoid import load_sinusoid
from maml.errors import UserError
from maml.models import MLP, Conv4
from maml.training.meta_job import Algorithm, MetaJob
from maml.training.randomness import seeded


@dataclass
class DataConfig(ABC):
    name: str
    root: str | None
    ways: int
    shots: int
    queries: int

    def __post_init__(self) -> None:
        check_range("data", 1, shots=self.shots, queries=self.queries)
        self._check_ways()

    def _check_ways(self) -> None:
        check_range("data", 2, ways=self.ways)

    @abstractmethod
    def load(self) -> TaskSet: ...


@dataclass
class GlyphsConfig(DataConfig):
    def load(self) -> TaskSet:
        return load_glyphs(ways=self.ways, shots=self.shots, queries=self.queries)


@dataclass
class OmniglotConfig(DataConfig):
    rotate: bool

    def load(self) -> TaskSet:
        root = as_path(self.root)
        return load_omniglot(root, ways=self.ways, shots=self.shots, queries=self.queries, rotate=self.rotate)


@dataclass
class SinusoidConfig(DataConfig):
    def _check_ways(self) -> None:
        if self.ways != 1:
            raise UserError("data.ways must be 1 for sinusoid, which has no classes. Set data.shots instead.")

    def load(self) -> TaskSet:
        return load_sinusoid(shots=self.shots, queries=self.queries)


@dataclass
class ModelConfig(ABC):
    name: str

    @abstractmethod
    def build(self, tasks: TaskSet) -> nn.Module: ...


@dataclass
class Conv4Config(ModelConfig):
    filters: int
    downsample: str
    head: str

    def __post_init__(self) -> None:
        check_range("model", 1, filters=self.filters)
        check_choice("model.downsample", self.downsample, ("stride", "pool"))
        check_choice("model.head", self.head, ("flatten", "mean"))

    def build(self, tasks: TaskSet) -> nn.Module:
        if len(tasks.input_shape) != 3:
            raise UserError(f"Conv4 takes images, and {tasks.label} has none. Use model=mlp.")
        options: dict[str, Any] = {"downsample": self.downsample, "head": self.head}
        return Conv4(tasks.input_shape, tasks.outputs, filters=self.filters, **options)


@dataclass
class MLPConfig(ModelConfig):
    hidden: list[int]

    def __post_init__(self) -> None:
        for width in self.hidden:
            check_range("model", 1, hidden=width)

    def build(self, tasks: TaskSet) -> nn.Module:
        return MLP(tasks.input_shape, tasks.outputs, hidden=tuple(self.hidden))


@dataclass
class AlgorithmConfig(Algorithm):
    def __post_init__(self) -> None:
        check_range("algorithm", 0, inner_lr=self.inner_lr)
        check_range("algorithm", 1, inner_steps=self.inner_steps, test_inner_steps=self.test_inner_steps)


@dataclass
class MetaTrainerConfig(TrainerConfig):
    tasks_per_step: int
    validation_tasks: int
    test_tasks: int
    tasks_per_batch: int | None = None
    # A number, or text with a unit.
    memory_budget: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("trainer", 1, tasks_per_step=self.tasks_per_step, test_tasks=self.test_tasks)
        check_range("trainer", 1, validation_tasks=self.validation_tasks)
        if self.tasks_per_batch is not None:
            check_range("trainer", 1, tasks_per_batch=self.tasks_per_batch)
        self.budget_bytes()

    def budget_bytes(self) -> float | None:
        return None if self.memory_budget is None else read_bytes("trainer.memory_budget", self.memory_budget)


@dataclass
class MetaConfig(RunConfig):
    data: DataConfig
    model: ModelConfig
    algorithm: AlgorithmConfig
    trainer: MetaTrainerConfig

    def build(self, device: torch.device) -> MetaJob:
        tasks = self.data.load()
        # Initialised on the CPU, so that a seed gives the same weights on every device.
        with seeded(device, self.seed, "model"):
            model = self.model.build(tasks).to(device)
        return MetaJob(
            model=model,
            updater=self.optimizer.build(model.parameters(), self.trainer.steps),
            tasks=tasks,
            algorithm=self.algorithm,
            policy=self.policy.build(deterministic=self.deterministic),
            device=device,
            seed=self.seed,
            tasks_per_step=self.trainer.tasks_per_step,
            validation_tasks=self.trainer.validation_tasks,
            test_tasks=self.trainer.test_tasks,
            precision=self.precision,
            memory_budget=self.trainer.budget_bytes(),
            tasks_per_batch=self.trainer.tasks_per_batch,
        )


META_VARIANTS: Variants = {
    "data": {"glyphs": GlyphsConfig, "omniglot": OmniglotConfig, "sinusoid": SinusoidConfig},
    "model": {"conv4": Conv4Config, "mlp": MLPConfig},
    "algorithm": {"maml": AlgorithmConfig, "fomaml": AlgorithmConfig},
    "optimizer": OPTIMIZERS,
}
