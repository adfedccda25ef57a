"""Many tasks with their inner loop, and the passes that a learner makes over them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from maml.functional.objective import Loss, Objective
from maml.functional.phases import phase
from maml.functional.trees import map_tensors
from maml.functional.weights import Rebindable, Tensors
from maml.meta.inner_loop import InnerLoop
from maml.meta.learners import Learner
from maml.meta.result import Outcome
from maml.meta.task_list import Batches


@dataclass(frozen=True)
class Problem:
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

    @property
    def device(self) -> torch.device:
        return next(iter(self.parameters.values())).device

    def start(self, learner: Learner) -> Tensors:
        return {name: learner.spread(name, self.parameters[name]) for name in self.loop.rates}

    def step(self, learner: Learner, weights: Tensors, outcome: Outcome) -> Tensors:
        """One inner step on the support sets."""

        def loss_at(weights: Tensors) -> Tensor:
            losses, _ = learner.evaluate(weights, self.loss_fn, self._data(learner, self.support))
            self._after_pass(learner, outcome)
            return losses

        with phase("inner step"):
            weights, losses = self.loop.step(loss_at, weights)
        outcome.support_losses.append(losses)
        return weights

    def score(self, learner: Learner, weights: Tensors, outcome: Outcome) -> Tensor:
        """Each task's query loss."""
        # An Objective may differentiate the model itself, as a gradient penalty does.
        needs_graph = self.loop.order > 0 or isinstance(self.query_loss_fn, Objective)
        with phase("query"), torch.set_grad_enabled(needs_graph):
            losses, outputs = learner.evaluate(weights, self.query_loss_fn, self._data(learner, self.query))
        self._after_pass(learner, outcome)
        outcome.query_losses.append(losses.detach())
        outcome.query_outputs.append(outputs)
        return losses

    def _data(self, learner: Learner, batches: Batches) -> Any:
        data = learner.select(batches)
        return map_tensors(Tensor.clone, data) if self.copy_data else data

    def _after_pass(self, learner: Learner, outcome: Outcome) -> None:
        if self.keep_buffers and not outcome.buffers:
            outcome.buffers = learner.task_buffers()
