"""The ``optimizer`` section."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn, optim

from maml.app.checks import check_positive, check_range
from maml.choices import check_choice
from maml.training.updates import SCHEDULES, Rates, Updater


@dataclass
class OptimizerConfig(ABC):
    name: str
    lr: float
    weight_decay: float
    schedule: str
    warmup_steps: int
    final_lr: float
    clip_norm: float | None
    clip_value: float | None

    def __post_init__(self) -> None:
        check_range("optimizer", 0, lr=self.lr, weight_decay=self.weight_decay)
        check_range("optimizer", 0, warmup_steps=self.warmup_steps, final_lr=self.final_lr)
        check_choice("optimizer.schedule", self.schedule, SCHEDULES)
        check_positive("optimizer", clip_norm=self.clip_norm, clip_value=self.clip_value)

    def build(self, parameters: Iterable[nn.Parameter], steps: int, *, fused: bool = False) -> Updater:
        """With ``fused``, an optimiser on a GPU can leave out an update without asking the host."""
        parameters = list(parameters)
        fused = fused and all(p.is_cuda and p.is_floating_point() for p in parameters)
        optimizer = self._optimizer(parameters, **{"fused" if fused else "foreach": True})
        rates = Rates(self.lr, self.schedule, steps, self.warmup_steps, self.final_lr)
        return Updater(optimizer, rates, self.clip_norm, self.clip_value)

    @abstractmethod
    def _optimizer(self, parameters: Iterable[nn.Parameter], **way: Any) -> optim.Optimizer: ...


@dataclass
class AdamConfig(OptimizerConfig):
    beta1: float
    beta2: float
    eps: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("optimizer", 0, 1, beta1=self.beta1, beta2=self.beta2)
        check_positive("optimizer", eps=self.eps)  # Or a gradient of 0 would give 0 / 0.

    def _optimizer(self, parameters: Iterable[nn.Parameter], **way: Any) -> optim.Optimizer:
        adam = optim.AdamW if self.name == "adamw" else optim.Adam
        return adam(parameters, self.lr, (self.beta1, self.beta2), self.eps, self.weight_decay, **way)


@dataclass
class SGDConfig(OptimizerConfig):
    momentum: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("optimizer", 0, 1, momentum=self.momentum)

    def _optimizer(self, parameters: Iterable[nn.Parameter], **way: Any) -> optim.Optimizer:
        return optim.SGD(parameters, self.lr, self.momentum, weight_decay=self.weight_decay, **way)


OPTIMIZERS: dict[str, type] = {"adam": AdamConfig, "adamw": AdamConfig, "sgd": SGDConfig}
