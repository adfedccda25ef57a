"""Force a route for some shapes or directions only."""

from collections.abc import Sequence
from dataclasses import dataclass

from maml.errors import UserError
from maml.kernels.routes import KERNEL_ROUTES
from maml.kernels.shape import DIRECTIONS, ConvShape, Direction


@dataclass(frozen=True)
class Pin:
    """Forces a route for the convolutions that match every field given. Pass it to `Policy`.

    A pinned call never falls back to another route. Copy sizes from the policy's report, since batching
    tasks multiplies the channels.

    Args:
        route: "cudnn", "contiguous" or "native".
        direction: "forward", "input_gradient" or "weight_gradient". The default matches all three.
        input: The size of the layer's input, with its batch axis. `None` for an axis matches any size.
        weight: The size of the layer's weight, in the same form.

    Example:
        >>> import torch, maml
        >>> pin = maml.Pin("contiguous", direction="forward", input=(None, 3, 8, 8))
        >>> with maml.Policy(pins=[pin]) as policy:
        ...     y = torch.nn.Conv2d(3, 4, 3)(torch.randn(2, 3, 8, 8))
        >>> [(row.direction, row.route, row.reason) for row in policy.report().rows]
        [('forward', 'contiguous', 'pinned')]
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
        """Return whether the pin applies to a call. The policy asks this for each new shape.

        Args:
            shape: The convolution, whose `input` and `weight` sizes are compared.
            direction: "forward", "input_gradient" or "weight_gradient".
        """
        sizes = ((self.input, shape.input), (self.weight, shape.weight))
        return self.direction in (None, direction) and all(_fits(*pair) for pair in sizes)


def _fits(pattern: Sequence[int | None] | None, size: Sequence[int]) -> bool:
    if pattern is None:
        return True
    return len(pattern) == len(size) and all(p in (None, n) for p, n in zip(pattern, size, strict=True))
