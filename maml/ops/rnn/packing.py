"""Packing and padding of sequences under `torch.func` and forward mode, where PyTorch's own raise."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from maml import torch_private
from maml.errors import UserError
from maml.ops.context import Chooser


def descending_counts(tensor: Tensor) -> list[int]:
    """Sorted lengths or batch sizes as a list. Empty if they are invalid."""
    if tensor.ndim != 1 or not tensor.is_cpu or tensor.dtype != torch.int64:
        return []
    try:
        # A tensor made under a transform has no storage for `tolist` to read.
        counts = [int(count) for count in tensor] if torch_private.transforms_active() else tensor.tolist()
    except RuntimeError as error:
        raise UserError(
            "vmap cannot map over the lengths of packed sequences. Use a loop, or padded sequences."
        ) from error
    return counts if all(a >= b for a, b in pairwise([*counts, 1])) else []


def _positions(present: Tensor, device: torch.device) -> Tensor:
    return present.flatten().nonzero().squeeze(1).to(device)


def _pack(chooser: Chooser, input: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    if not torch_private.transformed() or input.ndim < 2:
        return NotImplemented
    x, counts = input.transpose(0, 1) if batch_first else input, descending_counts(lengths)
    if not counts or len(counts) != x.shape[1] or counts[0] > len(x):
        return NotImplemented
    present = torch.arange(counts[0], device="cpu").unsqueeze(1) < lengths
    return x.flatten(0, 1).index_select(0, _positions(present, x.device)), present.sum(1)


def _pad(
    chooser: Chooser,
    data: Tensor,
    batch_sizes: Tensor,
    batch_first: bool,
    padding_value: float,
    total_length: int,
) -> Any:
    sizes = descending_counts(batch_sizes) if torch_private.transformed() else []
    if not sizes or sum(sizes) != len(data) or total_length < len(sizes):
        return NotImplemented
    present = torch.arange(sizes[0], device="cpu") < batch_sizes.unsqueeze(1)
    blank = data.new_full((total_length * sizes[0], *data.shape[1:]), padding_value)
    padded = blank.index_copy(0, _positions(present, data.device), data).unflatten(0, (-1, sizes[0]))
    return padded.transpose(0, 1) if batch_first else padded, present.sum(0)


# Recognised by name and never called. On a PyTorch that lacks one, its own function runs, and raises.
SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    getattr(torch, name): substitute
    for name, substitute in (("_pack_padded_sequence", _pack), ("_pad_packed_sequence", _pad))
    if hasattr(torch, name)
}
