"""From gradients to new weights: the check that they are finite, clipping, the rate and the optimiser."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn, optim

from maml.functional.profiling import phase
from maml.state.edits import Edit, with_edits
from maml.torch_private import skipping_attributes
from maml.training.buffers import SavedBuffers
from maml.training.distributed.combining import combine
from maml.training.distributed.processes import ALONE, Processes
from maml.trees import upload

SCHEDULES = ("constant", "cosine", "linear")
_BUFFER = "a running statistic or other buffer"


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
class Checks:
    """The checks of a step's updates. On a GPU they are read later, with those of other steps."""

    #: For each update: the names and values of what must be finite, and the buffers that the host must
    #: restore if one is not. Those are None if the device has seen to that.
    updates: list[tuple[list[str], Tensor, SavedBuffers | None]] = field(default_factory=list)

    def settle(self) -> None:
        """Raises ``NonFinite`` for the first update that failed, with the buffers as they were before it."""
        if cause := settle_all([self])[0]:
            raise NonFinite(cause)

    def settle_if_urgent(self) -> None:
        """Settle them now if the next step could otherwise meet the buffers of a failed update."""
        if any(buffers is not None for *_, buffers in self.updates):
            self.settle()

    def failed(self) -> Tensor:
        """Whether any update so far has failed, on the device."""
        return torch.cat([values for _, values, _ in self.updates]).isfinite().all().logical_not()


def settle_all(steps: list[Checks]) -> list[str | None]:
    """For each step, what was first not finite, if anything. It waits for the device once."""
    held = [values for checks in steps for _, values, _ in checks.updates]
    values = iter(torch.cat(held).tolist() if held else ())
    causes = []
    for checks in steps:
        updates, checks.updates = checks.updates, []
        cause, restored = None, False
        for names, _, buffers in updates:
            for name, value in zip(names, values, strict=False):
                if cause is None and not math.isfinite(value):
                    cause = f"{name} is {'not finite' if name == _BUFFER else value}"
            if cause and buffers is not None and not restored:
                buffers.restore()
                restored = True
        causes.append(cause)
    return causes


@dataclass
class Updater:
    optimizer: optim.Optimizer
    rates: Rates
    clip_norm: float | None = None
    clip_value: float | None = None

    @property
    def parameters(self) -> list[Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"] if p.requires_grad]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # How the optimiser computes follows the device that it is on now, not the one that it was saved on.
        own = {key: self.optimizer.defaults.get(key) for key in ("fused", "foreach")}
        self.optimizer.load_state_dict(
            state | {"param_groups": [group | own for group in state["param_groups"]]}
        )
        # A fused optimiser takes it that the moments lie in memory as their weights do.
        for parameter, entries in self.optimizer.state.items():
            for key, value in entries.items():
                if isinstance(value, Tensor) and value.ndim and value.stride() != parameter.stride():
                    entries[key] = torch.empty_like(parameter).copy_(value)

    def rate(self, step: int) -> float | Tensor:
        """For ``apply``. A fused optimiser takes a tensor, which a compiled step reads anew each time."""
        rate, device = self.rates.at(step), self.optimizer.param_groups[0]["params"][0].device
        if not self.optimizer.defaults.get("fused"):
            return rate
        dtype = torch.float64 if device.type == "cpu" else torch.float32
        return torch.full((), rate, dtype=dtype, device=device)

    def clear(self) -> None:
        with phase("optimiser"):
            # `zero_grad` spends longer in its wrappers than in this loop.
            for group in self.optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None

    def apply(
        self,
        rate: float | Tensor,
        metrics: dict[str, Tensor],
        buffers: SavedBuffers,
        checks: Checks,
        processes: Processes = ALONE,
        weight: float = 1.0,
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Update the weights. Returns the whole batch's metrics, and its gradient's norm before clipping.

        The gradients and ``metrics`` are means over this process's share, which has ``weight``.
        ``buffers`` were saved before its passes, and come back if the update is not finite. A fused optimiser
        leaves out such an update by itself, and the caller settles ``checks`` later. With any other, this
        raises ``NonFinite`` at once.
        """
        parameters = self.parameters
        with phase("optimiser"):
            spoilt = buffers.spoilt()
        scalars = [*metrics.values(), *([] if spoilt is None else [spoilt])]
        reached = None
        if processes.count > 1:
            complete = weight > 0 and all(parameter.grad is not None for parameter in parameters)
            with phase("combining"):
                scalars, counts = combine(processes, weight, parameters, scalars, buffers.stored())
            reached = None if complete else counts.tolist()
        with phase("optimiser"):
            # It also overflows for finite gradients whose squares would spoil Adam's moments.
            norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
            named = {
                f"the {name.replace('_', ' ')}": value for name, value in zip(metrics, scalars, strict=False)
            }
            named["the gradient's norm"] = norm
            if spoilt is not None:
                named[_BUFFER] = torch.where(scalars[-1] > 0, math.nan, 0.0)
            # The norm of no gradients is on the CPU.
            values = torch.stack(
                upload([v.detach().reshape(()) for v in named.values()], parameters[0].device)
            )
            checks.updates.append((list(named), values, buffers))
            for parameter, processes_reached in zip(parameters, reached or (), strict=False):
                if not processes_reached:  # As in one process: neither momentum nor decay moves it.
                    parameter.grad = None
            failed = checks.failed() if self.optimizer.defaults.get("fused") else None
            if failed is None:
                checks.settle()
            elif failed.is_cuda and buffers.restore_if(failed):
                checks.updates[-1] = list(named), values, None
            self._descend(rate, parameters, norm, failed)
        return dict(zip(metrics, scalars, strict=False)), norm

    def _ready_for_fused(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
            # SGD would leave this uninitialised if it skipped its first update.
            if (
                self.optimizer.defaults.get("momentum")
                and "momentum_buffer" not in self.optimizer.state[parameter]
            ):
                self.optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    def _descend(
        self, rate: float | Tensor, parameters: list[Tensor], norm: Tensor, failed: Tensor | None
    ) -> None:
        edits: list[Edit] = [(group, "lr", rate) for group in self.optimizer.param_groups]
        if failed is not None:
            self._ready_for_fused(parameters)
            edits += [(vars(self.optimizer), *entry) for entry in skipping_attributes(failed.float()).items()]
        if self.clip_norm is not None:
            nn.utils.clip_grads_with_norm_(parameters, self.clip_norm, norm)
        if self.clip_value is not None:
            nn.utils.clip_grad_value_(parameters, self.clip_value)
        with_edits(edits, self.optimizer.step)
