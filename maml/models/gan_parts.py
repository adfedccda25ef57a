"""What the generators and critics share: shapes, class labels and initialisation."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from maml.errors import UserError
from maml.models.stack import check_sizes
from maml.validation import check_count

Size = tuple[int, int]
_SMALLEST_IMAGE = 7


def check_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(shape, Sequence) or isinstance(shape, str) or not shape:
        raise UserError(f"shape must be that of one sample, such as (2,) or (3, 32, 32), not {shape!r}.")
    check_sizes("shape", *shape)
    return tuple(shape)


def check_image_shape(network: nn.Module, shape: Sequence[int]) -> tuple[int, ...]:
    shape = check_shape(shape)
    if len(shape) != 3 or min(shape[1:]) < _SMALLEST_IMAGE:
        raise UserError(
            f"{type(network).__name__} needs images of shape (channels, height, width), at least "
            f"{_SMALLEST_IMAGE} pixels a side, but the samples have shape {shape}. Put the channels first, "
            "or use the MLP pair for other samples."
        )
    return shape


def halvings(shape: Sequence[int]) -> list[Size]:
    """An image's size and each half of it, rounded up, down to about 4: 28, 14, 7, 4."""
    sizes = [(shape[1], shape[2])]
    while min(sizes[-1]) >= _SMALLEST_IMAGE:
        height, width = sizes[-1]
        sizes.append(((height + 1) // 2, (width + 1) // 2))
    return sizes


def class_table(classes: int, features: int) -> nn.Embedding | None:
    """A learnt vector for each class, or None for a network without classes."""
    return nn.Embedding(classes, features) if check_count("classes", classes, least=0) else None


def check_call(network: nn.Module, x: Tensor, shape: Sequence[int], labels: Tensor | None) -> None:
    name, classes = type(network).__name__, network.classes
    if x.shape[1:] != shape:
        raise UserError(
            f"{name} takes inputs of shape (N, {', '.join(map(str, shape))}), not {tuple(x.shape)}."
        )
    if labels is None:
        if classes:
            raise UserError(f"This {name} has {classes} classes, so it needs labels as a second argument.")
    elif not classes:
        raise UserError(f"This {name} takes no labels. Build it with classes= to make it conditional.")
    elif labels.shape != x.shape[:1] or labels.dtype not in (torch.int64, torch.int32):
        raise UserError(
            f"labels must hold one int64 class index for each of the {len(x)} samples, but they are "
            f"{labels.dtype} of shape {tuple(labels.shape)}."
        )


class Code(nn.Module):
    """A generator's input: the latent, and beside it a learnt vector for the class."""

    def __init__(self, latent: int, classes: int) -> None:
        super().__init__()
        # In a toy latent's two dimensions, the classes would start on top of one another.
        self.embedding = class_table(classes, max(latent, 16))
        self.features = latent + (0 if self.embedding is None else self.embedding.embedding_dim)

    def forward(self, z: Tensor, labels: Tensor | None) -> Tensor:
        return z if self.embedding is None else torch.cat([z, self.embedding(labels)], dim=1)


class Score(nn.Module):
    """A critic's output: linear in its features, plus their projection on a learnt vector for the class.

    From Miyato and Koyama, "cGANs with Projection Discriminator" (2018). Feature maps are summed over
    space for the projection, so that its size does not grow with theirs.
    """

    def __init__(self, channels: int, classes: int, positions: int = 1) -> None:
        super().__init__()
        self.linear = nn.Linear(channels * positions, 1)
        initialise(self.linear, nonlinearity="linear")
        self.embedding = class_table(classes, channels)
        if self.embedding is not None:
            nn.init.normal_(self.embedding.weight, std=0.1 * self.linear.in_features**-0.5)

    def forward(self, features: Tensor, labels: Tensor | None) -> Tensor:
        scores = self.linear(features.flatten(1)).squeeze(1)
        if self.embedding is None:
            return scores
        pooled = features.sum((2, 3)) if features.ndim == 4 else features
        return scores + (self.embedding(labels) * pooled).sum(1)


def critic_norm(channels: int, layer_norm: bool) -> nn.Module:
    """One group is layer norm with a scale and a shift per channel, as WGAN-GP has it."""
    return nn.GroupNorm(1, channels) if layer_norm else nn.Identity()


def initialise(
    network: nn.Module, *, nonlinearity: Literal["relu", "linear"] = "relu", std: float | None = None
) -> None:
    """Zero biases, and He-uniform weights, or normal ones if `std` is given."""
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d):
            if std is None:
                nn.init.kaiming_uniform_(layer.weight, nonlinearity=nonlinearity)
            else:
                nn.init.normal_(layer.weight, std=std)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
