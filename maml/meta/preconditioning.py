"""Meta-Curvature (Park and Oliva 2019): learnt matrices that multiply an inner gradient along its axes."""

from math import prod

import torch
from torch import Tensor

from maml.ops.autocast import without_autocast

# A longer axis, such as a vocabulary, gets a diagonal.
_LONGEST_DENSE = 1024


def identity_factors(parameter: Tensor) -> list[Tensor]:
    """For the output axis, the input axis and the kernel. A vector gets one factor per element."""
    if parameter.ndim < 2:
        return [torch.ones_like(parameter)]
    sizes = [*parameter.shape[:2], *([prod(parameter.shape[2:])] if parameter.ndim > 2 else [])]
    return [
        parameter.new_ones(size) if size > _LONGEST_DENSE else parameter.new_ones(size).diag()
        for size in sizes
    ]


def precondition(gradient: Tensor, factors: list[Tensor], task_axes: int) -> Tensor:
    if len(factors) == 1:
        return gradient * factors[0]
    # The weights keep their precision under autocast, so their update does too.
    with without_autocast(gradient.device):
        result = gradient.reshape(*gradient.shape[:task_axes], *(len(factor) for factor in factors))
        for axis, factor in enumerate(factors, task_axes):
            last = result.movedim(axis, -1)
            result = (last * factor if factor.ndim == 1 else last @ factor.mT).movedim(-1, axis)
    return result.reshape(gradient.shape)
