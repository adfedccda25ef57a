"""Attention's second derivative, one tile of scores at a time.

P is the softmax of the scores s Q K', O = P V, and G is the gradient of O. uQ, uK and uV are the cotangents
of the first derivatives dQ, dK and dV. With * for the elementwise product, and sums over a row:

    A = G V' - sum(G * O)       F = s (uQ K' + Q uK')       C = G uV' + F * A
    f = sum(P * F)              c = sum(P * C)              W = P * (C - f A - c)

    for Q:  s (W K + (P * A) uK)        for V:  (P * (F - f))' G
    for K:  s (W' Q + (P * A)' uQ)      for G:  (P * (F - f)) V + P uV

Each element of a result is written by one program, so there are no atomics and results repeat bit for bit.
Names in capitals are compiled in. A program owns `ROWS` tokens of one head, and meets `COLUMNS` of the other
side's in a step. `SIZE` and `VALUE_SIZE` are both padded to `WIDTH`. With `WIDE`, offsets within a head have
64 bits, as those of the heads always do. `mask` is None, boolean, or with `ADDITIVE` added to the scores.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

# The rows of `table`, which the first kernel fills for the second: (batch, heads, row, queries) in float32.
# P is exp(scores - TOP), and with an additive mask that times SHARE. DELTA is sum(G * O).
TOP, SHARE, DELTA, SUM_F, SUM_C, TABLE_ROWS = map(constexpr, range(6))
INFINITY = constexpr(float("inf"))


@triton.jit
def _head(start: tensor, strides: tl.tuple, batch: tensor, head: tensor, SIZE: constexpr) -> tuple:
    """Where a head starts, and its tokens' stride, written so that the compiler sees what divides them.

    `strides` count sixteenths of a vector, which is the largest power of two up to 16 that divides `SIZE`.
    """
    VECTOR: constexpr = min(SIZE & -SIZE, 16)
    offset = batch.to(tl.int64) * (strides[0] // 16) + head.to(tl.int64) * (strides[1] // 16)
    return start + offset * VECTOR, strides[2] // 16 * VECTOR


@triton.jit
def _tile(head: tl.tuple, at: tensor, count: tensor, SIZE: constexpr, WIDTH: constexpr) -> tuple:
    """The addresses of the tokens `at`, and which of them exist."""
    feature, inside = tl.arange(0, WIDTH)[None, :], (at < count)[:, None]
    if SIZE < WIDTH:
        inside = inside & (feature < SIZE)
    return (head[0] + at * head[1])[:, None] + feature, inside


@triton.jit
def _load(head: tl.tuple, at: tensor, count: tensor, SIZE: constexpr, WIDTH: constexpr) -> tensor:
    addresses, inside = _tile(head, at, count, SIZE, WIDTH)
    return tl.load(addresses, inside, 0.0)


@triton.jit
def _store(head: tl.tuple, at: tensor, count: tensor, values: tensor, SIZE: constexpr) -> None:
    addresses, inside = _tile(head, at, count, SIZE, values.shape[1])
    tl.store(addresses, values, inside)


# fmt: off
@triton.jit
def _masked(
    scores: tensor, i: tensor, j: tensor, queries: tensor, keys: tensor, shift: tensor,
    mask: tensor, offset: tensor, mask_query: tensor, mask_key: tensor,
    CAUSAL: constexpr, ADDITIVE: constexpr, ONE_ROW: constexpr,
) -> tensor:
    # fmt: on
    """The scores, with minus infinity where query `i` does not see key `j`. One is a row, one a column."""
    seen = j < keys
    if mask is not None:
        if ONE_ROW:
            given = tl.load(mask + offset + j * mask_key, seen, 0)
        else:
            given = tl.load(mask + offset + (i * mask_query + j * mask_key), seen & (i < queries), 0)
        if ADDITIVE:
            scores += given.to(tl.float32)
        else:
            seen = seen & (given != 0)
    if CAUSAL:
        seen = seen & (j <= i + shift)
    return tl.where(seen, scores, -INFINITY)


# fmt: off
@triton.jit(do_not_specialize=["lse_batch", "lse_head", "lse_query", "heads", "shift"])
def by_queries(
    q: tensor, k: tensor, v: tensor, g: tensor, uq: tensor, uk: tensor, uv: tensor,
    out: tensor, dq: tensor, for_q: tensor, for_g: tensor,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple, g_strides: tl.tuple,
    uq_strides: tl.tuple, uk_strides: tl.tuple, uv_strides: tl.tuple,
    out_strides: tl.tuple, dq_strides: tl.tuple, for_q_strides: tl.tuple, for_g_strides: tl.tuple,
    lse: tensor, lse_batch: tensor, lse_head: tensor, lse_query: tensor, table: tensor,
    mask: tensor, mask_batch: tensor, mask_head: tensor, mask_query: tensor, mask_key: tensor,
    heads: tensor, queries: tensor, keys: tensor, shift: tensor, scale: tensor,
    GROUP: constexpr, SIZE: constexpr, VALUE_SIZE: constexpr, WIDTH: constexpr,
    CAUSAL: constexpr, ADDITIVE: constexpr, ONE_ROW: constexpr,
    ROWS: constexpr, COLUMNS: constexpr, WIDE: constexpr, PRECISION: constexpr,
) -> None:
    # fmt: on
    """The results for Q and G. They are affine in f and c, which are therefore put in after the one pass."""
    INDEX: constexpr = tl.int64 if WIDE else tl.int32
    tiles = (queries + ROWS - 1) // ROWS
    tile = tiles - 1 - tl.program_id(0) % tiles  # The longest causal rows start first.
    batch, head = tl.program_id(0) // tiles // heads, tl.program_id(0) // tiles % heads
    i = (tile * ROWS + tl.arange(0, ROWS)).to(INDEX)
    k_head = _head(k, k_strides, batch, head // GROUP, SIZE)
    uk_head = _head(uk, uk_strides, batch, head // GROUP, SIZE)
    v_head = _head(v, v_strides, batch, head // GROUP, VALUE_SIZE)
    uv_head = _head(uv, uv_strides, batch, head // GROUP, VALUE_SIZE)
    out_head = _head(out, out_strides, batch, head, VALUE_SIZE)
    mask_offset = batch.to(tl.int64) * mask_batch + head.to(tl.int64) * mask_head

    qi = _load(_head(q, q_strides, batch, head, SIZE), i, queries, SIZE, WIDTH)
    uqi = _load(_head(uq, uq_strides, batch, head, SIZE), i, queries, SIZE, WIDTH)
    gi = _load(_head(g, g_strides, batch, head, VALUE_SIZE), i, queries, VALUE_SIZE, WIDTH)
    delta = tl.sum(gi.to(tl.float32) * _load(out_head, i, queries, VALUE_SIZE, WIDTH).to(tl.float32), 1)
    if ADDITIVE:
        # Beside a mask's -1e9, a log-sum has no digits left for the sum. So the softmax is found anew.
        top, total = tl.full((ROWS,), -INFINITY, tl.float32), tl.zeros((ROWS,), tl.float32)
    else:
        lse += batch.to(tl.int64) * lse_batch + head.to(tl.int64) * lse_head
        top = _finite(tl.load(lse + i.to(tl.int64) * lse_query, i < queries, 0.0))

    sum_q = tl.zeros((ROWS, WIDTH), tl.float32)
    sum_g, mean_k = sum_q, sum_q
    sum_f, sum_c = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    for start in range(0, tl.minimum(keys, (tile + 1) * ROWS + shift) if CAUSAL else keys, COLUMNS):
        j = (start + tl.arange(0, COLUMNS)).to(INDEX)
        kj, vj = _load(k_head, j, keys, SIZE, WIDTH), _load(v_head, j, keys, VALUE_SIZE, WIDTH)
        ukj, uvj = _load(uk_head, j, keys, SIZE, WIDTH), _load(uv_head, j, keys, VALUE_SIZE, WIDTH)
        scores = _masked(
            tl.dot(qi, kj.T, input_precision=PRECISION) * scale, i[:, None], j[None, :], queries, keys, shift,
            mask, mask_offset, mask_query, mask_key, CAUSAL, ADDITIVE, ONE_ROW,
        )  # fmt: skip
        if ADDITIVE:
            higher = tl.maximum(top, tl.max(scores, 1))
            p, fade = tl.exp(scores - _finite(higher)[:, None]), tl.exp(top - _finite(higher))
            top, total, sum_f, sum_c = higher, total * fade + tl.sum(p, 1), sum_f * fade, sum_c * fade
            sum_q, sum_g, mean_k = sum_q * fade[:, None], sum_g * fade[:, None], mean_k * fade[:, None]
        else:
            p = tl.exp(scores - top[:, None])
        a = tl.dot(gi, vj.T, input_precision=PRECISION) - delta[:, None]
        f = tl.dot(qi, ukj.T, tl.dot(uqi, kj.T, input_precision=PRECISION), input_precision=PRECISION) * scale
        pc, pf = p * tl.dot(gi, uvj.T, f * a, input_precision=PRECISION), p * f
        sum_f, sum_c = sum_f + tl.sum(pf, 1), sum_c + tl.sum(pc, 1)
        sum_q = tl.dot(pc.to(kj.dtype), kj, sum_q, input_precision=PRECISION)
        sum_q = tl.dot((p * a).to(kj.dtype), ukj, sum_q, input_precision=PRECISION)
        sum_g = tl.dot(pf.to(kj.dtype), vj, sum_g, input_precision=PRECISION)
        sum_g = tl.dot(p.to(kj.dtype), uvj, sum_g, input_precision=PRECISION)
        mean_k = tl.dot(p.to(kj.dtype), kj, mean_k, input_precision=PRECISION)

    table += (batch * heads + head).to(tl.int64) * TABLE_ROWS * queries + i
    if ADDITIVE:
        top, share = _finite(top), 1 / tl.where(total == 0, 1.0, total)
        sum_f, sum_c = sum_f * share, sum_c * share
        sum_q, sum_g, mean_k = sum_q * share[:, None], sum_g * share[:, None], mean_k * share[:, None]
        tl.store(table + SHARE * queries, share, i < queries)
    tl.store(table + TOP * queries, top, i < queries)
    tl.store(table + DELTA * queries, delta, i < queries)
    tl.store(table + SUM_F * queries, sum_f, i < queries)
    tl.store(table + SUM_C * queries, sum_c, i < queries)
    dqi = _load(_head(dq, dq_strides, batch, head, SIZE), i, queries, SIZE, WIDTH)
    sum_q = scale * (sum_q - sum_c[:, None] * mean_k) - sum_f[:, None] * dqi
    _store(_head(for_q, for_q_strides, batch, head, SIZE), i, queries, sum_q, SIZE)
    sum_g -= sum_f[:, None] * _load(out_head, i, queries, VALUE_SIZE, WIDTH)
    _store(_head(for_g, for_g_strides, batch, head, VALUE_SIZE), i, queries, sum_g, VALUE_SIZE)


@triton.jit
def _finite(top: tensor) -> tensor:
    """A row that sees no key has no highest score. Any finite one makes its probabilities zero."""
    return tl.where(tl.abs(top) < INFINITY, top, 0.0)


# fmt: off
@triton.jit(do_not_specialize=["heads", "shift"])
def by_keys(
    q: tensor, k: tensor, v: tensor, g: tensor, uq: tensor, uk: tensor, uv: tensor,
    for_k: tensor, for_v: tensor,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple, g_strides: tl.tuple,
    uq_strides: tl.tuple, uk_strides: tl.tuple, uv_strides: tl.tuple,
    for_k_strides: tl.tuple, for_v_strides: tl.tuple,
    table: tensor,
    mask: tensor, mask_batch: tensor, mask_head: tensor, mask_query: tensor, mask_key: tensor,
    heads: tensor, queries: tensor, keys: tensor, shift: tensor, scale: tensor,
    GROUP: constexpr, SIZE: constexpr, VALUE_SIZE: constexpr, WIDTH: constexpr,
    CAUSAL: constexpr, ADDITIVE: constexpr, ONE_ROW: constexpr,
    ROWS: constexpr, COLUMNS: constexpr, WIDE: constexpr, PRECISION: constexpr,
) -> None:
    # fmt: on
    """The results for K and V, summed over the `GROUP` heads that share them. Tiles are keys by queries."""
    INDEX: constexpr = tl.int64 if WIDE else tl.int32
    tiles, key_heads = (keys + ROWS - 1) // ROWS, heads // GROUP
    tile = tl.program_id(0) % tiles
    batch, key_head = tl.program_id(0) // tiles // key_heads, tl.program_id(0) // tiles % key_heads
    j = (tile * ROWS + tl.arange(0, ROWS)).to(INDEX)
    kj = _load(_head(k, k_strides, batch, key_head, SIZE), j, keys, SIZE, WIDTH)
    vj = _load(_head(v, v_strides, batch, key_head, VALUE_SIZE), j, keys, VALUE_SIZE, WIDTH)
    ukj = _load(_head(uk, uk_strides, batch, key_head, SIZE), j, keys, SIZE, WIDTH)
    uvj = _load(_head(uv, uv_strides, batch, key_head, VALUE_SIZE), j, keys, VALUE_SIZE, WIDTH)
    first = tl.maximum(tile * ROWS - shift, 0) // COLUMNS * COLUMNS if CAUSAL else 0

    sum_k = tl.zeros((ROWS, WIDTH), tl.float32)
    sum_v = sum_k
    for member in range(GROUP):
        head = key_head * GROUP + member
        q_head, uq_head = _head(q, q_strides, batch, head, SIZE), _head(uq, uq_strides, batch, head, SIZE)
        g_head = _head(g, g_strides, batch, head, VALUE_SIZE)
        mask_offset = batch.to(tl.int64) * mask_batch + head.to(tl.int64) * mask_head
        sums = table + (batch * heads + head).to(tl.int64) * TABLE_ROWS * queries
        for start in range(first, queries, COLUMNS):
            i = (start + tl.arange(0, COLUMNS)).to(INDEX)
            qi, uqi = _load(q_head, i, queries, SIZE, WIDTH), _load(uq_head, i, queries, SIZE, WIDTH)
            gi = _load(g_head, i, queries, VALUE_SIZE, WIDTH)
            top = tl.load(sums + TOP * queries + i, i < queries, INFINITY)[None, :]  # P is 0 past the end.
            delta = tl.load(sums + DELTA * queries + i, i < queries, 0.0)[None, :]
            sum_f = tl.load(sums + SUM_F * queries + i, i < queries, 0.0)[None, :]
            sum_c = tl.load(sums + SUM_C * queries + i, i < queries, 0.0)[None, :]
            scores = _masked(
                tl.dot(kj, qi.T, input_precision=PRECISION) * scale, i[None, :], j[:, None], queries, keys,
                shift, mask, mask_offset, mask_query, mask_key, CAUSAL, ADDITIVE, ONE_ROW,
            )  # fmt: skip
            p = tl.exp(scores - top)
            if ADDITIVE:
                p *= tl.load(sums + SHARE * queries + i, i < queries, 0.0)[None, :]
            a = tl.dot(vj, gi.T, input_precision=PRECISION) - delta
            f = tl.dot(ukj, qi.T, tl.dot(kj, uqi.T, input_precision=PRECISION), input_precision=PRECISION)
            f = f * scale - sum_f
            w = p * tl.dot(uvj, gi.T, f * a - sum_c, input_precision=PRECISION)
            sum_k = tl.dot(w.to(qi.dtype), qi, sum_k, input_precision=PRECISION)
            sum_k = tl.dot((p * a).to(qi.dtype), uqi, sum_k, input_precision=PRECISION)
            sum_v = tl.dot((p * f).to(qi.dtype), gi, sum_v, input_precision=PRECISION)
    _store(_head(for_k, for_k_strides, batch, key_head, SIZE), j, keys, sum_k * scale, SIZE)
    _store(_head(for_v, for_v_strides, batch, key_head, VALUE_SIZE), j, keys, sum_v, VALUE_SIZE)
