"""Attention on kernels: the vendor's for the result and the first derivative, the policy's for the second.

Where no vendor's kernel applies, the closed form stands in. A third derivative, or one that something has to
follow operator by operator, comes from `formula.py`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maml import torch_private
from maml.kernels.layout import KNOWN_DEVICES
from maml.kernels.shape import AttentionShape
from maml.ops.attention import closed_form, vendor
from maml.ops.attention.formula import derivative_in_blocks, is_long
from maml.ops.context import Chooser, without_autocast
from maml.ops.substitution import is_checkpointed_without_tangents

NAME = "scaled_dot_product_attention"
CLOSED_FORM = "closed form in blocks"
HIGHER_ORDER = "written out in blocks, for a third derivative or a backward pass under a transform"
# Up to this many scores for each head, a CPU is quicker to hold them than to recompute them.
_MOST_HELD_CPU_SCORES = 128 * 128
# Beside a mask's value of this size, a log-sum in float32 still has four good digits.
_LARGEST_BIAS = 1024


def pays(q: Tensor, k: Tensor) -> bool:
    """Whether kernels are worth more than the formula, on this device and for these lengths."""
    if q.device.type not in KNOWN_DEVICES or torch_private.fx_tracing():
        return False
    queries, keys = q.shape[-2], k.shape[-2]
    if q.is_cpu:
        return is_long(queries, keys, _MOST_HELD_CPU_SCORES)
    return q.dtype != torch.float64 or is_long(queries, keys)


def attend_on_kernels(chooser: Chooser, *args: Any) -> Tensor | None:
    """Takes `q`, `k`, `v`, the mask, `causal` and the scale. None if the formula must take the call.

    Nobody may write to the result, which is saved. Keys and values may have fewer heads than the queries.
    """
    if not torch_private.transformed():
        return _attend(chooser, *args)
    if not (kinds := set(torch_private.transform_kinds())):
        plain = torch_private.have_plain_memory(*args[:4]) and is_checkpointed_without_tangents(*args[:4])
        return _attend(chooser, *args) if plain else None
    if kinds != {"Vmap"}:
        return None
    # The mapped axis becomes one more of the batch.
    level: Any = torch_private.vmap_level()
    rank = max(t.ndim for t in args[:4] if t is not None)
    unwrapped: Any = [(t, None) if t is None else torch_private.unwrap_batched(t, level) for t in args[:4]]
    with torch_private.outside_transform():
        wholes = [
            t if axis is None else t.movedim(axis, 0)[(slice(None), *(None,) * (max(rank, 3) + 1 - t.ndim))]
            for t, axis in unwrapped
        ]
        out = attend_on_kernels(chooser, *wholes, *args[4:])
        if out is None or all(axis is None for _, axis in unwrapped):
            return out
        out = out.squeeze(1) if rank < 3 else out
    return torch_private.wrap_batched(out, 0, level)


def _attend(
    chooser: Chooser, q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: int | None, scale: float | None
) -> Tensor | None:
    if not torch_private.have_plain_memory(q, k, v, mask) or torch_private.replaying_operators():
        return None
    if mask is not None:
        if mask.requires_grad or mask.device != q.device:
            return None
        if 0 in mask.stride():  # A kernel would copy all of an expanded mask.
            mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
        if mask.is_floating_point() and not _keeps_log_sums(mask, causal):
            return None
        # Stock PyTorch saves a copy, so a decoder may go on writing. A long, dense one would cost too much.
        if mask.dtype == torch.bool and (mask.numel() <= k.numel() or not is_long(q.shape[-2], k.shape[-2])):
            mask = mask.clone()
    return _attend_in_four_axes(chooser, q, k, v, mask, causal, scale)


def _keeps_log_sums(mask: Tensor, causal: int | None) -> bool:
    """False where a row may have only values such as -1e9, whose sum no kernel could tell from one term."""
    if mask.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    largest = mask if causal is not None or not mask.ndim else mask.amax(-1)
    return torch_private.guard_value(largest.nan_to_num(neginf=0).abs().amax() <= _LARGEST_BIAS)


def _attend_in_four_axes(
    chooser: Chooser, q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: int | None, scale: float | None
) -> Tensor | None:
    rank = max(q.ndim, k.ndim, v.ndim, 0 if mask is None else mask.ndim)
    axes = max(rank, 4)
    given: tuple[Any, ...] = q, k, v, mask
    q, k, v, mask = (t if t is None or t.ndim == axes else t[(None,) * (axes - t.ndim)] for t in given)
    sizes = [t.shape[:-2] for t in (q, k, v, mask) if t is not None]
    *batch, heads = map(max, *sizes)
    key_heads = max(k.shape[-3], v.shape[-3])
    q = _flat(q, batch, heads)
    k, v = _flat(k, batch, key_heads), _flat(v, batch, key_heads)
    kind: Any = "none"
    if mask is not None:
        kind = "additive" if mask.is_floating_point() else "bool"
        mask = _flat(mask, batch if math.prod(mask.shape[:-3]) > 1 else [1] * len(batch), mask.shape[-3])
    count, _, queries, size = q.shape
    scale = 1 / math.sqrt(size) if scale is None else float(scale)
    sizes_of_keys = key_heads, queries, k.shape[2], size, v.shape[3]
    mask_size = () if mask is None else tuple(mask.shape)
    shape = AttentionShape(count, heads, *sizes_of_keys, causal, kind, mask_size, scale, q.dtype, q.device)
    out: Tensor = _Attention.apply(q, k, v, mask, chooser, shape)
    return out if rank == 4 else out.view(*batch, *out.shape[1:]) if rank > 4 else out[(0,) * (4 - rank)]


def _flat(tensor: Tensor, batch: list[int], heads: int) -> Tensor:
    """`tensor`, broadcast to these examples and heads, with one axis for the examples."""
    if tensor.shape[:-2] != (*batch, heads):
        tensor = tensor.expand(*batch, heads, -1, -1)
    return tensor if tensor.ndim == 4 else tensor.flatten(0, -4)


class _Layer(NamedTuple):
    """What the backward passes keep of one call, besides its tensors."""

    chooser: Chooser
    shape: AttentionShape
    kernel: torch_private.FusedAttention | None

    def on_vendor(self, direction: Callable[..., Any], *tensors: Tensor | None) -> Any:
        """The results, or None if the closed form must give them."""
        if self.kernel is None:
            return None
        results = vendor.attempt(direction, self.kernel, self.shape, *tensors)
        if isinstance(results, str):
            self.chooser.note(NAME, f"{CLOSED_FORM}, as {results}", warn=True)
            return None
        return results

    def gradient(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Any, out: Tensor, lse: Tensor, g: Tensor
    ) -> Any:
        with torch_private.unintercepted(), without_autocast(g.device):
            return self.on_vendor(vendor.gradient, q, k, v, mask, out, lse, g) or torch_private.as_one_step(
                closed_form.gradient, self.shape, q, k, v, mask, out, g
            )

    def second(self, *tensors: Any) -> tuple[Tensor, ...]:
        """Takes the operands of the direction `second`, with the log-sum as the forward pass left it."""
        with torch_private.unintercepted(), without_autocast(self.shape.device):
            lse = vendor.log_sums(self.shape, tensors[5])
            return self.chooser.attention(self.shape, (*tensors[:5], lse, *tensors[6:]))

    def by_formula(self, *tensors: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
        self.chooser.note(NAME, HIGHER_ORDER)
        return derivative_in_blocks(self.shape, *tensors)


def _is_followed(*tensors: Tensor | None) -> bool:
    """Whether a transform, a tracer or a tensor's class has to see each operator."""
    plain = torch_private.have_plain_memory(*tensors)
    return not plain or torch_private.transformed() or torch_private.fx_tracing()


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, chooser: Chooser, shape: AttentionShape
    ) -> Tensor:
        with without_autocast(shape.device):
            with torch_private.untraced():
                kernel, faults = vendor.choose(shape, mask)
            for fault, wrong in faults:
                remark = f"passed over a kernel that was checked against the closed form: {fault}"
                chooser.note(NAME, remark, warn=wrong and kernel is None)
            layer = _Layer(chooser, shape, kernel)
            if (results := layer.on_vendor(vendor.forward, q, k, v, mask)) is None:
                layer = layer._replace(kernel=None)
                results = torch_private.as_one_step(closed_form.forward, shape, q, k, v, mask)
        chooser.note(NAME, CLOSED_FORM if layer.kernel is None else f"first order by {layer.kernel.name}")
        ctx.layer = layer
        ctx.save_for_backward(q, k, v, mask, *results)
        ctx.set_materialize_grads(False)
        return results[0]  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, g: Tensor | None) -> tuple[Tensor | None, ...]:
        if g is None:
            return (None,) * 6
        q, k, v, mask, out, lse = ctx.saved_tensors
        if _is_followed(g):
            gradients = ctx.layer.by_formula((q, k, v, mask), [g])
        elif torch.is_grad_enabled():
            # The second derivative covers all that reaches the gradients through the result.
            gradients = _Gradient.apply(q, k, v, g, mask, out.detach(), lse, ctx.layer)
        else:
            gradients = ctx.layer.gradient(q, k, v, mask, out, lse, g)
        return *gradients, None, None, None


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        mask: Any,
        out: Tensor,
        lse: Tensor,
        layer: _Layer,
    ) -> Any:
        gradients = layer.gradient(q, k, v, mask, out, lse, g)
        ctx.layer = layer
        # Only a GPU's kernels read the queries' gradient.
        ctx.save_for_backward(q, k, v, mask, out, lse, g, gradients[0] if q.is_cuda else None)
        ctx.set_materialize_grads(False)
        return gradients

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(t is None for t in cotangents):
            return (None,) * 8
        q, k, v, mask, out, lse, g, dq = ctx.saved_tensors
        if _is_followed(*cotangents):
            gradients = ctx.layer.by_formula((q, k, v, mask), [g], cotangents)
        elif torch.is_grad_enabled():
            dq = dq if dq is None else dq.detach()
            gradients = _Second.apply(q, k, v, mask, out, lse, g, dq, *cotangents, ctx.layer)
        else:
            gradients = ctx.layer.second(q, k, v, mask, out, lse, g, dq, *cotangents)
        return *gradients, None, None, None, None


class _Second(torch.autograd.Function):
    """Takes the operands of `_Layer.second`, and then the layer."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        q, k, v, mask, _, _, g, _, *cotangents, ctx.layer = args
        ctx.save_for_backward(q, k, v, mask, g, *cotangents)
        ctx.set_materialize_grads(False)
        return ctx.layer.second(*args[:-1])

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(t is None for t in incoming):
            return (None,) * 12
        q, k, v, mask, g, *cotangents = ctx.saved_tensors
        by_q, by_k, by_v, by_g, *others = ctx.layer.by_formula((q, k, v, mask), [g], cotangents, incoming)
        by_cotangents = [t if t is None else others.pop(0) for t in cotangents]
        return by_q, by_k, by_v, None, None, None, by_g, None, *by_cotangents, None
