"""A pair in the style of DCGAN (Radford et al. 2016): strided convolutions and their transposes."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from maml.models.gan_parts import (
    Code,
    Score,
    Size,
    check_call,
    check_image_shape,
    critic_norm,
    halvings,
    initialise,
)
from maml.models.stack import check_sizes


class DCGANGenerator(nn.Module):
    """A linear layer to about 4x4, then transposed convolutions with batch norm and ReLU, then tanh.

    Args:
        shape: (channels, height, width) of one image.
        latent: The length of the input `z`.
        width: The filters of the layer next to the image. They double with each halving, up to 8 times this.
        classes: If positive, `forward` also takes each sample's class index.

    Attributes:
        shape, latent, classes: The arguments of those names.
        code: Joins the latent with a learnt vector for the class.
        body: The layers before the tanh.

    Example:
        >>> import torch
        >>> from maml.models import DCGANGenerator
        >>> generator = DCGANGenerator((1, 28, 28), latent=16, width=8)
        >>> generator(torch.randn(4, 16)).shape
        torch.Size([4, 1, 28, 28])
    """

    def __init__(self, shape: Sequence[int], *, latent: int, width: int, classes: int = 0) -> None:
        super().__init__()
        check_sizes("latent", latent)
        self.shape, self.latent, self.classes = check_image_shape(self, shape), latent, classes
        channels, sizes = _levels(self.shape, width)
        self.code = Code(latent, classes)
        start = (channels[-1], *sizes[-1])
        self.body = nn.Sequential()
        self.body.add_module("linear", nn.Linear(self.code.features, math.prod(start)))
        self.body.add_module("unflatten", nn.Unflatten(1, start))
        for index, level in enumerate(reversed(range(len(sizes) - 1)), start=1):
            fan = channels[level + 1], channels[level]
            self.body.add_module(f"norm{index}", nn.BatchNorm2d(fan[0]))
            self.body.add_module(f"relu{index}", nn.ReLU())
            self.body.add_module(
                f"conv{index}", nn.ConvTranspose2d(*fan, _kernel(sizes[level]), 2, 1, bias=level == 0)
            )
        # Batch norm cancels the weights' scale, and Adam turns small weights faster.
        initialise(self.body, std=0.02)

    def forward(self, z: Tensor, labels: Tensor | None = None) -> Tensor:
        """Map latents of shape (batch, latent), and class indices if there are classes, to samples."""
        check_call(self, z, (self.latent,), labels)
        return self.body(self.code(z, labels)).tanh()


class DCGANCritic(nn.Module):
    """Convolutions of stride 2 with leaky ReLU down to about 4x4, then one score per image.

    Args:
        shape: (channels, height, width) of one image.
        width: The filters of the first layer. They double with each halving, up to 8 times this.
        classes: If positive, `forward` also takes each sample's class index.
        layer_norm: Normalise after each convolution but the first.

    Attributes:
        shape, classes: The arguments of those names.
        body: The convolutions.
        head: A linear score. With classes, it adds the features' projection on a learnt vector for the class.

    Example:
        >>> import torch
        >>> from maml.models import DCGANCritic
        >>> critic = DCGANCritic((1, 28, 28), width=8, classes=10)
        >>> critic(torch.randn(4, 1, 28, 28), torch.tensor([0, 3, 3, 9])).shape
        torch.Size([4])
    """

    def __init__(
        self, shape: Sequence[int], *, width: int, classes: int = 0, layer_norm: bool = False
    ) -> None:
        super().__init__()
        self.shape, self.classes = check_image_shape(self, shape), classes
        channels, sizes = _levels(self.shape, width)
        self.body = nn.Sequential()
        for level in range(1, len(sizes)):
            fan = channels[level - 1], channels[level]
            self.body.add_module(f"conv{level}", nn.Conv2d(*fan, _kernel(sizes[level - 1]), 2, 1))
            if layer_norm and level > 1:
                self.body.add_module(f"norm{level}", critic_norm(fan[1], layer_norm))
            self.body.add_module(f"relu{level}", nn.LeakyReLU(0.2))
        initialise(self.body)
        self.head = Score(channels[-1], classes, math.prod(sizes[-1]))

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        """Map samples, and class indices if there are classes, to scores of shape (batch,)."""
        check_call(self, x, self.shape, labels)
        return self.head(self.body(x), labels)


def _levels(shape: Sequence[int], width: int) -> tuple[list[int], list[Size]]:
    """The channels and the size of the image, and of each feature map from there on."""
    check_sizes("width", width)
    sizes = halvings(shape)
    return [shape[0], *(width * min(2**level, 8) for level in range(len(sizes) - 1))], sizes


def _kernel(size: Size) -> Size:
    """With stride 2 and padding 1, 4 taps cover an even side evenly, and 3 fit an odd side."""
    return 4 - size[0] % 2, 4 - size[1] % 2
