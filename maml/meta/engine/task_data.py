"""Read the user's many tasks, and hand them out in batches of equal shapes."""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from maml.errors import NotBatchable, UserError
from maml.functional.objective import Loss, Objective
from maml.functional.per_step import PerStep, check_covers, is_stored, map_stored, value_at
from maml.functional.python_state import objects_in
from maml.randomness import RandomState, foreign_streams, torch_streams
from maml.torch_private import unintercepted, untraced
from maml.trees import is_constant, map_tensors, signature, tensors_of, tree_flatten, tree_unflatten


@dataclass(frozen=True)
class TaskData:
    """One batch per task: `stacked` with a leading axis on every tensor, or else `listed`."""

    count: int
    stacked: Any = None
    listed: list[Any] | None = None

    def one(self, task: int) -> Any:
        return (
            map_tensors(lambda t: t.select(0, task), self.stacked)
            if self.listed is None
            else self.listed[task]
        )

    def peek(self, task: int, parameters: Iterable[Tensor]) -> Any:
        """Like `one`, but it draws no random number, on the CPU or where `parameters` are."""
        return self.one(task)

    def at(self, step: int) -> "TaskData":
        """The batches of an inner step, from 0."""
        return self

    def shapes(self, task: int) -> Any:
        """A key that is equal for tasks whose batches can be stacked."""
        return None if self.listed is None else signature(self.listed[task])

    def mapped(self, fn: Callable[[Tensor], Tensor]) -> "TaskData":
        return TaskData(self.count, *map_tensors(fn, (self.stacked, self.listed)))

    def objects(self, task: int) -> list[Any]:
        """What the task's stored batches hold besides tensors and constants."""
        given = None if self.listed is None else self.listed[task]
        return [] if given is None else objects_in(given.values if isinstance(given, PerStep) else given)

    def check_not_empty(self, role: str) -> None:
        check_not_empty(self.stacked, f"The {role} set")
        for task, batch in enumerate(self.listed or ()):
            check_not_empty(batch, f"The {role} set of task {task}")

    def several(self, tasks: list[int]) -> Any:
        """The batches of `tasks`, which have equal shapes, with a leading axis."""
        if self.listed is not None:
            return map_tensors(lambda *parts: torch.stack(parts), *(self.listed[task] for task in tasks))
        if tasks[-1] - tasks[0] + 1 == len(tasks):
            return map_tensors(lambda t: t[tasks[0] : tasks[-1] + 1], self.stacked)
        return map_tensors(lambda t: t[tasks], self.stacked)


@dataclass(frozen=True)
class SelectedData(TaskData):
    """Data that one runner has selected already. `stacked` is returned whichever tasks are asked for."""

    def one(self, task: int) -> Any:
        return self.stacked

    def several(self, tasks: list[int]) -> Any:
        return self.stacked


@dataclass(frozen=True)
class PerStepData(TaskData):
    """Support or query sets that differ from step to step. A step's batches are fetched when needed.

    Either `stacked` is a `PerStep` that gives all tasks' batches, or some tasks in `listed` are one.
    """

    loss_fn: Loss = field(kw_only=True)
    role: str = field(kw_only=True)
    step: int = 0

    def peek(self, task: int, parameters: Iterable[Tensor]) -> Any:
        return _rewinding(lambda: self.one(task), parameters)

    def at(self, step: int) -> "PerStepData":
        return replace(self, step=step)

    def one(self, task: int) -> Any:
        if self.listed is None:
            return self._all().one(task)
        batch = value_at(self.listed[task], self.step)
        check_not_empty(batch, f"The {self.role} set of task {task} in step {self.step}")
        return batch

    def several(self, tasks: list[int]) -> Any:
        if self.listed is None and (now := self._all()).listed is None:
            return now.several(tasks)
        batches = list(map(now.one if self.listed is None else self.one, tasks))
        if len(set(map(signature, batches))) > 1:
            raise NotBatchable("the tasks' batches differ in shape within a step")
        return map_tensors(lambda *parts: torch.stack(parts), *batches)

    def shapes(self, task: int) -> Any:
        given = None if self.listed is None else self.listed[task]
        return is_stored(given) and signature(given.values if isinstance(given, PerStep) else given)

    def mapped(self, fn: Callable[[Tensor], Tensor]) -> "PerStepData":
        listed = self.listed and [map_stored(fn, given) for given in self.listed]
        return replace(self, stacked=map_stored(fn, self.stacked), listed=listed)

    def check_not_empty(self, role: str) -> None:
        """Each batch is checked when it is fetched."""

    def _all(self) -> TaskData:
        now = read_tasks(value_at(self.stacked, self.step), self.loss_fn, self.role)
        if now.count != self.count:
            raise UserError(
                f"In step {self.step} there are {now.count} {self.role} sets but {self.count} tasks. "
                "For one task's batches, pass a list: [PerStep(batches)]."
            )
        now.check_not_empty(self.role)
        return now


def for_one_pass(batch: Any) -> Any:
    """New tensors on the batch's memory. A tensor that occurs twice stays one tensor.

    Without them, a gradient in an input would also follow it through the earlier steps' updates, and
    `requires_grad_` would mark the caller's tensor.
    """
    made: dict[int, Tensor] = {}
    return map_tensors(lambda tensor: made.setdefault(id(tensor), _alias(tensor)), batch)


def _alias(tensor: Tensor) -> Tensor:
    with unintercepted() if type(tensor) is Tensor else nullcontext():
        if not tensor.requires_grad:
            return tensor.detach()
        return tensor.view_as(tensor) if tensor.layout is torch.strided else tensor.clone()


def _rewinding(fetch: Callable[[], Any], parameters: Iterable[Tensor]) -> Any:
    """Call `fetch`, and take back the random numbers that a `PerStep`'s function draws in it."""
    with untraced(), RandomState(torch_streams(parameters) + foreign_streams()) as random, random.watching():
        return fetch()


def read_sets(
    support: Any, loss_fn: Loss, query: Any, query_loss_fn: Loss, steps: int, parameters: Iterable[Tensor]
) -> tuple[TaskData, TaskData]:
    """Read both sets like `read_tasks`, but also accept one `PerStep` for all tasks or one for each."""
    if isinstance(query, list) and len({isinstance(entry, PerStep) for entry in query}) > 1:
        raise UserError(
            "Only some tasks' queries are a PerStep, so the tasks' losses would not mean the same. "
            "To score one batch after every step, give PerStep([batch] * steps)."
        )
    if not isinstance(query, PerStep):
        queries = _read(query, query_loss_fn, "query", steps, 0)
        return _read(support, loss_fn, "support", steps, queries.count), queries
    tasks = 0
    if isinstance(support, PerStep):  # Only a batch can tell how many tasks there are.
        tasks = _rewinding(lambda: read_tasks(value_at(support, 0), loss_fn, "support").count, parameters)
    supports = _read(support, loss_fn, "support", steps, tasks)
    return supports, _read(query, query_loss_fn, "query", steps, supports.count)


def _read(given: Any, loss_fn: Loss, role: str, steps: int, tasks: int) -> TaskData:
    """`tasks` is their number, in case one `PerStep` stands for them all."""
    if isinstance(given, PerStep):
        check_covers(given, steps, f"The {role} set")
        return PerStepData(tasks, stacked=given, loss_fn=loss_fn, role=role)
    if not (isinstance(given, list) and any(isinstance(entry, PerStep) for entry in given)):
        return read_tasks(given, loss_fn, role)
    for task, entry in enumerate(given):
        check_covers(entry, steps, f"The {role} set of task {task}")
    return PerStepData(len(given), listed=given, loss_fn=loss_fn, role=role)


def is_next_support(support: TaskData, query: TaskData, steps: int) -> bool:
    """Whether each step's query but the last holds the very tensors of the next step's support set."""
    if (support.listed is None) != (query.listed is None):
        return False
    pairs = zip(support.listed or [support.stacked], query.listed or [query.stacked], strict=False)
    return all(
        all(isinstance(given, PerStep) and is_stored(given) for given in (own, scored))
        and _is_same(own.values[1:steps], scored.values[: steps - 1])
        for own, scored in pairs
    )


def _is_same(first: Any, second: Any) -> bool:
    (ours, structure), (theirs, other) = tree_flatten(first), tree_flatten(second)
    return bool(structure == other) and all(map(operator.is_, ours, theirs))


def first_batches(support: Any, loss_fn: Loss, query: Any, query_loss_fn: Loss | None) -> Iterator[Any]:
    """Each task's support set of the first step. Nothing is read until one is asked for."""
    # With 0 steps no length is checked, which is left to the call that knows their number.
    batches, _ = read_sets(
        support, loss_fn, query, loss_fn if query_loss_fn is None else query_loss_fn, 0, ()
    )
    batches.check_not_empty("support")
    yield from map(batches.one, range(batches.count))


def read_tasks(given: Any, loss_fn: Loss, role: str) -> TaskData:
    """Accepts `(xs, ys)` with a leading task axis, `[(x, y), ...]`, and `([x, ...], [y, ...])`."""
    if type(given) is tuple and all(type(part) is Tensor and part.ndim for part in given):
        counts = {part.shape[0] for part in given}
        if len(counts) == 1 and 0 not in counts:
            return TaskData(counts.pop(), stacked=given)
    # A DataLoader turns the pair (xs, ys) into a list.
    if (
        isinstance(given, list)
        and not isinstance(loss_fn, Objective)
        and any(isinstance(v, Tensor) for v in given)
    ):
        given = tuple(tuple(part) if isinstance(part, list) else part for part in given)
    parts, structure = tree_flatten(given, is_leaf=lambda node: isinstance(node, list))
    for part in parts:
        if any(isinstance(entry, PerStep) for entry in (part if isinstance(part, list) else [part])):
            raise UserError(f"The {role} set holds a PerStep, which can only stand for a whole {role} set.")
        if not (isinstance(part, list) or (isinstance(part, Tensor) and part.ndim > 0) or is_constant(part)):
            kind = "tensor without axes" if isinstance(part, Tensor) else type(part).__name__
            raise UserError(
                f"The {role} set holds a {kind}, which has no task axis. "
                "Give tensors with one row per task, or a list with one batch per task."
            )
    sizes = sorted({len(part) for part in parts if not is_constant(part)})
    if len(sizes) > 1:
        raise UserError(
            f"The {role} set needs one leading task axis on every tensor, but the leading sizes are {sizes}."
        )
    if not sizes or sizes[0] == 0:
        raise UserError(f"The {role} set holds no task.")
    if not any(isinstance(part, list) for part in parts):
        return TaskData(sizes[0], stacked=given)
    entries = ([part if is_constant(part) else part[task] for part in parts] for task in range(sizes[0]))
    return TaskData(sizes[0], listed=[tree_unflatten(leaves, structure) for leaves in entries])


def check_not_empty(batch: Any, what: str) -> None:
    """Refuse an empty batch. Its gradient is zero, so the model would silently fail to adapt."""
    tensors = tensors_of(batch)
    if tensors and not any(tensor.numel() for tensor in tensors):
        raise UserError(f"{what} is empty. Give each task at least one example.")


def group_equal_shapes(support: TaskData, query: TaskData) -> list[list[int]]:
    if support.count != query.count:
        raise UserError(f"There are {support.count} support sets but {query.count} query sets.")
    groups: dict[Any, list[int]] = {}
    for task in range(support.count):
        groups.setdefault((support.shapes(task), query.shapes(task)), []).append(task)
    return list(groups.values())
