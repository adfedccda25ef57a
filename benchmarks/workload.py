"""What a benchmark is made of."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

# One timed unit of work. It returns the gradient that it computed, one tensor per parameter.
Step = Callable[[], list[Tensor]]
OURS = "maml"
PLAIN = "plain PyTorch"


@dataclass(frozen=True)
class Setting:
    device: torch.device
    dtype: torch.dtype = torch.float32
    # A smaller problem on the same network, for checking gradients in float64.
    small: bool = False


@dataclass(frozen=True)
class Workload:
    """Each contender builds its own copy of one seeded problem. A missing peer raises ImportError."""

    name: str
    contenders: dict[str, Callable[[Setting], Step]]


def seeded(build: Callable[[], nn.Module], setting: Setting) -> nn.Module:
    """The model, with the random stream left at a fixed point for drawing its data."""
    torch.manual_seed(0)
    return build().to(setting.device, setting.dtype)


def noise(setting: Setting, *size: int) -> Tensor:
    return torch.randn(size).to(setting.device, setting.dtype)


def gradients_of(model: nn.Module, backward: Callable[[], object]) -> Step:
    def step() -> list[Tensor]:
        model.zero_grad()
        backward()
        return [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]

    return step
