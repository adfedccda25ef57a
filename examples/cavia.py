"""CAVIA (Zintgraf et al. 2019) as an algorithm of one's own: only a few extra inputs adapt to a task.

maml train -m --config-dir examples/configs task=sinusoid algorithm=cavia algorithm.context=1,2,5 seed=0,1
"""

from typing import Any

import torch
from torch import Tensor, nn

import maml


class WithContext(nn.Module):
    """A sequential model whose first linear layer also reads `context`."""

    def __init__(self, model: nn.Sequential, size: int) -> None:
        super().__init__()
        self.layers, self.context = model, nn.Parameter(torch.zeros(size))
        self.first = next(place for place, layer in enumerate(model) if isinstance(layer, nn.Linear))
        self.reader = nn.Linear(size, model[self.first].out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        for place, layer in enumerate(self.layers):
            x = layer(x) + self.reader(self.context) if place == self.first else layer(x)
        return x


def from_zero(model: WithContext, support: Any) -> dict[str, Tensor]:
    """Every task starts from a context of zeros, which the outer loop therefore does not learn."""
    return {"context": torch.zeros_like(model.context)}


class CAVIA(maml.MetaLearner):
    def __init__(self, model: nn.Sequential, recipe: Any, context: int = 5) -> None:
        super().__init__(WithContext(model, context), recipe, adapt=["context"], start=from_zero)
