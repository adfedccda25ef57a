"""The type and range of every config key, and what each section builds. The values are in ``configs/``.

A section with variants is told apart by its ``name``, never by an import path, so a stored config can
only ever build what is listed in ``VARIANTS``.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn, optim

from maml.app.checks import check_choice, check_range
from maml.data.episodes import TaskSet
from maml.data.glyphs import load_glyphs
from maml.data.omniglot import load_omniglot
from maml.data.sinusoid import load_sinusoid
from maml.errors import UserError
from maml.models import MLP, Conv4
from maml.policy.policy import ROUTES
from maml.training.loop import Schedule
from maml.training.meta_job import Algorithm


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
        root = None if self.root is None else Path(self.root).expanduser()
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
class OptimizerConfig(ABC):
    name: str
    lr: float
    weight_decay: float

    def __post_init__(self) -> None:
        check_range("optimizer", 0, lr=self.lr, weight_decay=self.weight_decay)

    @abstractmethod
    def build(self, parameters: Iterable[nn.Parameter]) -> optim.Optimizer: ...


@dataclass
class AdamConfig(OptimizerConfig):
    beta1: float
    beta2: float
    eps: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("optimizer", 0, 1, beta1=self.beta1, beta2=self.beta2)
        check_range("optimizer", 0, eps=self.eps)

    def build(self, parameters: Iterable[nn.Parameter]) -> optim.Optimizer:
        adam = optim.AdamW if self.name == "adamw" else optim.Adam
        return adam(parameters, self.lr, (self.beta1, self.beta2), self.eps, self.weight_decay, foreach=True)


@dataclass
class SGDConfig(OptimizerConfig):
    momentum: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("optimizer", 0, 1, momentum=self.momentum)

    def build(self, parameters: Iterable[nn.Parameter]) -> optim.Optimizer:
        return optim.SGD(parameters, self.lr, self.momentum, weight_decay=self.weight_decay, foreach=True)


@dataclass
class TrainerConfig(Schedule):
    tasks_per_step: int
    validation_tasks: int
    test_tasks: int

    def __post_init__(self) -> None:
        counts = dict(vars(self))
        check_range("trainer", 0, steps=counts.pop("steps"))
        check_range("trainer", 1, **counts)


@dataclass
class PolicyConfig:
    route: str

    def __post_init__(self) -> None:
        check_choice("policy.route", self.route, ROUTES)


@dataclass
class TrainConfig:
    task: str
    seed: int
    device: str
    deterministic: bool
    data: DataConfig
    model: ModelConfig
    algorithm: AlgorithmConfig
    optimizer: OptimizerConfig
    trainer: TrainerConfig
    policy: PolicyConfig


VARIANTS: dict[str, dict[str, type]] = {
    "data": {"glyphs": GlyphsConfig, "omniglot": OmniglotConfig, "sinusoid": SinusoidConfig},
    "model": {"conv4": Conv4Config, "mlp": MLPConfig},
    "algorithm": {"maml": AlgorithmConfig, "fomaml": AlgorithmConfig},
    "optimizer": {"adam": AdamConfig, "adamw": AdamConfig, "sgd": SGDConfig},
}
