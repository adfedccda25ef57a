"""The loops of a channels-first depthwise convolution, for Numba. `planes` explains the words."""

from typing import Any

from maml.kernels.vectorised.loops.vectors import (
    Loop,
    add_products,
    inlined,
    load,
    prefetch,
    read,
    several,
    size,
    store,
    store_tile,
    tile_of,
)
from maml.kernels.vectorised.planes import LINES, TAPS, Planes


def spreading(dtype: Any, lanes: int) -> Loop:
    def loop(first_worker: int, last_worker: int, arguments: int) -> None:
        (source, filters, bias, result, scratch), plan = read(arguments, 5, dtype, lanes, Planes)
        (height, width), home, zeros = plan.result, first_worker * plan.scratch, load(scratch, 0, 0)
        bands = -(-height // plan.band)
        items = plan.images * plan.channels * bands
        _clear(scratch, home, plan.sums, lanes)
        for item in range(items * first_worker // plan.workers, items * last_worker // plan.workers):
            plane, top = item // bands, item % bands * plan.band
            channel, lines = plane % plan.channels, min(plan.band, height - top)
            _copy_band(plan, scratch, home, source, plane, top, lines, lanes)
            initial = zeros + bias[channel] if size(bias) else zeros
            for tap in range(plan.taps):
                weight = filters[channel * plan.taps + tap]
                store(scratch, home + plan.sums + tap * lanes, zeros + weight, lanes)
            for line in range(0, lines, LINES):
                # The last tile repeats its last line, and the last vector overlaps the one before it.
                a, b, c = min(line + 1, lines - 1), min(line + 2, lines - 1), min(line + 3, lines - 1)
                rows = line * plan.pitch, a * plan.pitch, b * plan.pitch, c * plan.pitch
                places = line * width, a * width, b * width, c * width
                for column in range(0, width, lanes):
                    left, sums = max(0, min(column, width - lanes)), tile_of(initial, rows)
                    for place in places:
                        prefetch(
                            source, (plane + 1) * plan.source[0] * plan.source[1] + top * width + place + left
                        )
                        prefetch(result, ((plane + 1) * height + top) * width + place + left)
                    for tap in range(plan.taps):
                        weights = load(scratch, home + plan.sums + tap * lanes, lanes)
                        sums = add_products(sums, scratch, rows, home + left + plan.offsets[tap], weights, 1)
                    store_tile(result, (plane * height + top) * width + left, places, sums, width)

    return loop


def summing(dtype: Any, lanes: int) -> Loop:
    def loop(first_worker: int, last_worker: int, arguments: int) -> None:
        (source, gradient, result, scratch), plan = read(arguments, 4, dtype, lanes, Planes)
        (height, width), home, zeros = plan.result, first_worker * plan.scratch, load(scratch, 0, 0)
        bands, items, totals = -(-height // plan.band), plan.channels * plan.shares, home + plan.sums
        _clear(scratch, home, plan.sums, lanes)
        for item in range(items * first_worker // plan.workers, items * last_worker // plan.workers):
            (channel, share), stages = divmod(item, plan.shares), plan.images * bands
            _clear(scratch, totals, plan.scratch - plan.sums, lanes)
            for stage in range(stages * share // plan.shares, stages * (share + 1) // plan.shares):
                plane, top = stage // bands * plan.channels + channel, stage % bands * plan.band
                lines = min(plan.band, height - top)
                _copy_band(plan, scratch, home, source, plane, top, lines, lanes)
                for first in range(0, plan.taps, TAPS):
                    rows = several(plan.offsets, first, TAPS)
                    sums = tile_of(zeros, rows)
                    for line in range(lines):
                        start = (plane * height + top + line) * width
                        for left in range(0, width, lanes):
                            prefetch(
                                source,
                                (plane + plan.channels) * plan.source[0] * plan.source[1]
                                + (top + line) * width
                                + left,
                            )
                            prefetch(gradient, start + plan.channels * height * width + left)
                            given = load(gradient, start + left, width - left)
                            sums = add_products(
                                sums, scratch, rows, home + line * plan.pitch + left, given, 1
                            )
                    at = totals + first * lanes
                    for vector in sums:
                        store(scratch, at, load(scratch, at, lanes) + vector, lanes)
                        at += lanes
            for tap in range(plan.taps):
                total = 0.0
                for lane in range(lanes):
                    total += scratch[totals + tap * lanes + lane]
                store(result, (share * plan.channels + channel) * plan.taps + tap, zeros + total, 1)

    return loop


@inlined
def _clear(scratch: Any, start: int, count: int, lanes: int) -> None:
    for at in range(0, count, lanes):
        store(scratch, start + at, load(scratch, 0, 0), count - at)


@inlined
def _copy_band(
    plan: Planes, scratch: Any, home: int, source: Any, plane: int, top: int, lines: int, lanes: int
) -> None:
    """The margins at the sides stay zero."""
    height, width = plan.source
    for line in range(lines + plan.reach):
        own, to = top + line - plan.margins[0], home + line * plan.pitch + plan.margins[1]
        for column in range(0, width, lanes):
            left = max(0, min(column, width - lanes))
            if 0 <= own < height:
                store(scratch, to + left, load(source, (plane * height + own) * width + left, width), width)
            else:
                store(scratch, to + left, load(source, 0, 0), width)
