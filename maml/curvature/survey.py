"""Read the batches to learn their sizes, and refuse a loss whose matrix changes between products."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import isclose, isfinite, sqrt

from torch import Tensor, nn

from maml.curvature.basis import norm
from maml.curvature.batched_loss import BatchedLoss
from maml.curvature.batches import Shapes, tensors_in
from maml.errors import UserError
from maml.policy.policy import Policy, scratch_copy
from maml.randomness import RandomState, foreign_streams

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_ROUNDINGS_IN_A_LOSS = 16


@dataclass
class Survey:
    sizes: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    # How many numbers each batch holds.
    elements: list[int] = field(default_factory=list)
    # The sum of each tensor that a loader gave, which shows whether it groups its samples anew.
    sums: list[complex] = field(default_factory=list)
    # Whether the model or the loss drew from PyTorch's global random generators.
    drew: bool = False

    @property
    def samples(self) -> float:
        return sum(self.sizes)

    def mean(self, values: list[float]) -> float:
        return sum(size * value for size, value in zip(self.sizes, values, strict=True)) / self.samples


def survey(batched: BatchedLoss, probe: Callable[[float], Tensor]) -> Survey:
    """Read the batches twice. If anything suggests that the loss varies, compare two products.

    The losses alone cannot decide: one may move by rounding, and one near its starting value hardly moves
    under dropout. `probe(samples)` reads the batches anew, and returns the product with one fixed vector.
    """
    with batched.seeded_streams():
        foreign, first = RandomState(foreign_streams()), _read(batched)
        if not first.sizes:
            raise UserError("There are no batches, or none with a sample in it.")
        second = _read(batched)
        require_same_count(first.samples, second.samples)
        drew = foreign.has_moved() or first.drew or second.drew
        scale = first.mean([abs(loss) for loss in first.losses])
        gap = abs(first.mean(first.losses) - second.mean(second.losses))
        regrouped = first.sums != second.sums and any(
            map(_uses_batch_statistics, batched.model.model.modules())
        )
        if drew or regrouped or gap > _ROUNDINGS_IN_A_LOSS * batched.rounding * scale:
            # A policy that is still choosing kernels would round the two products differently.
            with scratch_copy(Policy.current()):
                one, other = probe(first.samples), probe(first.samples)
                size, difference = max(norm(one), norm(other)), norm(one - other)
            if difference > sqrt(batched.rounding) * size:
                raise UserError(
                    "The loss does not repeat: two products with one vector differ by "
                    f"{100 * difference / size:.2g}%. Call model.eval() to turn dropout off. Put other "
                    "noise in the batch, or seed it inside the loss. If a loader shuffles or augments, "
                    "pass list(loader)."
                )
    return first


def require_same_count(expected: float, found: float) -> None:
    if not isclose(expected, found, rel_tol=1e-9):
        raise UserError(
            f"The batches do not repeat: they held {expected:.0f} samples, and then {found:.0f}. Every "
            "product reads them again, so pass a list or a DataLoader that gives the same samples each time."
        )


def _read(batched: BatchedLoss) -> Survey:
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
        found.sums += [] if batches.listed else [tensor.sum().item() for tensor in tensors_in(batch)]
        shapes.append(batches.shapes(batch))
    batches.require_clear_sizes(shapes, batched.model.model)
    return found


def _uses_batch_statistics(layer: nn.Module) -> bool:
    return isinstance(layer, _BATCH_NORMS) and (layer.training or layer.running_mean is None)
