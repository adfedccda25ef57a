"""A grouped 2-D convolution as one matrix product per group, whose patches are gathered tile by tile.

Each element of a result is written by one program, so there are no atomics and results repeat bit for bit.
Names in capitals are compiled in. `A`, `B` and `OUT` are one group's channels, rows and columns in the
tensors of those names, and `an`, `ac`, `ah` and `aw` are the strides of `a`. A tile has `ROWS` and
`COLUMNS`, and takes `TERMS` terms of its sum in a step. `a2` and `b2` are None, or a second pair of operands
whose result is added. With `WIDE`, indices and so offsets have 64 bits.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


def _strides_of(*images: str) -> list[str]:
    """Triton would build anew when an image's stride becomes 1 or a multiple of 16, as more tasks make it."""
    return [name + axis for name in images for axis in "nchw"]


@triton.jit
def _known(n: tensor, c: tensor, h: tensor, w: tensor, LAYOUT: constexpr) -> tuple:
    """The same strides, written so that the compiler sees which is 1 and what divides the others."""
    MULTIPLE: constexpr = LAYOUT[1]
    n, c = n // MULTIPLE * MULTIPLE, c // MULTIPLE * MULTIPLE
    h, w = h // MULTIPLE * MULTIPLE, w // MULTIPLE * MULTIPLE
    if LAYOUT[0] == 1:
        c = tl.full((), 1, c.dtype)
    if LAYOUT[0] == 3:
        w = tl.full((), 1, w.dtype)
    return n, c, h, w


@triton.jit
def _taps(phase: tensor, K: constexpr, S: constexpr, P: constexpr, D: constexpr, STEP: constexpr) -> tuple:
    """Along one axis, the first tap that reaches the input pixels of a phase, and how many taps do."""
    first = phase * 0 + K
    for tap in tl.static_range(min(STEP, K)):
        first = tl.where((phase + P - tap * D) % S == 0, tap, first)
    return first, (K - first + STEP - 1) // STEP


# fmt: off
@triton.jit(do_not_specialize=["images", "pixel_tiles", *_strides_of("a", "a2", "o")])
def gather_product(
    a: tensor, b: tensor, a2: tensor, b2: tensor, out: tensor, bias: tensor,
    images: tensor, pixel_tiles: tensor,
    an: tensor, ac: tensor, ah: tensor, aw: tensor, A_LAYOUT: constexpr,
    a2n: tensor, a2c: tensor, a2h: tensor, a2w: tensor, A2_LAYOUT: constexpr,
    on: tensor, oc: tensor, oh: tensor, ow: tensor, OUT_LAYOUT: constexpr,
    bg: tensor, bo: tensor, bc: tensor, bh: tensor, bw: tensor,
    b2g: tensor, b2o: tensor, b2c: tensor, b2h: tensor, b2w: tensor,
    A: constexpr, OUT: constexpr, BACK: constexpr, PHASES: constexpr, TAP_STEP: constexpr,
    KERNEL: constexpr, STRIDE: constexpr, PADDING: constexpr, DILATION: constexpr,
    ROWS: constexpr, COLUMNS: constexpr, TERMS: constexpr, WIDE: constexpr, PRECISION: constexpr,
) -> None:
    # fmt: on
    """A tile of pixels by channels of the output, or with `BACK` of the input's gradient.

    The filters `b` have a stride for the group, for the channel of `out` and for the channel of `a`. With
    `BACK`, a tile's pixels share their phase, which is their place modulo the stride. The same taps then
    reach all of them, `TAP_STEP` apart, and no product is wasted on the others.
    """
    INDEX: constexpr = tl.int64 if WIDE else tl.int32
    CHANNEL_TILES: constexpr = (OUT[0] + COLUMNS - 1) // COLUMNS
    HEIGHT: constexpr = (OUT[1] + PHASES[0] - 1) // PHASES[0]
    WIDTH: constexpr = (OUT[2] + PHASES[1] - 1) // PHASES[1]
    PER_TAP: constexpr = (A[0] + TERMS - 1) // TERMS
    # Few channels would leave a step nearly empty, so several taps share it.
    PACKED: constexpr = A[0] < 16

    program = tl.program_id(0).to(INDEX)
    pixel = program % pixel_tiles * ROWS + tl.arange(0, ROWS)
    o = program // pixel_tiles % CHANNEL_TILES * COLUMNS + tl.arange(0, COLUMNS)
    plane = program // pixel_tiles // CHANNEL_TILES
    group, phase = plane // (PHASES[0] * PHASES[1]), plane % (PHASES[0] * PHASES[1])
    n, i, j = pixel // (HEIGHT * WIDTH), pixel // WIDTH % HEIGHT, pixel % WIDTH
    if BACK:
        phase_y, phase_x = phase // PHASES[1], phase % PHASES[1]
        row, column = phase_y + STRIDE[0] * i, phase_x + STRIDE[1] * j
        first_y, tap_rows = _taps(phase_y, KERNEL[0], STRIDE[0], PADDING[0], DILATION[0], TAP_STEP[0])
        first_x, tap_columns = _taps(phase_x, KERNEL[1], STRIDE[1], PADDING[1], DILATION[1], TAP_STEP[1])
        taps = tap_rows * tap_columns
        # A pipelined loop works out its first addresses even if it has no steps.
        tap_columns = tl.maximum(tap_columns, 1)
    else:
        row, column = i, j
        i, j = row * STRIDE[0] - PADDING[0], column * STRIDE[1] - PADDING[1]
        taps, tap_columns = KERNEL[0] * KERNEL[1], KERNEL[1]
    real = (n < images) & (row < OUT[1]) & (column < OUT[2])

    total = tl.zeros((ROWS, COLUMNS), tl.float64 if a.dtype.element_ty == tl.float64 else tl.float32)
    for pair in tl.static_range(1 if a2 is None else 2):
        if pair == 0:
            sn, sc, sh, sw = _known(an, ac, ah, aw, A_LAYOUT)
            source, filters = a, b + group * bg + o * bo
            fc, fh, fw = bc, bh, bw
        else:
            sn, sc, sh, sw = _known(a2n, a2c, a2h, a2w, A2_LAYOUT)
            source, filters = a2, b2 + group * b2g + o * b2o
            fc, fh, fw = b2c, b2h, b2w
        source += group * A[0] * sc
        for step in range((taps * A[0] + TERMS - 1) // TERMS if PACKED else taps * PER_TAP):
            term = tl.arange(0, TERMS).to(INDEX)
            if PACKED:
                term += step * TERMS
                tap, c = term // A[0], term % A[0]
                live = tap < taps
            else:
                tap, c = step // PER_TAP + tl.zeros((TERMS,), INDEX), step % PER_TAP * TERMS + term
                live = c < A[0]
            ky, kx = tap // tap_columns, tap % tap_columns
            if BACK:
                ky, kx = first_y + ky * TAP_STEP[0], first_x + kx * TAP_STEP[1]
                dy = (phase_y + PADDING[0] - ky * DILATION[0]) // STRIDE[0]
                dx = (phase_x + PADDING[1] - kx * DILATION[1]) // STRIDE[1]
            else:
                dy, dx = ky * DILATION[0], kx * DILATION[1]
            y, x = i[:, None] + dy[None, :], j[:, None] + dx[None, :]
            inside = real[:, None] & live[None, :] & (y >= 0) & (y < A[1]) & (x >= 0) & (x < A[2])
            patches = tl.load(source + n[:, None] * sn + y * sh + x * sw + c[None, :] * sc, inside, 0.0)
            within = (ky * fh + kx * fw + c * fc)[:, None]
            weights = tl.load(filters[None, :] + within, live[:, None] & (o < OUT[0])[None, :], 0.0)
            total = tl.dot(patches, weights, total, input_precision=PRECISION, out_dtype=total.dtype)

    channel = group * OUT[0] + o
    if bias is not None:
        total += tl.load(bias + channel, o < OUT[0], 0.0)[None, :]
    on, oc, oh, ow = _known(on, oc, oh, ow, OUT_LAYOUT)
    at = (n * on + row * oh + column * ow)[:, None] + channel[None, :] * oc
    tl.store(out + at, total, real[:, None] & (o < OUT[0])[None, :])


# fmt: off
@triton.jit(do_not_specialize=["groups", "pixels", "share", "shares", *_strides_of("a", "b", "a2", "b2")])
def weight_product(
    a: tensor, b: tensor, a2: tensor, b2: tensor, out: tensor, parts: tensor,
    groups: tensor, pixels: tensor, share: tensor, shares: tensor,
    an: tensor, ac: tensor, ah: tensor, aw: tensor, A_LAYOUT: constexpr,
    bn: tensor, bc: tensor, bh: tensor, bw: tensor, B_LAYOUT: constexpr,
    a2n: tensor, a2c: tensor, a2h: tensor, a2w: tensor, A2_LAYOUT: constexpr,
    b2n: tensor, b2c: tensor, b2h: tensor, b2w: tensor, B2_LAYOUT: constexpr,
    oo: tensor, oc: tensor, oh: tensor, ow: tensor,
    A: constexpr, B: constexpr,
    KERNEL: constexpr, STRIDE: constexpr, PADDING: constexpr, DILATION: constexpr,
    ROWS: constexpr, COLUMNS: constexpr, TERMS: constexpr, WIDE: constexpr, PRECISION: constexpr,
) -> None:
    # fmt: on
    """A tile of taps and channels by filters of the weight's gradient, summed over one share of the pixels.

    A lone share goes to `out`. Several go to `parts`, one after another and each laid out as `out` is.
    """
    INDEX: constexpr = tl.int64 if WIDE else tl.int32
    WEIGHTS: constexpr = KERNEL[0] * KERNEL[1] * A[0]
    WEIGHT_TILES: constexpr = (WEIGHTS + ROWS - 1) // ROWS
    FILTER_TILES: constexpr = (B[0] + COLUMNS - 1) // COLUMNS

    program = tl.program_id(0).to(INDEX)
    weight = program % WEIGHT_TILES * ROWS + tl.arange(0, ROWS)
    o = program // WEIGHT_TILES % FILTER_TILES * COLUMNS + tl.arange(0, COLUMNS)
    plane = program // (WEIGHT_TILES * FILTER_TILES)
    group, part = plane // shares, plane % shares
    c, tap, live = weight % A[0], weight // A[0], weight < WEIGHTS
    ky, kx = tap // KERNEL[1], tap % KERNEL[1]
    end = tl.minimum(pixels, (part + 1) * share)

    total = tl.zeros((ROWS, COLUMNS), parts.dtype.element_ty)
    for pair in tl.static_range(1 if a2 is None else 2):
        if pair == 0:
            xn, xc, xh, xw = _known(an, ac, ah, aw, A_LAYOUT)
            yn, yc, yh, yw = _known(bn, bc, bh, bw, B_LAYOUT)
            inputs, outputs = a, b
        else:
            xn, xc, xh, xw = _known(a2n, a2c, a2h, a2w, A2_LAYOUT)
            yn, yc, yh, yw = _known(b2n, b2c, b2h, b2w, B2_LAYOUT)
            inputs, outputs = a2, b2
        inputs += group * A[0] * xc
        outputs += group * B[0] * yc
        for start in range(part * share, end, TERMS):
            pixel = start + tl.arange(0, TERMS).to(INDEX)
            n, row, column = pixel // (B[1] * B[2]), pixel // B[2] % B[1], pixel % B[2]
            y = (row * STRIDE[0] - PADDING[0])[None, :] + (ky * DILATION[0])[:, None]
            x = (column * STRIDE[1] - PADDING[1])[None, :] + (kx * DILATION[1])[:, None]
            inside = (pixel < end)[None, :] & live[:, None] & (y >= 0) & (y < A[1]) & (x >= 0) & (x < A[2])
            patches = tl.load(inputs + (n * xn)[None, :] + y * xh + x * xw + (c * xc)[:, None], inside, 0.0)
            places = outputs + (n * yn + row * yh + column * yw)[:, None] + (o * yc)[None, :]
            gradients = tl.load(places, (pixel < end)[:, None] & (o < B[0])[None, :], 0.0)
            total = tl.dot(patches, gradients, total, input_precision=PRECISION, out_dtype=total.dtype)

    at = (ky * oh + kx * ow + c * oc)[:, None] + ((group * B[0] + o) * oo)[None, :]
    real = live[:, None] & (o < B[0])[None, :]
    if shares == 1:
        tl.store(out + at, total, real)
    else:
        tl.store(parts + part * groups * (B[0] * WEIGHTS) + at, total, real)
