"""The residual pair that Gulrajani et al. (2017) train on CIFAR-10, where `width` is 128."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from maml.models.gan_parts import (
    Score,
    Size,
    check_call,
    check_image_shape,
    class_table,
    critic_norm,
    halvings,
    initialise,
)
from maml.models.stack import check_sizes


class ResNetGenerator(nn.Module):
    """A linear layer to about 4x4, pre-activation blocks that double the size, a 3x3 convolution and tanh.

    Args:
        shape: (channels, height, width) of one image.
        latent: The length of the input `z`.
        width: The filters of every layer.
        classes: If positive, `forward` also takes each sample's class index, and each class has its own
            scales and shifts in the blocks' batch norms.

    Attributes:
        shape, latent, classes: The arguments of those names.
        stem, blocks, head: The linear layer, the residual blocks, and the layers that make the image.

    Example:
        >>> import torch
        >>> from maml.models import ResNetGenerator
        >>> generator = ResNetGenerator((3, 16, 16), latent=16, width=8)
        >>> generator(torch.randn(4, 16)).shape
        torch.Size([4, 3, 16, 16])
    """

    def __init__(self, shape: Sequence[int], *, latent: int, width: int, classes: int = 0) -> None:
        super().__init__()
        check_sizes("latent", latent)
        check_sizes("width", width)
        self.shape, self.latent, self.classes = check_image_shape(self, shape), latent, classes
        first, *sizes = reversed(halvings(self.shape))
        start = (width, *first)
        self.stem = nn.Sequential(nn.Linear(latent, math.prod(start)), nn.Unflatten(1, start))
        self.blocks = nn.ModuleList(_UpBlock(width, size, classes) for size in sizes)
        self.head = nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(), _conv(width, self.shape[0]), nn.Tanh())
        # Batch norm cancels the weights' scale, and Adam turns small weights faster.
        initialise(self, std=0.02)
        for block in self.blocks:
            initialise(block.get_submodule("shortcut"), nonlinearity="linear")

    def forward(self, z: Tensor, labels: Tensor | None = None) -> Tensor:
        """Map latents of shape (batch, latent), and class indices if there are classes, to samples."""
        check_call(self, z, (self.latent,), labels)
        x = self.stem(z)
        for block in self.blocks:
            x = block(x, labels)
        return self.head(x)


class ResNetCritic(nn.Module):
    """Pre-activation blocks that mean-pool down to about 8x8, two plain ones, a spatial mean and a score.

    Args:
        shape: (channels, height, width) of one image.
        width: The filters of every layer.
        classes: If positive, `forward` also takes each sample's class index.
        layer_norm: Normalise before each ReLU, in every block but the first.

    Attributes:
        shape, classes: The arguments of those names.
        blocks: The residual blocks.
        head: A linear score. With classes, it adds the features' projection on a learnt vector for the class.

    Example:
        >>> import torch
        >>> from maml.models import ResNetCritic
        >>> critic = ResNetCritic((3, 16, 16), width=8, classes=10)
        >>> critic(torch.randn(4, 3, 16, 16), torch.tensor([0, 3, 3, 9])).shape
        torch.Size([4])
    """

    def __init__(
        self, shape: Sequence[int], *, width: int, classes: int = 0, layer_norm: bool = False
    ) -> None:
        super().__init__()
        check_sizes("width", width)
        self.shape, self.classes = check_image_shape(self, shape), classes
        pooling = [True] * (len(halvings(self.shape)) - 3) + [False, False]
        self.blocks = nn.Sequential(
            _first_block(self.shape[0], width), *(_block(width, pool, layer_norm) for pool in pooling)
        )
        self.head = Score(width, classes)

    def forward(self, x: Tensor, labels: Tensor | None = None) -> Tensor:
        """Map samples, and class indices if there are classes, to scores of shape (batch,)."""
        check_call(self, x, self.shape, labels)
        return self.head(self.blocks(x).relu().mean((2, 3)), labels)


class _ClassNorm(nn.Module):
    """Batch norm, with a scale and a shift for each class if there are classes."""

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.embedding = class_table(classes, 2 * channels)
        self.norm = nn.BatchNorm2d(channels, affine=self.embedding is None)
        if self.embedding is not None:
            nn.init.normal_(self.embedding.weight, std=0.02)

    def forward(self, x: Tensor, labels: Tensor | None) -> Tensor:
        if self.embedding is None:
            return self.norm(x)
        scale, shift = self.embedding(labels)[:, :, None, None].chunk(2, dim=1)
        return self.norm(x) * (1 + scale) + shift


class _UpBlock(nn.Module):
    def __init__(self, width: int, size: Size, classes: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = _ClassNorm(width, classes), _conv(width, width)
        self.norm2, self.conv2 = _ClassNorm(width, classes), _conv(width, width)
        self.shortcut = nn.Conv2d(width, width, 1)
        self.upsample = nn.Upsample(size)

    def forward(self, x: Tensor, labels: Tensor | None) -> Tensor:
        y = self.conv1(self.upsample(self.norm1(x, labels).relu()))
        # A 1x1 convolution commutes with resampling, and is cheaper on the small side.
        return self.upsample(self.shortcut(x)) + self.conv2(self.norm2(y, labels).relu())


class _Sum(nn.Module):
    def __init__(self, residual: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.residual, self.shortcut = residual, shortcut
        initialise(residual)
        initialise(shortcut, nonlinearity="linear")

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.residual(x)


def _first_block(channels: int, width: int) -> _Sum:
    """No ReLU comes first, as it would erase the dark half of the pixels' range."""
    residual = nn.Sequential(_conv(channels, width), nn.ReLU(), _conv(width, width), _pool())
    return _Sum(residual, nn.Sequential(_pool(), nn.Conv2d(channels, width, 1)))


def _block(width: int, pool: bool, layer_norm: bool) -> _Sum:
    residual = nn.Sequential()
    for _ in range(2):
        residual.extend([critic_norm(width, layer_norm), nn.ReLU(), _conv(width, width)])
    if pool:
        return _Sum(residual.append(_pool()), nn.Sequential(_pool(), nn.Conv2d(width, width, 1)))
    return _Sum(residual, nn.Identity())


def _conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def _pool() -> nn.AvgPool2d:
    return nn.AvgPool2d(2, ceil_mode=True)
