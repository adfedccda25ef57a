"""Many tasks with their inner loop, and the passes that a learner makes over them."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from maml.functional.objective import Loss, Objective
from maml.functional.phases import phase
from maml.functional.trees import map_tensors
from maml.functional.weights import Rebindable, Tensors
from maml.meta.head import features_of, loss_of_head
from maml.meta.inner_loop import InnerLoop
from maml.meta.learners import Learner
from maml.meta.passes import Passes
from maml.meta.result import Outcome
from maml.meta.task_list import Batches, Selected


@dataclass(frozen=True)
class Problem:
    """A `state` holds the fast weights and the inner optimiser's moments. An `index` counts steps taken."""

    model: Rebindable
    loop: InnerLoop
    parameters: Tensors
    loss_fn: Loss
    support: Batches
    query_loss_fn: Loss
    query: Batches
    keep_buffers: bool = False
    # For a model that writes to its inputs: a pass that is run again must find them as they were.
    copy_data: bool = False
    passes: Passes = field(default_factory=Passes)
    # The last layer, if nothing else adapts, so that the rest of the model need run only once.
    head: nn.Module | None = None

    @property
    def device(self) -> torch.device:
        return next(iter(self.parameters.values())).device

    def start(self, learner: Learner) -> Tensors:
        return self.loop.begin(
            {name: learner.spread(name, self.parameters[name]) for name in self.loop.rates}
        )

    def support_losses(self, learner: Learner, weights: Tensors, outcome: Outcome, index: int) -> Tensor:
        losses, _ = learner.evaluate(weights, *self._support_pass(learner, self.loss_fn, index))
        self._after_pass(learner, outcome)
        return losses

    def step(self, learner: Learner, state: Tensors, outcome: Outcome, index: int) -> Tensors:
        """One inner step on the support sets."""
        with phase("inner step"):
            loss_at = partial(self.support_losses, learner, outcome=outcome, index=index)
            state, losses = self.loop.step(loss_at, state, index)
        outcome.support_losses.append(losses)
        return state

    def score(self, learner: Learner, state: Tensors, outcome: Outcome, index: int) -> Tensor:
        """Each task's query loss."""
        # An Objective may differentiate the model itself, as a gradient penalty does.
        own_gradients = any(isinstance(loss, Objective) for loss in (self.loss_fn, self.query_loss_fn))
        with phase("query"), torch.set_grad_enabled(self.loop.order > 0 or own_gradients):
            query_pass = self._query_pass(learner, self.query_loss_fn, self.loss_fn, index)
            losses, outputs = learner.evaluate(self.loop.weights(state), *query_pass)
        self._after_pass(learner, outcome)
        outcome.query_losses.append(losses.detach())
        outcome.query_outputs.append(outputs)
        return losses

    def past_body(self, learner: Learner, state: Tensors, outcome: Outcome) -> "Problem":
        """If only the head adapts: the same tasks of this learner, with the head's inputs for data."""
        if self.head is None:
            return self
        weights, capture = self.loop.weights(state), features_of(self.head)
        with phase("body"), torch.set_grad_enabled(self.loop.order > 0):
            support = learner.outputs(weights, *self._support_pass(learner, capture, 0))
            self._after_pass(learner, outcome)
            query = learner.outputs(weights, *self._query_pass(learner, capture, capture, 0))
        return replace(
            self,
            loss_fn=loss_of_head(self.head, self.loss_fn),
            support=Selected(self.support.count, (support, learner.select(self.support)[1])),
            query_loss_fn=loss_of_head(self.head, self.query_loss_fn),
            query=Selected(self.query.count, (query, learner.select(self.query)[1])),
            head=None,
        )

    def _support_pass(self, learner: Learner, loss_fn: Loss, index: int) -> tuple[Loss, Any]:
        return self.passes.support(loss_fn, index), self._data(learner, self.support)

    def _query_pass(
        self, learner: Learner, loss_fn: Loss, support_loss_fn: Loss, index: int
    ) -> tuple[Loss, Any]:
        data = self._data(learner, self.query)
        data = (self._data(learner, self.support), data) if self.passes.reads_support else data
        return self.passes.query(loss_fn, support_loss_fn, index), data

    def _data(self, learner: Learner, batches: Batches) -> Any:
        data = learner.select(batches)
        return map_tensors(Tensor.clone, data) if self.copy_data else data

    def _after_pass(self, learner: Learner, outcome: Outcome) -> None:
        if self.keep_buffers and not outcome.buffers:
            outcome.buffers = learner.task_buffers()
        elif self.keep_buffers and self.passes.lasting_buffers:
            latest = learner.task_buffers()
            outcome.buffers |= {name: latest[name] for name in self.passes.lasting_buffers}
