"""A job's loss on fixed data, as something whose curvature can be measured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from maml.curvature.hessian import Hessian
from maml.functional.objective import Objective
from maml.functional.random_state import ForeignRandomState, RandomState
from maml.training.randomness import seeded

#: Gradient descent on a quadratic diverges once its rate times the top eigenvalue passes this.
STABILITY_LIMIT = 2.0


@dataclass(frozen=True)
class Landscape:
    model: nn.Module
    #: It must repeat.
    loss: Objective
    batch: Any
    #: The rate of an inner loop that takes plain gradient steps on this loss.
    inner_lr: float | None = None
    #: The parameters that those steps move. None means every trainable one.
    parameters: tuple[str, ...] | None = None

    def hessian(self, parameters: Sequence[str] | None = None, *, shift: float = 0.0) -> Hessian:
        """Plus ``shift`` times the identity."""

        def shifted(model: nn.Module, batch: Any) -> Tensor:
            loss: Tensor = self.loss.fn(model, batch)
            return loss + shift / 2 * sum(parameter.square().sum() for parameter in model.parameters())

        loss = Objective(shifted) if shift else self.loss
        return Hessian(self.model, loss, [self.batch], parameters=parameters or self.parameters)


def repeating(fn: Callable[[Any, Any], Tensor], device: torch.device, seed: int, index: int = 0) -> Objective:
    """``fn(model, batch)`` with the same dropout masks and noise on every call, and no stream moved.

    Eval mode would also repeat, but it would switch batch norm to other statistics than training uses.
    """

    def loss(model: Any, batch: Any) -> Tensor:
        foreign, own = ForeignRandomState(), RandomState({})
        with seeded(device, seed, "landscape", index):
            try:
                with own.watching():
                    return fn(model, batch)
            finally:
                own.restore()
                foreign.restore()

    return Objective(loss)
