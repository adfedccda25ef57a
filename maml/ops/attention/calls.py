"""PyTorch's attention functions with derivatives of any order, which no fused kernel of its own has."""

import sys
from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maml import torch_private
from maml.ops.attention.formula import attend, attend_in_blocks, is_long
from maml.ops.attention.functions import NAME, attend_on_kernels, pays
from maml.ops.context import Chooser, to_autocast_dtype
from maml.ops.substitution import WRITTEN_OUT, entry_points, gradient_possible, is_dense_float

IN_BLOCKS = f"{WRITTEN_OUT} in blocks of queries, which each derivative recomputes"

_stock_attention = F.scaled_dot_product_attention
_stock_multi_head: Any = F.multi_head_attention_forward


def scaled_dot_product_attention(
    chooser: Chooser,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if torch.jit.is_tracing():
        return NotImplemented
    # Fused kernels draw other dropout masks, and a checkpoint's two passes must draw the same.
    if not dropout_p and not gradient_possible(query, key, value, attn_mask):
        chooser.note(NAME, "stock kernel: no gradient is needed")
        return NotImplemented
    if not all(is_dense_float(t) and t.ndim >= 2 + enable_gqa and t.numel() for t in (query, key, value)):
        return NotImplemented
    causal = 0 if is_causal else None
    if is_causal_bias(type(attn_mask)):
        if is_causal:
            return NotImplemented
        attn_mask, causal = _mask_or_shift(attn_mask, query, key)
    q, k, v, mask = to_autocast_dtype(query, key, value, attn_mask)
    if enable_gqa:
        if q.shape[-3] % k.shape[-3] or q.shape[-3] % v.shape[-3]:
            return NotImplemented
        if k.shape[-3] != v.shape[-3]:
            k, v = _ungrouped(q, k, v)
    fusable = _fusable(q, k, v, mask, dropout_p, enable_gqa)
    # Only the fused kernels take a mask together with `is_causal`.
    if not _valid(q, k, v, mask, dropout_p) or (is_causal and mask is not None and not fusable):
        return NotImplemented
    if not dropout_p and pays(q, k) and (fusable or _broadcast(q, k, v, enable_gqa)):
        with torch_private.unintercepted():
            output = attend_on_kernels(chooser, q, k, v, mask, causal, scale)
        if output is not None:
            # A copy, which the caller may write to.
            return _in_axis_order_of(q, output, copy=True) if fusable else _copy(output)
    if enable_gqa:
        k, v = _ungrouped(q, k, v)
    long = is_long(q.shape[-2], k.shape[-2])
    chooser.note(NAME, IN_BLOCKS if long else WRITTEN_OUT)
    output = (attend_in_blocks if long else attend)(q, k, v, mask, dropout_p, causal, scale)
    return _in_axis_order_of(q, output) if fusable else output


def _ungrouped(q: Tensor, *tensors: Tensor) -> list[Tensor]:
    heads = q.shape[-3]
    return [t if t.shape[-3] == heads else t.repeat_interleave(heads // t.shape[-3], -3) for t in tensors]


def _broadcast(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> bool:
    """Whether the examples and heads fit together. If not, the formula raises stock's error."""
    axes = zip_longest(*(t.shape[: -2 - grouped][::-1] for t in (q, k, v)), fillvalue=1)
    return all(len({*sizes} - {1}) < 2 for sizes in axes)


def is_causal_bias(kind: type) -> bool:
    # Importing that module loads the compiler, and whoever holds such a mask has done so already.
    module = sys.modules.get("torch.nn.attention.bias")
    return module is not None and issubclass(kind, module.CausalBias)


def _mask_or_shift(bias: Any, query: Tensor, key: Tensor) -> tuple[Tensor | None, int | None]:
    """A causal bias of the scores' own size is only a shift of the diagonal. Another may still broadcast."""
    shift = bias.seq_len_kv - bias.seq_len_q if bias.variant.name == "LOWER_RIGHT" else 0
    if (bias.seq_len_q, bias.seq_len_kv) == (query.shape[-2], key.shape[-2]):
        return None, shift
    everything = torch.ones(bias.seq_len_q, bias.seq_len_kv, dtype=torch.bool, device=query.device)
    return everything.tril(shift), None


def _valid(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> bool:
    if not (q.dtype == k.dtype == v.dtype and q.device == k.device == v.device and 0 <= dropout <= 1):
        return False
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        return False
    if mask is None:
        return True
    batch = (a if a != 1 else b for a, b in zip_longest(q.shape[-3::-1], k.shape[-3::-1], fillvalue=1))
    scores = (k.shape[-2], q.shape[-2], *batch)  # Last axis first, as broadcasting counts.
    return (
        mask.dtype in (torch.bool, torch.float32, q.dtype)
        and mask.ndim <= len(scores)
        and all(size in (1, full) for size, full in zip(mask.shape[::-1], scores, strict=False))
    )


def _fusable(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float, grouped: bool) -> bool:
    """Whether stock PyTorch would pick a fused kernel, whose result is laid out like the query."""
    batch = q.shape[: 2 - grouped]
    if not all(t.ndim == 4 and t.shape[: len(batch)] == batch and t.stride(-1) == 1 for t in (q, k, v)):
        return False
    if q.device.type != "cpu":
        return q.dtype != torch.float64
    plain_mask = mask is None or (mask.ndim in (2, 4) and not mask.requires_grad)
    return plain_mask and not dropout and q.shape[-1] == v.shape[-1]


def _in_axis_order_of(query: Tensor, output: Tensor, copy: bool = False) -> Tensor:
    """So that `output.transpose(1, 2).view(...)` works wherever it did."""
    if 0 in query.stride() or (copy and output.stride() == query.stride()):
        return output.clone() if copy else output
    order = [*sorted(range(3), key=lambda axis: -query.stride()[axis]), 3]
    ordered = output.permute(order)
    ordered = _copy(ordered) if copy else ordered.contiguous()
    return ordered.permute([order.index(axis) for axis in range(4)])


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _attention_or_stock(chooser: Chooser, *args: Any, **kwargs: Any) -> Tensor:
    output = scaled_dot_product_attention(chooser, *args, **kwargs)
    return _stock_attention(*args, **kwargs) if output is NotImplemented else output


def multi_head_attention_forward(chooser: Chooser, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's own code, with other globals: a mode sees none of the calls inside a function it handles."""
    stock = _stock_multi_head
    names = stock.__globals__ | {
        "scaled_dot_product_attention": partial(_attention_or_stock, chooser),
        # Otherwise a mode further out would be handed the original function.
        "has_torch_function": lambda tensors: False,
    }
    copy = FunctionType(stock.__code__, names, stock.__name__, stock.__defaults__, stock.__closure__)
    copy.__kwdefaults__ = stock.__kwdefaults__
    output, weights = copy(*args, **kwargs)
    if weights is not None and is_long(*weights.shape[-2:]) and gradient_possible(weights):
        chooser.note(
            "MultiheadAttention",
            "holds the whole score matrix to return the weights. Pass need_weights=False to work in blocks",
        )
    return output, weights


def _encoder_padding_check(chooser: Chooser, src: Tensor, kept: Tensor) -> Any:
    """`TransformerEncoder` asks this on the way to its fast path, which it never takes under a mode."""
    if torch_private.transforms_active():
        return False  # `vmap` has no rule for the question.
    if not gradient_possible(src) and not kept.all():
        chooser.note(
            "TransformerEncoder",
            "padded positions hold the values that they have in training, not the zeros of PyTorch's "
            "inference fast path. Mask them, or run inference outside the policy",
            warn=True,
        )
    return NotImplemented


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    F.scaled_dot_product_attention: scaled_dot_product_attention,
    **entry_points("scaled_dot_product_attention", scaled_dot_product_attention),
    F.multi_head_attention_forward: multi_head_attention_forward,
    **entry_points("_nested_tensor_from_mask_left_aligned", _encoder_padding_check),
}
