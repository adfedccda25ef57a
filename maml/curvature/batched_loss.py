"""A loss over some batches, at the weights that the model has just now."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from maml.curvature.batches import Batches, own_copy
from maml.curvature.graphs import Build, Graph
from maml.curvature.space import Space, select
from maml.errors import UserError
from maml.functional.objective import Loss, evaluate
from maml.functional.python_state import without_trace
from maml.functional.weights import Rebindable, Tensors
from maml.ops.context import autocast_enabled
from maml.policy.policy import Policy
from maml.randomness import RandomState, Stream, foreign_streams, torch_streams
from maml.torch_private import version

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
        # A model that spans devices knows best where its inputs go.
        self._device = self.space.device if len(devices) == 1 else None
        dtypes = {p.dtype for p in self.model.parameters.values() if p.is_floating_point()}
        dtypes |= {torch.get_autocast_dtype(device.type) for device in devices if autocast_enabled(device)}
        # The relative rounding of the coarsest arithmetic in a product.
        self.rounding = max(torch.finfo(dtype).eps for dtype in dtypes)

    def loss(self, batch: Any) -> float:
        return self._run(batch, lambda: evaluate(self.model.model, self.loss_fn, self._own(batch))[0].item())

    def graph(self, batch: Any) -> Graph:
        # The loss may also hold the parameters themselves, as weight decay over a list of them does.
        held = self.space.parameters
        leaves = [*((name, self.weights[name]) for name in held), *held.items()]
        return self._run(batch, lambda: self._build(self.model.model, self.loss_fn, self._own(batch), leaves))

    @property
    def streams(self) -> list[Stream]:
        return torch_streams(self.model.parameters.values())

    @contextmanager
    def borrowed_streams(self) -> Iterator[None]:
        """Even a loader that does not shuffle draws a seed. One that does gets the same order each time."""
        with RandomState([*self.streams, *self.batches.generators(), *foreign_streams()]):
            torch.default_generator.manual_seed(0)
            yield

    def _own(self, batch: Any) -> Any:
        return own_copy(batch, self._device)

    def _copy_weights(self) -> Tensors:
        return {name: p.detach().clone().requires_grad_() for name, p in self.model.trainable.items()}

    def _run(self, batch: Any, fn: Callable[[], T]) -> T:
        """Every batch starts from the model's own buffers and weights, whatever the last one wrote."""
        writes = self._writes(self.weights.values())
        try:
            with Policy.current():
                return self.model.run(
                    self.weights, self.model.copy_buffers(), lambda: without_trace(batch, fn)
                )
        finally:
            if writes != self._writes(self.weights.values()):
                self.weights = self._copy_weights()

    @staticmethod
    def _writes(tensors: Iterable[Tensor]) -> int:
        return sum(map(version, tensors))
