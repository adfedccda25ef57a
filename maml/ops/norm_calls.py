"""PyTorch's normalisation functions, with their signatures, on `maml.ops.batch_norm`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maml.ops.batch_norm import Running, normalize
from maml.ops.chooser import Chooser


def batch_norm(
    chooser: Chooser,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    # With running statistics the layer is affine, and stock PyTorch is right at any order.
    if not training or input.ndim < 2 or input.numel() <= input.shape[1] or eps <= 0:
        return NotImplemented
    per_channel = [t for t in (running_mean, running_var, weight, bias) if t is not None]
    if any(t.shape != input.shape[1:2] for t in per_channel) or not input.is_floating_point():
        return NotImplemented
    chooser.note("batch_norm", "closed-form derivatives")
    return normalize(input, weight, bias, eps, Running(running_mean, running_var, momentum))


def _aten_batch_norm(
    chooser: Chooser,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    return batch_norm(chooser, input, running_mean, running_var, weight, bias, training, momentum, eps)


SUBSTITUTES: dict[Any, Callable[..., Any]] = {F.batch_norm: batch_norm, torch.batch_norm: _aten_batch_norm}
