"""What an operator needs from the policy."""

from typing import Protocol

from torch import Tensor

from maml.kernels.shape import ConvShape, Direction


class Chooser(Protocol):
    """Operators keep this on their autograd context: a backward pass may run later, on any thread."""

    def convolve(
        self, shape: ConvShape, direction: Direction, a: Tensor, b: Tensor, bias: Tensor | None
    ) -> Tensor:
        """Pick a kernel and run it."""

    def gradients(self, shape: ConvShape, y: Tensor, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        """The input gradient from `y` and `w`, and the weight gradient from `x` and `y`."""

    def note(self, subject: str, remark: str, *, warn: bool = False) -> None:
        """Count a line in the report. With `warn`, also warn the first time."""
