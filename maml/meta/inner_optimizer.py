"""The optimisers of `torch.optim`, as functions that can be differentiated."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from maml.errors import UserError
from maml.functional.weights import Tensors

INNER_OPTIMIZERS = ("sgd", "adam", "adamw")


@dataclass(frozen=True)
class InnerOptimizer:
    """Takes the steps that `torch.optim.SGD`, `Adam` or `AdamW` would, starting afresh for each task.

    Attributes:
        name: "sgd", "adam" or "adamw".
        momentum: For SGD.
        betas, eps: For Adam and AdamW.
        weight_decay: 0 by default, also for AdamW.
        clip_norm: As `clip_grad_norm_` before each step, over one task's gradient.
        clip_value: As `clip_grad_value_`, after that.
    """

    name: str = "sgd"
    momentum: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    clip_norm: float | None = None
    clip_value: float | None = None

    def __post_init__(self) -> None:
        if self.name not in INNER_OPTIMIZERS:
            raise UserError(f"There is no inner optimiser {self.name!r}. Choose one of sgd, adam, adamw.")
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise UserError(f"The inner optimiser's betas must be two numbers, not {self.betas!r}.")
        object.__setattr__(self, "betas", tuple(self.betas))
        for name, value in (("momentum", self.momentum), ("beta1", self.betas[0]), ("beta2", self.betas[1])):
            _check(name, value, "at least 0 and below 1", lambda v: 0 <= v < 1)
        _check("weight_decay", self.weight_decay, "at least 0", lambda v: v >= 0)
        for name, limit in (
            ("eps", self.eps),
            ("clip_norm", self.clip_norm),
            ("clip_value", self.clip_value),
        ):
            if limit is not None or name == "eps":
                _check(name, limit, "above 0", lambda v: v > 0)
        if self.momentum and self.name != "sgd":
            raise UserError(f"The inner optimiser {self.name} has no momentum. Set its first beta.")

    def clip(self, gradients: Tensors, task_axes: int) -> Tensors:
        if self.clip_norm is not None and gradients:
            squares = [g.square().reshape(*g.shape[:task_axes], -1).sum(-1) for g in gradients.values()]
            factor = (self.clip_norm / (_root(sum(squares[1:], squares[0])) + 1e-6)).clamp(max=1)
            gradients = {
                name: g * factor.reshape(factor.shape + (1,) * (g.ndim - task_axes)).to(g)
                for name, g in gradients.items()
            }
        if self.clip_value is not None:
            gradients = {name: g.clamp(-self.clip_value, self.clip_value) for name, g in gradients.items()}
        return gradients

    def skip(self, name: str, state: Tensors, index: int) -> None:
        """Note that `name` has no gradient in step `index`: Adam counts each weight's own steps."""
        if self.name != "sgd":
            state[f"{name} skipped{index}"] = state[name].new_empty(0)

    def direction(self, name: str, gradient: Tensor, state: Tensors, index: int) -> Tensor:
        """What step `index`, from 0, subtracts at a rate of 1. Writes the moments of `name` to `state`."""
        weight, first, second = state[name], f"{name} mean", f"{name} mean square"
        if self.weight_decay and self.name != "adamw":
            gradient = gradient.add(weight, alpha=self.weight_decay)
        if self.name == "sgd":
            if self.momentum:
                gradient = gradient.add(state[first], alpha=self.momentum) if first in state else gradient
                state[first] = gradient
            return gradient
        for key, value, beta in (
            (first, gradient, self.betas[0]),
            (second, gradient.square(), self.betas[1]),
        ):
            state[key] = state[key].lerp(value, 1 - beta) if key in state else value * (1 - beta)
        taken = 1 + sum(f"{name} skipped{earlier}" not in state for earlier in range(index))
        first_share, second_share = (1 - beta**taken for beta in self.betas)
        step = state[first] / first_share / (_root(state[second]) / math.sqrt(second_share) + self.eps)
        return (
            step.add(weight, alpha=self.weight_decay) if self.weight_decay and self.name == "adamw" else step
        )


def _root(square: Tensor) -> Tensor:
    """With derivatives of zero at zero, where those of `sqrt` would turn the meta-gradient into NaN."""
    vanishes = square.detach() < torch.finfo(square.dtype).tiny
    return square.masked_fill(vanishes, 1).sqrt().masked_fill(vanishes, 0)


def _check(name: str, value: object, words: str, holds: Callable[[float], bool]) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not math.isfinite(value)
        or not holds(float(value))
    ):
        raise UserError(f"The inner optimiser's {name} must be a number {words}, not {value!r}.")
