"""Tell whether a graph that was recorded earlier still describes the model."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from maml.curvature.batched_loss import BatchedLoss
from maml.curvature.batches import tensors_in
from maml.ops.context import autocast_enabled
from maml.policy.policy import Policy
from maml.torch_private import version
from maml.trees import is_constant


class Stamp:
    """Values are compared too, since a write through `.data` leaves no other trace."""

    def __init__(self, batched: BatchedLoss) -> None:
        self._batched = batched
        self._facts = list(_facts(batched))
        self._buffers = batched.model.copy_buffers()
        self._frozen = _frozen_sums(batched)

    def holds(self) -> bool:
        model, facts = self._batched.model, list(_facts(self._batched))
        return (
            len(facts) == len(self._facts)
            and all(
                a is b or (is_constant(a) and type(a) is type(b) and a == b)
                for a, b in zip(facts, self._facts, strict=True)
            )
            and all(_equal(model.trainable[name], copy) for name, copy in self._batched.weights.items())
            and all(_equal(model.buffers[name], copy) for name, copy in self._buffers.items())
            and all(map(_equal, _frozen_sums(self._batched), self._frozen))
        )


def _facts(batched: BatchedLoss) -> Iterator[Any]:
    """Objects that must stay the same objects, and constants that must stay equal."""
    device = batched.space.device
    yield Policy.current()
    yield autocast_enabled(device) and str(torch.get_autocast_dtype(device.type))
    values: list[Any] = []
    for root in (batched.model.model, batched.loss_fn):
        for module in root.modules() if isinstance(root, nn.Module) else ():
            # The mode and settings, and in dicts the parameters, buffers, children and hooks.
            for value in vars(module).values():
                values += value.values() if isinstance(value, dict) else [value]
            yield module.training
    if batched.batches.listed:
        values += [*batched.batches.source, *tensors_in(batched.batches.source)]
    for value in values:
        yield value
        if isinstance(value, Tensor):
            yield from (value.requires_grad, value.dtype, value.is_inference() or version(value))


def _frozen_sums(batched: BatchedLoss) -> list[Tensor]:
    """A large frozen backbone is not worth a copy."""
    return [p.sum() for name, p in batched.model.parameters.items() if name not in batched.weights]


def _equal(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    a, b = a.detach().to_dense(), b.detach().to_dense()
    # The comparison goes element by element, so it is twice as fast on pairs.
    if a.dtype == torch.float32 and all(
        t.is_contiguous() and t.numel() % 2 == t.storage_offset() % 2 == 0 for t in (a, b)
    ):
        a, b = a.view(-1).view(torch.int64), b.view(-1).view(torch.int64)
    return torch.equal(a, b)
