"""Scaled dot-product attention from ordinary operators. No fused kernel has a second derivative."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from maml.ops.autocast import without_autocast
from maml.ops.substitution import widened


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> Tensor:
    """softmax(scale query key^T + mask) value. A query that may see no key gets zeros."""
    q, k, v = widened(query), widened(key), widened(value)
    with without_autocast(query.device):
        scores = (q * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)) @ k.mT
        bias, blind = _bias(mask, causal, scores), None
        if bias is not None and mask is not None:
            # Unmask such rows and clear them afterwards: a softmax of nothing has NaN derivatives.
            blind = bias.isneginf().all(-1, keepdim=True)
            bias = bias.masked_fill(blind, 0)
        weights = (scores if bias is None else scores + bias).softmax(-1)
        output = (F.dropout(weights, dropout) if dropout else weights) @ v
        return (output if blind is None else output.masked_fill(blind, 0)).to(query.dtype)


def _bias(mask: Tensor | None, causal: bool, scores: Tensor) -> Tensor | None:
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf)
    bias = None if mask is None else mask.to(scores.dtype)
    if not causal:
        return bias
    future = torch.full(scores.shape[-2:], -math.inf, dtype=scores.dtype, device=scores.device).triu(1)
    return future if bias is None else bias + future
