"""A critic's gradient in its input, kept clear of float16's underflow."""

import torch
from torch import Tensor

from maml.errors import UserError
from maml.ops.context import autocast_enabled, without_autocast
from maml.ops.norm.channelwise import wide_dtype
from maml.torch_private import fx_tracing, gradients_of, guard_value, unwrapped

# float16 loses digits below 2^-14, and most of a gradient's entries lie well below its largest.
_LOWEST_PEAK, _RAISED_PEAK = 2.0**-10, 2.0**-8
# The largest scale is 2^15. One that overflows is divided by 8, and so is 1 after five tries.
_MOST_DOUBLINGS, _TRIES = 15, 5


def input_gradient(scores: Tensor, points: Tensor, *, create_graph: bool) -> Tensor:
    """The gradient of the scores' sum, in at least float32.

    In float16, a gradient too small for that format is taken again from scaled scores. The scale is no
    larger than needed, since the penalty's own backward pass is divided by it. A `GradScaler`'s scale
    would cancel itself there.
    """
    device = points.device
    autocast = autocast_enabled(device)
    half = torch.float16 in (scores.dtype, points.dtype, autocast and torch.get_autocast_dtype(device.type))

    def weighted_by(weights: Tensor) -> Tensor:
        gradient = None
        if scores.requires_grad:
            # Autocast would also narrow the backward pass of what the critic chose to keep wide.
            with without_autocast(device):
                (gradient,) = gradients_of([scores], [points], [weights], create_graph or half, create_graph)
        if gradient is None:
            raise UserError(
                "The critic's scores do not depend on its input. Look for detach() or no_grad() in it."
            )
        return gradient.to(wide_dtype(gradient))

    def at_scale(scale: Tensor) -> Tensor:
        return weighted_by(torch.empty_like(scores).copy_(scale)) / scale

    gradient = weighted_by(torch.ones_like(scores))
    if not half:
        return gradient
    peak = gradient.detach().abs().max()
    small, may_look = peak < _LOWEST_PEAK, not fx_tracing()
    if may_look and guard_value(unwrapped(small).any(), False):  # A batch of tasks has a flag for each.
        return gradient
    # A compiled call replays what follows for any gradient, so tensors choose the scale, and not Python.
    # A power of two changes no digits.
    powers = peak.new_full((_MOST_DOUBLINGS,), 2).cumprod(0)
    scale = powers.masked_fill(~small | (peak * powers >= 2 * _RAISED_PEAK), 1).max()
    for _ in range(_TRIES):
        gradient = at_scale(scale)
        done = gradient.isfinite().all() | (scale == 1)
        if may_look and guard_value(unwrapped(done).all()):
            return gradient
        scale = torch.where(done, scale, (scale / 8).clamp(min=1))  # A hidden layer's gradient overflowed.
    return at_scale(scale)
