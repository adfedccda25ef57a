"""A critic's gradient in its input, kept clear of float16's underflow."""

import math

import torch
from torch import Tensor

from maml.errors import UserError
from maml.ops.context import autocast_enabled, without_autocast
from maml.ops.norm.channelwise import wide_dtype

# float16 loses digits below 2^-14, and most of a gradient's entries lie well below its largest.
_LOWEST_PEAK, _RAISED_PEAK = 2.0**-10, 2.0**-8
_LARGEST_SCALE = 2.0**15


def input_gradient(scores: Tensor, points: Tensor, *, create_graph: bool) -> Tensor:
    """The gradient of the scores' sum, in at least float32.

    In float16, a gradient too small for that format is taken again from scaled scores. The scale is no
    larger than needed, since the penalty's own backward pass is divided by it. A `GradScaler`'s scale
    would cancel itself there.
    """
    device = points.device
    autocast = autocast_enabled(device)
    half = torch.float16 in (scores.dtype, points.dtype, autocast and torch.get_autocast_dtype(device.type))

    def at_scale(scale: float) -> Tensor:
        gradient = None
        if scores.requires_grad:
            # Autocast would also narrow the backward pass of what the critic chose to keep wide.
            with without_autocast(device):
                (gradient,) = torch.autograd.grad(
                    scores,
                    points,
                    torch.full_like(scores, scale),
                    retain_graph=create_graph or half,
                    create_graph=create_graph,
                    allow_unused=True,
                )
        if gradient is None:
            raise UserError(
                "The critic's scores do not depend on its input. Look for detach() or no_grad() in it."
            )
        return gradient.to(wide_dtype(gradient))

    gradient = at_scale(1)
    if half and (peak := gradient.detach().abs().max().item()) < _LOWEST_PEAK:
        # A power of two changes no digits.
        scale = 2.0 ** math.ceil(math.log2(_RAISED_PEAK / max(peak, _RAISED_PEAK / _LARGEST_SCALE)))
        while scale > 1:
            if (scaled := at_scale(scale)).isfinite().all():
                return scaled / scale
            scale /= 8  # A hidden layer's gradient has overflowed.
    return gradient
