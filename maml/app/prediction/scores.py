"""Score any number of classes with a learner whose head has a fixed number of outputs.

The learner adapts to several groups of classes that each fit its head, just as it did in training. So this
asks nothing of the model or the algorithm. A group's logits give differences between its classes' scores,
and least squares finds the one score per class that agrees best with them all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from maml.app.prediction.backtracking import Backtracking
from maml.data.sampling.episodes import Batch
from maml.functional.objective import logits_of
from maml.functional.weights import copy_module
from maml.meta.algorithm.batch_norm import batch_norms
from maml.meta.meta_learner import MetaLearner
from maml.models.pretrained import Pretrained

# From a loss and a support set to the adapted model.
Adapt = Callable[[Callable[[Any, Tensor], Tensor], Batch], Any]
# More make a backbone no faster on a CPU, and its bar would stand still for seconds.
_IMAGES_AT_ONCE = 32


class Inputs(Protocol):
    """A tensor, or examples that are fetched a slice at a time."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> Tensor: ...


@dataclass(frozen=True)
class Transformed:
    """Inputs that go through `transform` as they are fetched."""

    inputs: Inputs
    transform: Callable[[Tensor], Tensor]

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: slice) -> Tensor:
        return self.transform(self.inputs[rows])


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


@dataclass(frozen=True)
class Adapting:
    """A learner and a support set. One adapted model and one batch of queries are held at a time."""

    adapt: Adapt
    support: tuple[Inputs, Tensor]
    groups: Sequence[Group]
    device: torch.device
    batch_size: int
    #: In a group of more than this many classes, each pulls as hard as in a group of that many.
    rate_ways: int | None = None
    #: A backbone that does not adapt. Each image goes through it once, and `support` holds its features.
    backbone: nn.Module | None = None

    @torch.no_grad()
    def score(self, queries: Inputs) -> Tensor:
        """Logits of shape (queries, classes), on the CPU."""
        if (backbone := self.backbone) is not None:
            features = encode(lambda x: backbone(x.to(self.device)), queries, self.batch_size, "Predicting")
            return replace(self, backbone=None).score(features)
        merging = self._merging()
        totals = torch.zeros(len(queries), len(merging), dtype=torch.float64)
        batches = _even_slices(len(queries), self.batch_size)
        with tqdm(desc="Predicting", total=len(self.groups) * len(batches), leave=False, disable=None) as bar:
            for group in self.groups:
                adapted = self._adapted(group)
                for batch in batches:
                    logits = logits_of(adapted(queries[batch].to(self.device)))
                    logits = logits.cpu()[:, group.outputs].double()
                    totals[batch, group.classes] += logits - logits.mean(dim=1, keepdim=True)
                    bar.update()
        return totals @ merging

    @torch.no_grad()
    def module(self) -> nn.Module:
        """From inputs to what ``score`` gives."""
        merging, members = self._merging(), []
        for group in self.groups:
            model = self._adapted(group).to_module()
            model = model if self.backbone is None else nn.Sequential(model.neck, model.head)
            rows = merging[group.classes]
            members.append(_Member(model, group.outputs, (rows - rows.mean(dim=0)).float()))
        return nn.Sequential(self.backbone or nn.Identity(), _Sum(members)).to(self.device).eval()

    def _adapted(self, group: Group) -> Any:
        inputs, labels = self.support
        rows, places = (labels[:, None] == group.classes).nonzero(as_tuple=True)
        weights = places.bincount().reciprocal()
        weights /= min(len(weights), self.rate_ways or len(weights))
        outputs, weights = group.outputs.to(self.device), weights.to(self.device)
        # The labels are the head's outputs, since a learner may start each row from that label's examples.
        batch = torch.cat([inputs[row : row + 1] for row in rows.tolist()]).to(self.device), outputs[places]
        return self.adapt(partial(_balanced_loss, outputs=outputs, weights=weights), batch)

    def _merging(self) -> Tensor:
        """From the sums of each class's centred logits to its score."""
        classes = int(self.support[1].max()) + 1
        meetings = torch.zeros(classes, classes, dtype=torch.float64)
        for group in self.groups:
            size = len(group.classes)
            meetings[group.classes[:, None], group.classes] += torch.eye(size, dtype=torch.float64) - 1 / size
        # A shift of all scores changes nothing. The constant picks the solution whose mean is zero.
        return torch.linalg.inv(meetings + 1 / classes)  # type: ignore[no-any-return]


def plan_adapting(
    adapt: Backtracking,
    support: tuple[Inputs, Tensor],
    ways: int,
    rate_ways: int | None,
    rounds: int,
    batch_size: int,
    generator: torch.Generator,
) -> Adapting:
    """The labels of ``support`` run from 0, and the head has ``ways`` outputs."""
    learner, batch_norm = adapt.learner, adapt.batch_norm
    (inputs, labels), recipe, model = support, learner.recipe, learner.model
    classes, device = int(labels.max()) + 1, next(model.parameters()).device
    # Prototypes replace the head, so it can have any size, unless something was learnt for it.
    if recipe.prototypes and recipe.learn_lr == "none" and not recipe.learn_curvature:
        if learner.learnt.start is None:  # Only a call finds the layer that they replace.
            few = inputs[:2].to(device), torch.zeros_like(labels[:2], device=device)
            learner.adapt(F.cross_entropy, few, steps=0, batch_norm=batch_norm)
        learner, ways, rounds = _with_head_of(learner, classes), classes, 1
    backbone = None
    if isinstance(model, Pretrained) and _only_ends_adapt(learner, batch_norm):
        backbone = model.backbone
        inputs = encode(lambda x: model.backbone(x.to(device)), inputs, batch_size, "Reading the examples")
    groups = choose_groups(classes, ways, rounds, generator)
    return Adapting(
        replace(adapt, learner=learner), (inputs, labels), groups, device, batch_size, rate_ways, backbone
    )


class _Member(nn.Module):
    """One group's adapted model, and its share of every class's score."""

    outputs: Tensor
    shares: Tensor

    def __init__(self, model: nn.Module, outputs: Tensor, shares: Tensor) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("outputs", outputs.clone())
        self.register_buffer("shares", shares)

    def forward(self, inputs: Tensor) -> Tensor:
        # A copy, as the model may write to its inputs.
        return logits_of(self.model(inputs.clone())).index_select(1, self.outputs) @ self.shares  # type: ignore[no-any-return]


class _Sum(nn.ModuleList):
    def forward(self, inputs: Tensor) -> Tensor:
        return torch.stack([member(inputs) for member in self]).sum(dim=0)


@torch.no_grad()
def encode(network: Callable[[Tensor], Tensor], inputs: Inputs, batch_size: int, label: str) -> Tensor:
    """A row of floats on the CPU for each image, with a progress bar."""
    result = torch.empty(0)
    with tqdm(desc=label, total=len(inputs), unit="image", leave=False, disable=None) as bar:
        for rows in _even_slices(len(inputs), min(batch_size, _IMAGES_AT_ONCE)):
            part = network(inputs[rows])
            if not rows.start:
                result = torch.empty(len(inputs), *part.shape[1:], dtype=torch.float32)
            # A copy, as a feature may be a view that keeps all of an image's tokens in memory.
            result[rows] = part
            bar.update(len(part))
    return result


def _only_ends_adapt(learner: MetaLearner, batch_norm: str) -> bool:
    """Whether a pretrained model's backbone gives an image the same features in every task."""
    fixed = batch_norm == "frozen" or not batch_norms(learner.model)
    moves = any(name.startswith("backbone.") for name in learner.adapting)
    return type(learner) is MetaLearner and fixed and not (moves or learner.learnt.norms)


def _with_head_of(learner: MetaLearner, classes: int) -> MetaLearner:
    resized: Any = copy_module(learner)
    head = resized.model.get_submodule(resized.learnt.start.layer)
    head.out_features = classes
    for parameter in (head.weight, head.bias):
        parameter.data = parameter.new_zeros(classes, *parameter.shape[1:])
    return resized  # type: ignore[no-any-return]


def _balanced_loss(given: Any, labels: Tensor, *, outputs: Tensor, weights: Tensor) -> Tensor:
    """Each class counts the same, however many examples it has."""
    places = (labels[:, None] == outputs).int().argmax(dim=1)
    losses = F.cross_entropy(logits_of(given)[:, outputs], places, reduction="none")
    return (losses * weights[places]).sum()


def _even_slices(count: int, most: int) -> list[slice]:
    """Of nearly one size: transductive batch norm would do badly on a small remainder."""
    parts = -(-count // most)
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]
