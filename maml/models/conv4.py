"""The four-block convolutional network of the few-shot literature."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maml.errors import UserError
from maml.models.stack import Stack, check_sizes
from maml.validation import Range, check_choice, check_number

# The ink's root-mean-square distance from its centre, as a share of half the side, once it is centred.
_SPREAD = 0.55
# So that a dot is not blown up to fill the image.
_MOST_ZOOM = 5


class Conv4(Stack):
    """Four blocks of 3x3 convolution, batch norm and ReLU, then a linear layer named `head`.

    Batch norm always uses the statistics of the batch in hand, as in Finn et al. (2017). The model is an
    `nn.Sequential` with Glorot-uniform weights and zero biases, and `model[:-1]` is its body.

    Args:
        input_shape: (channels, height, width) of one image.
        outputs: The number of classes.
        filters: The channels of every block.
        downsample: How a block halves the image: "stride" for a convolution of stride 2, or "pool" for 2x2
            max-pooling, which needs images of at least 16x16.
        head: The head sees the whole last feature map with "flatten", or its spatial mean with "mean".
        normalize: Standardise those features over the batch, then give each example's the same length. A
            gradient step on the head then compares examples by their cosine, which is far easier to learn.
        head_std: If given, the head's first weights are normal with this standard deviation.
        centre: First move each drawing's ink to the middle and scale it to one size, enlarging it five times
            at most. The background must be zero.

    Example:
        >>> import torch
        >>> from maml.models import Conv4
        >>> model, images = Conv4((1, 28, 28), 5, filters=8), torch.rand(10, 1, 28, 28)
        >>> model(images).shape, model[:-1](images).shape
        (torch.Size([10, 5]), torch.Size([10, 32]))
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        outputs: int,
        *,
        filters: int = 64,
        downsample: Literal["stride", "pool"] = "stride",
        head: Literal["flatten", "mean"] = "flatten",
        normalize: bool = False,
        head_std: float | None = None,
        centre: bool = False,
    ) -> None:
        if len(input_shape) != 3:
            raise UserError(
                f"Conv4 needs images of shape (channels, height, width), but the inputs have shape "
                f"{tuple(input_shape)}. Use the MLP for other inputs."
            )
        check_sizes("input_shape", *input_shape)
        check_sizes("outputs", outputs)
        check_sizes("filters", filters)
        check_choice("downsample", downsample, ("stride", "pool"))
        check_choice("head", head, ("flatten", "mean"))
        if head_std is not None:
            check_number("head_std", head_std, Range(0))
        channels, height, width = input_shape
        pool = downsample == "pool"
        if pool and min(height, width) < 16:
            raise UserError(
                f"Pooling four times needs images of at least 16x16, and these are {height}x{width}. "
                "Use downsample='stride'."
            )

        layers: dict[str, nn.Module] = {"centre": _Centre()} if centre else {}
        for block in range(1, 5):
            layers[f"conv{block}"] = nn.Conv2d(channels, filters, 3, stride=1 if pool else 2, padding=1)
            layers[f"norm{block}"] = nn.BatchNorm2d(filters, track_running_stats=False)
            layers[f"relu{block}"] = nn.ReLU()
            if pool:
                layers[f"pool{block}"] = nn.MaxPool2d(2)
            channels = filters
            height, width = (size // 2 if pool else (size + 1) // 2 for size in (height, width))
        if head == "mean":
            layers["mean"] = nn.AdaptiveAvgPool2d(1)
            height = width = 1
        layers["flatten"] = nn.Flatten()
        features = filters * height * width
        if normalize:
            layers["norm5"] = nn.BatchNorm1d(features, track_running_stats=False)
            layers["length"] = nn.RMSNorm(features, eps=1e-5, elementwise_affine=False)
        layers["head"] = last = nn.Linear(features, outputs)
        super().__init__(layers)
        if head_std is not None:
            nn.init.normal_(last.weight, std=head_std)


class _Centre(nn.Module):
    """Where and how large a person draws says little about the character, and is slow to learn to ignore."""

    def forward(self, images: Tensor) -> Tensor:
        ink = images.abs().sum(dim=1).to(torch.promote_types(images.dtype, torch.float32))
        ink = ink / ink.sum(dim=(1, 2), keepdim=True).clamp(min=1e-12)
        rows, columns = (torch.linspace(-1, 1, n, dtype=ink.dtype, device=ink.device) for n in ink.shape[1:])
        places = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1)
        centres = (ink[..., None] * places).sum(dim=(1, 2), keepdim=True)
        variances = (ink[..., None] * (places - centres).square()).sum(dim=(1, 2, 3), keepdim=True)
        scales = (variances / _SPREAD**2).clamp(min=_MOST_ZOOM**-2).sqrt()
        return F.grid_sample(images, (centres + scales * places).to(images.dtype), align_corners=True)
