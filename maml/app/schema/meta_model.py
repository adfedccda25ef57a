"""The ``model`` section of a meta-learning run."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from torch import nn

from maml.app.checks import check_choice, check_range
from maml.data.episodes import TaskSet
from maml.errors import UserError
from maml.models import MLP, Conv4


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


MODEL_VARIANTS: dict[str, type] = {"conv4": Conv4Config, "mlp": MLPConfig}
