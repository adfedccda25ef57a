"""From gradients to new weights: the check that they are finite, clipping, the rate and the optimiser."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn, optim

from maml.functional.phases import phase
from maml.training.combining import combine
from maml.training.processes import ALONE, Processes
from maml.training.saved_buffers import SavedBuffers

SCHEDULES = ("constant", "cosine", "linear")


class NonFinite(Exception):
    """An update was refused, on every process alike, and left no trace. The text says what was not finite."""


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

    def apply(
        self,
        step: int,
        metrics: dict[str, Tensor],
        buffers: SavedBuffers,
        processes: Processes = ALONE,
        weight: float = 1.0,
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Update the weights. Returns the whole batch's metrics, and its gradient's norm before clipping.

        The gradients and ``metrics`` are means over this process's share, which has ``weight``.
        ``buffers`` were saved before its passes, and come back if ``NonFinite`` is raised.
        """
        parameters = self.parameters
        with phase("optimiser"):
            spoilt = buffers.spoilt()
        scalars = [*metrics.values(), *([] if spoilt is None else [spoilt])]
        reached = None
        if processes.count > 1:
            with phase("combining"):
                scalars, reached = combine(processes, weight, parameters, scalars, buffers.stored())
        with phase("optimiser"):
            norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
            values = iter(_read([*scalars, norm, *([] if reached is None else [reached])]))
            faults = [_fault(name.replace("_", " "), next(values)) for name in metrics]
            bad_buffer = spoilt is not None and next(values) > 0
            # The norm also overflows for finite gradients whose squares would spoil Adam's moments.
            faults.append(_fault("gradient's norm", next(values)))
            faults.append("a running statistic or other buffer is not finite" if bad_buffer else None)
            if fault := next(filter(None, faults), None):
                buffers.restore()
                self.optimizer.zero_grad()
                raise NonFinite(fault)
            for parameter, processes_reached in zip(parameters, values, strict=False):
                if not processes_reached:  # As in one process: neither momentum nor decay moves it.
                    parameter.grad = None
            self._descend(step, parameters, norm)
        return dict(zip(metrics, scalars, strict=False)), norm

    def _descend(self, step: int, parameters: list[Tensor], norm: Tensor) -> None:
        if self.clip_norm is not None:
            nn.utils.clip_grads_with_norm_(parameters, self.clip_norm, norm)
        if self.clip_value is not None:
            nn.utils.clip_grad_value_(parameters, self.clip_value)
        for group in self.optimizer.param_groups:
            group["lr"] = self.rates.at(step)
        self.optimizer.step()


def _read(tensors: list[Tensor]) -> list[float]:
    """An update's one wait for its device."""
    device = tensors[0].device  # The norm of no gradients is on the CPU.
    return torch.cat([tensor.detach().reshape(-1).to(device) for tensor in tensors]).tolist()


def _fault(name: str, value: float) -> str | None:
    return None if math.isfinite(value) else f"the {name} is {value}"
