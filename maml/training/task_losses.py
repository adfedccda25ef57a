"""The losses of a classification task that may have fewer classes than the model has outputs."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

LossFn = Callable[[Tensor, Tensor], Tensor]


def class_losses(ways: int, outputs: int, rate_ways: int) -> tuple[LossFn, LossFn]:
    """For the support and the query set. The classes are the first ``ways`` of the ``outputs``.

    The inner rate is meant for a mean over ``rate_ways`` classes. The support loss is scaled so that each
    example moves the weights as far as it does there.
    """
    if ways == outputs == rate_ways:
        return F.cross_entropy, F.cross_entropy
    return partial(_loss, ways=ways, scale=ways / rate_ways), partial(_loss, ways=ways, scale=1.0)


def _loss(logits: Tensor, labels: Tensor, *, ways: int, scale: float) -> Tensor:
    return scale * F.cross_entropy(logits[:, :ways], labels)
