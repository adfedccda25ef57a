"""A user's own source of tasks."""

from typing import Any

import torch
from torch import Tensor

from maml.data.sampling.episodes import Episodes, TaskSet
from maml.data.sampling.samples import SPLITS
from maml.errors import UserError
from maml.trees import tree_flatten

_TASKS_TRIED = 3
# Enough to meet every label, also where a sampler draws the number of classes.
_DRAWS_FOR_CLASSES = 32


def tasks_of_source(source: Any, name: str) -> TaskSet:
    """From a `TaskSet`, or from one sampler of tasks that never repeat, which serves all three splits."""
    if isinstance(source, TaskSet):
        for split in SPLITS:
            _draw(getattr(source, split), f"The {split} sampler of {name}")
        return source
    support = _draw(source, name).support
    inputs, targets = support if isinstance(support, tuple | list) and len(support) == 2 else (support, None)
    shape = tuple(inputs.shape[2:]) if isinstance(inputs, Tensor) else ()
    classification = isinstance(targets, Tensor) and targets.ndim == 2 and not targets.is_floating_point()
    outputs = targets.shape[-1] if isinstance(targets, Tensor) and targets.ndim > 2 else 1
    if classification:
        draws = (_draw(source, name, seed) for seed in range(_DRAWS_FOR_CLASSES))
        outputs = 1 + max(int(batch[1].max()) for drawn in draws for batch in (drawn.support, drawn.query))
    return TaskSet(name, source, source, source, shape, outputs, classification, synthetic=False)


def _draw(sampler: Any, name: str, seed: int = 0) -> Episodes:
    if not callable(getattr(sampler, "sample", None)):
        raise UserError(
            f"{name} gives a {type(sampler).__name__}. A source of tasks is a maml.data.TaskSet, or has the "
            "method sample(tasks, generator). For a Dataset, use data=dataset."
        )
    drawn = sampler.sample(_TASKS_TRIED, torch.Generator().manual_seed(seed))
    if not isinstance(drawn, Episodes):
        raise UserError(f"{name} must sample a maml.data.Episodes, not a {type(drawn).__name__}.")
    leaves = tree_flatten((drawn.support, drawn.query))[0]
    shapes = [tuple(leaf.shape) for leaf in leaves if isinstance(leaf, Tensor)]
    if {shape[:1] for shape in shapes} != {(_TASKS_TRIED,)}:
        raise UserError(
            f"{name} was asked for {_TASKS_TRIED} tasks, and gave tensors of the shapes {shapes}. "
            "Each needs a leading task axis."
        )
    return drawn
