"""The formula of attention: on the whole score matrix, or on blocks of queries where that would be large.

`causal` is None for no causal mask. Otherwise query `i` sees the keys up to `i + causal`.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maml.kernels.shape import AttentionShape
from maml.ops.attention.blockwise import Blocks, blockwise, pulled_back
from maml.ops.attention.closed_form import device_scores
from maml.ops.context import without_autocast
from maml.ops.substitution import is_symbolic, widened

# Up to this many scores for each head, holding them is cheap and recomputing them is slower.
_MOST_WHOLE_SCORES = 512 * 512
# The scores in a block, over all heads. A CPU gains from its cache.
_CPU_BLOCK_SCORES = 2**20
# Autograd makes several times the closed form's launches, so a GPU needs blocks that are as much larger.
_DEVICE_BLOCK_FACTOR = 4
# Each block makes a whole gradient of the keys and values, which would outweigh the work of a thinner one.
_FEWEST_ROWS = 32
_SEEDS = 2**32


def is_long(queries: int, keys: int, most_scores: int | None = None) -> bool:
    """By lengths alone, so that a seed gives the same dropout masks with and without gradients."""
    if is_symbolic(queries, keys):
        return False
    return queries * keys > (most_scores or _MOST_WHOLE_SCORES) and min(queries, keys) > _FEWEST_ROWS


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: int | None,
    scale: float | None,
) -> Tensor:
    """softmax(scale query key^T + mask) value. A query that may see no key gets zeros."""
    drop = partial(F.dropout, p=dropout) if dropout else None
    with without_autocast(query.device):
        output = _formula(widened(query), widened(key), widened(value), mask, drop, causal, scale)
    return output.to(query.dtype)


def attend_in_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: int | None,
    scale: float | None,
) -> Tensor:
    """The same in memory that is linear in the lengths, at every order. It draws other dropout masks."""
    queries, keys = query.shape[-2], key.shape[-2]
    operands, cut = [widened(query), widened(key), widened(value)], [True, False, False]
    if dropout:
        batch = _batch_shape(query, key)
        operands += [
            torch.randint(_SEEDS, (*batch, *size), device=query.device) for size in ((queries, 1), (1, keys))
        ]
        cut += [True, False]
    if mask is not None:
        cut.append(mask.ndim > 1 and mask.shape[-2] > 1)
        # The gradient of a row that all queries share is a sum over blocks, too long for half precision.
        operands.append(mask if cut[-1] else widened(mask))
    rank = max(t.ndim for t in operands)
    blocks = Blocks(partial(_block, dropout, causal, scale), queries, _height, tuple(cut), (True,))
    (output,) = blockwise(blocks, *(t[(None,) * (rank - t.ndim)] for t in operands))
    return output.to(query.dtype)


def derivative_in_blocks(
    shape: AttentionShape, operands: Sequence[Any], *incoming: Sequence[Any]
) -> tuple[Tensor, ...]:
    """A derivative that can be differentiated again. The operands are `q`, `k`, `v` and the mask.

    `incoming` has, for each order, the gradients of the results of the order before, or None for some. The
    results are the gradients of `q`, `k`, `v` and of each tensor that came in before the last order.
    """

    def grouped(tensor: Tensor) -> Any:
        """With one axis for the key heads, and one for the heads that share each."""
        batch, heads, *matrix = tensor.shape
        return widened(tensor).reshape(batch, min(heads, shape.key_heads), -1, *matrix)

    tensors, wanted, added = [t for t in operands if t is not None], [0, 1, 2], list[int]()
    cut = (True, False, False, *(mask.shape[2] > 1 for mask in tensors[3:]))
    blocks = Blocks(partial(_block, 0, shape.causal, shape.scale), shape.queries, _height, cut, (True,))
    for gradients in incoming:
        wanted, given = wanted + added, [place for place, t in enumerate(gradients) if t is not None]
        blocks, added = pulled_back(blocks, wanted, given), [len(tensors) + n for n in range(len(given))]
        tensors += [gradients[place] for place in given]
    results = zip(
        blockwise(blocks, *map(grouped, tensors)), (tensors[place] for place in wanted), strict=True
    )
    return tuple(result.reshape(like.shape).to(like.dtype) for result, like in results)


def _batch_shape(*tensors: Tensor) -> list[int]:
    # Not `torch.broadcast_shapes`, which imports SymPy.
    return [max(sizes) for sizes in zip_longest(*(t.shape[-3::-1] for t in tensors), fillvalue=1)][::-1]


def _height(operands: Sequence[Tensor]) -> int:
    q, k, v = operands[:3]
    scores_in_row = max(1, math.prod(_batch_shape(q, k, v)) * k.shape[-2])
    scores = _CPU_BLOCK_SCORES if q.is_cpu else _DEVICE_BLOCK_FACTOR * device_scores(q.device)
    # Whole tiles of a matrix product.
    return max(1, scores // scores_in_row // _FEWEST_ROWS) * _FEWEST_ROWS


def _block(
    dropout: float, causal: int | None, scale: float | None, start: int, operands: Sequence[Tensor]
) -> tuple[Tensor]:
    q, k, v, *others = operands
    seen = k.shape[-2]
    if causal is not None:
        causal += start
        # Later keys are hidden from the whole block, so half of all the work is left out.
        seen = max(1, causal + q.shape[-2])
        k, v = k[..., :seen, :], v[..., :seen, :]
    drop = None
    if dropout:
        query_seeds, key_seeds, *others = others
        drop = partial(_dropped, dropout, query_seeds, key_seeds[..., :seen])
    return (_formula(q, k, v, others[0][..., :seen] if others else None, drop, causal, scale),)


def _dropped(dropout: float, query_seeds: Tensor, key_seeds: Tensor, weights: Tensor) -> Tensor:
    """Dropout by a hash of one random number for the query and one for the key.

    Rewinding a generator would tie the mask to the blocks' height, which `vmap` changes between passes, and
    a compiled step could not replay it.
    """
    # The multipliers are odd, and small enough that no product overflows.
    bits = (query_seeds ^ key_seeds).mul_(0x4F1BBCDD).bitwise_and_(_SEEDS - 1)
    bits.bitwise_xor_(bits >> 16).mul_(0x6A09E667).bitwise_and_(_SEEDS - 1)
    kept = (bits >= round(dropout * _SEEDS)).to(weights.dtype)
    return weights * (kept.div_(1 - dropout) if dropout < 1 else kept)


def _formula(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    drop: Callable[[Tensor], Tensor] | None,
    causal: int | None,
    scale: float | None,
) -> Tensor:
    scores = (q * (1 / torch.sym_sqrt(q.shape[-1]) if scale is None else scale)) @ k.mT
    bias, blind = _bias(mask, causal, scores), None
    if bias is not None and (mask is not None or (causal or 0) < 0):
        # Unmask such rows and clear them afterwards: a softmax of nothing has NaN derivatives.
        blind = bias.isneginf().all(-1, keepdim=True)
        bias = bias.masked_fill(blind, 0)
    weights = (scores if bias is None else scores + bias).softmax(-1)
    output = (weights if drop is None else drop(weights)) @ v
    return output if blind is None else output.masked_fill(blind, 0)


def _bias(mask: Tensor | None, causal: int | None, scores: Tensor) -> Tensor | None:
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf)
    bias = None if mask is None else mask.to(scores.dtype)
    if causal is None:
        return bias
    future = torch.full(scores.shape[-2:], -math.inf, dtype=scores.dtype, device=scores.device)
    return future.triu(1 + causal) if bias is None else bias + future.triu(1 + causal)
