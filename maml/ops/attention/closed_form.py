"""Attention and its first two derivatives in closed form, block by block and without autograd.

With P = softmax(s Q K^T), O = P V and G the gradient of O, and with q, k and v the cotangents of the first
derivatives, where * is elementwise and sum() is over a row:

    A = G V^T - sum(G * O)      dQ = s (P * A) K      dK = s (P * A)^T Q      dV = P^T G
    F = s (q K^T + Q k^T)       T = P * F - P sum(P * F)
    C = P * (G v^T) + T * A     W = C - P sum(C)

The second derivatives by Q, K, V and G are  s (W K + (P * A) k),  s (W^T Q + (P * A)^T q),  T^T G  and
T V + P v.  Operands are as in `AttentionShape`. A block holds whole rows of P, and so needs no log-sum.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maml.kernels.shape import AttentionShape, empty_heads
from maml.ops.substitution import widened

# The scores in a block, of which the second derivative holds four tensors. A CPU gains from its cache.
_CPU_SCORES = 2**17
# A GPU needs blocks whose kernels take longer than their launches: 2^24 scores on a card of 80 GiB.
_BYTES_OF_A_CARD_PER_SCORE = 5 * 2**10
# Taller blocks multiply faster, and thinner ones leave out more of what causality hides.
_CPU_ROWS, _DEVICE_ROWS, _FEWEST_ROWS = 128, 512, 32


@cache
def device_scores(device: torch.device) -> int:
    """The scores in a block, on any device but the CPU."""
    if device.type != "cuda":
        return 2**24
    return int(torch.cuda.get_device_properties(device).total_memory) // _BYTES_OF_A_CARD_PER_SCORE


class Heads(NamedTuple):
    """Some examples, with some of their heads and the key heads that those share."""

    batch: slice
    heads: slice
    key_heads: slice

    def of_queries(self, tensor: Tensor) -> Tensor:
        """Their part of a tensor that has all heads, or that broadcasts as a mask does."""
        batch, heads = tensor.shape[:2]
        return tensor[self.batch if batch > 1 else slice(None), self.heads if heads > 1 else slice(None)]

    def of_keys(self, tensor: Tensor) -> Tensor:
        return tensor[self.batch, self.key_heads]


def split_heads(shape: AttentionShape, most: int) -> Iterator[Heads]:
    """Pieces of at most `most` heads over all their examples. Heads that share keys stay together."""
    group = shape.heads // shape.key_heads
    examples, step = max(1, most // shape.heads), max(1, most // group)
    for b in range(0, shape.batch, examples):
        for h in range(0, shape.key_heads, step):
            yield Heads(slice(b, b + examples), slice(h * group, (h + step) * group), slice(h, h + step))


class _Block(NamedTuple):
    """Some queries of some heads. Its matrices are in float32 or wider, one for each key head."""

    shape: AttentionShape
    heads: Heads
    rows: slice
    #: Causality hides all later keys from the whole block.
    seen: int

    def queries(self, tensor: Tensor) -> Tensor:
        """The rows of the heads that share a key head lie one below the other."""
        part = widened(self.heads.of_queries(tensor)[:, :, self.rows])
        return part.reshape(-1, self.shape.heads // self.shape.key_heads * part.shape[2], part.shape[3])

    def put(self, result: Tensor, part: Tensor) -> None:
        place = self.heads.of_queries(result)[:, :, self.rows]
        place.copy_(part.view(place.shape))

    def scores(self, scaled_q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor:
        scores = torch.bmm(scaled_q, k.mT)
        heads = len(range(self.shape.heads)[self.heads.heads])
        by_head = scores.view(-1, heads, self.rows.stop - self.rows.start, self.seen)
        if mask is not None:
            mask = self.heads.of_queries(mask)[:, :, self.rows if mask.shape[2] > 1 else slice(None)]
            mask = mask[..., : self.seen]
            by_head.add_(torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask)
        if self.shape.causal is not None:
            diagonal = self.shape.causal + self.rows.start
            corner = by_head[..., max(0, diagonal) :]
            corner.add_(corner.new_full(corner.shape[2:], -math.inf).triu_(1 + min(0, diagonal)))
        return scores

    def weights(self, scores: Tensor) -> Tensor:
        """The softmax, with zeros for a query that sees no key."""
        weights = scores.softmax(-1)
        if self.shape.mask == "none" and (self.shape.causal or 0) + self.rows.start >= 0:
            return weights
        blind = scores.amax(-1, keepdim=True).isneginf()
        return weights if blind.is_cpu and not blind.any() else weights.masked_fill_(blind, 0)


def _blocks(
    shape: AttentionShape, keyed: tuple[Tensor | None, ...], sums: tuple[Tensor, ...] = ()
) -> Iterator[tuple[_Block, list[Any]]]:
    """Each block, with the keys that it sees of `keyed`, and of `sums`, to which the blocks add."""
    on_cpu = shape.device.type == "cpu"
    scores, rows = (_CPU_SCORES, _CPU_ROWS) if on_cpu else (device_scores(shape.device), _DEVICE_ROWS)
    if shape.causal is None or not on_cpu:
        rows = max(rows, scores // (shape.keys * shape.batch * shape.heads))
    fitting = scores // (shape.keys * shape.heads // shape.key_heads) // _FEWEST_ROWS * _FEWEST_ROWS
    rows = min(shape.queries, rows, max(_CPU_ROWS if on_cpu else _FEWEST_ROWS, fitting))
    for heads in split_heads(shape, scores // (rows * shape.keys)):
        wholes = [t if t is None else widened(heads.of_keys(t)).flatten(0, 1).contiguous() for t in keyed]
        places = [heads.of_keys(t) for t in sums]
        totals = [torch.zeros_like(whole) for whole in wholes[: len(sums)]]  # type: ignore[arg-type]
        # Last first: under a causal mask, the smaller blocks then fit in the memory of the larger.
        for start in reversed(range(0, shape.queries, rows)):
            stop = min(start + rows, shape.queries)
            seen = shape.keys if shape.causal is None else min(shape.keys, max(1, stop + shape.causal))
            parts = [t if t is None else t[:, :seen] for t in (*wholes, *totals)]
            yield _Block(shape, heads, slice(start, stop), seen), parts
        for place, total in zip(places, totals, strict=True):
            place.copy_(total.view(place.shape))


def forward(
    shape: AttentionShape, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> tuple[Tensor, ...]:
    """The result and the log-sum."""
    out = empty_heads(q, shape.value_size)
    lse = q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))
    for block, (keys, values) in _blocks(shape, (k, v)):
        scores = block.scores(block.queries(q) * shape.scale, keys, mask)
        top = scores.amax(-1, keepdim=True).nan_to_num_(math.nan, math.inf, 0)
        # A row's largest term is 1, unless it sees no key.
        total = scores.sub_(top).exp_().sum(-1, keepdim=True).clamp_(min=1)
        block.put(out, torch.bmm(scores, values).div_(total))
        block.put(lse[..., None], total.log_().add_(top))
        del scores
    return out, lse


def _weights_and_slopes(
    block: _Block, scaled_q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor, g: Tensor
) -> tuple[Tensor, Tensor]:
    """P and A."""
    p = block.weights(block.scores(scaled_q, k, mask))
    return p, torch.bmm(g, v.mT).sub_((g * block.queries(out)).sum(-1, keepdim=True))


def gradient(
    shape: AttentionShape, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor, g: Tensor
) -> tuple[Tensor, ...]:
    """The gradients of `q`, `k` and `v`."""
    dq, dk, dv = map(empty_heads, (q, k, v))
    for block, (keys, values, to_k, to_v) in _blocks(shape, (k, v), (dk, dv)):
        scaled_q, incoming = block.queries(q) * shape.scale, block.queries(g)
        p, a = _weights_and_slopes(block, scaled_q, keys, values, mask, out, incoming)
        block.put(dq, torch.bmm(a.mul_(p), keys).mul_(shape.scale))
        _add_product(to_k, a.mT, scaled_q)
        _add_product(to_v, p.mT, incoming)
        del p, a
    return dq, dk, dv


def second(shape: AttentionShape, *operands: Any) -> tuple[Tensor, ...]:
    """The direction `second` of `AttentionShape`."""
    q, k, v, mask, out, _, g, _, of_q, of_k, of_v = operands
    results = by_q, by_k, by_v, by_g = tuple(map(empty_heads, (q, k, v, g)))
    for block, (keys, values, u_k, u_v, to_k, to_v) in _blocks(shape, (k, v, of_k, of_v), (by_k, by_v)):
        scaled_q, incoming = block.queries(q) * shape.scale, block.queries(g)
        u_q = None if of_q is None else block.queries(of_q) * shape.scale
        p, a = _weights_and_slopes(block, scaled_q, keys, values, mask, out, incoming)
        t = _products((u_q, keys.mT), (scaled_q, u_k if u_k is None else u_k.mT))
        w = None if u_v is None else torch.bmm(incoming, u_v.mT).mul_(p)
        if t is not None:
            t.addcmul_(p, t.mul_(p).sum(-1, keepdim=True), value=-1)
            w = t * a if w is None else w.addcmul_(t, a)
            _add_product(to_v, t.mT, incoming)
            a.mul_(p)
        assert w is not None
        w.addcmul_(p, w.sum(-1, keepdim=True), value=-1)
        block.put(by_q, _products((w, keys), (a, u_k)).mul_(shape.scale))
        block.put(by_g, _products((t, values), (p, u_v)))
        _add_product(to_k, w.mT, scaled_q)
        if u_q is not None:
            _add_product(to_k, a.mT, u_q)
        del p, a, t, w
    return results


def _products(*pairs: tuple[Tensor | None, Tensor | None]) -> Any:
    """The sum of the products of those pairs that are whole, or None."""
    total = None
    for a, b in pairs:
        if a is not None and b is not None:
            total = torch.bmm(a, b) if total is None else total.baddbmm_(a, b)
    return total


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    # A CPU multiplies into a slice one matrix at a time, on one thread.
    total.baddbmm_(a, b) if total.is_contiguous() else total.add_(torch.bmm(a, b))
