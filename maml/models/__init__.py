"""The networks of the MAML paper, as ordinary modules made of stock layers."""

from maml.models.conv4 import Conv4
from maml.models.mlp import MLP

__all__ = ["MLP", "Conv4"]
