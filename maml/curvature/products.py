"""Products with the mean of the batches' matrices, from kept graphs or from one batch at a time."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from maml.curvature.basis import signs
from maml.curvature.batched_loss import BatchedLoss
from maml.curvature.graphs import Graph, summed
from maml.curvature.survey import require_same_count, survey
from maml.errors import UserError
from maml.functional.profiling import saved_bytes
from maml.functional.weights import Tensors
from maml.ops.norm.channelwise import wide_dtype
from maml.policy.policy import Policy, scratch_copy

Progress = Callable[[], Any]

_CPU_BUDGET = 256 * 2**20
_SHARE_OF_A_GPU = 8
# Limits on a group of vectors that share one pass over the batches.
_GROUP_BYTES = 128 * 2**20
_LARGEST_GROUP = 16


class Products:
    def __init__(self, batched: BatchedLoss, memory_budget: float | None) -> None:
        self.batched, self.space = batched, batched.space
        self.survey = survey(batched, self._probe)
        self.keeps_graphs = self._graphs_fit(memory_budget)
        self.group = max(1, min(_LARGEST_GROUP, _GROUP_BYTES // max(1, self.space.bytes)))
        batched.record_state()
        self._kept: list[tuple[float, Graph]] = []

    def multiply(self, vectors: list[Tensors]) -> list[Tensors]:
        """The matrix times each vector. A sum over batches may have a wider dtype than the parameters."""
        samples = self.survey.samples
        with nullcontext() if self._kept else self.batched.seeded_streams():
            if self.keeps_graphs and not self._kept:
                self._kept = list(self._graphs(samples))
            return self._mean(
                iter(self._kept) if self._kept else self._graphs(samples), vectors, bool(self._kept)
            )

    def multiply_rows(self, rows: Tensor, out: Tensor, progress: Progress | None = None) -> Tensor:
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
                if progress is not None:
                    progress()
        return out

    def _graphs(self, samples: float) -> Iterator[tuple[float, Graph]]:
        """Each batch's share of the samples, and its graph."""
        batches, seen = self.batched.batches, 0.0
        for batch in batches.source:
            if size := batches.size(batch):
                seen += size
                yield size / samples, self.batched.graph(batch)
        require_same_count(samples, seen)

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

    def _probe(self, samples: float) -> Tensor:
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
