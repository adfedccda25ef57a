"""The loops of a norm with its pool and rectifier, for Numba. `norm` explains the phases.

Lanes are channels, and the innermost loop runs along them, so that memory is read in order. Every memory is
rows of a number per channel. Scratch memory has five rows of coefficients, then three of sums for each share.
A *run* is a few windows side by side, with any pixels that are left over at the edge of the image.
"""

from typing import Any

from maml.kernels.vectorised.loops.vectors import (
    Loop,
    if_above,
    if_at_most,
    if_equal,
    inlined,
    load,
    multiply_add,
    read,
    root,
    store,
)
from maml.kernels.vectorised.norm import COEFFICIENTS, GAIN, MEAN, SHIFT, SIGN, SUMS, Pass, R

# A vector's first channel, and how many there are from there on.
Column = tuple[int, int]
Window = tuple[int, int]
_RUN = 8


def forward(dtype: Any, lanes: int, whole: bool, rows: int, columns: int) -> Loop:
    def loop(first_worker: int, last_worker: int, arguments: int) -> None:
        (x, scale, shift, table, y, scratch), plan = read(arguments, 6, dtype, lanes, Pass)
        channels, window = plan.channels, (rows, columns)
        if plan.phase == COEFFICIENTS:
            for lane in range(0, channels, lanes):
                _finish_statistics(plan, _column(plan, lane, lanes, whole), scale, shift, table, scratch)
            return
        for share in range(
            plan.shares * first_worker // plan.workers, plan.shares * last_worker // plan.workers
        ):
            if plan.phase == SUMS:
                _sum_moments(plan, share, x, scratch, lanes, whole)
                continue
            first, last = _runs(plan, share, window)
            for run in range(first, last):
                start, kept, _, cells, _ = _run(plan, run, window)
                for cell in range(cells):
                    for lane in range(0, channels, lanes):
                        c = _column(plan, lane, lanes, whole)
                        value = _select(plan, c, x, table, start + cell * columns, window)[2]
                        _put(plan, c, y, kept + cell, (_rectified(plan, value, value),))

    return loop


def backward(dtype: Any, lanes: int, whole: bool, rows: int, columns: int, second: bool) -> Loop:
    def loop(first_worker: int, last_worker: int, arguments: int) -> None:
        (x, table, g, sums, dx, dscale, dshift, v, u, w, dg, scratch), plan = read(
            arguments, 12, dtype, lanes, Pass
        )
        channels, window, memories = plan.channels, (rows, columns), (x, table, g, v, dx, dg, scratch)
        if plan.phase == COEFFICIENTS:
            for lane in range(0, channels, lanes):
                if second:
                    _second_coefficients(
                        plan, _column(plan, lane, lanes, whole), table, sums, u, w, dscale, scratch
                    )
                else:
                    _first_coefficients(
                        plan, _column(plan, lane, lanes, whole), table, sums, dscale, dshift, scratch
                    )
            return
        for share in range(
            plan.shares * first_worker // plan.workers, plan.shares * last_worker // plan.workers
        ):
            (first, last), row, zeros = _runs(plan, share, window), 5 + 3 * share, load(x, 0, 0)
            for lane in range(0, channels if plan.phase == SUMS else 0, lanes):
                _put(plan, _column(plan, lane, lanes, whole), scratch, row, (zeros, zeros, zeros))
            for run in range(first, last):
                start, kept, lines, cells, pixels = _run(plan, run, window)
                for cell in range(cells):
                    at, to = start + cell * columns, kept + cell
                    if plan.phase == SUMS:
                        for lane in range(0, channels, lanes):
                            _sum_window(
                                plan, _column(plan, lane, lanes, whole), memories, at, to, window, second, row
                            )
                    else:
                        for lane in range(0, channels, lanes):
                            _write_window(
                                plan, _column(plan, lane, lanes, whole), memories, at, to, window, second
                            )
                # What no window covers has no g, but is part of the statistics.
                for line in range(lines):
                    for pixel in range(
                        start + line * plan.width + cells * columns, start + line * plan.width + pixels
                    ):
                        for lane in range(0, channels, lanes):
                            c = _column(plan, lane, lanes, whole)
                            if plan.phase != SUMS:
                                _write_pixel(plan, c, memories, pixel, zeros, second)
                            elif second:
                                given, centred = _get(plan, c, v, pixel), _centred(plan, c, x, table, pixel)
                                _add(plan, c, scratch, row, (given, given * centred))

    return loop


@inlined
def _sum_window(
    plan: Pass, c: Column, memories: Any, at: int, to: int, window: Window, second: bool, row: int
) -> None:
    """The first order sums g and g (x - mean). The second sums v, v (x - mean) and v g."""
    x, table, g, v, _, _, scratch = memories
    place, centred, value = _select(plan, c, x, table, at, window)
    gradient = _rectified(plan, value, _get(plan, c, g, to))
    if not second:
        _add(plan, c, scratch, row, (gradient, gradient * centred))
        return
    total = picked = _get(plan, c, v, at)
    moment = total * _centred(plan, c, x, table, at)
    for n in range(1, window[0] * window[1]):
        pixel = _pixel(plan, at, window, n)
        given = _get(plan, c, v, pixel)
        total, moment = total + given, multiply_add(given, _centred(plan, c, x, table, pixel), moment)
        picked = if_equal(place, n, given, picked)
    _add(plan, c, scratch, row, (total, moment, picked * gradient))


@inlined
def _write_window(
    plan: Pass, c: Column, memories: Any, at: int, to: int, window: Window, second: bool
) -> None:
    x, table, g, v, _, dg, scratch = memories
    place, centred, value = _select(plan, c, x, table, at, window)
    from_g = _get(plan, c, scratch, 2) * _rectified(plan, value, _get(plan, c, g, to))
    if second:
        picked = _get(plan, c, v, at)
        for n in range(1, window[0] * window[1]):
            picked = if_equal(place, n, _get(plan, c, v, _pixel(plan, at, window, n)), picked)
        result = multiply_add(_get(plan, c, scratch, 2), centred, _get(plan, c, scratch, 4))
        _put(
            plan,
            c,
            dg,
            to,
            (_rectified(plan, value, multiply_add(_get(plan, c, table, GAIN), picked, result)),),
        )
    for n in range(window[0] * window[1]):
        _write_pixel(plan, c, memories, _pixel(plan, at, window, n), if_equal(place, n, from_g, 0.0), second)


@inlined
def _write_pixel(plan: Pass, c: Column, memories: Any, pixel: int, from_g: Any, second: bool) -> None:
    x, table, _, v, dx, _, scratch = memories
    result = multiply_add(
        _get(plan, c, scratch, 1), _centred(plan, c, x, table, pixel), _get(plan, c, scratch, 0)
    )
    if second:
        result = multiply_add(_get(plan, c, scratch, 3), _get(plan, c, v, pixel), result)
    _put(plan, c, dx, pixel, (result + from_g,))


@inlined
def _column(plan: Pass, lane: int, lanes: int, whole: bool) -> Column:
    return lane, lanes if whole else plan.channels - lane


@inlined
def _get(plan: Pass, c: Column, table: Any, row: int) -> Any:
    return load(table, row * plan.channels + c[0], c[1])


@inlined
def _put(plan: Pass, c: Column, table: Any, row: int, vectors: Any) -> None:
    for vector in vectors:
        store(table, row * plan.channels + c[0], vector, c[1])
        row += 1


@inlined
def _add(plan: Pass, c: Column, table: Any, row: int, vectors: Any) -> None:
    for vector in vectors:
        store(table, row * plan.channels + c[0], _get(plan, c, table, row) + vector, c[1])
        row += 1


@inlined
def _centred(plan: Pass, c: Column, x: Any, table: Any, pixel: int) -> Any:
    return _get(plan, c, x, pixel) - _get(plan, c, table, MEAN)


@inlined
def _pixel(plan: Pass, first: int, window: Window, place: int) -> int:
    return first + place // window[1] * plan.width + place % window[1]


@inlined
def _runs(plan: Pass, share: int, window: Window) -> tuple[int, int]:
    runs = plan.images * -(-plan.height // window[0]) * -(-plan.width // (_RUN * window[1]))
    return runs * share // plan.shares, runs * (share + 1) // plan.shares


@inlined
def _run(plan: Pass, run: int, window: Window) -> tuple[int, int, int, int, int]:
    """Where it starts before and after pooling, and its counts of lines, windows and pixels in a line."""
    (rows, columns), height, width = window, plan.height, plan.width
    band, part = divmod(run, -(-width // (_RUN * columns)))
    image, band = divmod(band, -(-height // rows))
    line, pixel = band * rows, part * _RUN * columns
    lines, pixels = min(rows, height - line), min(_RUN * columns, width - pixel)
    start = (image * height + line) * width + pixel
    kept = (image * (height // rows) + band) * (width // columns) + part * _RUN
    return start, kept, lines, pixels // columns if lines == rows else 0, pixels


@inlined
def _select(plan: Pass, c: Column, x: Any, table: Any, at: int, window: Window) -> Any:
    """Of the first element that is largest after the norm: its place, x - mean, and the norm's result."""
    kept, place, sign = _get(plan, c, x, at), load(x, 0, 0), _get(plan, c, table, SIGN)
    best = kept * sign
    for n in range(1, window[0] * window[1]):
        other = _get(plan, c, x, _pixel(plan, at, window, n))
        rival = other * sign
        kept, place = if_above(rival, best, other, kept), if_above(rival, best, n, place)
        best = if_above(rival, best, rival, best)
    centred = kept - _get(plan, c, table, MEAN)
    return place, centred, multiply_add(centred, _get(plan, c, table, GAIN), _get(plan, c, table, SHIFT))


@inlined
def _rectified(plan: Pass, value: Any, passing: Any) -> Any:
    """`passing` times the rectifier's slope at `value`. Zero times infinity is zero here, as in PyTorch."""
    return if_at_most(value, 0.0, if_equal(plan.slope, 0.0, 0.0, passing * plan.slope), passing)


@inlined
def _pixels_before(plan: Pass, share: int) -> int:
    return plan.images * plan.height * plan.width * share // plan.shares


@inlined
def _sum_moments(plan: Pass, share: int, x: Any, scratch: Any, lanes: int, whole: bool) -> None:
    """About the mean of a few of the share's pixels, so that a large mean does not swamp the variance."""
    first, last = _pixels_before(plan, share), _pixels_before(plan, share + 1)
    row, zeros = 5 + 3 * share, load(x, 0, 0)
    for lane in range(0, plan.channels, lanes):
        c, total = _column(plan, lane, lanes, whole), zeros
        for n in range(1, 16):
            total = total + (_get(plan, c, x, first + (last - first) * n // 16) - _get(plan, c, x, first))
        _put(plan, c, scratch, row, (zeros, zeros, _get(plan, c, x, first) + total / 16))
    for pixel in range(first, last):
        for lane in range(0, plan.channels, lanes):
            c = _column(plan, lane, lanes, whole)
            deviation = _get(plan, c, x, pixel) - _get(plan, c, scratch, row + 2)
            _add(plan, c, scratch, row, (deviation, deviation * deviation))


@inlined
def _finish_statistics(plan: Pass, c: Column, scale: Any, shift: Any, table: Any, scratch: Any) -> None:
    mean = squares = load(scratch, 0, 0)
    for share in range(plan.shares):  # Chan's update.
        before, count = _pixels_before(plan, share), _pixels_before(plan, share + 1)
        row, own = 5 + 3 * share, count - before
        total = _get(plan, c, scratch, row)
        step = _get(plan, c, scratch, row + 2) - mean + total / own
        squares = squares + (_get(plan, c, scratch, row + 1) - total / own * total)
        mean, squares = mean + step * (own / count), squares + step * (own * before / count) * step
    squares, weight = if_at_most(squares, 0.0, 0.0, squares), _get(plan, c, scale, 0)
    r, sign = (
        1.0 / root(squares / count + plan.eps),
        if_above(weight, 0.0, 1.0, if_above(0.0, weight, -1.0, 0.0)),
    )
    _put(plan, c, table, MEAN, (mean, squares / (count - 1), r, weight * r, _get(plan, c, shift, 0), sign))


@inlined
def _total(plan: Pass, c: Column, scratch: Any, row: int) -> Any:
    total = _get(plan, c, scratch, 5 + row)
    for share in range(1, plan.shares):
        total = total + _get(plan, c, scratch, 5 + 3 * share + row)
    return total


@inlined
def _first_coefficients(
    plan: Pass, c: Column, table: Any, sums: Any, of_scale: Any, of_shift: Any, scratch: Any
) -> None:
    """Of 1, x - mean and g in dx."""
    r, gain = _get(plan, c, table, R), _get(plan, c, table, GAIN)
    dshift, dscale = _total(plan, c, scratch, 0), _total(plan, c, scratch, 1) * r
    share = gain / -_pixels_before(plan, plan.shares)
    _put(plan, c, sums, 0, (dscale, dshift))
    _put(plan, c, of_scale, 0, (dscale,))
    _put(plan, c, of_shift, 0, (dshift,))
    _put(plan, c, scratch, 0, (share * dshift, share * dscale * r, gain))


@inlined
def _second_coefficients(
    plan: Pass, c: Column, table: Any, sums: Any, u: Any, w: Any, dscale: Any, scratch: Any
) -> None:
    """Of 1, x - mean, g and v in dx, and of 1 in dg. That of x - mean in dg is that of g in dx."""
    r, gain, count = _get(plan, c, table, R), _get(plan, c, table, GAIN), _pixels_before(plan, plan.shares)
    gn_mean, g_mean = _get(plan, c, sums, 0) / count, _get(plan, c, sums, 1) / count
    v_mean, vn_mean = _total(plan, c, scratch, 0) / count, _total(plan, c, scratch, 1) * r / count
    residual = r * (_total(plan, c, scratch, 2) / count - v_mean * g_mean - vn_mean * gn_mean)
    of_n = _get(plan, c, u, 0) - gain * vn_mean
    of_v, of_g = 0.0 - gain * r * gn_mean, r * of_n
    constant = 0.0 - of_v * v_mean - of_g * g_mean
    slope = 0.0 - of_v * vn_mean - of_g * gn_mean - gain * residual
    _put(plan, c, dscale, 0, (residual * count,))
    _put(plan, c, scratch, 0, (constant, slope * r, of_g, of_v, _get(plan, c, w, 0) - gain * v_mean))
