"""A head that starts at a task's class prototypes: all of ProtoNet, and the start of Proto-MAML.

The logit -|x - c|^2 differs from 2 c.x - |c|^2 by a term that all classes share. So the user's own linear
head, with weight 2c and bias -|c|^2, is the nearest-prototype classifier.
"""

from typing import Any

import torch
from torch import Tensor, nn

from maml.errors import UserError
from maml.functional.weights import Tensors, widened
from maml.meta.algorithm.head import features_of


class Prototypes(nn.Module):
    """A `start` for the linear layer called `layer`. Given a weight `like`, it learns a temperature."""

    def __init__(self, like: Tensor | None = None) -> None:
        super().__init__()
        self.layer = ""
        # A logarithm keeps the temperature above 0.
        self.log_temperature = None if like is None else nn.Parameter(widened(like.new_zeros(())))

    def replace_layer(self, model: nn.Module, layer: str) -> None:
        head = model.get_submodule(layer)
        if not isinstance(head, nn.Linear) or dict(head.named_parameters()).keys() != {"weight", "bias"}:
            raise UserError(
                f"Prototypes take the place of a last nn.Linear with a bias, and this model ends in {head}. "
                'If it gives features, set head="none".'
            )
        self.layer = layer

    def forward(self, model: nn.Module, batch: Any, classes: int = 0) -> Tensors:
        head: Any = model.get_submodule(self.layer)
        labels = labels_of(batch)
        (features,) = features_of(head).fn(model, batch)[1]
        if features.shape[:-1] != labels.shape:
            raise UserError(
                f"Prototypes need one row of features for each of the {len(labels)} examples, and the head "
                f"gets {tuple(features.shape)}."
            )
        scale = None if self.log_temperature is None else (-self.log_temperature).exp()
        weight, bias = prototype_head(features, labels, classes or len(head.weight), scale)
        return {f"{self.layer}.{name}".lstrip("."): t for name, t in (("weight", weight), ("bias", bias))}


def labels_of(batch: Any) -> Tensor:
    labels = batch[1] if isinstance(batch, tuple | list) and len(batch) == 2 else None
    if not isinstance(labels, Tensor) or labels.ndim != 1 or labels.is_floating_point():
        raise UserError("Prototypes need a support set (inputs, labels), with one class number for each.")
    return labels


def prototype_head(
    features: Tensor, labels: Tensor, classes: int, scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The weight and bias of the nearest-prototype classifier. A class without examples is never chosen."""
    try:
        members = torch.eye(classes, dtype=features.dtype, device=features.device).index_select(
            0, labels.long()
        )
    except IndexError as error:
        raise UserError(
            f"The head has {classes} outputs, so the labels must run from 0 to {classes - 1} at most. "
            'If the outputs are features, set head="none".'
        ) from error
    counts = members.sum(dim=0)
    means = (members / counts.clamp(min=1)).T @ features
    weight, bias = 2 * means, -means.square().sum(dim=1)
    if scale is not None:
        weight, bias = scale * weight, scale * bias
    # Not minus infinity, whose second derivatives are NaN.
    never = -min(torch.finfo(means.dtype).max / 4, 1e30)
    return weight, bias.masked_fill(counts == 0, never)
