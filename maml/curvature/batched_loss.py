"""A loss over some batches, at the weights that the model has just now."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from maml.curvature.batches import Batches, own_copy, tensors_in
from maml.curvature.graphs import Build, Graph
from maml.curvature.space import Space, select
from maml.errors import UserError
from maml.functional.objective import Loss, evaluate
from maml.functional.python_state import version_of
from maml.functional.weights import Rebindable, Tensors
from maml.ops.context import autocast_enabled
from maml.policy.policy import Policy
from maml.randomness import RandomState, Stream, foreign_streams, torch_streams
from maml.state.module_state import ModuleState
from maml.torch_private import tensor_tables, version

T = TypeVar("T")


class BatchedLoss:
    def __init__(
        self, model: nn.Module, loss_fn: Loss, batches: Batches, patterns: Iterable[str] | None, build: Build
    ) -> None:
        self.model, self.loss_fn, self.batches, self._build = Rebindable(model), loss_fn, batches, build
        self.space = Space(select(self.model, patterns))
        for name, parameter in self.space.parameters.items():
            if parameter.is_complex():
                raise UserError(f"{name} is complex. Leave it out with parameters=, or store it as real.")
        self.weights = self._copy_weights()
        devices = {p.device for p in self.model.parameters.values()}
        # Batches are moved to the model's device only if it has just one.
        self._device = self.space.device if len(devices) == 1 else None
        dtypes = {p.dtype for p in self.model.parameters.values() if p.is_floating_point()}
        dtypes |= {torch.get_autocast_dtype(device.type) for device in devices if autocast_enabled(device)}
        # The relative rounding of the coarsest arithmetic in a product.
        self.rounding = max(torch.finfo(dtype).eps for dtype in dtypes)

    def loss(self, batch: Any) -> float:
        return self._run(batch, lambda own: evaluate(self.model.model, self.loss_fn, own)[0].item())

    def graph(self, batch: Any) -> Graph:
        # The loss may also hold the parameters themselves, as weight decay over a list of them does.
        held = self.space.parameters
        leaves = [*((name, self.weights[name]) for name in held), *held.items()]
        return self._run(batch, lambda own: self._build(self.model.model, self.loss_fn, own, leaves))

    @property
    def streams(self) -> list[Stream]:
        return torch_streams(self.model.parameters.values())

    @contextmanager
    def seeded_streams(self) -> Iterator[None]:
        """Seed the loader, so that it gives the same order each time, and restore all generators after."""
        with RandomState([*self.streams, *self.batches.generators(), *foreign_streams()]):
            torch.default_generator.manual_seed(0)
            yield

    def record_state(self) -> None:
        """Record what a graph of the loss depends on, for `changed`."""
        roots = (root for root in (self.model.model, self.loss_fn) if isinstance(root, nn.Module))
        modules = [module for root in roots for module in root.modules()]
        tables = (table for module in modules for table in (vars(module), *tensor_tables(module)))
        self._tensors = [value for table in tables for value in table.values() if isinstance(value, Tensor)]
        listed = [self.batches.source] if self.batches.listed else []
        self._tensors += tensors_in(listed)  # Held, so that no new tensor can take one's id.
        self._state = ModuleState(modules, listed)
        self._buffers, self._sums = self.model.copy_buffers(), self._frozen_sums()
        self._recorded = self._facts()

    def changed(self) -> bool:
        """Whether graphs are stale. Values are compared too, as a write through `.data` bumps no version."""
        if self._state.changed() or self._facts() != self._recorded:
            return True
        now = self.model.trainable | self.model.buffers
        same = all(_equal(now[name], copy) for name, copy in (self.weights | self._buffers).items())
        return not (same and all(map(_equal, self._frozen_sums(), self._sums)))

    def _facts(self) -> list[Any]:
        device = self.space.device
        tensors = [*self._tensors, *tensors_in(self.batches.source if self.batches.listed else ())]
        autocast = autocast_enabled(device) and torch.get_autocast_dtype(device.type)
        return [
            Policy.current(),
            autocast,
            *((id(t), t.requires_grad, t.dtype, version_of(t)) for t in tensors),
        ]

    def _frozen_sums(self) -> list[Tensor]:
        """A frozen backbone may be large, so its parameters are compared by their sums and not by copies."""
        return [p.sum() for name, p in self.model.parameters.items() if name not in self.weights]

    def _copy_weights(self) -> Tensors:
        return {name: p.detach().clone().requires_grad_() for name, p in self.model.trainable.items()}

    def _run(self, batch: Any, fn: Callable[[Any], T]) -> T:
        """Every batch starts from the model's own buffers and weights, whatever the last one wrote."""
        writes = sum(map(version, self.weights.values()))
        try:
            with Policy.current():
                return self.model.trial(self.weights, batch, lambda: fn(own_copy(batch, self._device)))
        finally:
            if writes != sum(map(version, self.weights.values())):
                self.weights = self._copy_weights()


def _equal(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    a, b = a.detach().to_dense(), b.detach().to_dense()
    # `torch.equal` goes element by element, so it is twice as fast on pairs of floats viewed as int64.
    if a.dtype == torch.float32 and all(
        t.is_contiguous() and t.numel() % 2 == t.storage_offset() % 2 == 0 for t in (a, b)
    ):
        a, b = a.view(-1).view(torch.int64), b.view(-1).view(torch.int64)
    return torch.equal(a, b)
