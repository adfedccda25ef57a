"""A head that starts at a task's class prototypes: all of ProtoNet, and the start of Proto-MAML.

The logit -|x - c|^2 differs from 2 c.x - |c|^2 by a term that all classes share. So the user's own linear
head, with weight 2c and bias -|c|^2, is the nearest-prototype classifier.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from maml.errors import UserError
from maml.functional.weights import Tensors
from maml.meta.algorithm.head import features_of


@dataclass(frozen=True)
class Prototypes:
    """A `start` for the linear layer called `layer`."""

    layer: str

    @classmethod
    def of(cls, model: nn.Module, layer: str) -> "Prototypes":
        head = model.get_submodule(layer)
        if not isinstance(head, nn.Linear) or dict(head.named_parameters()).keys() != {"weight", "bias"}:
            raise UserError(
                f"Prototypes take the place of a last nn.Linear with a bias, and this model ends in {head}. "
                "If it gives features, use nn.Sequential(model, nn.Linear(features, classes))."
            )
        return cls(layer)

    def __call__(self, model: nn.Module, batch: Any) -> Tensors:
        head: Any = model.get_submodule(self.layer)
        labels = batch[1] if isinstance(batch, tuple | list) and len(batch) == 2 else None
        if not isinstance(labels, Tensor) or labels.ndim != 1 or labels.is_floating_point():
            raise UserError("Prototypes need a support set (inputs, labels), with one class number for each.")
        (features,) = features_of(head).fn(model, batch)[1]
        if features.shape[:-1] != labels.shape:
            raise UserError(
                f"Prototypes need one row of features for each of the {len(labels)} examples, and the head "
                f"gets {tuple(features.shape)}."
            )
        weight, bias = prototype_head(features, labels, len(head.weight))
        return {f"{self.layer}.{name}".lstrip("."): t for name, t in (("weight", weight), ("bias", bias))}


def prototype_head(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """The weight and bias of the nearest-prototype classifier. A class without examples is never chosen."""
    try:
        members = torch.eye(classes, dtype=features.dtype, device=features.device).index_select(
            0, labels.long()
        )
    except IndexError as error:
        raise UserError(
            f"The head has {classes} outputs, so the labels must run from 0 to {classes - 1} at most."
        ) from error
    counts = members.sum(dim=0)
    means = (members / counts.clamp(min=1)).T @ features
    # Not minus infinity, whose second derivatives are NaN.
    never = -min(torch.finfo(means.dtype).max / 4, 1e30)
    return 2 * means, (-means.square().sum(dim=1)).masked_fill(counts == 0, never)
