"""Max unpooling, right also where pooling windows overlap.

Such windows can name one position twice. Only one value is written there, but stock PyTorch sends the
position's gradient to both, which is wrong from the first derivative on.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maml.kernels.shape import is_channels_last
from maml.ops.chooser import Chooser
from maml.ops.substitution import WRITTEN_OUT, gradient_possible, is_dense_float


def max_unpool(rank: int, chooser: Chooser, input: Tensor, indices: Tensor, *args: Any, **kwargs: Any) -> Any:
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
    getattr(F, f"max_unpool{rank}d"): partial(max_unpool, rank) for rank in (1, 2, 3)
}
