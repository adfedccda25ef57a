"""The ``optimizer`` section."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import nn, optim

from maml.kernels.layout import KNOWN_DEVICES
from maml.training.updates import SCHEDULES, Rates, Updater
from maml.validation import CountOrZero, Fraction, NonNegative, Positive


@dataclass
class OptimizerConfig(ABC):
    name: str
    lr: NonNegative
    weight_decay: NonNegative
    schedule: Annotated[str, SCHEDULES]
    warmup_steps: CountOrZero
    final_lr: NonNegative
    clip_norm: Positive | None
    clip_value: Positive | None

    def build(self, parameters: Iterable[nn.Parameter], steps: int) -> Updater:
        """A fused optimiser can leave out an update without asking the host, so it can be compiled."""
        parameters = list(parameters)
        fused = all(_can_fuse(parameter) for parameter in parameters)
        optimizer = self._optimizer(parameters, **{"fused" if fused else "foreach": True})
        rates = Rates(self.lr, self.schedule, steps, self.warmup_steps, self.final_lr)
        return Updater(optimizer, rates, self.clip_norm, self.clip_value)

    @abstractmethod
    def _optimizer(self, parameters: Iterable[nn.Parameter], **way: Any) -> optim.Optimizer: ...


@dataclass
class AdamConfig(OptimizerConfig):
    beta1: Fraction
    beta2: Fraction
    # At 0, a gradient of 0 would give 0 / 0.
    eps: Positive

    def _optimizer(self, parameters: Iterable[nn.Parameter], **way: Any) -> optim.Optimizer:
        adam = optim.AdamW if self.name == "adamw" else optim.Adam
        return adam(parameters, self.lr, (self.beta1, self.beta2), self.eps, self.weight_decay, **way)


@dataclass
class SGDConfig(OptimizerConfig):
    momentum: Fraction

    def _optimizer(self, parameters: Iterable[nn.Parameter], **way: Any) -> optim.Optimizer:
        return optim.SGD(parameters, self.lr, self.momentum, weight_decay=self.weight_decay, **way)


def _can_fuse(parameter: nn.Parameter) -> bool:
    plain = parameter.device.type in KNOWN_DEVICES and parameter.layout == torch.strided
    # Its gradient and its moments are dense, and the kernel walks through all of them in memory's order.
    return (
        plain and parameter.is_floating_point() and torch.empty_like(parameter).stride() == parameter.stride()
    )


OPTIMIZERS: dict[str, type] = {"adam": AdamConfig, "adamw": AdamConfig, "sgd": SGDConfig}
