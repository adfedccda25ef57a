"""Rules for the operators whose own rule in `vmap` is wrong. Each docstring names the fault."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from maml.errors import NotBatchable
from maml.ops.substitution import every_spelling, is_in_place, with_usual_names


@with_usual_names
def _select_scatter(axis: Any, func: Any, input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    """`vmap` writes `src` once for each position along `dim`, and each write gets the gradient."""
    if src.shape != input.select(dim, index).shape:
        raise NotBatchable("select_scatter is given a source of another shape")
    start = index % input.shape[dim]
    return torch.slice_scatter(input, src.to(input.dtype).unsqueeze(dim), dim, start, start + 1)


@with_usual_names
def _slice_scatter(
    axis: Any,
    func: Any,
    input: Tensor,
    src: Tensor,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: int = 1,
) -> Any:
    """`vmap` takes the bounds for indices, also where they are negative or beyond the end."""
    return func(input, src, dim, *slice(start, end, step).indices(input.shape[dim]))


@with_usual_names
def _index_fill(axis: Any, func: Any, input: Tensor, dim: int, index: Tensor, value: Any) -> Any:
    """`vmap` reads a tensor `value` that tasks share as a plain number, which gets no gradient."""
    if not isinstance(value, Tensor) or value.ndim or not any(map(axis.is_mapped, (input, index, value))):
        return NotImplemented
    shape = [1] * input.ndim
    if shape:
        shape[dim] = input.shape[dim]
    chosen = torch.zeros(shape, dtype=torch.bool, device=input.device).index_fill(dim, index, True)
    result = torch.where(chosen, value.to(input), input)
    return input.copy_(result) if is_in_place(func) else result


def _indexing(axis: Any, func: Any, tensor: Tensor, key: Any, *value: Any) -> Any:
    """PyTorch reads an index without axes as an integer, and `vmap` as a list, which reorders axes."""
    if not isinstance(key, tuple):
        return NotImplemented
    places = [place for place, part in enumerate(key) if isinstance(part, (Tensor, list, tuple, range))]
    if not places or places[-1] - places[0] < len(places):  # Adjacent list indices reorder no axes.
        return NotImplemented
    scalars = [part for part in key if isinstance(part, Tensor) and part.ndim == 0]
    if len(scalars) < len(places) and any(map(axis.is_mapped, scalars)):
        raise NotBatchable("the model indexes with a task's own number and, apart from it, with a list")
    return NotImplemented


def _by_strides(axis: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
    """`as_strided` assumes the model's own memory layout, and folded tensors have another."""
    if any(map(axis.is_mapped, (*args, *kwargs.values()))):
        raise NotBatchable("the model addresses memory with as_strided")
    return NotImplemented


@with_usual_names
def _lstsq(axis: Any, func: Any, input: Tensor, b: Tensor, *args: Any, **kwargs: Any) -> Any:
    """With a batch of matrices and one matrix `b`, `lstsq` picks its batch axes by the operands' sizes."""
    if 1 < b.ndim < input.ndim and b.shape != input.shape[:-1]:
        raise NotBatchable("lstsq is given a batch of matrices and a right-hand side with fewer axes")
    return NotImplemented


def _embedding(axis: Any, func: Any, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`vmap` joins the tasks' tables, and applies `padding_idx` and the bounds to the joined one."""
    if axis.is_mapped(weight):
        raise NotBatchable("the model calls torch.embedding, where torch.nn.functional.embedding is batched")
    return NotImplemented


RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(every_spelling("select_scatter"), _select_scatter),
    **dict.fromkeys(every_spelling("slice_scatter"), _slice_scatter),
    **dict.fromkeys(every_spelling("index_fill"), _index_fill),
    **dict.fromkeys(every_spelling("as_strided", "as_strided_copy", "as_strided_scatter"), _by_strides),
    torch.linalg.lstsq: _lstsq,
    **dict.fromkeys(every_spelling("embedding"), _embedding),
    Tensor.__getitem__: _indexing,
    Tensor.__setitem__: _indexing,
}
