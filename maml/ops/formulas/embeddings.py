"""`embedding_bag` as a look-up and a reduction, and the one embedding option with no second derivative."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maml import torch_private
from maml.ops.context import Chooser
from maml.ops.formulas.first_order import first_order_only
from maml.ops.substitution import WRITTEN_OUT, call_on, detached, gradient_possible, is_dense_float, widened


def _renormalize(weight: Tensor, input: Tensor, max_norm: float | None, norm_type: float) -> None:
    if max_norm is not None:
        torch.embedding_renorm_(weight.detach(), input, max_norm, norm_type)


def _scaled_by_frequency(chooser: Chooser, name: str, weight: Tensor) -> Tensor:
    if torch_private.forward_mode_active():
        return weight
    chooser.note(name, "first derivative only: scale_grad_by_freq")
    return first_order_only(
        weight,
        f"{name} with scale_grad_by_freq=True has no second derivative, because its rescaled gradient is "
        "not the derivative of the loss. Set scale_grad_by_freq=False, freeze the table, or use a "
        "first-order method.",
    )


def embedding(
    chooser: Chooser,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if not scale_grad_by_freq or sparse or not gradient_possible(weight):
        return NotImplemented
    _renormalize(weight, input, max_norm, norm_type)
    weight = _scaled_by_frequency(chooser, "embedding", weight)
    return F.embedding(input, weight, padding_idx, scale_grad_by_freq=True)


def embedding_bag(
    chooser: Chooser,
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    factors = per_sample_weights
    if not is_dense_float(weight) or not gradient_possible(weight, factors):
        return NotImplemented
    if input.is_nested and input.ndim == 2 and (factors is None or factors.is_nested):
        jagged: Any = input
        input, offsets, include_last_offset = jagged.values(), jagged.offsets(), True
        factors = None if factors is None else factors.values()
    if not _valid(input, weight, offsets, mode, sparse, factors, padding_idx):
        return NotImplemented
    _renormalize(weight, input, max_norm, norm_type)
    settings = (None, norm_type, scale_grad_by_freq, mode, sparse, factors, include_last_offset, padding_idx)
    if scale_grad_by_freq:
        return F.embedding_bag(
            input, _scaled_by_frequency(chooser, "embedding_bag", weight), offsets, *settings
        )
    if torch_private.transforms_active():
        sparse = False  # `torch.func` has no sparse gradients.
    elif not torch_private.fx_tracing():  # A graph would keep this call.
        call_on(detached, F.embedding_bag, input, weight, offsets, *settings)  # Rejects bad offsets.
    chooser.note("embedding_bag", WRITTEN_OUT)

    indices = input.reshape(-1)
    bags, count = _bag_of_each_entry(input, offsets, include_last_offset)
    if padding_idx is not None:
        bags = bags.masked_fill(indices == padding_idx % weight.shape[0], count)
    # Unlike `embedding`, `index_select` checks its bounds task by task under `vmap`.
    rows = (
        F.embedding(indices, weight, padding_idx, sparse=True) if sparse else weight.index_select(0, indices)
    )
    rows = widened(rows) if factors is None else widened(rows) * factors.reshape(-1, 1)
    return _reduce(rows, bags, count + 1, mode)[:count].to(weight.dtype)


def _valid(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None,
    mode: str,
    sparse: bool,
    factors: Tensor | None,
    padding_idx: int | None,
) -> bool:
    return (
        weight.ndim == 2
        and input.dtype in (torch.int32, torch.int64)
        and (input.ndim == 2 if offsets is None else input.ndim == offsets.ndim == 1)
        and (mode in ("sum", "mean") or (mode == "max" and not sparse))
        and (factors is None or (mode == "sum" and factors.shape == input.shape))
        and (padding_idx is None or -weight.shape[0] <= padding_idx < weight.shape[0])
    )


def _bag_of_each_entry(
    input: Tensor, offsets: Tensor | None, include_last_offset: bool
) -> tuple[Tensor, int]:
    """Each entry's bag, and the number of bags. Entries of no bag go to an extra one, to be thrown away."""
    size = input.shape[0]
    if offsets is None:
        return torch.arange(size, device=input.device).repeat_interleave(input.shape[1]), size
    starts = offsets.long()
    opened = starts.new_zeros(size + 1).scatter_add(0, starts, torch.ones_like(starts))
    return opened.cumsum(0)[:-1] - 1, offsets.shape[0] - include_last_offset


def _reduce(rows: Tensor, bags: Tensor, count: int, mode: str) -> Tensor:
    """One row per bag, of zeros where the bag is empty."""
    zeros, index = rows.new_zeros(count, rows.shape[1]), bags.unsqueeze(1).expand_as(rows)
    if mode == "max":
        values, size = rows.detach(), rows.shape[0]
        largest = zeros.scatter_reduce(0, index, values, "amax", include_self=False)
        # Of equal entries the first gets the gradient, as in stock PyTorch.
        position = torch.arange(size, device=rows.device).unsqueeze(1)
        candidates = torch.where(values < largest.gather(0, index), size, position)
        first = index.new_full(zeros.shape, size).scatter_reduce(0, index, candidates, "amin")
        return F.pad(rows, (0, 0, 0, 1)).gather(0, first)
    totals = zeros.scatter_add(0, index, rows)
    if mode == "sum":
        return totals
    sizes = bags.new_zeros(count).scatter_add(0, bags, torch.ones_like(bags))
    return totals / sizes.clamp(min=1).unsqueeze(1)


SUBSTITUTES: dict[Any, Callable[..., Any]] = {F.embedding: embedding, F.embedding_bag: embedding_bag}
