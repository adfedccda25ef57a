"""Batch norm with its pool and rectifier, and two derivatives. `maml.ops.norm.batch_norm` has the formulas.

A program takes one block of channels and one share of the pool's windows, a tile at a time. Each function has
two phases: sums over the share, and results from the sums of all shares. The flags `summing` and `finishing`
say which a launch runs, so that one build serves any number of images. Every pass works out again which pixel
a window keeps, and on which side of zero it falls. All arithmetic is in the dtype of `table`.

An image has H by W pixels, and a window PH by PW. A tile has BP windows and BC channels. The number of
channels is `vectors` times VECTOR, which tells the compiler how many neighbours it may load at once.
"""

import triton
import triton.language as tl

from maml.kernels.shape import Statistic

MEAN, VARIANCE, R, GAIN, SHIFT, SIGN = (tl.constexpr(int(row)) for row in Statistic)
# How many shares' sums are read at once.
_SHARES_AT_ONCE = tl.constexpr(64)

# Triton would otherwise build anew whenever one of these became 1 or a multiple of 16.
_SIZES = ["vectors", "count", "windows", "share", "shares", "summing", "finishing"]


@triton.jit
def _tile(
    start: tl.tensor, end: tl.tensor, c: tl.tensor, channels: tl.tensor,
    H: tl.constexpr, W: tl.constexpr, PH: tl.constexpr, PW: tl.constexpr, BP: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The windows from `start` on: their offsets in a pooled image, which are whole, and their corners.

    A window that the image's edge cuts off has no result, but its pixels are part of the statistics.
    """
    ROWS: tl.constexpr = (H + PH - 1) // PH
    COLUMNS: tl.constexpr = (W + PW - 1) // PW
    window = start + tl.arange(0, BP)
    image, row, column = window // (ROWS * COLUMNS), window // COLUMNS % ROWS, window % COLUMNS
    # Pixels are counted in 32 bits, and elements in 64.
    stride = channels.to(tl.int64)
    corner = (((image * H + row * PH) * W + column * PW) * stride)[:, None] + c[None, :]
    pooled = (((image * (H // PH) + row) * (W // PW) + column) * stride)[:, None] + c[None, :]
    real = (window < end)[:, None] & (c < channels)[None, :]
    whole = real & ((row < H // PH) & (column < W // PW))[:, None]
    return pooled, whole, (corner, stride, real, (H - row * PH)[:, None], (W - column * PW)[:, None])


@triton.jit
def _pixel(corners: tl.tuple, K: tl.constexpr, W: tl.constexpr, PW: tl.constexpr) -> tl.tuple:
    """The offsets of each window's pixel number K, and whether the image has that pixel."""
    corner, stride, real, rows_left, columns_left = corners
    return corner + stride * (K // PW * W + K % PW), real & (rows_left > K // PW) & (columns_left > K % PW)


@triton.jit
def _pool(
    x: tl.tensor, corners: tl.tuple, whole: tl.tensor, mean: tl.tensor, sign: tl.tensor,
    W: tl.constexpr, PH: tl.constexpr, PW: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Each window's first pixel that is largest after the norm, less the mean, and that pixel's number."""
    kept = tl.load(x + corners[0], whole, 0.0).to(mean.dtype)
    place = tl.zeros(kept.shape, tl.int32)
    for k in tl.static_range(1, PH * PW):
        other = tl.load(x + _pixel(corners, k, W, PW)[0], whole, 0.0).to(mean.dtype)
        better = other * sign[None, :] > kept * sign[None, :]
        kept, place = tl.where(better, other, kept), tl.where(better, k, place)
    return kept - mean[None, :], place


@triton.jit
def _normed(centred: tl.tensor, gain: tl.tensor, shift: tl.tensor) -> tl.tensor:
    # One rounding in every pass, so that all agree on the sign.
    return tl.fma(centred, gain[None, :], shift[None, :])


@triton.jit
def _rectified(values: tl.tensor, normed: tl.tensor, SLOPE: tl.constexpr) -> tl.tensor:
    """`values` times the rectifier's slope at `normed`, with ATen's treatment of NaN in either."""
    if SLOPE == 0:
        values = tl.where(normed <= 0, 0.0, values)
    elif SLOPE != 1:
        values = tl.where(normed > 0, values, values * SLOPE)
    return values


@triton.jit
def _row(rows: tl.tensor, row: tl.tensor, c: tl.tensor, channels: tl.tensor) -> tl.tensor:
    return tl.load(rows + channels * row + c, c < channels, 0.0)


@triton.jit
def _store_row(rows: tl.tensor, row: tl.tensor, c: tl.tensor, channels: tl.tensor, values: tl.tensor) -> None:
    """Store what every share has worked out alike."""
    tl.store(rows + channels * row + c, values, (c < channels) & (tl.program_id(1) == 0))


@triton.jit
def _store_share(
    partial: tl.tensor, row: tl.tensor, c: tl.tensor, channels: tl.tensor, total: tl.tensor
) -> None:
    tl.store(partial + (tl.num_programs(1) * row + tl.program_id(1)) * channels + c, total, c < channels)


@triton.jit
def _sum_shares(
    partial: tl.tensor, row: tl.tensor, c: tl.tensor, channels: tl.tensor, shares: tl.tensor
) -> tl.tensor:
    total = tl.zeros(c.shape, partial.dtype.element_ty)
    for start in range(0, shares, _SHARES_AT_ONCE):
        share = start + tl.arange(0, _SHARES_AT_ONCE)
        at = ((shares * row + share) * channels)[:, None] + c[None, :]
        total += tl.sum(tl.load(partial + at, (share < shares)[:, None] & (c < channels)[None, :], 0.0), 0)
    return total


@triton.jit
def _own_part(windows: tl.tensor, share: tl.tensor, BC: tl.constexpr) -> tl.tuple:
    """This program's channels, and the bounds of its windows."""
    first = tl.program_id(1) * share
    return tl.program_id(0) * BC + tl.arange(0, BC), first, tl.minimum(first + share, windows)


@triton.jit
def _statistics(table: tl.tensor, c: tl.tensor, channels: tl.tensor) -> tl.tuple:
    mean, r = _row(table, MEAN, c, channels), _row(table, R, c, channels)
    gain, shift = _row(table, GAIN, c, channels), _row(table, SHIFT, c, channels)
    return mean, r, gain, shift, _row(table, SIGN, c, channels)


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["scales", "shifts"])
def forward(
    x: tl.tensor, scales: tl.tensor, shifts: tl.tensor, y: tl.tensor, table: tl.tensor,
    partial: tl.tensor, vectors: tl.tensor, count: tl.tensor, windows: tl.tensor,
    share: tl.tensor, shares: tl.tensor, summing: tl.tensor, finishing: tl.tensor,
    EPS: tl.constexpr, SLOPE: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
    PH: tl.constexpr, PW: tl.constexpr, BP: tl.constexpr, BC: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    channels = vectors * VECTOR
    c, first, end = _own_part(windows, share, BC)
    # The sums are taken about the mean of a few pixels, so that a large mean does not swamp the variance.
    few = (2 * tl.arange(0, BP).to(tl.int64) + 1) * count // (2 * BP)
    sample = tl.load(x + ((few * channels)[:, None] + c[None, :]), (c < channels)[None, :], 0.0)
    centre = tl.sum(sample.to(table.dtype.element_ty) * (1 / BP), 0)

    if summing == 1:
        terms = tl.zeros((BP, BC), centre.dtype)
        square_terms = tl.zeros((BP, BC), centre.dtype)
        for start in range(first, end, BP):
            corners = _tile(start, end, c, channels, H, W, PH, PW, BP)[2]
            for k in tl.static_range(PH * PW):
                at, inside = _pixel(corners, k, W, PW)
                centred = tl.where(
                    inside, tl.load(x + at, inside, 0.0).to(centre.dtype) - centre[None, :], 0.0
                )
                terms += centred
                square_terms += centred * centred
        total, squares = tl.sum(terms, 0), tl.sum(square_terms, 0)
    else:
        total = _sum_shares(partial, 0, c, channels, shares)
        squares = _sum_shares(partial, 1, c, channels, shares)
    if finishing == 0:
        _store_share(partial, 0, c, channels, total)
        _store_share(partial, 1, c, channels, squares)
        return

    scale, shift = _row(scales, 0, c, channels), _row(shifts, 0, c, channels)
    mean = centre + total / count
    squares -= total * (total / count)
    squares = tl.where(squares < 0, 0.0, squares)  # `maximum` would drop a NaN.
    r = 1 / tl.sqrt(squares / count + EPS)
    gain, sign = scale * r, (scale > 0).to(r.dtype) - (scale < 0).to(r.dtype)
    _store_row(table, MEAN, c, channels, mean)
    _store_row(table, VARIANCE, c, channels, squares / (count - 1))
    _store_row(table, R, c, channels, r)
    _store_row(table, GAIN, c, channels, gain)
    _store_row(table, SHIFT, c, channels, shift)
    _store_row(table, SIGN, c, channels, sign)
    for start in range(first, end, BP):
        pooled, whole, corners = _tile(start, end, c, channels, H, W, PH, PW, BP)
        normed = _normed(_pool(x, corners, whole, mean, sign, W, PH, PW)[0], gain, shift)
        tl.store(y + pooled, _rectified(normed, normed, SLOPE), whole)


@triton.jit(do_not_specialize=[*_SIZES, "want_dx"])
def gradient(
    x: tl.tensor, table: tl.tensor, gs: tl.tensor, want_dx: tl.tensor,
    dx: tl.tensor, dscale: tl.tensor, dshift: tl.tensor, sums: tl.tensor,
    partial: tl.tensor, vectors: tl.tensor, count: tl.tensor, windows: tl.tensor,
    share: tl.tensor, shares: tl.tensor, summing: tl.tensor, finishing: tl.tensor,
    SLOPE: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
    PH: tl.constexpr, PW: tl.constexpr, BP: tl.constexpr, BC: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    channels = vectors * VECTOR
    c, first, end = _own_part(windows, share, BC)
    mean, r, gain, shift, sign = _statistics(table, c, channels)

    if summing == 1:
        g_terms = tl.zeros((BP, BC), r.dtype)
        gx_terms = tl.zeros((BP, BC), r.dtype)
        for start in range(first, end, BP):
            pooled, whole, corners = _tile(start, end, c, channels, H, W, PH, PW, BP)
            kept, place = _pool(x, corners, whole, mean, sign, W, PH, PW)
            g = _rectified(tl.load(gs + pooled, whole, 0.0).to(r.dtype), _normed(kept, gain, shift), SLOPE)
            g_terms += g
            gx_terms += g * kept
        g_sum, gx_sum = tl.sum(g_terms, 0), tl.sum(gx_terms, 0)
    else:
        g_sum = _sum_shares(partial, 0, c, channels, shares)
        gx_sum = _sum_shares(partial, 1, c, channels, shares)
    if finishing == 0:
        _store_share(partial, 0, c, channels, g_sum)
        _store_share(partial, 1, c, channels, gx_sum)
        return

    gn_sum = gx_sum * r
    _store_row(dscale, 0, c, channels, gn_sum)
    _store_row(dshift, 0, c, channels, g_sum)
    _store_row(sums, 0, c, channels, gn_sum)
    _store_row(sums, 1, c, channels, g_sum)
    if want_dx == 0:
        return
    constant, of_x = -gain * g_sum / count, -gain * r * gn_sum / count
    for start in range(first, end, BP):
        pooled, whole, corners = _tile(start, end, c, channels, H, W, PH, PW, BP)
        kept, place = _pool(x, corners, whole, mean, sign, W, PH, PW)
        g = _rectified(tl.load(gs + pooled, whole, 0.0).to(r.dtype), _normed(kept, gain, shift), SLOPE)
        for k in tl.static_range(PH * PW):
            at, inside = _pixel(corners, k, W, PW)
            centred = tl.load(x + at, inside, 0.0).to(r.dtype) - mean[None, :]
            from_g = tl.where(place == k, gain[None, :] * g, 0.0)
            tl.store(dx + at, constant[None, :] + of_x[None, :] * centred + from_g, inside)


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["us", "ws"])
def second(
    x: tl.tensor, table: tl.tensor, gs: tl.tensor, sums: tl.tensor, vs: tl.tensor, us: tl.tensor,
    ws: tl.tensor, dg: tl.tensor, dx: tl.tensor, dscale: tl.tensor,
    partial: tl.tensor, vectors: tl.tensor, count: tl.tensor, windows: tl.tensor,
    share: tl.tensor, shares: tl.tensor, summing: tl.tensor, finishing: tl.tensor,
    SLOPE: tl.constexpr, H: tl.constexpr, W: tl.constexpr,
    PH: tl.constexpr, PW: tl.constexpr, BP: tl.constexpr, BC: tl.constexpr, VECTOR: tl.constexpr,
) -> None:  # fmt: skip
    channels = vectors * VECTOR
    c, first, end = _own_part(windows, share, BC)
    mean, r, gain, shift, sign = _statistics(table, c, channels)

    if summing == 1:
        v_terms = tl.zeros((BP, BC), r.dtype)
        vx_terms = tl.zeros((BP, BC), r.dtype)
        vg_terms = tl.zeros((BP, BC), r.dtype)
        for start in range(first, end, BP):
            pooled, whole, corners = _tile(start, end, c, channels, H, W, PH, PW, BP)
            kept, place = _pool(x, corners, whole, mean, sign, W, PH, PW)
            g = _rectified(tl.load(gs + pooled, whole, 0.0).to(r.dtype), _normed(kept, gain, shift), SLOPE)
            for k in tl.static_range(PH * PW):
                at, inside = _pixel(corners, k, W, PW)
                v = tl.load(vs + at, inside, 0.0).to(r.dtype)
                v_terms += v
                vx_terms += v * (tl.load(x + at, inside, 0.0).to(r.dtype) - mean[None, :])
                vg_terms += tl.where(place == k, v * g, 0.0)
        v_sum, vx_sum, vg_sum = tl.sum(v_terms, 0), tl.sum(vx_terms, 0), tl.sum(vg_terms, 0)
    else:
        v_sum = _sum_shares(partial, 0, c, channels, shares)
        vx_sum = _sum_shares(partial, 1, c, channels, shares)
        vg_sum = _sum_shares(partial, 2, c, channels, shares)
    if finishing == 0:
        _store_share(partial, 0, c, channels, v_sum)
        _store_share(partial, 1, c, channels, vx_sum)
        _store_share(partial, 2, c, channels, vg_sum)
        return

    gn_mean, g_mean = _row(sums, 0, c, channels) / count, _row(sums, 1, c, channels) / count
    vn_mean, v_mean = vx_sum * r / count, v_sum / count
    # The covariance of v and g that is left once the mean and n are projected out, times r.
    residual = r * (vg_sum / count - v_mean * g_mean - vn_mean * gn_mean)
    _store_row(dscale, 0, c, channels, residual * count)
    of_v, of_g = -gain * r * gn_mean, r * (_row(us, 0, c, channels) - gain * vn_mean)
    constant, of_x = -of_v * v_mean - of_g * g_mean, -r * (of_v * vn_mean + of_g * gn_mean + gain * residual)
    dg_constant = _row(ws, 0, c, channels) - gain * v_mean
    for start in range(first, end, BP):
        pooled, whole, corners = _tile(start, end, c, channels, H, W, PH, PW, BP)
        kept, place = _pool(x, corners, whole, mean, sign, W, PH, PW)
        normed = _normed(kept, gain, shift)
        g = _rectified(tl.load(gs + pooled, whole, 0.0).to(r.dtype), normed, SLOPE)
        v_kept = tl.zeros((BP, BC), r.dtype)
        for k in tl.static_range(PH * PW):
            at, inside = _pixel(corners, k, W, PW)
            centred = tl.load(x + at, inside, 0.0).to(r.dtype) - mean[None, :]
            v = tl.load(vs + at, inside, 0.0).to(r.dtype)
            v_kept = tl.where(place == k, v, v_kept)
            from_g = tl.where(place == k, of_g[None, :] * g, 0.0)
            tl.store(
                dx + at, constant[None, :] + of_x[None, :] * centred + of_v[None, :] * v + from_g, inside
            )
        unrectified = dg_constant[None, :] + of_g[None, :] * kept + gain[None, :] * v_kept
        tl.store(dg + pooled, _rectified(unrectified, normed, SLOPE), whole)
