"""A fully connected network."""

import math
from collections.abc import Sequence

from torch import nn

from maml.models.stack import Stack, check_sizes


class MLP(Stack):
    """Linear layers with ReLU between them; the last is named `head`. Inputs are flattened first.

    The default is the sinusoid network of Finn et al. (2017). The model is an `nn.Sequential` with
    Glorot-uniform weights and zero biases, and `model[:-1]` is its body.

    Args:
        input_shape: The shape of one example.
        outputs: The number of classes, or of values to predict.
        hidden: The width of each hidden layer.

    Example:
        >>> import torch
        >>> from maml.models import MLP
        >>> model = MLP((3,), 1, hidden=(16, 16))
        >>> model(torch.rand(10, 3)).shape
        torch.Size([10, 1])
    """

    def __init__(self, input_shape: Sequence[int], outputs: int, *, hidden: Sequence[int] = (40, 40)) -> None:
        check_sizes("input_shape", *input_shape)
        check_sizes("outputs", outputs)
        check_sizes("hidden", *hidden)
        features = math.prod(input_shape)
        layers: dict[str, nn.Module] = {"flatten": nn.Flatten()}
        for index, width in enumerate(hidden, start=1):
            layers[f"linear{index}"] = nn.Linear(features, width)
            layers[f"relu{index}"] = nn.ReLU()
            features = width
        layers["head"] = nn.Linear(features, outputs)
        super().__init__(layers)
