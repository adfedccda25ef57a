"""What a classification run has to beat: the nearest centroid, with nothing meta-learnt."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from operator import itemgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maml.data.sampling.episodes import Episodes, TaskSet, trial_batch
from maml.data.sampling.features import Encoder
from maml.errors import UserError
from maml.functional.objective import Loss, Objective, call
from maml.functional.weights import copy_module
from maml.meta.algorithm.head import declared_layer
from maml.meta.algorithm.output_layer import layer_by_trial
from maml.meta.algorithm.prototypes import prototype_head
from maml.meta.headless import NO_HEAD
from maml.meta.meta_learner import MetaLearner
from maml.models.pretrained import Pretrained
from maml.training.jobs.task_scores import accuracies, targets_of
from maml.trees import map_tensors, upload

NEAREST_CENTROID = "nearest_centroid"


def frozen_encoder(model: Pretrained, device: torch.device, precision: str) -> Encoder:
    """The backbone as it was published. If the model's own learns, another is loaded when it is needed."""

    @cache
    def published() -> nn.Module:
        return model.backbone if model.is_as_published else model.source.load(model.size).to(device)

    @torch.no_grad()
    def network(images: Tensor) -> Tensor:
        return published()(images.to(device)).cpu()  # type: ignore[no-any-return]

    return Encoder(network, f"{model.source.stamp} {device.type} {precision == 'tf32'}")


@dataclass(frozen=True)
class Baseline:
    #: From one set's inputs to the vectors that are compared, and a name for those.
    vectors: Callable[[Any], Tensor]
    name: str

    @torch.no_grad()
    def measure(self, episodes: Episodes) -> dict[str, Tensor]:
        scores = []
        for task in range(len(episodes)):
            (support, labels), (queries, answers) = map_tensors(
                itemgetter(task), (episodes.support, episodes.query)
            )
            known, asked = (self.vectors(x).double() for x in (support, queries))
            head = prototype_head(known, labels, int(labels.max()) + 1)
            scores.append(accuracies(F.linear(asked, *head), answers))
        return {NEAREST_CENTROID: torch.stack(scores)[None]}


def choose_baseline(tasks: TaskSet, learner: MetaLearner, loss: Loss | None) -> Baseline | None:
    """None if the tasks have no labels, or if nothing is known that could stand for an example."""
    if not tasks.classification:
        return None
    if isinstance(learner.model, Pretrained):  # It is given tasks of features.
        return Baseline(F.normalize, "the frozen features")
    batch = trial_batch(tasks)
    labels = targets_of(batch)
    if not (
        isinstance(labels, Tensor) and labels.ndim == 1 and labels.dtype == torch.long and labels.min() >= 0
    ):
        return None
    if isinstance(batch[0], Tensor) and batch[0].is_floating_point():
        return Baseline(lambda inputs: inputs.reshape(len(inputs), -1), "the raw inputs")
    # These may call the model in any way.
    if type(learner) is not MetaLearner or isinstance(loss, Objective):
        return None
    if learner.head == NO_HEAD:  # The learner is itself the nearest centroid of its features.
        return None
    # Tokens have no distance of their own.
    model = copy_module(learner.model).eval()
    batch = upload(batch, next(model.parameters()).device)
    try:
        named = learner.head
        layer = (
            layer_by_trial(model, F.cross_entropy, [batch])[0]
            if named is None
            else declared_layer(model, named)
        )
    except UserError:  # The model has no one head, and so no features.
        return None
    given: list[Any] = []
    model.get_submodule(layer).register_forward_pre_hook(lambda layer, args: given.append(args))

    def head_inputs(inputs: Any) -> Any:
        given.clear()
        call(model, inputs)
        features = given[0][0] if len(given) == 1 and given[0] else None
        if not isinstance(features, Tensor) or features.ndim != 3:
            return features
        # A decoder's head sees every token.
        mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
        if mask is None or mask.shape != features.shape[:2]:
            return features.mean(dim=1)
        return (features * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)

    with torch.no_grad():
        tried = head_inputs(batch[0])
    if not (isinstance(tried, Tensor) and tried.shape[:-1] == labels.shape):
        return None
    return Baseline(head_inputs, "the trained features")
