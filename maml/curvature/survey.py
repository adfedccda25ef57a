"""Read the batches once, to learn their sizes and what would show if they came out differently."""

from dataclasses import dataclass, field
from math import isfinite
from typing import Any

import torch

from maml.curvature.batched_loss import BatchedLoss
from maml.curvature.batches import Shapes, tensors_in
from maml.errors import UserError
from maml.randomness import RandomState


@dataclass
class Survey:
    sizes: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    # How many numbers each batch holds.
    elements: list[int] = field(default_factory=list)
    checksums: list[int] = field(default_factory=list)
    # Whether the model or the loss drew from PyTorch's global streams.
    drew: bool = False

    @property
    def samples(self) -> float:
        return sum(self.sizes)

    def mean(self, values: list[float]) -> float:
        return sum(size * value for size, value in zip(self.sizes, values, strict=True)) / self.samples


def survey(batched: BatchedLoss) -> Survey:
    found, batches = Survey(), batched.batches
    shapes: list[Shapes] = []
    for place, batch in enumerate(batches.source):
        if not (size := batches.size(batch)):
            continue
        before = RandomState(batched.streams)
        loss = batched.loss(batch)
        if not isfinite(loss):
            raise UserError(f"The loss is {loss} on batch {place}. Look at the weights and at that batch.")
        found.drew |= before.has_moved()
        found.sizes.append(size)
        found.losses.append(loss)
        found.elements.append(sum(tensor.numel() for tensor in tensors_in(batch)))
        found.checksums.append(0 if batches.listed else _checksum(batch))
        shapes.append(batches.shapes(batch))
    batches.require_clear_sizes(shapes, batched.model.model)
    return found


def _checksum(batch: Any) -> int:
    """A sum over samples, exact modulo 2**64, so that their order and grouping do not change the total."""
    total = 0
    for tensor in tensors_in(batch):
        if tensor.layout == torch.strided and tensor.numel():
            values = tensor.detach().cpu()
            values = values.abs() if values.is_complex() else values
            rows = values.reshape(len(values) if values.ndim else 1, -1).double()
            # Each position has its own offset, or a flipped image would have the same sum.
            offsets = torch.arange(2, rows.shape[1] + 2, dtype=torch.float64, device="cpu").sqrt()
            total += int((rows + offsets).view(torch.int64).sum())
    return total % 2**64
