"""The loops of Winograd's convolution, for Numba. `winograd` explains the words."""

from typing import Any

from maml.kernels.vectorised.direct import ROWS
from maml.kernels.vectorised.loops.direct import copy
from maml.kernels.vectorised.loops.vectors import (
    Loop,
    add_products,
    inlined,
    load,
    load_tile,
    one_register,
    read,
    size,
    store,
    store_tile,
    tile_of,
)
from maml.kernels.vectorised.winograd import Squares


def spreading(dtype: Any, lanes: int) -> Loop:
    def loop(first_worker: int, last_worker: int, arguments: int) -> None:
        (source, filters, bias, result, scratch), plan = read(arguments, 5, dtype, lanes, Squares)
        items, home, zeros = _columns(plan) * plan.shares, first_worker * plan.scratch, load(scratch, 0, 0)
        rows, places, per_vector = _rows(plan.source_steps[0]), _rows(plan.lane_steps[0]), plan.depth * lanes
        for item in range(items * first_worker // plan.workers, items * last_worker // plan.workers):
            group, lane, count, first, last = _item(plan, item)
            for at in range(0, count, lanes):
                start = group * plan.filters_step + (lane + at) * plan.filters[2]
                sizes = (9, plan.depth, min(lanes, count - at))
                copy(scratch, home + plan.plain, (per_vector, lanes, 1), filters, start, plan.filters, sizes)
                _transform_filters(plan, scratch, home + plan.plain, home + 16 * at * plan.depth, per_vector)
            for square in range(first, last, plan.batch):
                squares = min(plan.batch, last - square)
                _transform_source(plan, source, scratch, home, group, square, squares)
                for point in range(16):
                    for at in range(0, count, lanes):
                        for row in range(0, squares, ROWS):
                            i = (
                                home
                                + plan.source_points
                                + point * plan.source_steps[1]
                                + row * plan.source_steps[0]
                            )
                            j, sums = home + 16 * at * plan.depth + point * per_vector, tile_of(zeros, rows)
                            for k in range(plan.depth):
                                sums = add_products(
                                    sums, scratch, rows, i + k, load(scratch, j + k * lanes, lanes), 0
                                )
                            to = (
                                home
                                + plan.lane_points
                                + point * plan.lane_steps[1]
                                + row * plan.lane_steps[0]
                            )
                            store_tile(scratch, to + at, places, sums, lanes)
                _write_squares(
                    plan, result, bias, scratch, home, group * plan.width + lane, count, square, squares
                )

    return loop


def summing(dtype: Any, lanes: int) -> Loop:
    def loop(first_worker: int, last_worker: int, arguments: int) -> None:
        (source, gradient, result, scratch), plan = read(arguments, 4, dtype, lanes, Squares)
        items, home, zeros = _columns(plan) * plan.shares, first_worker * plan.scratch, load(scratch, 0, 0)
        rows, places, per_point = _rows(1), _rows(plan.span), plan.source_points // 16
        for item in range(items * first_worker // plan.workers, items * last_worker // plan.workers):
            group, lane, count, first, last = _item(plan, item)
            for square in range(first, max(last, first + 1), plan.batch):
                squares = min(plan.batch, last - square)
                _transform_source(plan, source, scratch, home, group, square, squares)
                _transform_gradient(
                    plan, gradient, scratch, home, group * plan.width + lane, count, square, squares
                )
                for point in range(16):
                    for at in range(0, count, lanes):
                        for row in range(0, plan.depth, ROWS):
                            i = home + plan.source_points + point * plan.source_steps[1] + row
                            j = home + plan.lane_points + point * plan.lane_steps[1] + at
                            to = home + point * per_point + row * plan.span + at
                            sums = tile_of(zeros, rows)
                            for _ in range(squares):
                                sums = add_products(sums, scratch, rows, i, load(scratch, j, lanes), 0)
                                i, j = i + plan.source_steps[0], j + plan.lane_steps[0]
                            if square > first:
                                sums = add_products(sums, scratch, places, to, zeros + 1.0, 1)
                            store_tile(scratch, to, places, sums, lanes)
            _gather_filters(plan, scratch, home, per_point)
            end = (item % plan.shares * plan.groups + group) * plan.filters_step + lane * plan.filters[2]
            strides = (plan.depth * plan.span, plan.span, 1)
            copy(result, end, plan.filters, scratch, home + plan.plain, strides, (9, plan.depth, count))

    return loop


@inlined
def _rows(step: int) -> tuple[int, ...]:
    return 0, step, 2 * step, 3 * step, 4 * step, 5 * step


@inlined
def _columns(plan: Squares) -> int:
    return plan.groups * -(-plan.width // plan.span)


@inlined
def _item(plan: Squares, item: int) -> tuple[int, int, int, int, int]:
    """Its group, its first lane and their count, and the bounds of its squares."""
    column, share = divmod(item, plan.shares)
    group, block = divmod(column, -(-plan.width // plan.span))
    squares, lane = plan.images * -(-plan.result[0] // 2) * -(-plan.result[1] // 2), block * plan.span
    first, last = squares * share // plan.shares, squares * (share + 1) // plan.shares
    return group, lane, min(plan.span, plan.width - lane), first, last


@inlined
def _corner(plan: Squares, square: int) -> tuple[int, int, int]:
    """The image, line and column of its first pixel in the result."""
    band, column = divmod(square, -(-plan.result[1] // 2))
    image, line = divmod(band, -(-plan.result[0] // 2))
    return image, 2 * line, 2 * column


@inlined
def _pixel(memory: Any, at: int, count: int, sides: Any, channels: int, line: int, column: int) -> Any:
    inside = 0 <= line < sides[0] and 0 <= column < sides[1]
    return load(memory, at + (line * sides[1] + column) * channels, count) if inside else load(memory, 0, 0)


@inlined
def _store_all(memory: Any, at: int, step: int, vectors: Any, lanes: int) -> None:
    for vector in vectors:
        store(memory, at, vector, lanes)
        at += step


@inlined
def _load_four(memory: Any, at: int, step: int) -> Any:
    return load_tile(memory, at, (0, step, 2 * step, 3 * step))


@inlined
def _times_b(d: Any) -> Any:
    return d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]


@inlined
def _times_g(w: Any) -> Any:
    return w[0], (w[0] + w[2] + w[1]) * 0.5, (w[0] + w[2] - w[1]) * 0.5, w[2]


@inlined
def _times_g_transposed(s: Any) -> Any:
    return s[0] + (s[1] + s[2]) * 0.5, (s[1] - s[2]) * 0.5, (s[1] + s[2]) * 0.5 + s[3]


@inlined
def _times_a(y: Any) -> Any:
    return y[0], y[0] + y[1], y[0] - y[1], 0.0 - y[1]


@inlined
def _times_a_transposed(m: Any) -> Any:
    return m[0] + m[1] + m[2], m[1] - m[2] - m[3]


@inlined
def _source_line(source: Any, at: int, count: int, plan: Squares, line: int, column: int) -> Any:
    place = source, at, count, plan.source, plan.groups * plan.depth, line
    return _times_b(
        (
            _pixel(*place, column),
            _pixel(*place, column + 1),
            _pixel(*place, column + 2),
            _pixel(*place, column + 3),
        )
    )


@inlined
def _transform_source(
    plan: Squares, source: Any, scratch: Any, home: int, group: int, first: int, count: int
) -> None:
    (images, lanes), (points, _), step = one_register(source), one_register(scratch), plan.source_steps[1]
    for square in range(count):
        image, line, column = _corner(plan, first + square)
        line, column = line - plan.margins[0], column - plan.margins[1]
        start = (image * plan.source[0] * plan.source[1] * plan.groups + group) * plan.depth
        for lane in range(0, plan.depth, lanes):
            place = images, start + lane, plan.depth - lane, plan
            a, b = _source_line(*place, line, column), _source_line(*place, line + 1, column)
            c, d = _source_line(*place, line + 2, column), _source_line(*place, line + 3, column)
            to = home + plan.source_points + square * plan.source_steps[0] + lane
            for n in range(4):
                _store_all(points, to + n * step, 4 * step, _times_b((a[n], b[n], c[n], d[n])), lanes)


@inlined
def _transform_gradient(
    plan: Squares, gradient: Any, scratch: Any, home: int, channel: int, width: int, first: int, count: int
) -> None:
    (images, lanes), (points, _), step = one_register(gradient), one_register(scratch), plan.lane_steps[1]
    for square in range(count):
        (image, line, column), channels = _corner(plan, first + square), plan.groups * plan.width
        for lane in range(0, width, lanes):
            at = image * plan.result[0] * plan.result[1] * channels + channel + lane
            place = images, at, width - lane, plan.result, channels
            a = _times_a((_pixel(*place, line, column), _pixel(*place, line, column + 1)))
            b = _times_a((_pixel(*place, line + 1, column), _pixel(*place, line + 1, column + 1)))
            to = home + plan.lane_points + square * plan.lane_steps[0] + lane
            for n in range(4):
                _store_all(points, to + n * step, 4 * step, _times_a((a[n], b[n])), lanes)


@inlined
def _four_lines(points: Any, at: int, step: int) -> Any:
    return (
        _load_four(points, at, step),
        _load_four(points, at + 4 * step, step),
        _load_four(points, at + 8 * step, step),
        _load_four(points, at + 12 * step, step),
    )


@inlined
def _write_squares(
    plan: Squares,
    result: Any,
    bias: Any,
    scratch: Any,
    home: int,
    channel: int,
    width: int,
    first: int,
    count: int,
) -> None:
    (images, lanes), (points, _), (biases, _) = (
        one_register(result),
        one_register(scratch),
        one_register(bias),
    )
    for square in range(count):
        (image, line, column), channels = _corner(plan, first + square), plan.groups * plan.width
        start = ((image * plan.result[0] + line) * plan.result[1] + column) * channels + channel
        for lane in range(0, width, lanes):
            at = home + plan.lane_points + square * plan.lane_steps[0] + lane
            a, b, c, d = _four_lines(points, at, plan.lane_steps[1])
            e, f = _times_a_transposed(a), _times_a_transposed(b)
            g, h = _times_a_transposed(c), _times_a_transposed(d)
            offset = load(biases, channel + lane, width - lane) if size(bias) else load(points, 0, 0)
            for n in range(2):
                upper, lower = _times_a_transposed((e[n], f[n], g[n], h[n]))
                if column + n < plan.result[1]:
                    store(images, start + n * channels + lane, upper + offset, width - lane)
                    if line + 1 < plan.result[0]:
                        store(
                            images,
                            start + (plan.result[1] + n) * channels + lane,
                            lower + offset,
                            width - lane,
                        )


@inlined
def _transform_filters(plan: Squares, scratch: Any, start: int, to: int, length: int) -> None:
    """From nine taps of `length` elements to 16 points."""
    memory, lanes = one_register(scratch)
    start, step = (start + 8 * length, -length) if plan.flipped else (start, length)
    for at in range(0, length, lanes):
        taps = 0, step, 2 * step
        a, b = (
            _times_g(load_tile(memory, start + at, taps)),
            _times_g(load_tile(memory, start + at + 3 * step, taps)),
        )
        c = _times_g(load_tile(memory, start + at + 6 * step, taps))
        for n in range(4):
            _store_all(memory, to + at + n * length, 4 * length, _times_g((a[n], b[n], c[n])), lanes)


@inlined
def _gather_filters(plan: Squares, scratch: Any, home: int, per_point: int) -> None:
    """From the sums at 16 points to nine taps."""
    (memory, lanes), length = one_register(scratch), plan.depth * plan.span
    for at in range(0, length, lanes):
        a, b, c, d = _four_lines(memory, home + at, per_point)
        e, f, g, h = (
            _times_g_transposed(a),
            _times_g_transposed(b),
            _times_g_transposed(c),
            _times_g_transposed(d),
        )
        for n in range(3):
            taps = _times_g_transposed((e[n], f[n], g[n], h[n]))
            _store_all(memory, home + plan.plain + at + n * length, 3 * length, taps, lanes)
