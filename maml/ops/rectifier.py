"""ReLU and leaky ReLU without the second derivative, which is zero.

Stock PyTorch fills a tensor with those zeros and adds it to the input's gradient. Leaving them out
could make `autograd.grad` call a tensor unused, so this serves only where the library is the caller.
"""

from typing import Any

import torch
from torch import Tensor

_relu_backward = torch.ops.aten.threshold_backward.default
_leaky_backward = torch.ops.aten.leaky_relu_backward.default


def rectify(x: Tensor, slope: float, *, overwrite: bool) -> Tensor:
    """With `overwrite`, `x` must be a fresh result that nothing else will read. `slope` is 0 or more."""
    return Rectifier.apply(x, slope, overwrite)


class Rectifier(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slope: float, overwrite: bool) -> Tensor:
        if slope:
            y = torch.nn.functional.leaky_relu(x, slope, overwrite)
        else:
            y = x.relu_() if overwrite else x.relu()
        if overwrite:
            ctx.mark_dirty(x)
        # What stock PyTorch saves, so that the same in-place writes stay allowed.
        ctx.save_for_backward(x if slope else y)
        ctx.slope = slope
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None, None]:
        signs = ctx.saved_tensors[0].detach()
        dx = _leaky_backward(g, signs, ctx.slope, False) if ctx.slope else _relu_backward(g, signs, 0)
        return dx, None, None
