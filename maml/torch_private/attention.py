"""The vendor's fused attention kernels, whose log-sums no public function gives.

Their self-test is `maml.ops.attention.vendor`, which compares each with the closed form on the user's own
device before its first use, and falls back to that form.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

_aten: Any = torch.ops.aten


class FusedAttention(NamedTuple):
    """`bias` is an additive mask or None. `lse` may have further axes of size one, or be padded."""

    name: str
    #: (q, k, v, bias, causal, scale) -> out, lse, ...
    forward: Callable[..., Any]
    #: (g, q, k, v, out, lse, bias, causal, scale) -> dq, dk, dv, ...
    backward: Callable[..., Any]


def _cpu(q: Tensor, k: Tensor, v: Tensor, bias: Any, causal: bool, scale: float) -> Any:
    kernel = _aten._scaled_dot_product_flash_attention_for_cpu.default
    return kernel(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)


def _cpu_backward(*args: Any) -> Any:
    *tensors, bias, causal, scale = args
    kernel = _aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    return kernel(*tensors, 0.0, causal, attn_mask=bias, scale=scale)


def _flash(q: Tensor, k: Tensor, v: Tensor, bias: None, causal: bool, scale: float) -> Any:
    return _aten._scaled_dot_product_flash_attention.default(q, k, v, 0.0, causal, scale=scale)


def _flash_backward(*args: Any) -> Any:
    g, q, k, v, out, lse, _, causal, scale = args
    # Without dropout, no kernel reads its random state.
    state, lengths = q.new_empty(2, dtype=torch.uint64), (None, None, q.shape[2], k.shape[2])
    kernel = _aten._scaled_dot_product_flash_attention_backward.default
    return kernel(g, q, k, v, out, lse, *lengths, 0.0, causal, state, state, scale=scale)


def _efficient(q: Tensor, k: Tensor, v: Tensor, bias: Any, causal: bool, scale: float) -> Any:
    return _aten._scaled_dot_product_efficient_attention.default(
        q, k, v, bias, True, 0.0, causal, scale=scale
    )


def _efficient_backward(*args: Any) -> Any:
    g, q, k, v, out, lse, bias, causal, scale = args
    # The kernel takes the result's strides for granted.
    out = out.transpose(1, 2).contiguous().transpose(1, 2)
    state, wanted = q.new_empty((), dtype=torch.int64), (True, True, True, False)
    kernel = _aten._scaled_dot_product_efficient_attention_backward.default
    return kernel(g, q, k, v, bias, out, lse, state, state, 0.0, wanted, causal, scale=scale)


def _cudnn(q: Tensor, k: Tensor, v: Tensor, bias: None, causal: bool, scale: float) -> Any:
    return _aten._scaled_dot_product_cudnn_attention.default(q, k, v, None, True, 0.0, causal, scale=scale)


def _cudnn_backward(*args: Any) -> Any:
    g, q, k, v, out, lse, _, causal, scale = args
    state, lengths = q.new_empty((), dtype=torch.int64), (None, None, q.shape[2], k.shape[2])
    kernel = _aten._scaled_dot_product_cudnn_attention_backward.default
    return kernel(g, q, k, v, out, lse, state, state, None, *lengths, 0.0, causal, scale=scale)


CPU_ATTENTION = FusedAttention("PyTorch's flash kernel for CPUs", _cpu, _cpu_backward)
FLASH_ATTENTION = FusedAttention("the flash kernel", _flash, _flash_backward)
EFFICIENT_ATTENTION = FusedAttention("the memory-efficient kernel", _efficient, _efficient_backward)
CUDNN_ATTENTION = FusedAttention("cuDNN", _cudnn, _cudnn_backward)


def prefers_cudnn_attention(q: Tensor, k: Tensor, causal: bool) -> bool:
    """Whether stock PyTorch would give such a call to cuDNN. Fallback: no."""
    try:
        choice = torch._fused_sdp_choice(q, k, k, None, 0.0, causal, enable_gqa=q.shape[1] != k.shape[1])
    except (AttributeError, RuntimeError, TypeError):
        return False
    return bool(choice == SDPBackend.CUDNN_ATTENTION.value)
