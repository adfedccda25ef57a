"""What a policy knows about one shape in one direction."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from maml.kernels.routes import Kernel
from maml.kernels.settings import Settings
from maml.kernels.shape import ConvShape, Direction
from maml.policy.library_call import current_call


class Key(NamedTuple):
    shape: ConvShape
    direction: Direction
    settings: Settings


class Operands(NamedTuple):
    a: Tensor
    b: Tensor
    bias: Tensor | None


@dataclass
class Tally:
    kernel: Kernel
    # What really ran, under the flags of that moment.
    library: str
    calls: int = 0
    seconds: float = 0.0


@dataclass
class Site:
    key: Key
    kernel: Kernel
    reason: str
    forced: bool = False
    # Whether `kernel` stands in for one that refused.
    fallback: bool = False
    # Measured, loaded from a plan, or not to be measured.
    settled: bool = False
    # Kernels that are not to be tried again, by name, with what they said or did.
    excluded: dict[str, str] = field(default_factory=dict)
    milliseconds: dict[str, float] = field(default_factory=dict)
    calls: int = 0
    seconds: float = 0.0
    # The call of the library in which it was first met.
    met_in: object | None = field(default_factory=current_call, compare=False)
    # Whether it is known to be called again and again.
    recurs: bool = False
    # The call from which on it may be measured, if that is later than for any other site.
    tune_at: int = 0
    # By kernel name, reason, and whether TF32 was on.
    tallies: dict[tuple[str, str, bool], Tally] = field(default_factory=dict)

    @cached_property
    def may_round(self) -> bool:
        return self.key.shape.may_round

    def run(self, kernel: Kernel, operands: Operands) -> Tensor:
        return kernel.run(self.key.shape, self.key.direction, *operands)
