"""Score any number of classes with a learner whose head has a fixed number of outputs.

The learner adapts to several groups of classes that each fit its head, just as it did in training. So this
asks nothing of the model or the algorithm. A group's logits give differences between its classes' scores,
and least squares finds the one score per class that agrees best with them all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from maml.data.sampling.episodes import Batch

Adapt = Callable[[Callable[[Tensor, Tensor], Tensor], Batch], Callable[[Tensor], Tensor]]


class Inputs(Protocol):
    """A tensor, or examples that are fetched a slice at a time."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> Tensor: ...


@dataclass(frozen=True)
class Group:
    #: Distinct classes, and the output of the head that stands for each.
    classes: Tensor
    outputs: Tensor


def choose_groups(classes: int, ways: int, rounds: int, generator: torch.Generator) -> list[Group]:
    """Each round covers every class, and gives it other outputs or other rivals."""
    if classes <= ways:
        everyone = torch.arange(classes)
        return [Group(everyone, (everyone + shift) % ways) for shift in range(min(rounds, ways))]
    groups, outputs = [], torch.arange(ways)
    for _ in range(rounds):
        order = torch.randperm(classes, generator=generator)
        # Neighbours share a class, so that any two classes can be compared.
        groups += [
            Group(order[(start + outputs) % classes], outputs) for start in range(0, classes - 1, ways - 1)
        ]
    return groups


@torch.no_grad()
def score(
    adapt: Adapt,
    support: Batch,
    queries: Inputs,
    groups: Sequence[Group],
    batch_size: int,
    device: torch.device,
    rate_ways: int | None = None,
    prepare: Callable[[Tensor], Tensor] = lambda inputs: inputs,
) -> Tensor:
    """Logits of shape (queries, classes), on the CPU. One adapted model and one batch are held at a time.

    In a group of more than ``rate_ways`` classes, each pulls as hard as in a group of that many.
    ``prepare`` turns a batch of queries into the model's inputs.
    """
    inputs, labels = support
    classes = int(labels.max()) + 1
    totals = torch.zeros(len(queries), classes, dtype=torch.float64)
    meetings = torch.zeros(classes, classes, dtype=torch.float64)
    batches = _even_slices(len(queries), batch_size)
    with tqdm(desc="Predicting", total=len(groups) * len(batches), leave=False, disable=None) as bar:
        for group in groups:
            rows, targets = (labels[:, None] == group.classes).nonzero(as_tuple=True)
            outputs = group.outputs.to(device)
            weights = targets.bincount().reciprocal().to(device)
            weights /= min(len(weights), rate_ways or len(weights))
            loss_fn = partial(_balanced_loss, outputs=outputs, weights=weights)
            adapted = adapt(loss_fn, (inputs[rows].to(device), targets.to(device)))
            for batch in batches:
                logits = adapted(prepare(queries[batch]).to(device))[:, outputs].cpu().double()
                totals[batch, group.classes] += logits - logits.mean(dim=1, keepdim=True)
                bar.update()
            size = len(group.classes)
            meetings[group.classes[:, None], group.classes] += torch.eye(size, dtype=torch.float64) - 1 / size
    # A shift of all scores changes nothing. The constant picks the solution whose mean is zero.
    return torch.linalg.solve(meetings + 1 / classes, totals, left=False)


def _balanced_loss(logits: Tensor, targets: Tensor, *, outputs: Tensor, weights: Tensor) -> Tensor:
    """Each class counts the same, however many examples it has."""
    losses = F.cross_entropy(logits[:, outputs], targets, reduction="none")
    return (losses * weights[targets]).sum()


def _even_slices(count: int, most: int) -> list[slice]:
    """Of nearly one size: transductive batch norm would do badly on a small remainder."""
    parts = -(-count // most)
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]
