"""Many tasks with their inner loop, and the passes that a runner makes over them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from maml.errors import UserError
from maml.functional.objective import Loss, Objective
from maml.functional.profiling import phase
from maml.functional.weights import Rebindable, Tensors
from maml.meta.algorithm.adapting import starting_weights
from maml.meta.algorithm.batch_norm import Passes
from maml.meta.algorithm.head import features_of, loss_of_head
from maml.meta.algorithm.inner_loop import InnerLoop, InnerState, Order
from maml.meta.engine.result import MetaResult, Outcome, gather
from maml.meta.engine.runners import TaskRunner
from maml.meta.engine.task_data import PerStepData, SelectedData, TaskData, is_next_support, read_sets
from maml.torch_private import unintercepted
from maml.trees import map_tensors, recordable, recording


@dataclass(frozen=True)
class Problem:
    """A model, its inner loop, and each task's support and query set with their losses."""

    model: Rebindable
    loop: InnerLoop
    #: The trainable parameters, from which every task starts.
    parameters: Tensors
    loss_fn: Loss
    support: TaskData
    query_loss_fn: Loss
    query: TaskData
    passes: Passes = field(default_factory=Passes)
    #: The last layer, if nothing else adapts, so that the rest of the model need run only once.
    head: nn.Module | None = None
    #: The names of the parameters that belong to the algorithm, and not to the user's model.
    learnt: tuple[str, ...] = ()
    #: Whether the model's buffers move to their mean over the tasks.
    update_buffers: bool = False
    #: Whether each pass gets a copy of the data, which a model that writes to its inputs needs.
    copy_data: bool = False
    #: Whether each step's score is also the next step's support loss, so that one pass gives both.
    shares_passes: bool = False
    #: Whether to show a progress bar.
    progress: bool = False
    #: Whether the user has called `meta_backward` outside any compiled function.
    is_uncompiled: bool = False
    #: Called after each inner step, also one that is run again.
    on_step: Callable[[], object] | None = None

    @classmethod
    def of(
        cls,
        model: Rebindable,
        loop: InnerLoop,
        loss_fn: Loss,
        support: Any,
        query_loss_fn: Loss | None,
        query: Any,
    ) -> "Problem":
        """Build a problem from support and query sets in any form that `meta_backward` takes."""
        query_loss_fn = loss_fn if query_loss_fn is None else query_loss_fn
        with recording():
            support, query = read_sets(
                recordable(support),
                loss_fn,
                recordable(query),
                query_loss_fn,
                loop.steps,
                model.trainable.values(),
            )
        if isinstance(query, PerStepData):
            if not loop.steps:
                raise UserError("A PerStep query is scored after each inner step, so it needs at least one.")
            loop = replace(loop, earlier_weights=(1 / loop.steps,) * (loop.steps - 1))
        query.check_not_empty("query")
        if loop.steps:
            support.check_not_empty("support")
        shares = query_loss_fn is loss_fn and loop.steps > 1 and is_next_support(support, query, loop.steps)
        return cls(model, loop, model.trainable, loss_fn, support, query_loss_fn, query, shares_passes=shares)

    def detached(self, detach: Callable[[Tensor], Tensor]) -> "Problem":
        """A copy with `detach` applied to the caller's tensors, so that no pass reaches into their graph."""
        return replace(
            self,
            loop=self.loop.mapped(detach),
            parameters={name: detach(parameter) for name, parameter in self.parameters.items()},
            support=self.support.mapped(detach),
            query=self.query.mapped(detach),
        )

    def of_order(self, order: Order) -> "Problem":
        return replace(self, loop=replace(self.loop, order=order))

    @property
    def device(self) -> torch.device:
        return next(iter(self.parameters.values())).device

    @property
    def has_step_queries(self) -> bool:
        """Whether each step has a query of its own, so that a task's loss is the mean of their scores."""
        return isinstance(self.query, PerStepData)

    def result(self, outcomes: list[tuple[list[int], Outcome]]) -> MetaResult:
        scores = self.loop.steps if self.has_step_queries else 1
        return gather(outcomes, listed=self.query.listed is not None, scores=scores)

    def start(self, runner: TaskRunner) -> InnerState:
        with unintercepted():
            weights = runner.replicate({name: self.parameters[name] for name in self.loop.rates})
        given: Tensors = {}
        if self.loop.start is not None:
            _, given = self.on_support(runner.fork(), {}, starting_weights(self.loop.start), 0)
        return self.loop.begin(weights, given, runner.task_axes)

    def step(self, runner: TaskRunner, state: InnerState, outcome: Outcome) -> InnerState:
        """One inner step on the support sets."""
        return self.step_and_losses(runner, state, outcome)[0]

    def step_and_losses(
        self, runner: TaskRunner, state: InnerState, outcome: Outcome
    ) -> tuple[InnerState, Tensor]:
        """`step`, and the losses that it descended."""
        with phase("inner step"):
            forward = partial(self.on_support, runner, state.weights, self.loss_fn, state.taken)
            losses, _ = self.loop.support_pass(forward)
            self._after_pass(runner, outcome)
            outcome.support_losses.append(_to_keep(losses))
            state = self.loop.step(state, losses)
        if self.on_step is not None:
            self.on_step()
        return state, losses

    def on_support(self, runner: TaskRunner, weights: Tensors, loss: Loss, index: int) -> tuple[Tensor, Any]:
        """The losses and outputs of a pass over the support sets, after `index` steps."""
        return runner.run(weights, self.passes.support(loss, index), self._support_data(runner, index))

    def score(self, runner: TaskRunner, state: InnerState, outcome: Outcome) -> Tensor:
        """Each task's query loss."""
        # An Objective may differentiate the model itself, as a gradient penalty does.
        own_gradients = any(isinstance(loss, Objective) for loss in (self.loss_fn, self.query_loss_fn))
        with phase("query"), torch.set_grad_enabled(self.loop.order > 0 or own_gradients):
            losses, outputs = self._on_query(runner, state, self.query_loss_fn, self.loss_fn)
        self._after_pass(runner, outcome)
        outcome.query_losses.append(_to_keep(losses))
        outcome.query_outputs.append(
            map_tensors(lambda t: t.detach() if runner.task_axes else t.detach().unsqueeze(0), outputs)
        )
        return losses

    def on_features(self, runner: TaskRunner, state: InnerState, outcome: Outcome) -> "Problem":
        """If only the head adapts, run the body once, and return the problem of the head on its features."""
        if self.head is None:
            return self
        capture = features_of(self.head)
        with phase("body"), torch.set_grad_enabled(self.loop.order > 0):
            _, support = self.on_support(runner, state.weights, capture, 0)
            self._after_pass(runner, outcome)
            _, query = self._on_query(runner, state, capture, capture)
        return replace(
            self,
            loss_fn=loss_of_head(self.head, self.loss_fn),
            support=SelectedData(self.support.count, (support, runner.select(self.support)[1])),
            query_loss_fn=loss_of_head(self.head, self.query_loss_fn),
            query=SelectedData(self.query.count, (query, runner.select(self.query)[1])),
            head=None,
        )

    def loss_modules(self) -> list[nn.Module]:
        """The modules among the losses, the optimiser and `start`. A pass changes their state for good."""
        functions = (
            loss.fn if isinstance(loss, Objective) else loss for loss in (self.loss_fn, self.query_loss_fn)
        )
        owners = (getattr(function, "__self__", function) for function in functions)
        roots = (*(owner for owner in owners if isinstance(owner, nn.Module)), *self.loop.modules())
        return list(dict.fromkeys(module for root in roots for module in root.modules()))

    def _on_query(self, runner: TaskRunner, state: InnerState, loss: Loss, support_loss: Loss) -> Any:
        latest = max(state.taken - 1, 0)
        data = self._data(runner, self.query.at(latest))
        if self.passes.reads_support:
            # A step's query is often the next step's support set, whose statistics it must not get.
            data = self._support_data(runner, latest if self.has_step_queries else state.taken), data
        return runner.run(state.weights, self.passes.query(loss, support_loss, state.taken), data)

    def _support_data(self, runner: TaskRunner, index: int) -> Any:
        """The support batch after `index` steps. After the last step, the last batch is reused."""
        return self._data(runner, self.support.at(min(index, max(self.loop.steps - 1, 0))))

    def _data(self, runner: TaskRunner, batches: TaskData) -> Any:
        data = runner.select(batches)
        return map_tensors(Tensor.clone, data) if self.copy_data else data

    def _after_pass(self, runner: TaskRunner, outcome: Outcome) -> None:
        if self.update_buffers and not outcome.buffers:
            outcome.buffers = runner.task_buffers()
        elif self.update_buffers and self.passes.per_step_buffers:
            latest = runner.task_buffers()
            outcome.buffers |= {name: latest[name] for name in self.passes.per_step_buffers}


def _to_keep(losses: Tensor) -> Tensor:
    """Detached losses that hold no other memory. The result of `F.mse_loss` holds that of all its terms."""
    with unintercepted():
        return (
            losses.detach().clone() if losses.untyped_storage().nbytes() > losses.nbytes else losses.detach()
        )
