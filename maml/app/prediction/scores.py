"""Score any number of classes with a learner whose head has a fixed number of outputs.

The learner adapts to several groups of classes that each fit its head, just as it did in training. So this
asks nothing of the model or the algorithm. A group's logits give differences between its classes' scores,
and least squares finds the one score per class that agrees best with them all.

A larger head in place of the run's own is less accurate with many labels, and fails if the head does not
adapt, as in BOIL.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from maml.app.config.model_fit import shape_lazy_layers
from maml.app.prediction.backtracking import Backtracking
from maml.app.prediction.files import Inputs
from maml.functional.objective import logits_of
from maml.functional.weights import copy_module
from maml.meta.algorithm.batch_norm import batch_norms
from maml.meta.headless import NO_HEAD
from maml.meta.meta_learner import MetaLearner
from maml.models.pretrained import Pretrained
from maml.randomness import stream

# Distinct classes, and the output of the head that stands for each.
Group = tuple[Tensor, Tensor]
# More make a backbone no faster on a CPU, and its bar would stand still for seconds.
_IMAGES_AT_ONCE = 32


def choose_groups(classes: int, ways: int, rounds: int, generator: torch.Generator) -> list[Group]:
    """Each round covers every class, and gives it other outputs or other rivals."""
    if classes <= ways:
        everyone = torch.arange(classes)
        return [(everyone, (everyone + shift) % ways) for shift in range(min(rounds, ways))]
    groups, outputs = [], torch.arange(ways)
    for _ in range(rounds):
        order = torch.randperm(classes, generator=generator)
        # Neighbours share a class, so that any two classes can be compared.
        groups += [(order[(start + outputs) % classes], outputs) for start in range(0, classes - 1, ways - 1)]
    return groups


class Adapting:
    """A learner and a support set. One adapted model and one batch of queries are held at a time.

    The labels of ``support`` run from 0, and the head has ``ways`` outputs. In a group of more than
    ``rate_ways`` classes, each pulls as hard as in a group of that many.
    """

    def __init__(
        self, adapt: Backtracking, support: tuple[Inputs, Tensor], ways: int, rate_ways: int | None, seed: int
    ) -> None:
        (inputs, labels), learner, settings = support, adapt.learner, adapt.settings
        recipe, model, rounds = learner.recipe, learner.model, settings.rounds
        classes, device = int(labels.max()) + 1, next(model.parameters()).device
        shape_lazy_layers(model, inputs[:2].to(device))
        # Prototypes replace the head, so it can have any size, unless something was learnt for it.
        if recipe.prototypes and recipe.learn_lr == "none" and not recipe.learn_curvature:
            if not learner.learnt.start.layer:  # type: ignore[union-attr]
                # Only a call finds the layer that they replace.
                few = inputs[:2].to(device), torch.zeros_like(labels[:2], device=device)
                learner.adapt(F.cross_entropy, few, steps=0, batch_norm=settings.batch_norm)
            if learner.head != NO_HEAD:
                adapt = replace(adapt, learner=_with_head_of(learner, classes))
            ways, rounds = classes, 1
        # Each image goes only once through a backbone that does not adapt, and its features stand for it.
        self.backbone = _fixed_backbone(learner, settings.batch_norm)
        if self.backbone is not None:
            inputs = encode(self.backbone, inputs, device, settings.batch_size, "Reading the examples")
        self.adapt, self.support, self.device, self.rate_ways = adapt, (inputs, labels), device, rate_ways
        self.groups = choose_groups(classes, ways, rounds, stream(seed, "predict"))

    @torch.no_grad()
    def score(self, queries: Inputs) -> Tensor:
        """Logits of shape (queries, classes), on the CPU."""
        batch_size = self.adapt.settings.batch_size
        if self.backbone is not None:
            queries = encode(self.backbone, queries, self.device, batch_size, "Predicting")
        merging = self._merging()
        totals = torch.zeros(len(queries), len(merging), dtype=torch.float64)
        batches = _even_slices(len(queries), batch_size)
        with tqdm(desc="Predicting", total=len(self.groups) * len(batches), leave=False, disable=None) as bar:
            for classes, outputs in self.groups:
                adapted = self._adapted(classes, outputs)
                for batch in batches:
                    logits = logits_of(adapted(queries[batch].to(self.device))).cpu()[:, outputs].double()
                    totals[batch, classes] += logits - logits.mean(dim=1, keepdim=True)
                    bar.update()
        return totals @ merging

    @torch.no_grad()
    def module(self) -> nn.Module:
        """From inputs to what ``score`` gives."""
        models = [self._adapted(*group).to_module() for group in self.groups]
        if self.backbone is not None:
            models = [nn.Sequential(model.neck, model.head) for model in models]
        classes, outputs = map(torch.stack, zip(*self.groups, strict=True))
        rows = self._merging()[classes]
        merged = _Merged(models, outputs, (rows - rows.mean(dim=1, keepdim=True)).float())
        return nn.Sequential(self.backbone or nn.Identity(), merged).to(self.device).eval()

    def _adapted(self, classes: Tensor, outputs: Tensor) -> Any:
        inputs, labels = self.support
        rows, places = (labels[:, None] == classes).nonzero(as_tuple=True)
        weights = places.bincount().reciprocal()
        weights /= min(len(weights), self.rate_ways or len(weights))
        outputs, weights = outputs.to(self.device), weights.to(self.device)

        def balanced_loss(given: Any, targets: Tensor) -> Tensor:
            """Each class counts the same, however many examples it has."""
            own = (targets[:, None] == outputs).int().argmax(dim=1)
            return (F.cross_entropy(logits_of(given)[:, outputs], own, reduction="none") * weights[own]).sum()

        # The labels are the head's outputs, since a learner may start each row from that label's examples.
        batch = torch.cat([inputs[row : row + 1] for row in rows.tolist()]).to(self.device), outputs[places]
        return self.adapt(balanced_loss, batch)

    def _merging(self) -> Tensor:
        """From the sums of each class's centred logits to its score."""
        classes = int(self.support[1].max()) + 1
        meetings = torch.zeros(classes, classes, dtype=torch.float64)
        for group, _ in self.groups:
            meetings[group[:, None], group] += torch.eye(len(group), dtype=torch.float64) - 1 / len(group)
        # A shift of all scores changes nothing. The constant picks the solution whose mean is zero.
        return torch.linalg.inv(meetings + 1 / classes)  # type: ignore[no-any-return]


class _Merged(nn.Module):
    """Each group's adapted model, the outputs that it uses, and their shares of every class's score."""

    def __init__(self, models: list[nn.Module], outputs: Tensor, shares: Tensor) -> None:
        super().__init__()
        self.models, self.outputs, self.shares = nn.ModuleList(models), nn.Buffer(outputs), nn.Buffer(shares)

    def forward(self, inputs: Tensor) -> Tensor:
        parts = (
            # A copy, as the model may write to its inputs.
            logits_of(model(inputs.clone())).index_select(1, self.outputs[group]) @ self.shares[group]
            for group, model in enumerate(self.models)
        )
        return torch.stack(list(parts)).sum(dim=0)


@torch.no_grad()
def encode(
    network: Callable[[Tensor], Tensor], inputs: Inputs, device: torch.device, batch_size: int, label: str
) -> Tensor:
    """A row of floats on the CPU for each image, with a progress bar."""
    result = torch.empty(0)
    with tqdm(desc=label, total=len(inputs), unit="image", leave=False, disable=None) as bar:
        for rows in _even_slices(len(inputs), min(batch_size, _IMAGES_AT_ONCE)):
            part = network(inputs[rows].to(device))
            if not rows.start:
                result = torch.empty(len(inputs), *part.shape[1:], dtype=torch.float32)
            # A copy, as a feature may be a view that keeps all of an image's tokens in memory.
            result[rows] = part
            bar.update(len(part))
    return result


def _fixed_backbone(learner: MetaLearner, batch_norm: str | None) -> nn.Module | None:
    """A pretrained model's backbone, if it gives an image the same features in every task."""
    if type(learner) is not MetaLearner or not isinstance(model := learner.model, Pretrained):
        return None
    if learner.learnt.start is not None and not learner.recipe.prototypes:
        return None  # A user's `start` may call the backbone, or set its weights.
    fixed = batch_norm == "frozen" or not batch_norms(model)
    moves = any(name.startswith("backbone.") for name in learner.adapting)
    return model.backbone if fixed and not (moves or learner.learnt.norms) else None


def _with_head_of(learner: MetaLearner, classes: int) -> MetaLearner:
    resized: Any = copy_module(learner)
    head = resized.model.get_submodule(resized.learnt.start.layer)
    head.out_features = classes
    for parameter in (head.weight, head.bias):
        parameter.data = parameter.new_zeros(classes, *parameter.shape[1:])
    return resized  # type: ignore[no-any-return]


def _even_slices(count: int, most: int) -> list[slice]:
    """Of nearly one size: transductive batch norm would do badly on a small remainder."""
    parts = -(-count // most)
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]
