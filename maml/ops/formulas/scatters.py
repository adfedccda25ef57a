"""Scatters, max unpooling among them, whose derivatives are wrong in stock PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maml.errors import UserError
from maml.kernels.shape import is_channels_last
from maml.ops.context import Chooser
from maml.ops.substitution import (
    WRITTEN_OUT,
    every_spelling,
    gradient_possible,
    in_forward_mode,
    is_dense,
    is_dense_float,
    with_usual_names,
)


@with_usual_names
def as_strided_scatter(
    chooser: Chooser, input: Tensor, src: Tensor, size: Any, stride: Any, storage_offset: int | None = None
) -> Any:
    """Stock PyTorch gives `input` the gradient of the entries that were overwritten, not of the others."""
    if not is_dense(input) or not gradient_possible(input) or src.shape != tuple(size):
        return NotImplemented
    if not input.is_contiguous() or input.storage_offset():
        raise UserError(
            "PyTorch's gradient of as_strided_scatter is wrong for an input that is a view or is not "
            "contiguous. Pass a contiguous clone."
        )
    chooser.note("as_strided_scatter", WRITTEN_OUT)
    result = input.clone()
    result.as_strided(size, stride, storage_offset).copy_(src)
    return result


def scatter_reduce(chooser: Chooser, *args: Any, **kwargs: Any) -> Any:
    if in_forward_mode() and kwargs.get("reduce", args[4] if len(args) > 4 else None) == "prod":
        raise UserError('PyTorch drops the tangent of scatter_reduce with "prod". Use reverse mode.')
    return NotImplemented


def max_unpool(rank: int, chooser: Chooser, input: Tensor, indices: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Overlapping windows can name one position twice. Stock PyTorch sends its gradient to both."""
    if not is_dense_float(input) or not gradient_possible(input) or input.numel() == 0:
        return NotImplemented
    name = f"max_unpool{rank}d"
    stock = getattr(F, name)(input.detach(), indices, *args, **kwargs)
    chooser.note(name, WRITTEN_OUT)
    targets = indices.flatten(-rank)
    sources = torch.arange(targets.shape[-1], device=targets.device).expand_as(targets)
    last = targets.new_full(stock.flatten(-rank).shape, -1).scatter_reduce(-1, targets, sources, "amax")
    values = input.flatten(-rank).gather(-1, last.clamp(min=0)).masked_fill(last < 0, 0)
    output = values.reshape(stock.shape).to(stock.dtype)
    if stock.ndim == 4 and is_channels_last(stock.shape, stock.stride()):
        return output.movedim(1, -1).contiguous().movedim(-1, 1)  # `vmap` knows no memory formats.
    return output


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(every_spelling("as_strided_scatter"), as_strided_scatter),
    **dict.fromkeys(every_spelling("scatter_reduce"), scatter_reduce),
    **{getattr(F, f"max_unpool{rank}d"): partial(max_unpool, rank) for rank in (1, 2, 3)},
}
