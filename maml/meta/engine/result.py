"""What `meta_backward` and `meta_evaluate` return."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from maml.functional.weights import Tensors
from maml.trees import map_tensors, signature


@dataclass(frozen=True)
class MetaResult:
    """The losses and outputs of many tasks. All are detached, and tasks are in the order given.

    Attributes:
        loss: The mean query loss after adapting.
        outputs: Each task's query outputs after adapting. They have a leading task axis, or form a list if
            the query sets came as one or the outputs differ in shape.
        losses: Each task's query loss after adapting, with shape `(tasks,)`. With a `PerStep` query, it is
            the mean of the scores after each step.
        support_losses: The support loss before each inner step, with shape `(steps, tasks)`.
        step_outputs: A list of values like `outputs`. An evaluation has one from before adapting and one
            after each step. A meta-gradient has only the last.
        step_losses: The query losses that go with them, with shape `(len(step_outputs), tasks)`. With a
            `PerStep` query, a meta-gradient has a row for each step, and an evaluation's first row scores
            the first batch before adapting.
    """

    loss: Tensor
    outputs: Any
    losses: Tensor
    support_losses: Tensor
    step_outputs: list[Any]
    step_losses: Tensor


@dataclass
class Outcome:
    """Losses and outputs of one batch of tasks, per inner step. `gather` makes a `MetaResult` of them."""

    support_losses: list[Tensor] = field(default_factory=list)
    query_losses: list[Tensor] = field(default_factory=list)
    query_outputs: list[Any] = field(default_factory=list)
    buffers: Tensors = field(default_factory=dict)


def gather(outcomes: list[tuple[list[int], Outcome]], *, listed: bool, scores: int) -> MetaResult:
    """Join batches of tasks, each given with its tasks' numbers. A loss is the mean of the last `scores`."""
    done = [task for tasks, _ in outcomes for task in tasks]
    order = sorted(range(len(done)), key=done.__getitem__)

    def join(*parts: Tensor) -> Tensor:
        joined = torch.cat(parts)
        return joined if done == sorted(done) else torch.stack([joined[place] for place in order])

    def join_outputs(parts: tuple[Any, ...]) -> Any:
        if not listed and len({signature(_task(part, 0)) for part in parts}) == 1:
            return map_tensors(join, *parts)
        each = [
            _task(part, i)
            for (tasks, _), part in zip(outcomes, parts, strict=True)
            for i in range(len(tasks))
        ]
        return [each[place] for place in order]

    def by_step(name: str) -> list[tuple[Any, ...]]:
        return list(zip(*(getattr(outcome, name) for _, outcome in outcomes), strict=True))

    step_losses = torch.stack([join(*parts) for parts in by_step("query_losses")])
    support = [join(*parts) for parts in by_step("support_losses")]
    outputs = [join_outputs(parts) for parts in by_step("query_outputs")]
    support_losses = torch.stack(support) if support else step_losses[:0]
    losses = step_losses[-1] if scores == 1 else step_losses[-scores:].mean(0)
    return MetaResult(losses.mean(), outputs[-1], losses, support_losses, outputs, step_losses)


def _task(outputs: Any, index: int) -> Any:
    return map_tensors(lambda tensor: tensor[index], outputs)
