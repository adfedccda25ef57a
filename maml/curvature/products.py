"""Products with the mean of the batches' matrices, from kept graphs or from one batch at a time.

The batches are first surveyed, to learn their sizes and to refuse a loss that changes between products.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from math import isclose, isfinite, sqrt
from typing import Any, Self

import torch
from torch import Tensor, nn

from maml.curvature.basis import norm, signs
from maml.curvature.batched_loss import BatchedLoss
from maml.curvature.batches import Shapes, tensors_in
from maml.curvature.graphs import Graph, summed
from maml.errors import UserError
from maml.functional.profiling import saved_bytes
from maml.functional.weights import Tensors
from maml.ops.norm.channelwise import wide_dtype
from maml.policy.policy import Policy, scratch_copy
from maml.randomness import RandomState, foreign_streams

Progress = Callable[[], Any]

_CPU_BUDGET = 256 * 2**20
_SHARE_OF_A_GPU = 8
# Limits on a group of vectors that share one pass over the batches.
_GROUP_BYTES = 128 * 2**20
_LARGEST_GROUP = 16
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


class Products:
    def __init__(self, batched: BatchedLoss, memory_budget: float | None) -> None:
        self.batched, self.space = batched, batched.space
        self.survey = self._survey()
        self.keeps_graphs = self._graphs_fit(memory_budget)
        self.group = max(1, min(_LARGEST_GROUP, _GROUP_BYTES // max(1, self.space.bytes)))
        batched.record_state()
        self._kept: list[tuple[float, Graph]] = []
        self._progress: Progress | None = None

    def reporting_to(self, progress: Progress | None) -> Self:
        """The same matrix and the same kept graphs, with a function to call after each row's product."""
        if progress is not None and not callable(progress):
            raise UserError(f"progress must be a function, such as a tqdm bar's update, not {progress!r}.")
        matrix = copy.copy(self)
        matrix._progress = progress
        return matrix

    def multiply(self, vectors: list[Tensors]) -> list[Tensors]:
        """The matrix times each vector. A sum over batches may have a wider dtype than the parameters."""
        samples = self.survey.samples
        with nullcontext() if self._kept else self.batched.seeded_streams():
            if self.keeps_graphs and not self._kept:
                self._kept[:] = list(self._graphs(samples))
            return self._mean(
                iter(self._kept) if self._kept else self._graphs(samples), vectors, bool(self._kept)
            )

    def multiply_rows(self, rows: Tensor, out: Tensor) -> Tensor:
        """The matrix times each of `rows`, which are flat vectors. Returns `out`."""
        for start in range(0, len(rows), self.group):
            part = slice(start, start + self.group)
            products = self.multiply([self.space.unflatten(row) for row in rows[part]])
            for product, row in zip(products, out[part], strict=True):
                self.space.write(product, row)
                if not row.sum().isfinite():
                    names = (name for name, entry in product.items() if not entry.isfinite().all())
                    raise UserError(
                        f"A product is not finite in {next(names, 'its sum')}. The loss may have no second "
                        "derivative at these weights, as with a square root of zero, or it may overflow."
                    )
                if self._progress is not None:
                    self._progress()
        return out

    def _graphs(self, samples: float) -> Iterator[tuple[float, Graph]]:
        """Each batch's share of the samples, and its graph."""
        batches, seen = self.batched.batches, 0.0
        for batch in batches.source:
            if size := batches.size(batch):
                seen += size
                yield size / samples, self.batched.graph(batch)
        _require_same_count(samples, seen)

    def _mean(
        self, graphs: Iterator[tuple[float, Graph]], vectors: list[Tensors], keep: bool
    ) -> list[Tensors]:
        totals: list[Tensors] = [{} for _ in vectors]
        for share, graph in graphs:
            for place, (vector, total) in enumerate(zip(vectors, totals, strict=True)):
                terms = graph(vector, keep or place + 1 < len(vectors))
                for name, term in summed(terms, self.space.parameters, vector).items():
                    if name in total:
                        total[name].add_(term, alpha=share)
                    elif share == 1:
                        total[name] = term
                    else:
                        total[name] = term.to(wide_dtype(term)) * share
                del terms
            del graph  # Free it before the next one is made.
        return totals

    def _survey(self) -> Survey:
        """Read the batches twice. If anything suggests that the loss varies, compare two products.

        The losses alone cannot decide: one may move by rounding, and one near its starting value hardly moves
        under dropout.
        """
        batched = self.batched
        with batched.seeded_streams():
            foreign, first = RandomState(foreign_streams()), _read(batched)
            if not first.sizes:
                raise UserError("There are no batches, or none with a sample in it.")
            second = _read(batched)
            _require_same_count(first.samples, second.samples)
            drew = foreign.has_moved() or first.drew or second.drew
            scale = first.mean([abs(loss) for loss in first.losses])
            gap = abs(first.mean(first.losses) - second.mean(second.losses))
            layers = batched.model.model.modules()
            regrouped = first.sums != second.sums and any(map(_uses_batch_statistics, layers))
            if drew or regrouped or gap > _ROUNDINGS_IN_A_LOSS * batched.rounding * scale:
                # A policy that is still choosing kernels would round the two products differently.
                with scratch_copy(Policy.current()):
                    one, other = self._probe(first.samples), self._probe(first.samples)
                    size, difference = max(norm(one), norm(other)), norm(one - other)
                if difference > sqrt(batched.rounding) * size:
                    raise UserError(
                        "The loss does not repeat: two products with one vector differ by "
                        f"{100 * difference / size:.2g}%. Call model.eval() to turn dropout off. Put other "
                        "noise in the batch, or seed it inside the loss. If a loader shuffles or augments, "
                        "pass list(loader)."
                    )
        return first

    def _probe(self, samples: float) -> Tensor:
        """Read the batches anew, and return the product with one fixed vector."""
        row = signs(self.space.empty(1), torch.Generator().manual_seed(0))[0]
        (product,) = self._mean(self._graphs(samples), [self.space.unflatten(row)], False)
        self.space.write(product, row)
        return row

    def _graphs_fit(self, budget: float | None) -> bool:
        batched, elements, device = self.batched, self.survey.elements, self.space.device
        if budget is None:
            if len(elements) == 1:  # Every product would need this much anyway.
                return True
            budget = _CPU_BUDGET
            if device.type == "cuda":
                budget = torch.cuda.get_device_properties(device).total_memory / _SHARE_OF_A_GPU
        if budget == float("inf") or budget < len(elements) * self.space.bytes:
            return budget == float("inf")
        # This graph is thrown away, as the hooks that count its bytes turn off autograd's in-place check.
        with batched.seeded_streams(), scratch_copy(Policy.current()):
            batch = next(batch for batch in batched.batches.source if batched.batches.size(batch))
            try:
                with saved_bytes([*batched.weights.values(), *batched.model.parameters.values()]) as saved:
                    batched.graph(batch)
            except RuntimeError:  # torch.func refuses the counting. Any other fault recurs in the product.
                return False
        batches = max(len(elements), sum(elements) / max(1, elements[0]))
        return batches * (saved.total + self.space.bytes) <= budget


def _require_same_count(expected: float, found: float) -> None:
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
