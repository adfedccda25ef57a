"""From a memory budget to the number of tasks per kernel call, and of inner steps that keep their graph."""

from contextvars import ContextVar
from dataclasses import dataclass
from math import inf

import torch

from maml.counts import check_count
from maml.errors import UserError
from maml.functional.arguments import is_number
from maml.meta.footprint import Footprint
from maml.meta.inner_loop import InnerLoop

# A CPU gains nothing from more tasks than its caches and its allocator's free lists hold.
CPU_BUDGET = 256 * 2**20
# Recomputing is not worth its time for less than this factor over the least that a task can do with.
_SLACK = 4 / 3
# For a model that could not be measured.
_UNMEASURED_TASKS = 8
# The jobs of a sweep that run side by side on one card share its default budget.
JOBS_ON_A_GPU = ContextVar("jobs_on_a_gpu", default=1)


@dataclass(frozen=True)
class Limits:
    """What the user asked for."""

    memory_budget: float | None = None
    tasks_per_batch: int | None = None

    def __post_init__(self) -> None:
        if self.tasks_per_batch is not None:
            check_count("tasks_per_batch", self.tasks_per_batch)
        budget = self.memory_budget
        if budget is not None and not (is_number(budget) and budget > 0):
            raise UserError(f"memory_budget must be a number of bytes above 0, such as 2e9, not {budget!r}.")


@dataclass(frozen=True)
class Plan:
    tasks: int
    # How many of the last inner steps keep their graph. The others are recomputed.
    kept: int

    def smaller(self) -> "Plan | None":
        if self.tasks > 1:
            return Plan((self.tasks + 1) // 2, self.kept)
        return Plan(1, self.kept // 2) if self.kept else None


def choose_plan(
    footprint: Footprint | None, loop: InnerLoop, limits: Limits, device: torch.device, tasks: int
) -> Plan:
    if footprint is None:
        return Plan(min(tasks, limits.tasks_per_batch or _UNMEASURED_TASKS), loop.steps)
    ceiling = inf if footprint.squeezed is None else footprint.squeezed[0]
    budget = min(limits.memory_budget or _default_budget(device, task_bytes(footprint, loop, 0)), ceiling)
    kept = loop.steps
    # Recomputing costs time, and a smaller batch costs less, so one task comes first.
    may_recompute = loop.order == 2 and footprint.not_repeatable is None
    while may_recompute and kept and footprint.bytes(loop.steps, kept) > budget:
        kept -= 1
    if limits.tasks_per_batch and limits.memory_budget is None:  # What was asked for beats a default.
        budget = ceiling
    fit = min(tasks, budget / task_bytes(footprint, loop, kept))
    return Plan(max(1, min(int(fit), int(limits.tasks_per_batch or tasks))), kept)


def task_bytes(footprint: Footprint, loop: InnerLoop, kept: int) -> int:
    # Below second order, a step's graph is gone before the next one is made.
    return max(
        1,
        footprint.bytes(loop.steps, kept)
        if loop.order == 2 or loop.earlier_weights
        else footprint.bytes(1, 0),
    )


def _default_budget(device: torch.device, least: int) -> float:
    if device.type == "cuda":
        # Of the total and not of what is free, so that the same call always makes the same batches.
        return int(torch.cuda.get_device_properties(device).total_memory) // (3 * JOBS_ON_A_GPU.get())
    return max(CPU_BUDGET, _SLACK * least)
