"""The convolution of many tasks that still have the same filters, as in the first inner step.

Channels-last images with tasks folded into the channels are also, with no copy, volumes whose last axis
is the task. One set of filters serves those, in long rows. Only the inner gradient is taken per task.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from maml.kernels.shape import ConvShape, Size
from maml.ops.context import Chooser, requested
from maml.ops.conv.functions import convolve


def convolve_shared(
    chooser: Chooser, x: Tensor, shared: Tensor, per_task: Tensor, stride: Size, padding: Size, dilation: Size
) -> Tensor:
    """`x` is (samples, tasks * channels, height, width), and `per_task` is `shared.expand(tasks, ...)`.

    Gradients go to `per_task`, until one has been taken with `create_graph=True`. From then on, one
    without a graph is the outer gradient, which wants only their sum, and goes straight to `shared`.
    """
    return SharedFilters.apply(x, shared, per_task, chooser, (stride, padding, dilation))


class SharedFilters(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        shared: Tensor,
        per_task: Tensor,
        chooser: Chooser,
        geometry: tuple[Size, Size, Size],
    ) -> Tensor:
        tasks, (stride, padding, dilation) = len(per_task), geometry
        deeper = (*stride, 1), (*padding, 0), (*dilation, 1)
        volumes, filters = _as_volumes(x, tasks), shared.unsqueeze(-1)
        result = torch.conv3d(volumes, filters, None, *deeper)
        y = _as_images(result).contiguous(memory_format=torch.channels_last)
        shape = partial(ConvShape, transposed=False, channels_last=True, dtype=x.dtype, device=x.device)
        ctx.volume = shape(tuple(volumes.shape), tuple(filters.shape), tuple(result.shape), *deeper, 1)
        weight = (tasks * len(shared), *shared.shape[1:])
        ctx.grouped = shape(tuple(x.shape), weight, tuple(y.shape), *geometry, tasks)
        ctx.chooser, ctx.inner_done = chooser, False
        ctx.save_for_backward(x, shared)
        # Autograd forbids in-place writes to a view made out of its sight.
        return y.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, shared), tasks = ctx.saved_tensors, ctx.grouped.groups
        dx = dshared = dtasks = None
        volumes = _as_volumes(dy, tasks)
        if requested(ctx, 0):
            dx = _as_images(
                convolve(ctx.chooser, ctx.volume, "input_gradient", volumes, shared.unsqueeze(-1))
            )
        if ctx.inner_done and not torch.is_grad_enabled():
            total = convolve(ctx.chooser, ctx.volume, "weight_gradient", _as_volumes(x, tasks), volumes)
            dshared = total.squeeze(-1)
        elif requested(ctx, 2):
            dtasks = convolve(ctx.chooser, ctx.grouped, "weight_gradient", x, dy).unflatten(0, (tasks, -1))
            ctx.inner_done = torch.is_grad_enabled()
        return dx, dshared, dtasks, None, None


def _as_volumes(images: Tensor, tasks: int) -> Tensor:
    return images.unflatten(1, (tasks, -1)).movedim(1, -1)


def _as_images(volumes: Tensor) -> Tensor:
    return volumes.movedim(-1, 1).flatten(1, 2)
