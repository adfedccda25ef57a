"""What the built-in models share: named layers in a row, and one initialisation."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import nn

from maml.validation import check_count


class Stack(nn.Sequential):
    """Named layers with Glorot-uniform weights and zero biases."""

    def __init__(self, layers: Mapping[str, nn.Module]) -> None:
        super().__init__(OrderedDict(layers))
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)

    def __getitem__(self, index: int | slice) -> Any:
        """One layer, or for a slice a plain `nn.Sequential` that shares those layers."""
        # Sequential would hand the slice to the subclass's constructor, which takes other arguments.
        if isinstance(index, slice):
            return nn.Sequential(OrderedDict(list(self.named_children())[index]))
        return super().__getitem__(index)


def check_sizes(name: str, *sizes: int) -> None:
    for size in sizes:
        check_count(name, size)
