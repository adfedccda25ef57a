"""Force a route for some shapes or directions only."""

from collections.abc import Sequence
from dataclasses import dataclass

from maml.errors import UserError
from maml.kernels.routes import KERNEL_ROUTES
from maml.kernels.shape import DIRECTIONS, ConvShape, Direction


@dataclass(frozen=True)
class Pin:
    """Sends the calls that match every given field to `route`, with no fallback.

    Sizes are those in the policy's report; `None` within one matches anything.

        Pin("native", direction="weight_gradient", input=(None, 3, 256, 256))

    Args:
        route: "cudnn", "contiguous" or "native".
        direction: "forward", "input_gradient" or "weight_gradient".
        input: The size of the layer's input, with its batch axis.
        weight: The size of the layer's weight.
    """

    route: str
    direction: str | None = None
    input: Sequence[int | None] | None = None
    weight: Sequence[int | None] | None = None

    def __post_init__(self) -> None:
        if self.route not in KERNEL_ROUTES:
            raise UserError(f"A pin's route must be one of {', '.join(KERNEL_ROUTES)}, not {self.route!r}.")
        if self.direction not in (None, *DIRECTIONS):
            raise UserError(
                f"A pin's direction must be one of {', '.join(DIRECTIONS)}, not {self.direction!r}."
            )
        for field in ("input", "weight"):
            size = getattr(self, field)
            if size is None:
                continue
            valid = isinstance(size, Sequence) and 3 <= len(size) <= 5
            if not valid or not all(n is None or (type(n) is int and n > 0) for n in size):
                raise UserError(
                    f"A pin's {field} must be 3 to 5 sizes, such as (None, 3, 256, 256), where None matches "
                    f"any size. It is {size!r}."
                )
            object.__setattr__(self, field, tuple(size))

    def matches(self, shape: ConvShape, direction: Direction) -> bool:
        sizes = ((self.input, shape.input), (self.weight, shape.weight))
        return self.direction in (None, direction) and all(_fits(*pair) for pair in sizes)


def _fits(pattern: Sequence[int | None] | None, size: Sequence[int]) -> bool:
    if pattern is None:
        return True
    return len(pattern) == len(size) and all(p in (None, n) for p, n in zip(pattern, size, strict=True))
