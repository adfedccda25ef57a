"""Meta-learning as a job for the loop, with the landscapes of its tasks."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from maml.data.own.number_tables import in_table_format
from maml.data.sampling.classes import ClassSampler
from maml.data.sampling.episodes import Episodes, TableFormat, TaskSampler, TaskSet
from maml.data.sampling.features import is_cached, with_features
from maml.data.sampling.feeding import Feeds
from maml.diagnosis.checking.batching import compare_batching
from maml.errors import UserError
from maml.functional.objective import Loss, evaluate, has_side_effects, logits_of
from maml.functional.profiling import phase
from maml.functional.weights import copy_module
from maml.meta.algorithm.baking import add_offsets, with_values
from maml.meta.algorithm.batch_norm import batch_norms
from maml.meta.algorithm.recipes import Recipe
from maml.meta.algorithm.update_rules import InnerOptimizer
from maml.meta.engine.driver import Estimator
from maml.meta.engine.memory import Limits
from maml.meta.engine.problem import Problem
from maml.meta.engine.result import MetaResult
from maml.meta.headless import NO_HEAD
from maml.meta.meta_learner import MetaLearner, has_batch_norm, mode_alone, plan_backward
from maml.models.pretrained import Pretrained
from maml.policy.policy import chooser_of
from maml.randomness import seeded, stream
from maml.state.edits import with_edits
from maml.training.buffers import SavedBuffers
from maml.training.job import Evaluation, Job
from maml.training.jobs.baseline import NEAREST_CENTROID, choose_baseline, frozen_encoder
from maml.training.jobs.learner_state import learner_state, load_learner
from maml.training.jobs.task_scores import (
    Scoring,
    accuracies,
    first_outputs,
    half_interval,
    targets_of,
    with_accuracies,
)
from maml.training.landscape import Landscape, repeating
from maml.training.updates import Checks, Updater
from maml.trees import map_tensors, tree_flatten, upload

# Evaluation draws its tasks this many at a time, which bounds memory. Changing it changes the tasks.
_TASKS_PER_DRAW = 32
_CURVES_PICTURED = 4
_TASKS_FOR_CURVATURE = 4
_TASKS_COMPARED = 2


@dataclass(kw_only=True)
class MetaJob(Job):
    """Trains ``learner``, which is on ``device`` already."""

    learner: MetaLearner
    updater: Updater
    tasks: TaskSet
    tasks_per_step: int
    validation_tasks: int
    test_tasks: int
    memory_budget: float | None = None
    tasks_per_batch: int | None = None
    #: The classes of a validation or test task, and of the tasks that the inner rate is meant for.
    #: By default those of a training task, which has one for each of the model's outputs.
    ways: int | None = None
    rate_ways: int | None = None
    #: Whether validation and the test take each query "alone", or the queries "as_trained".
    headline: str = "alone"
    #: Batch norm's mode in validation and the test, in place of the headline's.
    batch_norm: str | None = None
    scoring: Scoring = field(default_factory=Scoring)
    #: For a pretrained model, the same tasks with its backbone's published features as their inputs.
    _frozen: TaskSet | None = field(default=None, init=False)

    unit = "tasks"
    divergence_advice = "Lower algorithm.inner_lr or optimizer.lr."
    start_competes = True

    def __post_init__(self) -> None:
        self.scoring.check(self.tasks)
        self.processes.copy_first(self.learner)
        if isinstance(self.model, Pretrained):
            self._frozen = with_features(self.tasks, frozen_encoder(self.model, self.device, self.precision))
        self._compiled_step = self.compiled(self._learn, "the step", whole=True)
        self._compiled_passes = self.compiled(self._passes, "the meta-gradient")
        self._compiled_adapt = self.compiled_validation(self._adapt)
        self._feeds = Feeds(self.device, partial(chooser_of(self.policy).note, "sampling", warn=False))

    @property
    def model(self) -> nn.Module:
        return self.learner.model

    @property
    def algorithm(self) -> Recipe:
        return self.learner.recipe

    @property
    def _mode(self) -> str | None:
        """Batch norm's mode for the headline. None leaves it to the learner, which takes each query alone."""
        return self.batch_norm or (self.algorithm.batch_norm if self.headline == "as_trained" else None)

    @property
    def _fed(self) -> TaskSet:
        """What the model gets. A backbone that stays as it is need not see an image twice."""
        if self._frozen is None or not self.model.is_as_published:
            return self.tasks
        mode = self.batch_norm or self.algorithm.batch_norm
        return self._frozen if mode == "frozen" or not batch_norms(self.model) else self.tasks

    @property
    def units_per_step(self) -> int:
        return self.tasks_per_step

    @cached_property
    def numbers_drawn(self) -> int:
        # Features that are not cached are made from images that the host draws.
        of_images = self._fed is self._frozen and not is_cached(self.tasks.train)
        sampler = self.tasks.train if of_images else self._feeds.of(self._fed.train).sampler
        with seeded(self.device, self.seed, "size"):
            drawn = sampler.sample(self.tasks_per_step, stream(self.seed, "size"))
        leaves = tree_flatten((drawn.support, drawn.query))[0]
        return sum(leaf.numel() for leaf in leaves if isinstance(leaf, Tensor))

    @property
    def description(self) -> str:
        size = sum(parameter.numel() for parameter in self.model.parameters())
        name = self.algorithm.name if type(self.learner) is MetaLearner else type(self.learner).__name__
        model = f"{type(self.model).__name__} with {size:,} parameters"
        if isinstance(self.model, Pretrained):
            learning = sum(p.numel() for p in self.model.parameters() if p.requires_grad)
            model = f"{self.model.source.id} at {self.model.size} pixels"
            model += f", where {learning:,} of {size:,} parameters learn"
        if self.learner.head == NO_HEAD:
            model += ", whose outputs are taken as features"
        elif self.algorithm.has_head and self.learner.head:
            model += f", whose head is {self.learner.head!r}"
        count = self.tasks_per_step
        return f"{name} on {self.tasks.label}: {model}, {count} task{'s' * (count > 1)} a step"

    def prepare(self) -> str:
        """Compare the batched meta-gradient with the plain loop's, and on a mismatch keep to the loop."""
        if self._fed is self._frozen and not is_cached(self.tasks.train):
            print("Training images are changed or made as they are drawn, so their features are not cached.")
        if self.tasks_per_batch == 1 or self.policy.route == "stock":
            return ""
        if has_side_effects(*self.losses("train")):
            return "First-step check: not made, as the loss has side effects" * bool(self.tasks_per_batch)
        step = self.algorithm.first_order_until + 1  # The first that is of second order, if any is.
        drawn = self._fed.train.sample(_TASKS_COMPARED, stream(self.seed, "comparison")).to(self.device)
        support_loss, query_loss = self.losses("train", drawn.ways)
        tasks = [map_tensors(itemgetter(i), (drawn.support, drawn.query)) for i in range(_TASKS_COMPARED)]

        def plan(support: Any, query: Any) -> tuple[Problem, Estimator]:
            return plan_backward(self.learner, support_loss, support, query, step, query_loss)

        count = len(range(self.tasks_per_step)[self.processes.share(self.tasks_per_step).rows])
        limits = Limits(self.memory_budget, self.tasks_per_batch)
        with self.computing():
            verdict = compare_batching(self.learner, plan, tasks, count, limits)
        verdicts = self.processes.gather((verdict.status, verdict.message))
        if faults := [message for status, message in verdicts if status == "wrong"]:
            self.tasks_per_batch = 1
            remark = (
                f"the batched meta-gradient differs from the plain loop's: {faults[0]}. "
                "This run takes its tasks one at a time, which is right but slower"
            )
            chooser_of(self.policy).note("first-step check", remark, warn=True)
            return ""
        if not verdict.ok:
            return f"First-step check: not made, as {verdict.message}"
        return "First-step check passed: batched tasks give the plain loop's meta-gradient."

    def launch(self, step: int) -> tuple[dict[str, Tensor], Checks]:
        share = self.processes.share(self.tasks_per_step)
        with phase("sampling"):
            feed = self._feeds.of(self._fed.train)
            # Not an argument of the step, whose tensors a CUDA graph would copy in for each replay.
            self._read = feed.read
            # Every process draws them all, so that the tasks do not depend on how many there are.
            episodes = feed.sampler.sample(self.tasks_per_step, stream(self.seed, "train", step))
            own = episodes if self.processes.count == 1 else episodes[share.rows]
            support, query = upload((own.support, own.query), self.device)
        self.updater.clear()
        metrics, checks = self._compiled_step(
            support, query, torch.tensor(step, device="cpu"), self.updater.rate(step), own.ways
        )
        with phase("optimiser"):
            checks.settle_if_urgent()
        return metrics, checks

    def _learn(
        self, support: Any, query: Any, step: Tensor, rate: float | Tensor, ways: int | None
    ) -> tuple[dict[str, Tensor], Checks]:
        """All of a step that can be compiled: whatever varies comes in as a tensor, and no value is read."""
        support, query = self._read(support), self._read(query)
        buffers, checks = SavedBuffers(self.learner), Checks()
        metrics = self._compiled_passes(support, query, step, ways)
        weight = self.processes.share(self.tasks_per_step).weight
        metrics, gradient_norm = self.updater.apply(rate, metrics, buffers, checks, self.processes, weight)
        # The progress line shows the first two.
        leading = {name: metrics[name] for name in ("loss", "accuracy") if name in metrics}
        return leading | {"gradient_norm": gradient_norm} | metrics, checks

    def _passes(self, support: Any, query: Any, step: Tensor, ways: int | None) -> dict[str, Tensor]:
        support_loss, query_loss = self.losses("train", ways)
        with phase("meta-gradient"), self.computing():
            result = self.learner.backward(
                support_loss,
                support,
                query,
                query_loss_fn=query_loss,
                step=step,
                tasks_per_batch=self.tasks_per_batch,
                memory_budget=self.memory_budget,
            )
        with phase("logging"):
            metrics = {"loss": result.loss}
            if self.tasks.classification and isinstance(logits := logits_of(result.outputs), Tensor):
                metrics["accuracy"] = accuracies(logits[..., :ways], targets_of(query)).mean()
            for inner_step, loss in enumerate(result.support_losses.mean(dim=1)):
                metrics[f"support_loss_after_{inner_step}"] = loss
            return metrics

    def validate(self) -> Evaluation:
        def measure(episodes: Episodes) -> dict[str, Tensor]:
            return self.scoring.measure(self.tasks, self._compiled_adapt(episodes), episodes.query)

        with self.feeding():
            measures = self._scores("validation", self._fed.validation, measure, self.validation_tasks)
        return self._evaluation(measures, self.validation_tasks)

    def test(self) -> Evaluation:
        test = self._headline_test()
        if "accuracy" not in test.metrics or "accuracy" in self.scoring.metrics:
            return test
        mode = self._mode or mode_alone(self.learner)
        alone = together = test.metrics["accuracy"], test.metrics["accuracy_ci95"]
        if mode != "frozen" and has_batch_norm(self.learner):
            other = mode_alone(self.learner) if mode == "transductive" else "transductive"

            def measure(episodes: Episodes) -> dict[str, Tensor]:
                logits = logits_of(self._adapt(episodes, other).outputs)
                return {"accuracy": accuracies(logits, targets_of(episodes.query))[None]}

            try:
                scores = self._scores("test", self._fed.test, measure, self.test_tasks)["accuracy"][0]
                second = scores.mean().item(), half_interval(scores)
            except UserError as error:  # The headline stands, also for a model that has only the one mode.
                second, test = (math.nan, math.nan), replace(test, warning=f"{test.warning} {error}".strip())
            alone, together = (second, together) if mode == "transductive" else (alone, second)
        test = replace(test, headline=(*(test.headline or ()), "accuracy_alone", "accuracy_together"))
        line = "With each query alone: {}. With a task's queries together: {}"
        return with_accuracies(test, line, accuracy_alone=alone, accuracy_together=together)

    def _headline_test(self) -> Evaluation:
        scores = partial(self._scores, "test", count=self.test_tasks)
        if (baseline := choose_baseline(self.tasks, self.learner, self.scoring.loss)) is None:
            return self._evaluation(scores(self._fed.test, self._measure), self.test_tasks)
        if self._frozen is None or self._fed is self._frozen:
            measures = scores(self._fed.test, lambda drawn: self._measure(drawn) | baseline.measure(drawn))
        else:
            measures = scores(self.tasks.test, self._measure) | scores(self._frozen.test, baseline.measure)
        figures = measures.pop(NEAREST_CENTROID)[0]
        test = self._evaluation(measures, self.test_tasks)
        line = f"Nearest centroid of {baseline.name}, on the same tasks: {{}}"
        return with_accuracies(test, line, nearest_centroid=(figures.mean().item(), half_interval(figures)))

    def pictures(self) -> dict[str, Tensor]:
        # Importing matplotlib takes half a second, which the first step should not wait for.
        from maml.training.jobs.pictures import draw_episode, draw_fits

        sampler, generator = self.tasks.validation, stream(self.seed, "pictures")
        if self.tasks.classification and len(self.tasks.input_shape) == 3:
            name, draw, episodes = "episode", draw_episode, sampler.sample(1, generator)
        elif hasattr(sampler, "sample_curves"):
            name, draw, episodes = "fit", draw_fits, sampler.sample_curves(_CURVES_PICTURED, generator)
        else:
            return {}
        outputs = list(map(logits_of, self._adapt(episodes.to(self.device)).step_outputs))
        if not isinstance(outputs[0], Tensor):  # A loss of the user's may take any kind.
            return {}
        return {name: draw(episodes, [output.cpu().float() for output in outputs], self.tasks.label)}

    def landscapes(self) -> list[Landscape]:
        return [task_landscape(self, index, seed=self.seed) for index in range(_TASKS_FOR_CURVATURE)]

    def state_dict(self) -> dict[str, Any]:
        tasks = self.tasks
        return {
            **learner_state(self.learner),
            "optimizer": self.updater.optimizer.state_dict(),
            # So that predicting needs no data.
            "data": {
                "input_shape": list(tasks.input_shape),
                "outputs": tasks.outputs,
                "classification": tasks.classification,
                "label": tasks.label,
                # With more classes or examples, a resumed run might train on what it had held out.
                "size": tasks.test.examples.shape[0] if isinstance(tasks.test, ClassSampler) else None,
                "image_format": None if tasks.image_format is None else asdict(tasks.image_format),
                **({"table_format": asdict(tasks.table_format)} if tasks.table_format else {}),
            },
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if table_format := state.get("data", {}).get("table_format"):
            self.tasks = in_table_format(self.tasks, TableFormat(**table_format))
        load_learner(self.learner, state)
        if "optimizer" in state:  # A published run leaves it out, and resuming refuses that one.
            self.updater.load_state_dict(state["optimizer"])

    def losses(self, split: str, ways: int | None = None) -> tuple[Loss, Loss]:
        """For the support and the query set of a task of ``split``, which may have ``ways`` of its own."""
        outputs = self.tasks.outputs
        usual = outputs if split == "train" else self.ways or outputs
        return self.scoring.losses(self.tasks, ways or usual, self.rate_ways or outputs)

    def _adapt(self, episodes: Episodes, mode: str | None = None) -> MetaResult:
        """Of validation or test tasks, with only the outputs that stand for their classes."""
        support_loss, query_loss = self.losses("test", episodes.ways)
        with self.computing():
            result = self.learner.evaluate(
                support_loss,
                episodes.support,
                episodes.query,
                batch_norm=mode or self._mode,
                query_loss_fn=query_loss,
                tasks_per_batch=self.tasks_per_batch,
                memory_budget=self.memory_budget,
            )
        if not self.tasks.classification:
            return result
        ways = episodes.ways or self.ways
        return replace(result, step_outputs=[first_outputs(outputs, ways) for outputs in result.step_outputs])

    def _measure(self, episodes: Episodes) -> dict[str, Tensor]:
        return self.scoring.measure(self.tasks, self._adapt(episodes), episodes.query)

    def _scores(
        self, split: str, sampler: TaskSampler, measure: Callable[[Episodes], dict[str, Tensor]], count: int
    ) -> dict[str, Tensor]:
        """Each measure on each task's queries, before and after each inner step: (steps + 1, tasks)."""
        own, feed, parts = self.processes.own(count), self._feeds.of(sampler), []
        for draw, start in enumerate(range(0, count, _TASKS_PER_DRAW)):
            size = min(_TASKS_PER_DRAW, count - start)
            first, last = max(own.start - start, 0), min(own.stop - start, size)
            if first >= last:
                continue
            drawn = feed.sampler.sample(size, stream(self.seed, split, draw))[first:last]
            parts.append(measure(feed.episodes(drawn, self.device)))
        on_cpu = [{name: values.cpu().double() for name, values in part.items()} for part in parts]
        parts = list(chain(*self.processes.gather(on_cpu)))
        return {name: torch.cat([part[name] for part in parts], dim=1) for name in parts[0]}

    def _evaluation(self, measures: dict[str, Tensor], count: int) -> Evaluation:
        conditions: dict[str, str | int] = {
            "data": self.tasks.label,
            "batch_norm": (self._mode or mode_alone(self.learner))
            if has_batch_norm(self.learner)
            else "none",
            "tasks": count,
            "inner_steps": self.algorithm.test_inner_steps,
        }
        return self.scoring.evaluation(self.tasks, measures, self.ways or self.tasks.outputs, conditions)


def task_landscape(
    job: MetaJob, index: int, *, seed: int, split: str = "train", examples: str = "support", steps: int = 0
) -> Landscape:
    """The loss on the ``examples`` (support or query) of task ``index``, after ``steps`` inner steps.

    Each task is a landscape of its own. The inner loop descends one task's loss with that task's batch
    statistics, and the top eigenvalue of a mean over tasks can be far below that of every one of them.
    """
    episodes = getattr(job.tasks, split).sample(1, stream(seed, "landscape", index)).to(job.device)
    support, query = map_tensors(itemgetter(0), (episodes.support, episodes.query))
    model, recipe, headless = job.model, job.algorithm, job.learner.head == NO_HEAD
    support_loss, query_loss = job.losses(split, episodes.ways)
    loss_fn = support_loss if examples == "support" else query_loss
    if moved := steps or recipe.prototypes or job.learner.learnt.start is not None:
        with seeded(job.device, seed, "adapting", index), torch.no_grad():
            fast = job.learner.adapt(support_loss, support, steps=steps)
            model = fast.to_module() if headless else with_values(model, fast.params | fast.buffers)
    if recipe.norms_per_step and not headless:
        model = model if moved else copy_module(model)
        add_offsets(model, job.learner.learnt, steps)

    def as_in_the_inner_loop(model: nn.Module, batch: Any) -> Tensor:
        """The recipe decides which statistics batch norm takes, whatever mode the layers are in."""
        own = recipe.batch_norm != "frozen"
        modes = [(vars(layer), "training", own) for layer in batch_norms(model).values()]
        return with_edits(modes, lambda: evaluate(model, loss_fn, batch)[0])

    def adapted_loss() -> float:
        return task_landscape(job, index, seed=seed, split=split, steps=recipe.test_inner_steps).value()

    loss = repeating(as_in_the_inner_loop, job.device, seed, index)
    # The limit of 2 is that of plain steps at one rate, on this loss alone.
    learns = recipe.learn_lr != "none" or recipe.learn_curvature or job.learner.learnt.optimizer is not None
    plain = recipe.optimizer() == InnerOptimizer() and not learns and not recipe.proximal
    moving = None if recipe.adapt == "all" and recipe.adapt_norms else job.learner.adapting
    if headless:
        moving = tuple(dict(model.get_submodule("head").requires_grad_().named_parameters("head")))
    if examples == "query":  # No inner step descends this loss.
        return Landscape(model, loss, query, None, moving)
    return Landscape(
        model, loss, support, recipe.inner_lr if plain else None, moving, None if steps else adapted_loss
    )
