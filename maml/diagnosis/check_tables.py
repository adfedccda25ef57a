"""Find the rows of embedding tables that finite differences must not move.

A padding row is a constant, which gets no gradient although the output depends on it. A row at `max_norm`
is rescaled outside autograd.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_NEARLY = 0.99


class FixedRows(TorchFunctionMode):
    """Marks the entries of `leaves` that such rows are made of."""

    def __init__(self, leaves: list[Tensor]) -> None:
        super().__init__()
        self.leaves = leaves
        self.masks = [torch.zeros_like(leaf, dtype=torch.bool) for leaf in leaves]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.embedding, F.embedding_bag):  # These hand their settings over as keywords.
            self._mark(args[1], kwargs.get("padding_idx"), kwargs.get("max_norm"), kwargs.get("norm_type", 2))
        elif func in (torch.embedding, torch.ops.aten.embedding, torch.ops.aten.embedding.default):
            given = dict(zip(("weight", "indices", "padding_idx"), args, strict=False)) | kwargs
            if given.get("padding_idx", -1) >= 0:
                self._mark(given["weight"], given["padding_idx"], None, 2)
        return func(*args, **kwargs)

    def _mark(self, table: Tensor, padding: int | None, max_norm: float | None, order: float) -> None:
        if (padding is None and max_norm is None) or not (table.requires_grad and torch.is_grad_enabled()):
            return
        fixed = torch.zeros_like(table)
        if padding is not None:
            fixed[padding] = 1
        if max_norm is not None:
            fixed[table.detach().norm(order, dim=1) > _NEARLY * max_norm] = 1
        sources = torch.autograd.grad(table, self.leaves, fixed, retain_graph=True, materialize_grads=True)
        for mask, source in zip(self.masks, sources, strict=True):
            mask |= source.to_dense() != 0
