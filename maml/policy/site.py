"""What a policy knows about one shape in one direction."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from maml.kernels import definition
from maml.kernels.kernel import Kernel
from maml.kernels.settings import Settings
from maml.kernels.shape import ConvShape, Direction, Shape
from maml.policy.library_call import current_call


class Key(NamedTuple):
    shape: Shape
    direction: Direction
    settings: Settings


class ConvCall(NamedTuple):
    """The policy's `Call` for one direction of a convolution."""

    shape: ConvShape
    direction: Direction
    a: Tensor
    b: Tensor
    bias: Tensor | None

    @property
    def operands(self) -> tuple[Tensor | None, ...]:
        return self[2:]

    def obstacle(self, kernel: Kernel) -> str | None:
        return None if kernel.obstacle is None else kernel.obstacle(*self[2:])

    def run(self, kernel: Kernel) -> Tensor:
        return kernel.run(*self)  # type: ignore[misc, no-any-return]

    def trial(self, kernel: Kernel) -> Tensor:
        return self.run(kernel)

    def exact(self, index: tuple[int, ...]) -> tuple[float, float]:
        terms = definition.terms(*self[:4], index)
        return float(terms.sum()) + (0.0 if self.bias is None else float(self.bias[index[1]])), float(
            terms.norm()
        )


@dataclass
class Tally:
    kernel: Kernel
    # The library that really ran, under the flags of that moment.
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
    # Whether the choice is final: it was measured, came from a plan, or may not be measured.
    settled: bool = False
    # Kernels that are not to be tried again, by name, with what they said or did.
    excluded: dict[str, str] = field(default_factory=dict)
    milliseconds: dict[str, float] = field(default_factory=dict)
    calls: int = 0
    seconds: float = 0.0
    # The library call, such as one `meta_backward`, in which the site was first met.
    met_in: object | None = field(default_factory=current_call, compare=False)
    # Whether it is known to be called again and again.
    recurs: bool = False
    # It is not measured before it has had this many calls.
    tune_at: int = 0
    # By kernel name, reason, and whether TF32 was on.
    tallies: dict[tuple[str, str, bool], Tally] = field(default_factory=dict)

    @cached_property
    def may_round(self) -> bool:
        return self.key.shape.may_round
