"""What a meta-learning job minimises, and how it scores tasks."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maml.data.sampling.episodes import TaskSet
from maml.errors import UserError
from maml.functional.objective import Loss, Objective, logits_of, score
from maml.meta.engine.result import MetaResult
from maml.training.job import Evaluation
from maml.trees import map_tensors
from maml.validation import suggest

# From one task's query outputs and targets to a number.
Metric = Callable[[Any, Any], Any]

# The loss of a model that knows nothing, and how many times that a model has surely diverged.
_IGNORANT, _TIMES_IGNORANT = "loss of predicting zero", 100
# In a table's own units.
_ERROR = "mean_absolute_error"


@dataclass(frozen=True)
class Scoring:
    #: By default cross-entropy for classes, and else the mean squared error.
    loss: Loss | None = None
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    #: The measure that picks the best weights, after a minus if less is better.
    score: str | None = None

    def check(self, tasks: TaskSet) -> None:
        if "loss" in self.metrics:
            raise UserError("metrics.loss would hide the loss itself. Give it another name.")
        ours = ["-loss", *["accuracy"] * tasks.classification, *[f"-{_ERROR}"] * bool(tasks.table_format)]
        choices = [*ours, *(sign + name for name in self.metrics for sign in ("", "-"))]
        if self.score is not None and self.score not in choices:
            raise UserError(
                f"trainer.score cannot be {self.score!r}. {suggest(self.score, choices)} "
                "A minus says that less is better."
            )

    def losses(self, tasks: TaskSet, ways: int, rate_ways: int) -> tuple[Loss, Loss]:
        """For the support and the query set. The classes are the first ``ways`` of the model's outputs.

        The inner rate is meant for a mean over ``rate_ways`` classes. The support loss is scaled so that each
        example moves the weights as far as it does there.
        """
        usual: Any = F.cross_entropy if tasks.classification else F.mse_loss
        loss = usual if self.loss is None else self.loss
        if isinstance(loss, Objective) or not tasks.classification or ways == tasks.outputs == rate_ways:
            return loss, loss
        return partial(_of_classes, loss, ways, ways / rate_ways), partial(_of_classes, loss, ways, 1.0)

    def measure(self, tasks: TaskSet, result: MetaResult, query: Any) -> dict[str, Tensor]:
        """Each measure on each task's queries, before and after each inner step: (steps + 1, tasks)."""
        scores, targets, steps = {}, targets_of(query), result.step_outputs
        if isinstance(logits_of(result.outputs), Tensor):
            values = torch.stack([logits_of(step) for step in steps])
            if tasks.classification:
                scores["accuracy"] = accuracies(values, targets)
            elif self.loss is None:
                scores[_IGNORANT] = targets.square().flatten(1).mean(1)[None]
            if tasks.table_format:
                scores[_ERROR] = (values - targets).abs().mean((-2, -1)) * tasks.table_format.scales[-1]
        scores["loss"] = result.step_losses
        for name, metric in self.metrics.items():
            numbers = [
                [
                    _number(name, metric, *map_tensors(itemgetter(task), (step, targets)))
                    for task in range(len(result.losses))
                ]
                for step in steps
            ]
            scores[name] = torch.tensor(numbers, dtype=torch.float64)
        return scores

    def evaluation(
        self, tasks: TaskSet, measures: dict[str, Tensor], ways: int, conditions: dict[str, str | int]
    ) -> Evaluation:
        ignorant = math.log(ways) if tasks.classification and self.loss is None else math.inf
        if _IGNORANT in measures:
            ignorant = float(measures.pop(_IGNORANT).mean())
        metrics = {}
        for name, scores in measures.items():
            means = scores.mean(dim=1).tolist()
            metrics[name] = means[-1]
            metrics[f"{name}_ci95"] = half_interval(scores[-1])
            metrics.update((f"{name}_after_{inner_step}", mean) for inner_step, mean in enumerate(means))
        first = "accuracy" if "accuracy" in measures else "loss"
        chosen = self.score or ("accuracy" if first == "accuracy" else "-loss")
        if chosen.removeprefix("-") not in metrics:
            raise UserError(f"trainer.score is {chosen}, which needs outputs that are one tensor.")
        merit = -metrics[chosen[1:]] if chosen.startswith("-") else metrics[chosen]
        shown = list(dict.fromkeys([first, *(name for name in measures if name != "loss")]))
        summary = ", ".join(
            self._words(tasks, name, metrics[name], metrics[f"{name}_ci95"]) for name in shown
        )
        headline = tuple(name + suffix for name in shown for suffix in ("", "_ci95"))
        warning = _explain_divergence(measures["loss"], ignorant)
        summary, scores = f"{summary} (95 % interval)", measures[first][-1]
        each = tuple(scores.tolist()) if scores.isfinite().all() else ()
        return Evaluation(metrics, merit, summary, conditions, headline, warning=warning, task_scores=each)

    def _words(self, tasks: TaskSet, name: str, mean: float, half: float) -> str:
        if name == "accuracy" and name not in self.metrics:
            return f"accuracy {_percent(mean, half)}"
        if name == "loss" and self.loss is None:
            return f"{'standardised ' * bool(tasks.table_format)}mean squared error {mean:.3f} +/- {half:.3f}"
        return f"{name.replace('_', ' ')} {mean:.4g} +/- {half:.2g}"


def with_accuracies(test: Evaluation, line: str, **figures: tuple[float, float]) -> Evaluation:
    """Adds means, each with half the width of its interval, and a ``line`` that has a place for each."""
    metrics = dict(test.metrics)
    for name, (mean, half) in figures.items():
        metrics |= {name: mean, f"{name}_ci95": half}
    line = line.format(*("not measured" if math.isnan(m) else _percent(m, h) for m, h in figures.values()))
    return replace(test, metrics=metrics, details="\n  ".join(filter(None, (line, test.details))))


def _percent(mean: float, half: float) -> str:
    return f"{100 * mean:.2f} +/- {100 * half:.2f} %"


def targets_of(batch: Any) -> Any:
    """The batch of an ``Objective`` need not be a pair."""
    return batch[1] if isinstance(batch, tuple | list) and len(batch) == 2 else batch


def accuracies(logits: Tensor, labels: Tensor) -> Tensor:
    """(..., tasks, queries, classes) and (tasks, queries) -> (..., tasks)."""
    return (logits.argmax(dim=-1) == labels).float().mean(dim=-1)


def first_outputs(outputs: Any, ways: int | None) -> Any:
    """With only the logits that stand for a task's classes."""
    if isinstance(outputs, Tensor):
        return outputs[..., :ways]
    if not isinstance(logits := logits_of(outputs), Tensor):
        return outputs
    return map_tensors(lambda tensor: tensor[..., :ways] if tensor is logits else tensor, outputs)


def _of_classes(loss: Metric, ways: int, scale: float, outputs: Any, labels: Tensor) -> Tensor:
    return scale * score(loss, first_outputs(outputs, ways), labels)  # type: ignore[no-any-return]


def _number(name: str, metric: Metric, outputs: Any, targets: Any) -> float:
    value = score(metric, outputs, targets)
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        found = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
        raise UserError(f"metrics.{name} must give one number for a task, not {found}.") from None


def _explain_divergence(losses: Tensor, ignorant: float) -> str:
    """Of losses (steps + 1, tasks). Empty if they end well. An accuracy would hide it: NaN picks a class."""
    means = losses.mean(dim=1)
    broken = ~means.isfinite() | (means > _TIMES_IGNORANT * ignorant)
    if not broken[-1]:
        return ""
    fault = f"the loss has diverged to {means[-1]:.3g}, where guessing gives {ignorant:.3g}"
    if count := int((~losses[-1].isfinite()).sum()):
        fault = f"the loss is not finite on {count} of {losses.shape[1]} tasks"
    first = int(broken.nonzero()[0])
    if first == 0:
        return f"{fault}. It is far off even before adapting. Check the data, or lower optimizer.lr."
    fewer = f", or set algorithm.test_inner_steps below {first}" if first > 1 else ""
    return f"{fault}. It is far off from inner step {first} on. Train with a lower algorithm.inner_lr{fewer}."


def half_interval(values: Tensor) -> float:
    """Half the width of the 95 % interval of the mean over tasks. One task gives none."""
    return 1.96 * values.std().item() / math.sqrt(len(values)) if len(values) > 1 else math.nan
