"""Decide which tasks share a kernel call, and run those that cannot one at a time."""

from collections.abc import Callable, Iterator
from math import ceil
from typing import TypeVar

import torch

from maml.functional.weights import Rebindable, Tensors
from maml.meta.learners import Learner, ManyTasks, OneTask
from maml.policy.policy import Policy, chooser_of

T = TypeVar("T")


def run_tasks(
    model: Rebindable, shared: Tensors, tasks: list[int], limit: int, work: Callable[[Learner], T]
) -> Iterator[tuple[list[int], T]]:
    """Do `work` on tasks of equal shapes, at most `limit` at a time. Failed work must leave no trace."""
    policy = Policy.current()
    note, subject = chooser_of(policy).note, f"tasks of {type(model.model).__name__}"
    obstacle = "the stock route batches nothing" if policy.route == "stock" else None
    # Equal batches, so that the kernels meet as few shapes as possible.
    size = ceil(len(tasks) / ceil(len(tasks) / limit))
    while tasks and obstacle is None:
        batch = tasks[:size]
        try:
            result = work(ManyTasks(model, shared, batch))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            # If the fault is the user's, the loop below meets it again and raises it undisguised.
            obstacle = _first_sentence(error)
            continue
        note(subject, f"{len(batch)} per kernel call")
        tasks = tasks[size:]
        yield batch, result
    for task in tasks:
        result = work(OneTask(model, shared, task))
        note(subject, f"one at a time, not batched: {obstacle}", warn=policy.route != "stock")
        yield [task], result


def _first_sentence(error: Exception) -> str:
    text = " ".join(str(error).split())
    return (text.split(". ")[0] or type(error).__name__)[:300]
