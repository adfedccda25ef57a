"""What a benchmark is made of."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

import maml
from maml.compiling.compiled import STEADY_REPLAYS_FOR_INDUCTOR

# One timed unit of work. It returns the gradient that it computed, one tensor per parameter.
Step = Callable[[], list[Tensor]]
OURS = "maml"
COMPILED = "maml.compile"
PLAIN = "plain PyTorch"
JAX = "JAX"
JAX_PATCHES = "JAX, patches"
FORCED = {f"{OURS}, {route}": route for route in ("cudnn", "contiguous", "native")}
# The first call finds no .grad, so it has a signature of its own. The next two record and compare, and
# Inductor builds once enough replays have followed.
CALLS_BEFORE_THE_BEST_REPLAY = 3 + STEADY_REPLAYS_FOR_INDUCTOR + 1


class Unavailable(Exception):
    """A peer is installed, but not for this device."""


@dataclass(frozen=True)
class Setting:
    device: torch.device
    dtype: torch.dtype = torch.float32
    # A smaller problem on the same network, for checking gradients in float64.
    small: bool = False


Contender = Callable[[Setting], Step]


@dataclass(frozen=True)
class Workload:
    """Each contender builds its own copy of one seeded problem.

    A peer that cannot run here raises ImportError or `Unavailable`, and is skipped.
    """

    name: str
    ours: Contender
    peers: dict[str, Contender]
    # The floating-point operations of the convolutions that a step cannot do without.
    flops: Callable[[], float] | None = None
    # Whether ours is also timed under `maml.compile`.
    compiled: bool = False
    # A small workload runs on one thread, and is timed over a burst of calls.
    small: bool = False
    # Whether it is too large for a CPU.
    needs_gpu: bool = False

    @property
    def contenders(self) -> dict[str, Contender]:
        routes = {OURS: "auto", **(FORCED if self.flops else {})}
        ours = {name: partial(_on_route, route, self.ours) for name, route in routes.items()}
        compiled = partial(_compiled, self.ours, wait_for_inductor=self.small)
        return ours | ({COMPILED: compiled} if self.compiled else {}) | self.peers


def _on_route(route: str, contender: Contender, setting: Setting) -> Step:
    return under(maml.Policy(route), contender(setting))


def _compiled(contender: Contender, setting: Setting, *, wait_for_inductor: bool) -> Step:
    """The contender's step, called until it is replayed. Only a small workload gains from Inductor."""
    policy = maml.Policy()
    step = under(policy, maml.compile(contender(setting)))
    for call in range(CALLS_BEFORE_THE_BEST_REPLAY):
        if call == 3 and not (wait_for_inductor and "Inductor waits" in policy.report().table()):
            break
        step()
    return step


def under(policy: maml.Policy, step: Step) -> Step:
    def routed() -> list[Tensor]:
        with policy:
            return step()

    return routed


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


def convolution_flops(build: Callable[[], nn.Module], size: tuple[int, ...], first: int, later: int) -> float:
    """For `later` forward-sized passes through each layer, or `first` where the input needs no gradient."""
    flops: list[int] = []
    with torch.device("meta"):
        model = build()
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d):
                layer.register_forward_hook(lambda m, _, y: flops.append(2 * y.numel() * m.weight[0].numel()))
        model(torch.empty(size))
    return first * flops[0] + later * sum(flops[1:])
