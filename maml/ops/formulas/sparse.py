"""Sparse tensors whose values are learnt.

Stock PyTorch reads the values of a sparse gradient outside autograd's graph, so a second derivative lacks
every term that passes through them. Putting values into a pattern and reading them out are linear, and each
is the other's derivative. Both stay stock calls here, with a hook that redoes the gradient inside the graph.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from maml import torch_private
from maml.ops.context import Chooser
from maml.ops.substitution import (
    WRITTEN_OUT,
    call_on,
    entry_points,
    gradient_possible,
    is_dense,
    with_usual_names,
)

_REDONE = "the gradient of the values stays in the graph"
_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


def _is_learnt(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.layout not in _LAYOUTS or not torch.is_grad_enabled():
        return False
    return value.requires_grad or bool(torch_private.nodes_of(value))


def _with_gradient(result: Tensor, gradient_from: Callable[[Tensor], Tensor]) -> Tensor:
    """`result`, whose operator has one operand. Its gradient comes from this function if it needs a graph."""

    def redo(gradients: tuple[Tensor | None, ...], incoming: tuple[Tensor | None, ...]) -> Any:
        if not torch.is_grad_enabled() or gradients[0] is None or incoming[0] is None:
            return None
        return gradient_from(incoming[0]), *gradients[1:]

    for node in torch_private.nodes_of(result):
        node.register_hook(redo)
    return result


def _built(sparse: Tensor) -> Tensor:
    """For a constructor's result."""
    return _with_gradient(sparse, partial(_read_at, sparse.detach()))


def _values(sparse: Tensor) -> Tensor:
    return _with_gradient(sparse.values(), partial(_put_into, sparse.detach()))


def _put_into(pattern: Tensor, values: Tensor) -> Tensor:
    settings: dict[str, Any] = {"size": pattern.shape, "check_invariants": False}
    if pattern.is_sparse:
        return _built(torch.sparse_coo_tensor(pattern.indices(), values, is_coalesced=True, **settings))
    if pattern.layout in (torch.sparse_csr, torch.sparse_bsr):
        indices = pattern.crow_indices(), pattern.col_indices()
    else:
        indices = pattern.ccol_indices(), pattern.row_indices()
    return _built(
        torch.sparse_compressed_tensor(*indices, values.contiguous(), layout=pattern.layout, **settings)
    )


def _read_at(pattern: Tensor, source: Tensor) -> Tensor:
    """The entries of `source` at the places of the pattern's values, in their order."""
    if not pattern.is_sparse:
        # Through a dense matrix, as stock's gradient of a compressed layout goes.
        shape = pattern.values().shape
        numbers = torch.arange(1, shape.numel() + 1, device=pattern.device).view(shape)
        owners = _put_into(pattern, numbers).to_dense().flatten()
        entries = source.to_dense().flatten()
        return entries.new_zeros(shape.numel() + 1).index_add(0, owners, entries)[1:].view(shape)
    places = torch_private.sparse_indices(pattern)
    if source.layout == torch.strided:
        return source[tuple(places)]
    source = source.to_sparse_coo().coalesce()
    wanted, present = _flat(places, pattern.shape), _flat(source.indices(), pattern.shape)
    found = torch.searchsorted(present, wanted)
    # A last row of zeros stands for the places that `source` lacks.
    values = _values(source)
    values = torch.cat((values, values.new_zeros(1, *values.shape[1:])))
    return values[found.masked_fill(~torch.isin(wanted, present), len(present))]


def _flat(indices: Tensor, shape: Sequence[int]) -> Tensor:
    flat = indices.new_zeros(indices.shape[1])
    for index, size in zip(indices, shape, strict=False):
        flat = flat * size + index
    return flat


def construct(stock: Callable[..., Tensor], chooser: Chooser, /, *args: Any, **kwargs: Any) -> Tensor:
    sparse = stock(*args, **kwargs)
    if not _is_learnt(sparse):
        return sparse
    chooser.note(stock.__name__, _REDONE)
    return _built(sparse)


def values(chooser: Chooser, sparse: Tensor) -> Any:
    if not _is_learnt(sparse):
        return NotImplemented
    chooser.note("values of a sparse tensor", _REDONE)
    return _values(sparse)


def product(stock: Callable[..., Tensor], chooser: Chooser, /, *args: Any, **kwargs: Any) -> Any:
    """A CSR matrix times a dense one. Stock PyTorch can differentiate that twice only in the COO layout."""
    given = (*args, *kwargs.values())
    sparse = [value for value in given if isinstance(value, Tensor) and not is_dense(value)]
    if len(sparse) != 1 or sparse[0].layout != torch.sparse_csr or not _is_learnt(sparse[0]):
        return NotImplemented
    if any(isinstance(value, str) for value in given):  # A reduction, which needs CSR.
        return NotImplemented
    chooser.note("sparse product", "in the COO layout")
    return call_on(
        lambda value: value.to_sparse_coo() if value is sparse[0] else value, stock, *args, **kwargs
    )


def sparse_mask(chooser: Chooser, input: Tensor, mask: Tensor) -> Any:
    if not (is_dense(input) and mask.is_sparse and mask.is_coalesced() and gradient_possible(input)):
        return NotImplemented
    chooser.note("sparse_mask", WRITTEN_OUT)
    pattern = input.detach().sparse_mask(mask.detach())
    return _put_into(pattern, _read_at(pattern, input))


def _lines(sparse: Tensor, dim: int) -> Tensor:
    """For each value of a COO tensor, a number that it shares with those in its line along `dim`."""
    others = [axis for axis in range(sparse.sparse_dim()) if axis != dim]
    places = _flat(sparse.indices()[others], [sparse.shape[axis] for axis in others])
    return torch.searchsorted(places.sort().values, places)


@with_usual_names
def softmax(log: bool, chooser: Chooser, input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """Over the entries that are present. Stock PyTorch has no second derivative."""
    if not _is_learnt(input) or not input.is_sparse or not -input.ndim <= dim < input.ndim:
        return NotImplemented
    chooser.note("sparse softmax", WRITTEN_OUT)
    input, dim = input.to(dtype or input.dtype).coalesce(), dim % input.ndim
    x = _values(input)
    if dim >= input.sparse_dim():
        x = x.log_softmax(dim - input.sparse_dim() + 1)
    else:
        lines = _lines(input.detach(), dim)
        spread = lines.view(-1, *[1] * input.dense_dim()).expand_as(x)
        x = x - x.detach().scatter_reduce(0, spread, x.detach(), "amax", include_self=False)[lines]
        x = x - torch.zeros_like(x).index_add(0, lines, x.exp())[lines].log()
    return _put_into(input.detach(), x if log else x.exp())


@with_usual_names
def sum_over(chooser: Chooser, input: Tensor, dim: Any = None, dtype: torch.dtype | None = None) -> Any:
    """`torch.sparse.sum` along some axes, which has no second derivative in stock PyTorch."""
    if not _is_learnt(input) or not input.is_sparse or not isinstance(dim, (int, tuple, list)):
        return NotImplemented
    stock = torch.sparse.sum(input.detach(), dim, dtype)
    chooser.note("sparse sum", WRITTEN_OUT)
    input, first = input.to(stock.dtype).coalesce(), input.sparse_dim()
    axes = [axis % input.ndim for axis in ([dim] if isinstance(dim, int) else dim)]
    x = _values(input)
    if dense := [axis - first + 1 for axis in axes if axis >= first]:
        x = x.sum(dense)
    if not stock.is_sparse:
        return x.sum(0)
    kept = input.indices()[[axis for axis in range(first) if axis not in axes]]
    return _built(torch.sparse_coo_tensor(kept, x, stock.shape, check_invariants=False)).coalesce()


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    Tensor.values: values,
    Tensor.sparse_mask: sparse_mask,
    **{stock: partial(product, stock) for stock in (torch.sparse.mm, torch.sparse.addmm)},
    torch.sparse.softmax: partial(softmax, False),
    torch.sparse.log_softmax: partial(softmax, True),
    **entry_points("_sparse_sum", sum_over),
}
for _layout in ("coo", "csr", "csc", "bsr", "bsc", "compressed"):
    _stock = getattr(torch, f"sparse_{_layout}_tensor")
    SUBSTITUTES[_stock] = partial(construct, _stock)
