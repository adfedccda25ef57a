"""From gradients to new weights: clipping, the rate's schedule and the optimiser."""

import math
from dataclasses import dataclass

from torch import Tensor, nn, optim

from maml.functional.phases import phase

SCHEDULES = ("constant", "cosine", "linear")


@dataclass(frozen=True)
class Rates:
    """The rate as a function of the step, so that a schedule has no state to lose."""

    peak: float
    schedule: str = "constant"
    steps: int = 1
    warmup_steps: int = 0
    final: float = 0.0

    def at(self, step: int) -> float:
        """For the update number ``step``, counted from 1."""
        if step <= self.warmup_steps:
            return self.peak * step / self.warmup_steps
        if self.schedule == "constant":
            return self.peak
        done = min(1.0, (step - 1 - self.warmup_steps) / max(1, self.steps - self.warmup_steps))
        left = 1 - done if self.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.final + (self.peak - self.final) * left


@dataclass
class Updater:
    optimizer: optim.Optimizer
    rates: Rates
    clip_norm: float | None = None
    clip_value: float | None = None

    @property
    def parameters(self) -> list[Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"] if p.requires_grad]

    def clear(self) -> None:
        with phase("optimiser"):
            self.optimizer.zero_grad()

    def apply(self, step: int) -> Tensor:
        """Update the weights. Returns the gradient's norm before clipping."""
        with phase("optimiser"):
            parameters = self.parameters
            norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
            if self.clip_norm is not None:
                nn.utils.clip_grads_with_norm_(parameters, self.clip_norm, norm)
            if self.clip_value is not None:
                nn.utils.clip_grad_value_(parameters, self.clip_value)
            for group in self.optimizer.param_groups:
                group["lr"] = self.rates.at(step)
            self.optimizer.step()
            return norm
