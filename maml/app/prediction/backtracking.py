"""Adapt to a new task, with smaller steps if the run's own would raise the support loss."""

import logging
from dataclasses import dataclass, replace
from typing import Annotated, cast

import torch
from torch import Tensor

from maml.data.sampling.episodes import Batch
from maml.errors import UserError
from maml.functional.objective import Loss, evaluate
from maml.functional.weights import copy_module
from maml.meta.adapt import Adapted
from maml.meta.algorithm.batch_norm import BATCH_NORM_MODES
from maml.meta.meta_learner import MetaLearner
from maml.trees import map_tensors
from maml.validation import Range, Size

ROUNDS, BATCH_SIZE = 5, 128
_HALVINGS = 20
# A factor for the rates that moves no weight. A rate of 0 would mean that a weight does not adapt.
_STANDSTILL = 1e-40
# A rise of the loss by this share may be rounding.
_TOLERANCE = 1e-3

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AdaptSettings:
    """What `predict`, `export` and their commands all take."""

    steps: Annotated[int, Range(0, 100_000)] | None = None
    batch_norm: Annotated[str, BATCH_NORM_MODES] | None = None
    rounds: Annotated[int, Size(1, 10_000)] = ROUNDS
    batch_size: Annotated[int, Size(1, 1_000_000)] = BATCH_SIZE


@dataclass
class Backtracking:
    """Called like `MetaLearner.adapt`. The rates suit the training tasks, and a new task may be steeper."""

    learner: MetaLearner
    settings: AdaptSettings
    warned: bool = False

    @torch.no_grad()
    def __call__(self, loss_fn: Loss, batch: Batch, task: str = "this support set") -> Adapted:
        def attempt(learner: MetaLearner, steps: int | None = self.settings.steps) -> tuple[Adapted, float]:
            # Copies, as the model may write to its inputs.
            own, again = (map_tensors(Tensor.clone, batch) for _ in range(2))
            adapted = learner.adapt(loss_fn, own, steps=steps, batch_norm=self.settings.batch_norm)
            return adapted, float(evaluate(adapted, loss_fn, again)[0])  # type: ignore[arg-type]

        adapted, loss = attempt(self.learner)
        if loss <= (attempt(self.learner, 0)[1] if self.settings.steps != 0 else loss):
            return adapted
        # Each step may have its own batch norm, which changes the loss even if no weight moves.
        before = attempt(_with_rates_times(self.learner, _STANDSTILL))[1]
        for halvings in range(_HALVINGS + 1):
            if halvings:
                adapted, loss = attempt(_with_rates_times(self.learner, 0.5**halvings))
            if loss - before <= _TOLERANCE * abs(before):
                if halvings and not self.warned:
                    self.warned = True
                    log.warning(
                        "Adapting to %s raised its loss, so the inner rate was divided by %d. Any further "
                        "such task gets smaller steps too. The data may be unlike the run's training data.",
                        *(task, 2**halvings),
                    )
                return adapted
        raise UserError(
            f"Adapting to {task} diverged, even with much smaller steps. "
            "Check that its values are in the run's units, or lower algorithm.inner_lr."
        )


def _with_rates_times(learner: MetaLearner, factor: float) -> MetaLearner:
    slower = cast(MetaLearner, copy_module(learner))
    slower.recipe = replace(learner.recipe, inner_lr=learner.recipe.inner_lr * factor)
    for rate in slower.learnt.rates.values():
        rate.mul_(factor)
    return slower
