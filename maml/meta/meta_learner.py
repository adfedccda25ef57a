"""Any algorithm of the MAML family on any module."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from maml.errors import UserError
from maml.functional.objective import Loss, Objective, evaluate
from maml.functional.trees import map_tensors
from maml.functional.weights import Rebindable, Tensors
from maml.meta import estimators
from maml.meta.adapt import Adapted, take_steps
from maml.meta.budget import Limits
from maml.meta.engine import Request, backward_over_tasks, evaluate_tasks
from maml.meta.head import find_head, why_not_last
from maml.meta.inner_loop import InnerLoop, Order, check_steps
from maml.meta.learnt import Learnt
from maml.meta.norm_modes import BATCH_NORM_MODES, NormPasses, batch_norms, check_visible
from maml.meta.recipes import RECIPES, Recipe, check_among
from maml.meta.result import MetaResult
from maml.meta.task_list import read_batches
from maml.meta.unroll import backward_through_steps
from maml.policy.policy import Policy, chooser_of, scratch_copy

_PREFIX = "model."


class MetaLearner(nn.Module):
    """A model, an algorithm, and what that algorithm learns: rates, curvature, norms per step.

    Give `parameters()` to the outer optimiser. The model is held, not copied or changed.

    Args:
        model: Any module.
        algorithm: "maml", "fomaml", "reptile", "anil", "boil", "meta_sgd", "meta_curvature", "maml_pp"
            or "imaml", or another learner's `recipe`.
        **settings: Changes to it, named like the keys of a config's `algorithm` section.

    Example:
        >>> learner = MetaLearner(nn.Linear(3, 1), "meta_sgd", inner_lr=0.1)
        >>> xs, ys = torch.randn(4, 10, 3), torch.randn(4, 10, 1)
        >>> result = learner.backward(nn.MSELoss(), (xs[:, :5], ys[:, :5]), (xs[:, 5:], ys[:, 5:]))
        >>> sum(parameter.grad.numel() for parameter in learner.parameters())
        8
    """

    def __init__(self, model: nn.Module, algorithm: str | Recipe = "maml", **settings: Any) -> None:
        super().__init__()
        if not isinstance(algorithm, Recipe):
            check_among("algorithm", algorithm, tuple(RECIPES))
            algorithm = RECIPES[algorithm]
        for key in settings:
            check_among("A setting", key, tuple(field.name for field in fields(Recipe)))
        self.recipe = replace(algorithm, **settings)
        adapting = _adapting(Rebindable(model), self.recipe)
        check_visible(model, self.recipe.batch_norm)
        self.model = model
        self.learnt = Learnt(model, adapting, self.recipe)
        #: The names of the model's parameters that the inner loop moves.
        self.adapting = tuple(adapting)
        self._steps_taken = 0
        # By the model's mode.
        self._why_not_last: dict[bool, str | None] = {}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The model, without adapting."""
        return self.model(*args, **kwargs)

    def backward(
        self,
        loss_fn: Loss,
        support: Any,
        query: Any,
        *,
        step: int | None = None,
        query_loss_fn: Loss | None = None,
        tasks_per_batch: int | None = None,
        memory_budget: float | None = None,
    ) -> MetaResult:
        """Add the algorithm's meta-gradient to `.grad`, and move running statistics once.

        `step` is the number of this outer step, from 1, for the parts of MAML++ that anneal. By default
        calls are counted. The other arguments are those of `meta_backward`.
        """
        recipe, step = self.recipe, self._steps_taken + 1 if step is None else step
        order: Order = 1 if recipe.first_order or step <= recipe.first_order_until else 2
        estimator: Callable[..., Any] = backward_through_steps
        if recipe.estimator == "reptile":
            order, estimator = 0, estimators.reptile
        elif recipe.estimator == "implicit":
            order, estimator = (
                0,
                partial(estimators.implicit, iterations=recipe.cg_steps, damping=recipe.cg_damping),
            )
        loop = replace(self._loop(recipe.inner_steps, order), earlier_weights=recipe.earlier_weights(step))
        request = self._request(
            loop, loss_fn, support, query_loss_fn, query, self._passes(None, evaluating=False)
        )
        request = request if recipe.estimator == "unrolled" else replace(request, head=None)
        result = backward_over_tasks(
            request, Limits(memory_budget, tasks_per_batch), estimator, update_buffers=True
        )
        self._steps_taken = step
        return result

    def evaluate(
        self,
        loss_fn: Loss,
        support: Any,
        query: Any,
        *,
        steps: int | None = None,
        batch_norm: str | None = None,
        query_loss_fn: Loss | None = None,
        tasks_per_batch: int | None = None,
        memory_budget: float | None = None,
    ) -> MetaResult:
        """As `meta_evaluate`, with dropout off. By default it takes the algorithm's `test_inner_steps`."""
        loop = self._loop(self.recipe.test_inner_steps if steps is None else steps, 0)
        request = self._request(
            loop, loss_fn, support, query_loss_fn, query, self._passes(batch_norm, evaluating=True)
        )
        return evaluate_tasks(request, Limits(memory_budget, tasks_per_batch))

    def adapt(
        self, loss_fn: Loss, batch: Any, *, steps: int | None = None, batch_norm: str | None = None
    ) -> Adapted:
        """Adapt to one task as `evaluate` does. Call the result on queries. It keeps no graph."""
        loop = self._loop(self.recipe.test_inner_steps if steps is None else steps, 0)
        whole, passes = Rebindable(self), self._passes(batch_norm, evaluating=True)
        fast, buffers = take_steps(whole, loop, partial(passes.support, loss_fn), batch)
        params, own_buffers = _of_model(fast), _of_model(buffers)

        def call(*args: Any, **kwargs: Any) -> Any:
            def run() -> Any:
                with passes.querying(self, loop.steps, lambda: evaluate(self.model, loss_fn, _copy(batch))):
                    return self.model(*args, **kwargs)

            return whole.run(fast | _of_learner(params), buffers | _of_learner(own_buffers), run)

        return Adapted(params, own_buffers, call)

    def _loop(self, steps: int, order: Order) -> InnerLoop:
        recipe, parameters = self.recipe, dict(self.model.named_parameters())
        names = [name for name in self.adapting if name in parameters and parameters[name].requires_grad]
        if not names:
            raise UserError("Every parameter that the algorithm adapts has been frozen or replaced.")
        return InnerLoop(
            check_steps(steps),
            _of_learner({name: self.learnt.rate(name, recipe.inner_lr) for name in names}),
            order,
            ranks=_of_learner({name: parameters[name].ndim for name in names}),
            optimizer=recipe.optimizer(),
            rates_per_step=recipe.learn_lr == "layer_step",
            curvature=_of_learner(
                {name: self.learnt.factors(name) for name in names if recipe.learn_curvature}
            ),
            proximal=recipe.proximal,
        )

    def _passes(self, mode: str | None, *, evaluating: bool) -> NormPasses:
        mode = self.recipe.batch_norm if mode is None else mode
        check_among("batch_norm", mode, BATCH_NORM_MODES)
        check_visible(self.model, mode)
        has_norms = bool(batch_norms(self.model))
        if mode == "running" and self.recipe.batch_norm != mode and has_norms:
            raise UserError(
                "batch_norm=running needs statistics that only training with it keeps. Use support."
            )
        lasting = tuple(name for name, _ in self.learnt.named_buffers("learnt"))
        return NormPasses(mode == "support", lasting, mode, evaluating)

    def _request(
        self,
        loop: InnerLoop,
        loss_fn: Loss,
        support: Any,
        query_loss_fn: Loss | None,
        query: Any,
        passes: NormPasses,
    ) -> Request:
        request = Request(Rebindable(self), loop, loss_fn, support, query_loss_fn, query, passes)
        if self.recipe.adapt != "head":
            return request
        head = find_head(self.model, self.recipe.head)
        if any(isinstance(loss, Objective) for loss in (loss_fn, query_loss_fn)):
            obstacle: str | None = "the loss is an Objective"
        elif self.learnt.norms:
            obstacle = "its norms differ from step to step"
        else:
            obstacle = self._check_head(head, read_batches(support, loss_fn, "support").one(0))
        remark = f"ran in every inner step: {obstacle}" if obstacle else "ran once for all inner steps"
        chooser_of(Policy.current()).note(f"body of {type(self.model).__name__}", remark)
        return request if obstacle else replace(request, head=head)

    def _check_head(self, head: nn.Module, batch: Any) -> str | None:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            return "a batch is not a pair"
        if self.model.training not in self._why_not_last:
            with torch.inference_mode(False), scratch_copy(Policy.current()):
                self._why_not_last[self.model.training] = why_not_last(self.model, head, batch[0])
        return self._why_not_last[self.model.training]


def _adapting(model: Rebindable, recipe: Recipe) -> Tensors:
    chosen = model.trainable
    if chosen and recipe.adapt != "all":
        in_head = set(map(id, find_head(model.model, recipe.head).parameters()))
        chosen = {name: p for name, p in chosen.items() if (id(p) in in_head) == (recipe.adapt == "head")}
    if not recipe.adapt_norms:
        in_norms = {id(p) for layer in batch_norms(model.model).values() for p in layer.parameters()}
        chosen = {name: p for name, p in chosen.items() if id(p) not in in_norms}
    if not chosen:
        raise UserError(f"With adapt={recipe.adapt}, the model has no trainable parameter to adapt.")
    return chosen


def _of_learner(by_name: dict[str, Any]) -> dict[str, Any]:
    return {_PREFIX + name: value for name, value in by_name.items()}


def _of_model(tensors: Tensors) -> Tensors:
    return {name.removeprefix(_PREFIX): value for name, value in tensors.items() if name.startswith(_PREFIX)}


def _copy(batch: Any) -> Any:
    """The model may write to its inputs."""
    return map_tensors(Tensor.clone, batch)
