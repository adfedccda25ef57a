"""Any algorithm of the MAML family on any module."""

from collections.abc import Iterable
from dataclasses import fields, replace
from functools import partial
from itertools import tee
from typing import Any

import torch
from torch import Tensor, nn

from maml.errors import UserError
from maml.functional.objective import Loss, Objective
from maml.functional.per_step import PerStep, value_at
from maml.functional.weights import Rebindable, Tensors
from maml.meta.adapt import Adapted, run_support, take_steps
from maml.meta.algorithm.adapting import Start, check_start, choose_adapting
from maml.meta.algorithm.baking import add_offsets, bake_running, bake_support, with_values
from maml.meta.algorithm.batch_norm import (
    BATCH_NORM_MODES,
    NormPasses,
    batch_norms,
    check_mode,
    scripted_norms,
)
from maml.meta.algorithm.head import DECLARED_LAST, checked_head, declared_layer, why_not_last
from maml.meta.algorithm.inner_loop import InnerLoop, Order
from maml.meta.algorithm.learnt import MetaParameters
from maml.meta.algorithm.output_layer import (
    announce,
    ask_for_head,
    layer_by_structure,
    layer_by_trial,
    whole_head,
)
from maml.meta.algorithm.own_rule import check_rule
from maml.meta.algorithm.prototypes import Prototypes
from maml.meta.algorithm.recipes import RECIPES, Recipe, is_within
from maml.meta.algorithm.update_rules import InnerOptimizer, UpdateRule
from maml.meta.engine import estimators
from maml.meta.engine.data_parallel import without_ddp
from maml.meta.engine.driver import Estimator, backward_over_tasks, evaluate_tasks
from maml.meta.engine.memory import Limits
from maml.meta.engine.problem import Problem
from maml.meta.engine.result import MetaResult
from maml.meta.engine.task_data import PerStepData, first_batches
from maml.meta.engine.unroll import backward_through_steps
from maml.meta.headless import NO_HEAD, WithHead, count_classes, gives_features
from maml.policy.library_call import library_call
from maml.policy.policy import Policy, note, scratch_copy
from maml.state.edits import with_edits
from maml.state.module_state import KeepsRecords
from maml.state.turns import Turn
from maml.torch_private import untraced
from maml.trees import split_tensors
from maml.validation import Range, check_choice, check_count

_PREFIX = "model."


class MetaLearner(nn.Module, KeepsRecords):
    """A model together with an algorithm of the MAML family, and whatever else that algorithm learns.

    Give `parameters()` to the outer optimiser. The model is held, not copied or changed. Which parameters
    adapt follows `requires_grad` at each call. An algorithm that learns rates or curvature refuses a
    parameter that was unfrozen or resized after the learner was built, because it has none for it.

    Args:
        model: Any module.
        algorithm: "maml", "fomaml", "reptile", "anil", "boil", "meta_sgd", "meta_curvature", "maml_pp",
            "imaml", "protonet" or "proto_maml", or another learner's `recipe`. Each has its own inner rate
            and number of steps.
        optimizer, start: As for `maml.adapt`. One that is a module becomes a part of `learnt`, as does a
            momentum or weight decay that is an `nn.Parameter`. Such a module's dropout is off in an
            evaluation, and its batch norms always use the batch's statistics. `start` needs the unrolled
            estimator, and the implicit one takes no `optimizer`. With a `start`, `inner_steps` may be 0,
            which is then the default of `test_inner_steps` too.
        **settings: Changes to the algorithm, named like the keys of a config's `algorithm` section, such
            as `inner_lr`, `inner_steps`, `test_inner_steps`, `adapt` and `batch_norm`. The manual's page on
            the algorithms lists them all.

    Attributes:
        model: The module that was given.
        learnt: A module with what the algorithm learns besides the model, such as rates, curvature and
            batch norm's values per step. Give its parameters no weight decay, since a rate of 0 adapts
            nothing. The trainer's checkpoints hold it under the key `algorithm`.
        recipe: The algorithm's settings, as a dataclass with a field for each.

    Example:
        >>> import torch, maml
        >>> from torch.nn.functional import mse_loss
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> _ = torch.nn.init.zeros_(model.weight)
        >>> xs, ys = torch.ones(2, 1, 1), torch.tensor([[[1.0]], [[3.0]]])  # Two tasks: y = x and y = 3x.
        >>> support, query = (xs, ys), (2 * xs, 2 * ys)
        >>> learner = maml.MetaLearner(model, "meta_sgd", inner_lr=0.25)
        >>> learner.backward(mse_loss, support, query).loss
        tensor(5.)
        >>> [parameter.grad.item() for parameter in learner.parameters()]  # The weight, and its learnt rate.
        [-4.0, -40.0]
    """

    def __init__(
        self,
        model: nn.Module,
        algorithm: str | Recipe = "maml",
        *,
        optimizer: UpdateRule | None = None,
        start: Start | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        if not isinstance(algorithm, Recipe):
            check_choice("algorithm", algorithm, tuple(RECIPES))
            algorithm = RECIPES[algorithm]
        for key in settings:
            check_choice("A setting", key, tuple(field.name for field in fields(Recipe)))
        if start is not None and settings.get("inner_steps") == 0:
            settings.setdefault("test_inner_steps", 0)
        self.recipe = replace(algorithm, **settings)
        _check_own_parts(self.recipe, optimizer, start)
        with library_call(model):
            self.model = Rebindable(model).model
            # The head's name, its output layer's name, and whether both are final without a trial call.
            self._head, self._layer, self._head_is_final = _known_head(model, self.recipe)
            adapting = self._adapting()
            check_mode(model, self.recipe.batch_norm, training=True)
            if self.recipe.prototypes:
                start = Prototypes(_a_weight(model) if self.recipe.learn_temperature else None)
            self.learnt = MetaParameters(model, adapting, self.recipe, optimizer, start)
            self._place_prototypes(self._head, self._layer)
        # What the passes run if the model has no head, by its dtype and device.
        self._with_heads: dict[tuple[object, ...], nn.Module] = {}
        # The count of outer steps is a tensor, so that the replays of a compiled step advance it too.
        self._steps_taken = torch.tensor(0, device="cpu")
        # A cache of `why_not_last`, keyed by the head, by whether this is an evaluation, and by the modes.
        self._why_not_last: dict[tuple[object, ...], str | None] = {}
        # Whether a model without BatchNorm layers has been seen to call `F.batch_norm` on its data.
        self._calls_batch_norm = False

    @property
    def head(self) -> str | None:
        """The name of the head, or "none" if ProtoNet's model gives features.

        It is None until a call has found it, or if the algorithm needs none.
        """
        return self._head

    @property
    def adapting(self) -> tuple[str, ...]:
        """The names of the model's parameters that the inner loop moves, as they are frozen just now.

        Until a call has found the `head`, the layer that was declared last stands in for it.
        """
        return tuple(self._adapting())

    def get_extra_state(self) -> Tensor:
        """Give `state_dict` the count of outer steps, so that a restored learner does not anneal again."""
        return torch.tensor(int(self._steps_taken), device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """Take the count of outer steps from `load_state_dict`."""
        self._steps_taken = torch.tensor(int(state), device="cpu")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model on these arguments with its own weights, without adapting."""
        with Turn(self.model.modules()):
            return self.model(*args, **kwargs)

    def backward(
        self,
        loss_fn: Loss,
        support: Any,
        query: Any,
        *,
        step: int | Tensor | None = None,
        query_loss_fn: Loss | None = None,
        tasks_per_batch: int | None = None,
        memory_budget: float | None = None,
        progress: bool = False,
    ) -> MetaResult:
        """Add the algorithm's meta-gradient to `.grad`, and move running statistics once.

        Args:
            loss_fn, support, query, query_loss_fn: As for `maml.meta_backward`.
            step: The number of this outer step, from 1, for the parts of MAML++ that anneal. By default
                the calls are counted, and `state_dict` keeps the count. In a compiled function, pass it as
                a tensor.
            tasks_per_batch, memory_budget, progress: As for `maml.meta_backward`.

        Returns:
            A `MetaResult`, with the detached losses and query outputs of every task.
        """
        limits = Limits(memory_budget, tasks_per_batch)
        return self._learn(loss_fn, support, query, step, query_loss_fn, limits, progress, as_loss=False)

    def loss(
        self,
        loss_fn: Loss,
        support: Any,
        query: Any,
        *,
        step: int | Tensor | None = None,
        query_loss_fn: Loss | None = None,
        tasks_per_batch: int | None = None,
        memory_budget: float | None = None,
        progress: bool = False,
    ) -> Tensor:
        """Give the meta-gradient as a loss to backpropagate, such as Lightning's `training_step` returns.

        The meta-gradient is computed in this call, within the memory budget, and a backward pass only hands
        it over. So the loss may be scaled and added to others, but it has no higher derivative, and a
        `GradScaler` cannot keep it from underflowing. A gradient hook runs both times if its tensor is held
        by a loss, a rule or a function, and is not given to this call.

        Under `torch.no_grad()` it takes the same inner steps as in training, but does not count the call
        or move running statistics.

        Args:
            loss_fn, support, query, step, query_loss_fn: As for `MetaLearner.backward`.
            tasks_per_batch, memory_budget, progress: As for `maml.meta_backward`.

        Returns:
            The mean query loss. Its `backward()` adds to `.grad` what `MetaLearner.backward` would.
        """
        limits = Limits(memory_budget, tasks_per_batch)
        return self._learn(loss_fn, support, query, step, query_loss_fn, limits, progress, as_loss=True).loss

    def _learn(
        self,
        loss_fn: Loss,
        support: Any,
        query: Any,
        step: int | Tensor | None,
        query_loss_fn: Loss | None,
        limits: Limits,
        progress: bool,
        *,
        as_loss: bool,
    ) -> MetaResult:
        with library_call(self):
            step = _checked_step(self._steps_taken + 1 if step is None else step)
            problem, estimator = plan_backward(self, loss_fn, support, query, step, query_loss_fn)
            if as_loss and not torch.is_grad_enabled():
                problem = replace(problem.of_order(0), progress=progress)
                return self.learnt.using(partial(evaluate_tasks, problem, limits, every_step=False))
            problem = replace(problem, update_buffers=True, progress=progress)
            result = self.learnt.using(
                partial(backward_over_tasks, problem, limits, estimator, as_loss=as_loss)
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
        progress: bool = False,
    ) -> MetaResult:
        """Adapt to each task, and score its query set before adapting and after every step.

        The model runs in eval mode, apart from batch norm, and nothing about the learner changes.

        Args:
            loss_fn, support, query, query_loss_fn: As for `maml.meta_backward`.
            steps: The number of inner steps, by default the algorithm's `test_inner_steps`. Steps beyond
                those of training repeat the last one's learnt rates, offsets and statistics.
            batch_norm: Whose statistics normalise the queries. "transductive" takes those of the task's
                queries, and "support" those of its support set. "running" takes those that training in this
                mode has kept, and "frozen" the layers' own. By default no query affects another: the mode is
                that of training, but "support" in place of "transductive".
            tasks_per_batch, memory_budget, progress: As for `maml.meta_backward`.

        Returns:
            A `MetaResult`, whose `step_losses` and `step_outputs` have `steps + 1` entries.
        """
        with library_call(self):
            passes = self._passes(batch_norm, evaluating=True)
            self._find_head(loss_fn, first_batches(support, loss_fn, query, query_loss_fn), passes)
            loop = self._loop(self.recipe.test_inner_steps if steps is None else steps, 0)

            def score(passes: NormPasses) -> MetaResult:
                problem = self._problem(loop, loss_fn, support, query_loss_fn, query, passes)
                problem, limits = replace(problem, progress=progress), Limits(memory_budget, tasks_per_batch)
                return self.learnt.using(partial(evaluate_tasks, problem, limits), evaluating=True)

            result = score(passes)
            if self._found_batch_norm(passes) and batch_norm is None:
                return score(self._passes(None, evaluating=True))
            return result

    def adapt(
        self,
        loss_fn: Loss,
        batch: Any,
        *,
        steps: int | None = None,
        batch_norm: str | None = None,
        progress: bool = False,
    ) -> Adapted:
        """Adapt to one task as `evaluate` does, and keep no graph.

        Args:
            loss_fn, batch, progress: As for `maml.adapt`.
            steps, batch_norm: As for `MetaLearner.evaluate`.

        Returns:
            An `Adapted`. Call it on queries like the model.
        """
        with library_call(self):
            passes = self._passes(batch_norm, evaluating=True)
            self._find_head(loss_fn, map(value_at, [batch], [0]), passes)
            loop = self._loop(self.recipe.test_inner_steps if steps is None else steps, 0)
            root, loop = self._for_passes(loop, map(value_at, [batch], [0]))
            whole = without_ddp(root).for_task()
            adapting = partial(take_steps, whole, loop, passes, loss_fn, batch, progress)
            fast, buffers, last_batch = self.learnt.using(adapting, evaluating=True)
            if self._found_batch_norm(passes) and batch_norm is None:
                passes = self._passes(None, evaluating=True)
        params, own_buffers = _of_model(fast), _of_model(buffers)
        on_support = partial(run_support, loss_fn, last_batch)

        def call(*args: Any, **kwargs: Any) -> Any:
            support, query = partial(on_support, root.model), partial(root.model, *args, **kwargs)
            run = partial(passes.querying, root, loop.steps, support, query)
            given = split_tensors((args, kwargs, params))[0]
            with torch.set_grad_enabled(torch.is_grad_enabled() and any(t.requires_grad for t in given)):
                tensors = fast | _of_learner(params), buffers | _of_learner(own_buffers)
                return whole.run(*tensors, run)

        def bake(values: Tensors, share_frozen: bool) -> nn.Module:
            copy = partial(with_values, root.model, values, share_frozen)
            module = with_edits(whole.state.edits(), copy).eval()
            add_offsets(module, self.learnt, loop.steps)
            if passes.mode == "running":
                # Like `call`, this uses the per-step statistics as they were at the time of adapting.
                whole.run(fast, buffers, partial(bake_running, module, self.learnt, loop.steps))
            elif passes.mode != "frozen":
                bake_support(module, on_support, every_layer=True)
            return module

        return Adapted(params, own_buffers, self, call, bake)

    def _found_batch_norm(self, passes: NormPasses) -> bool:
        """Whether these passes saw the model call `F.batch_norm` itself. The learner remembers that."""
        if passes.seen:
            self._calls_batch_norm = True
        return bool(passes.seen)

    def _find_head(self, loss_fn: Loss, batches: Iterable[Any], passes: NormPasses) -> None:
        if self._head_is_final:
            return
        named = self.recipe.head
        if self.recipe.prototypes and named is None and self._head is None:
            batches, tried = tee(batches)
            if gives_features(self.model, loss_fn, tried):
                self._place_prototypes(NO_HEAD, None)
                self._head, self._head_is_final = NO_HEAD, True
                announce(self.model, NO_HEAD)
                return

        def around(fn: Any) -> Any:
            whole = without_ddp(self)
            return whole.run({}, whole.copy_buffers(), partial(passes.in_layers, self, 0, fn))

        layer, settled = layer_by_trial(self.model, loss_fn, batches, named or "", around)
        head = whole_head(layer) if named is None else named
        if self._layer is None:
            before = self.adapting
            self._place_prototypes(head, layer)
            if not (self.learnt.shapes is None or self._adapting(head=head).keys() <= set(before)):
                raise ask_for_head(
                    f"The head is {head!r}, which learnt rates and curvature must know at once"
                )
            self._head, self._layer = head, layer
            announce(self.model, head)
        elif head != self._head:
            raise ask_for_head(f"The output came from {self._head!r} before, and now comes from {head!r}")
        self._head_is_final = settled

    def _place_prototypes(self, head: str | None, layer: str | None) -> None:
        if not isinstance(start := self.learnt.start, Prototypes):
            return
        if head == NO_HEAD:
            _refuse_steps(self.recipe.inner_steps + self.recipe.test_inner_steps)
            start.layer, self.learnt.prefix = "head", "backbone."
        elif layer is not None:
            start.replace_layer(self.model, layer)

    def _for_passes(self, loop: InnerLoop, batches: Iterable[Any]) -> tuple[Any, InnerLoop]:
        """The learner and `loop`. Without a head, a stand-in that has one, and a loop that sizes it."""
        if self._head != NO_HEAD or loop.start is None:
            return self, loop
        like = _a_weight(self.model)
        if (key := (like.dtype, like.device)) not in self._with_heads:
            with untraced(), torch.inference_mode(False):
                parts = {"model": WithHead(self.model, like), "learnt": self.learnt}
                self._with_heads[key] = nn.ModuleDict(parts)
        start = partial(loop.start, classes=count_classes(batches))  # type: ignore[call-arg]
        return self._with_heads[key], replace(loop, start=start)

    def _adapting(self, steps: int = 0, head: str | None = None) -> Tensors:
        model, recipe, head = self.model, self.recipe, self._head if head is None else head
        if head == NO_HEAD:
            _refuse_steps(steps)
            return {}
        name = partial(checked_head, model, DECLARED_LAST if head is None else head)
        chosen = choose_adapting(model, recipe.adapt, name)
        if not recipe.adapt_norms:
            in_norms = {id(p) for layer in batch_norms(model).values() for p in layer.parameters()}
            chosen = {name: p for name, p in chosen.items() if id(p) not in in_norms}
        is_known = head is not None or recipe.adapt not in ("head", "body")
        # ProtoNet takes no step, so its head may be frozen, as it is under LoRA.
        if not chosen and is_known and (steps or recipe.inner_steps or recipe.test_inner_steps):
            raise UserError(f"With adapt={recipe.adapt}, the model has no trainable parameter to adapt.")
        return chosen

    def _loop(self, steps: int, order: Order) -> InnerLoop:
        recipe, adapting = self.recipe, self._adapting(steps)
        self.learnt.check_covers(adapting)
        if not steps and self.learnt.start is not None:
            adapting = {}  # The tasks share whatever `start` does not set, which is much faster than copies.
        rates = {name: self.learnt.rate(name, recipe.inner_lr) for name in adapting}
        per_step = recipe.learn_lr == "layer_step"
        return InnerLoop(
            check_count("steps", steps, 0),
            _of_learner({name: PerStep(rate) if per_step else rate for name, rate in rates.items()}),
            order,
            optimizer=recipe.optimizer() if self.learnt.optimizer is None else self.learnt.optimizer,
            start=self.learnt.start,
            prefix=_PREFIX,
            curvature=_of_learner(
                {name: self.learnt.factors(name) for name in adapting if recipe.learn_curvature}
            ),
            proximal=recipe.proximal,
        )

    def _passes(self, mode: str | None, *, evaluating: bool) -> NormPasses:
        if mode is None:
            mode = mode_alone(self) if evaluating else self.recipe.batch_norm
        check_choice("batch_norm", mode, BATCH_NORM_MODES)
        check_mode(self.model, mode, training=self.training and not evaluating)
        has_norms = bool(batch_norms(self.model))
        if mode == "running" and self.recipe.batch_norm != mode and has_norms:
            raise UserError(
                "batch_norm=running needs statistics that only training with it keeps. Use support."
            )
        per_step = tuple(name for name, _ in self.learnt.norms.named_buffers("learnt.norms"))
        watches = evaluating and mode == "transductive" and not has_batch_norm(self)
        return NormPasses(mode == "support", per_step, mode, evaluating, set() if watches else None)

    def _problem(
        self,
        loop: InnerLoop,
        loss_fn: Loss,
        support: Any,
        query_loss_fn: Loss | None,
        query: Any,
        passes: NormPasses,
    ) -> Problem:
        root, loop = self._for_passes(loop, first_batches(support, loss_fn, query, query_loss_fn))
        problem = Problem.of(without_ddp(root), loop, loss_fn, support, query_loss_fn, query)
        learnt = tuple(name for name in problem.parameters if not name.startswith(_PREFIX))
        # In the other modes, batch norm treats a query otherwise than a support set.
        shares = problem.shares_passes and passes.mode == "transductive"
        problem = replace(problem, passes=passes, learnt=learnt, shares_passes=shares)
        if self.recipe.adapt != "head" or not loop.steps:
            return problem
        head = self.model.get_submodule(self._head or "")
        if any(isinstance(loss, Objective) for loss in (loss_fn, query_loss_fn)):
            obstacle: str | None = "the loss is an Objective"
        elif self.recipe.estimator != "unrolled" and not passes.evaluating:
            obstacle = f"the estimator is {self.recipe.estimator}"
        elif isinstance(problem.support, PerStepData) or problem.has_step_queries:
            obstacle = "each step has a batch of its own"
        elif self.learnt.norms:
            obstacle = "its norms differ from step to step"
        else:
            obstacle = self._check_head(head, problem.support.one(0), passes)
        remark = f"ran in every inner step: {obstacle}" if obstacle else "ran once for all inner steps"
        note(f"body of {type(self.model).__name__}", remark, advice="" if obstacle else None)
        return problem if obstacle else replace(problem, head=head)

    def _check_head(self, head: nn.Module, batch: Any, passes: NormPasses) -> str | None:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            return "a batch is not a pair"
        key = head, passes.evaluating, *(module.training for module in self.model.modules())
        if key not in self._why_not_last:
            # The trial uses the real passes' train or eval modes: a model may do more after its head in one.
            trial = partial(passes.in_layers, self, 0, lambda: why_not_last(self.model, head, batch[0]))
            with untraced(), torch.inference_mode(False), scratch_copy(Policy.current()):
                self._why_not_last[key] = without_ddp(self).run({}, {}, trial)
        return self._why_not_last[key]


def plan_backward(
    learner: MetaLearner,
    loss_fn: Loss,
    support: Any,
    query: Any,
    step: int | Tensor,
    query_loss_fn: Loss | None,
) -> tuple[Problem, Estimator]:
    """What `learner.backward` hands to the engine in outer step `step`."""
    recipe = learner.recipe
    order: Order = 1 if recipe.first_order or is_within(step, recipe.first_order_until) else 2
    estimator: Estimator = backward_through_steps
    if recipe.estimator == "reptile":
        order, estimator = 0, estimators.reptile
    elif recipe.estimator == "implicit":
        order = 0
        estimator = partial(estimators.implicit, iterations=recipe.cg_steps, damping=recipe.cg_damping)
    passes = learner._passes(None, evaluating=False)
    learner._find_head(loss_fn, first_batches(support, loss_fn, query, query_loss_fn), passes)
    loop = replace(learner._loop(recipe.inner_steps, order), earlier_weights=recipe.earlier_weights(step))
    problem = learner._problem(loop, loss_fn, support, query_loss_fn, query, passes)
    if problem.has_step_queries and recipe.estimator != "unrolled":
        raise UserError(
            f"A PerStep query needs estimator=unrolled: {recipe.estimator} differentiates no inner step."
        )
    if problem.has_step_queries and recipe.multi_step_until:
        raise UserError(
            "A PerStep query weights every step's score alike, and multi_step_until anneals those weights. "
            "Pass multi_step_until=0."
        )
    return problem, estimator


def has_batch_norm(learner: MetaLearner) -> bool:
    """Whether the model has BatchNorm layers, or an evaluation has seen it call `F.batch_norm`."""
    return bool(learner._calls_batch_norm or batch_norms(learner.model) or scripted_norms(learner.model))


def mode_alone(learner: MetaLearner) -> str:
    """The batch norm mode in which no query affects another. Without batch norm, any mode is one."""
    trained = learner.recipe.batch_norm
    return "support" if trained == "transductive" and has_batch_norm(learner) else trained


def _known_head(model: nn.Module, recipe: Recipe) -> tuple[str | None, str | None, bool]:
    """The head and its output layer, as far as they are known without a call, and whether that is enough."""
    if recipe.head == NO_HEAD:
        if not recipe.prototypes:
            raise UserError("head=none needs prototypes, which give the model a head for each task.")
        return NO_HEAD, None, True
    if recipe.head is None:
        layer = layer_by_structure(model) if recipe.has_head else None
        if recipe.prototypes and layer is not None:
            last = [*model.modules()][-1]
            if not (isinstance(last, nn.Linear) and last is model.get_submodule(layer)):
                layer = None  # The model may give features.
        return None if layer is None else whole_head(layer), layer, layer is not None or not recipe.has_head
    head = checked_head(model, recipe.head)
    layer = declared_layer(model, head) if recipe.head == DECLARED_LAST else layer_by_structure(model, head)
    return head, layer, layer is not None or not recipe.prototypes


def _refuse_steps(steps: int) -> None:
    if steps:
        raise UserError(
            "Inner steps from prototypes need a model that ends in an nn.Linear, and this one gives "
            "features. Take no steps, or use nn.Sequential(model, nn.Linear(features, classes))."
        )


def _a_weight(model: nn.Module) -> Tensor:
    """A tensor of the model's dtype and device."""
    return next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))


def _checked_step(step: Any) -> Tensor:
    is_tensor = isinstance(step, Tensor) and step.ndim == 0
    with untraced():
        if not Range(1).holds(step.item() if is_tensor else step, whole=True):
            raise UserError(f"step must be a whole number that counts outer steps from 1, not {step!r}.")
    return step.to("cpu", copy=True) if is_tensor else torch.tensor(int(step), device="cpu")  # type: ignore[no-any-return]


def _check_own_parts(recipe: Recipe, optimizer: UpdateRule | None, start: Start | None) -> None:
    check_rule(optimizer)
    check_start(start)
    if start is None:
        recipe.check_adapts_by_itself()
    if optimizer is not None and recipe.optimizer() != InnerOptimizer():
        raise UserError("optimizer takes the place of inner_optimizer and its settings. Leave those out.")
    if optimizer is not None and recipe.estimator == "implicit":
        raise UserError(
            "estimator=implicit must know which loss the steps minimise, so it takes no optimizer."
        )
    if start is not None and recipe.prototypes:
        raise UserError("start takes the place of prototypes. Use an algorithm without them.")
    if start is not None and recipe.estimator != "unrolled":
        raise UserError(f"start needs estimator=unrolled: {recipe.estimator} differentiates no inner step.")


def _of_learner(by_name: dict[str, Any]) -> dict[str, Any]:
    return {_PREFIX + name: value for name, value in by_name.items()}


def _of_model(tensors: Tensors) -> Tensors:
    return {name.removeprefix(_PREFIX): value for name, value in tensors.items() if name.startswith(_PREFIX)}
