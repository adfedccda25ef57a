"""The twelve-layer residual network of the few-shot literature."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn

from maml.errors import UserError
from maml.models.stack import Stack, check_sizes

_SLOPE = 0.1


class ResNet12(Stack):
    """Four residual blocks that each halve the image, the spatial mean, and a linear layer named `head`.

    A block is three 3x3 convolutions with batch norm and leaky ReLU, a 1x1 shortcut, and 2x2 max-pooling.
    As in `Conv4`, batch norm keeps no running statistics. There is no DropBlock. The model is an
    `nn.Sequential`, and `model[:-1]` is its body.

    Args:
        input_shape: (channels, height, width) of one image, of at least 16x16.
        outputs: The number of classes.
        widths: The channels of the four blocks.

    Example:
        >>> import torch
        >>> from maml.models import ResNet12
        >>> model = ResNet12((3, 32, 32), 5, widths=(8, 16, 32, 64))
        >>> model(torch.rand(2, 3, 32, 32)).shape
        torch.Size([2, 5])
    """

    def __init__(
        self, input_shape: Sequence[int], outputs: int, *, widths: Sequence[int] = (64, 160, 320, 640)
    ) -> None:
        check_sizes("input_shape", *input_shape)
        check_sizes("outputs", outputs)
        check_sizes("widths", *widths)
        if len(widths) != 4:
            raise UserError(f"ResNet12 has four blocks, so it takes four widths, not {list(widths)}.")
        if len(input_shape) != 3 or min(input_shape[1:]) < 16:
            raise UserError(
                f"ResNet12 needs images of shape (channels, height, width) and at least 16x16, but the "
                f"inputs have shape {tuple(input_shape)}. Use larger images, or another model."
            )
        channels = [input_shape[0], *widths]
        layers: dict[str, nn.Module] = {
            f"block{n}": _Block(channels[n - 1], channels[n]) for n in range(1, 5)
        }
        layers["mean"] = nn.AdaptiveAvgPool2d(1)
        layers["flatten"] = nn.Flatten()
        layers["head"] = nn.Linear(widths[-1], outputs)
        super().__init__(layers)


class _Block(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.unit1 = _normalised_conv(channels, width, 3)
        self.unit2 = _normalised_conv(width, width, 3)
        self.unit3 = _normalised_conv(width, width, 3)
        self.shortcut = _normalised_conv(channels, width, 1)
        self.relu = nn.LeakyReLU(_SLOPE)
        self.pool = nn.MaxPool2d(2)

    def forward(self, images: Tensor) -> Tensor:
        hidden = self.relu(self.unit2(self.relu(self.unit1(images))))
        return self.pool(self.relu(self.unit3(hidden) + self.shortcut(images)))


def _normalised_conv(channels: int, width: int, size: int) -> nn.Sequential:
    conv = nn.Conv2d(channels, width, size, padding=size // 2, bias=False)
    return nn.Sequential(OrderedDict(conv=conv, norm=nn.BatchNorm2d(width, track_running_stats=False)))
