"""One task's loss, before and after adapting.

Each task is a landscape of its own. The inner loop descends one task's loss with that task's batch
statistics, and the top eigenvalue of a mean over tasks can be far below that of every one of them.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import nn

from maml.functional.objective import evaluate
from maml.meta.inner_optimizer import InnerOptimizer
from maml.meta.learnt import Learnt
from maml.meta.norm_modes import batch_norms
from maml.training.copies import copy_module
from maml.training.landscape import Landscape, repeating
from maml.training.randomness import seeded, stream

if TYPE_CHECKING:
    from maml.training.meta_job import MetaJob


def task_landscape(
    job: "MetaJob", index: int, *, seed: int, split: str = "train", examples: str = "support", steps: int = 0
) -> Landscape:
    """The loss on the ``examples`` (support or query) of task ``index``, after ``steps`` inner steps."""
    episodes = getattr(job.tasks, split).sample(1, stream(seed, "landscape", index)).to(job.device)
    support, query = ((inputs[0], targets[0]) for inputs, targets in (episodes.support, episodes.query))
    model, recipe = job.model, job.algorithm
    support_loss, query_loss = job.losses(split)
    loss_fn = support_loss if examples == "support" else query_loss
    if steps:
        with seeded(job.device, seed, "adapting", index), torch.no_grad():
            fast = job.learner.adapt(support_loss, support, steps=steps)
            model, values = copy_module(model), fast.params | fast.buffers
            for name, tensor in (*model.named_parameters(), *model.named_buffers()):
                tensor.copy_(values[name])
    if recipe.norms_per_step:
        model = model if steps else copy_module(model)
        _add_offsets(model, job.learner.learnt, steps)
    loss = repeating(lambda model, batch: evaluate(model, loss_fn, batch)[0], job.device, seed, index)
    # The limit of 2 is that of plain steps at one rate, on this loss alone.
    learns = recipe.learn_lr != "none" or recipe.learn_curvature
    plain = recipe.optimizer() == InnerOptimizer() and not learns and not recipe.proximal
    moving = None if recipe.adapt == "all" and recipe.adapt_norms else job.learner.adapting
    landscape = Landscape(model, loss, support, recipe.inner_lr if plain else None, moving)
    # No inner step descends the query loss.
    return landscape if examples == "support" else replace(landscape, batch=query, inner_lr=None)


def _add_offsets(model: nn.Module, learnt: Learnt, steps: int) -> None:
    """Give batch norm the scale and shift that it has after ``steps`` inner steps."""
    with torch.no_grad():
        for name, layer in batch_norms(model).items():
            if (tables := learnt.norm(name)) is not None:
                for key, offset in tables.offsets(steps).items():
                    getattr(layer, key).add_(offset)
