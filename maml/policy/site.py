"""What a policy knows about one shape in one direction."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maml.kernels import definition
from maml.kernels.comparison import random_like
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
    #: A second pair of operands, whose result is added.
    a2: Tensor | None = None
    b2: Tensor | None = None

    @property
    def operands(self) -> tuple[Tensor | None, ...]:
        return self[2:]

    def obstacle(self, kernel: Kernel) -> str | None:
        return None if kernel.obstacle is None else kernel.obstacle(*self[2:])

    def run(self, kernel: Kernel) -> Tensor:
        run: Any = kernel.run
        if self.a2 is None:
            return run(*self[:5])  # type: ignore[no-any-return]
        return run(*self) if kernel.takes_pairs else run(*self[:5]).add_(run(*self[:2], *self[5:], None))  # type: ignore[no-any-return]

    def trial(self, kernel: Kernel) -> Tensor:
        return self.run(kernel)

    def results(self, kernel: Kernel) -> list[Tensor]:
        """The result for random operands of the same layout, as the real ones may be zeros."""
        generator = torch.Generator(self.shape.device).manual_seed(0)
        operands: list[Any] = [None if t is None else random_like(t, generator) for t in self[2:]]
        return [ConvCall(*self[:2], *operands).run(kernel)]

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


@dataclass(slots=True)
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
    # The kernels, each with its precision and its operands' layouts, that have passed their comparison.
    compared: set[tuple[Any, ...]] = field(default_factory=set, compare=False)
    milliseconds: dict[str, float] = field(default_factory=dict)
    calls: int = 0
    seconds: float = 0.0
    # The time of its quickest call. On a GPU, that is the time to launch.
    briefest: float = float("inf")
    # The library call, such as one `meta_backward`, in which the site was first met.
    met_in: object | None = field(default_factory=current_call, compare=False)
    # Whether it is known to be called again and again.
    recurs: bool = False
    # It is not measured before it has had this many calls.
    tune_at: int = 0
    # After a comparison that could not be made, the next waits for this many calls.
    compare_at: int = 0
    # How often an eager call on a GPU has looked whether the device waits for the host, and found so.
    looks: int = 0
    idle_looks: int = 0
    # By kernel name and reason.
    tallies: dict[tuple[str, str], Tally] = field(default_factory=dict)
    # Calls that pass the router by: their number so far, the number that it allows, and how many of them
    # the ledger has counted. Each counts like the last call that the router saw.
    launches: int = 0
    launch_limit: int = 0
    counted: int = 0
    last_seen: tuple[Tally, float, bool] | None = None

    @property
    def host_is_the_limit(self) -> bool:
        return 2 * self.idle_looks > self.looks
