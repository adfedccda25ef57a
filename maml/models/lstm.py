"""A recurrent network for sequences, and for images read row by row."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from maml.errors import UserError
from maml.models.stack import check_sizes


class LSTM(nn.Module):
    """An `nn.LSTM`, the mean of its outputs over the steps, batch norm, and a linear layer named `head`.

    Args:
        input_shape: (steps, features) of one sequence; (steps,) for one feature; or (channels, height,
            width) of an image, whose rows are the steps.
        outputs: The number of classes, or of values to predict.
        units: The size of the hidden state.
        layers: The number of stacked LSTM layers.

    Attributes:
        lstm, norm, head: The three layers. The batch norm keeps no running statistics.

    Example:
        >>> import torch
        >>> from maml.models import LSTM
        >>> model = LSTM((20, 3), 5, units=16)
        >>> model(torch.rand(4, 20, 3)).shape
        torch.Size([4, 5])
    """

    def __init__(
        self, input_shape: Sequence[int], outputs: int, *, units: int = 128, layers: int = 1
    ) -> None:
        super().__init__()
        if not 1 <= len(input_shape) <= 3:
            raise UserError(
                f"The LSTM takes sequences or images, but the inputs have shape {tuple(input_shape)}. "
                "Use the MLP for other inputs."
            )
        check_sizes("input_shape", *input_shape)
        check_sizes("outputs", outputs)
        check_sizes("units", units)
        check_sizes("layers", layers)
        steps = input_shape[1 if len(input_shape) == 3 else 0]
        self.lstm = nn.LSTM(math.prod(input_shape) // steps, units, layers, batch_first=True)
        # A fresh LSTM gives nearly the same state for every input, and without this an inner step cannot
        # tell them apart.
        self.norm = nn.BatchNorm1d(units, track_running_stats=False)
        self.head = nn.Linear(units, outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        """Map a batch of sequences or images to a tensor of shape (batch, outputs)."""
        if inputs.ndim == 4:
            inputs = inputs.transpose(1, 2).flatten(2)
        elif inputs.ndim == 2:
            inputs = inputs.unsqueeze(2)
        return self.head(self.norm(self.lstm(inputs)[0].mean(dim=1)))
