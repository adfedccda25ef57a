"""The fully connected pair that Gulrajani et al. (2017) train on toy data."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from maml.models.gan_parts import Code, Score, check_call, check_shape, initialise
from maml.models.stack import check_sizes


class MLPGenerator(nn.Module):
    """Three hidden ReLU layers. Images end in tanh; other samples are unbounded.

    Args:
        shape: The shape of one sample, such as (2,). Three axes mean an image.
        latent: The length of the input `z`.
        width: The units of each hidden layer.
        classes: If positive, `forward` also takes each sample's class index.

    Attributes:
        shape, latent, classes: The arguments of those names.
        code: Joins the latent with a learnt vector for the class.
        body, head: The hidden layers, and the last linear layer.

    Example:
        >>> import torch
        >>> from maml.models import MLPGenerator
        >>> generator = MLPGenerator((2,), latent=16, width=8)
        >>> generator(torch.randn(4, 16)).shape
        torch.Size([4, 2])
    """

    def __init__(self, shape: Sequence[int], *, latent: int, width: int, classes: int = 0) -> None:
        super().__init__()
        check_sizes("latent", latent)
        check_sizes("width", width)
        self.shape, self.latent, self.classes = check_shape(shape), latent, classes
        self.code = Code(latent, classes)
        self.body = _hidden_layers(self.code.features, width, layer_norm=False)
        self.head = nn.Linear(width, math.prod(self.shape))
        initialise(self.head, nonlinearity="linear")

    def forward(self, z: Tensor, labels: Tensor | None = None) -> Tensor:
        """Map latents of shape (batch, latent), and class indices if there are classes, to samples."""
        check_call(self, z, (self.latent,), labels)
        samples = self.head(self.body(self.code(z, labels))).unflatten(1, self.shape)
        return samples.tanh() if len(self.shape) == 3 else samples


class MLPCritic(nn.Module):
    """Three hidden ReLU layers, and one score per sample.

    Args:
        shape: The shape of one sample.
        width: The units of each hidden layer.
        classes: If positive, `forward` also takes each sample's class index.
        layer_norm: Normalise the second and third hidden layers.

    Attributes:
        shape, classes: The arguments of those names.
        body: The hidden layers.
        head: A linear score. With classes, it adds the features' projection on a learnt vector for the class.

    Example:
        >>> import torch
        >>> from maml.models import MLPCritic
        >>> critic = MLPCritic((2,), width=8, classes=10)
        >>> critic(torch.randn(4, 2), torch.tensor([0, 3, 3, 9])).shape
        torch.Size([4])
    """

    def __init__(
        self, shape: Sequence[int], *, width: int, classes: int = 0, layer_norm: bool = False
    ) -> None:
        super().__init__()
        check_sizes("width", width)
        self.shape, self.classes = check_shape(shape), classes
        self.body = _hidden_layers(math.prod(self.shape), width, layer_norm=layer_norm)
        self.head = Score(width, classes)

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        """Map samples, and class indices if there are classes, to scores of shape (batch,)."""
        check_call(self, x, self.shape, labels)
        return self.head(self.body(x.flatten(1)), labels)


def _hidden_layers(features: int, width: int, *, layer_norm: bool) -> nn.Sequential:
    layers = nn.Sequential()
    for index in (1, 2, 3):
        layers.add_module(f"linear{index}", nn.Linear(features if index == 1 else width, width))
        if layer_norm and index > 1:
            layers.add_module(f"norm{index}", nn.LayerNorm(width))
        layers.add_module(f"relu{index}", nn.ReLU())
    initialise(layers)
    return layers
