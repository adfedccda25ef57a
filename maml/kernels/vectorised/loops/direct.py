"""The loops of a convolution, for Numba. `direct` explains the words."""

from typing import Any

from maml.kernels.vectorised.direct import ROWS, Spreading, Strides, Summing
from maml.kernels.vectorised.loops.vectors import (
    Loop,
    add_products,
    called,
    inlined,
    load,
    one_register,
    prefetch,
    read,
    several,
    size,
    store,
    store_tile,
    tile_of,
    transpose,
)


def spreading(dtype: Any, lanes: int, depthwise: int) -> Loop:
    def loop(first_worker: int, last_worker: int, arguments: int) -> None:
        (source, filters, bias, result, scratch), plan = read(arguments, 5, dtype, lanes, Spreading)
        work, tiles = plan.work, size(plan.tiles) // (2 + 2 * ROWS)
        blocks, per_column = -(-work.width // work.span), work.chunks * work.shares
        items, panel = work.groups * blocks * per_column, first_worker * work.scratch
        packs, stages, per_lane = work.sums > work.packed, work.scratch > work.sums, work.taps * work.depth
        zeros = load(scratch, 0, 0)
        first, last = items * first_worker // work.workers, items * last_worker // work.workers
        for item in range(first, last):
            column, chunk, share = item // per_column, item % per_column // work.shares, item % work.shares
            group, lane = column // blocks, column % blocks * work.span
            count, channel = min(work.span, work.width - lane), group * work.width + lane
            if item == first or item % per_column == 0:
                for at in range(0, count, lanes):
                    start = group * plan.filters_step + (lane + at) * plan.filters[2]
                    to, sizes = panel + at * per_lane, (work.taps, work.depth, min(lanes, count - at))
                    copy(scratch, to, (work.depth * lanes, lanes, 1), filters, start, plan.filters, sizes)

            reading, step = source, plan.source[2]
            start = chunk * work.chunk * plan.source[0] + (lane if depthwise else group * work.depth) * step
            if packs:
                if item == first or share == 0:
                    sizes = (work.chunk, plan.source_pixels, count if depthwise else work.depth)
                    copy(scratch, panel + work.packed, plan.read, source, start, plan.source, sizes)
                reading, start, step = scratch, panel + work.packed, 1

            end = chunk * work.chunk * plan.result[0] + channel * plan.result[2]
            writing, to = (scratch, panel + work.sums) if stages else (result, end)
            for tile in range(tiles * share // work.shares, tiles * (share + 1) // work.shares):
                entry = tile * (2 + 2 * ROWS)
                rows, places = (
                    several(plan.tiles, entry + 2, ROWS),
                    several(plan.tiles, entry + 2 + ROWS, ROWS),
                )
                for at in range(0, count, lanes):
                    for place in places:
                        prefetch(writing, to + at + place)
                    sums = tile_of(load(bias, channel + at, count - at) if size(bias) else zeros, rows)
                    for segment in range(plan.tiles[entry], plan.tiles[entry + 1]):
                        i, j, length = several(plan.segments, 3 * segment, 3)
                        i, j = i + start, j + panel + at * per_lane
                        for _ in range(length):
                            sums = add_products(sums, reading, rows, i, load(scratch, j, lanes), depthwise)
                            i, j = i + step, j + lanes
                    store_tile(writing, to + at, places, sums, lanes if stages else count - at)
            if stages:
                sizes, strides = (
                    (work.chunk, plan.result_pixels, count),
                    (plan.result_pixels * work.span, work.span, 1),
                )
                copy(result, end, plan.result, scratch, to, strides, sizes)

    return loop


def summing(dtype: Any, lanes: int, depthwise: int) -> Loop:
    height = 1 if depthwise else ROWS

    def loop(first_worker: int, last_worker: int, arguments: int) -> None:
        (source, gradient, result, scratch), plan = read(arguments, 4, dtype, lanes, Summing)
        work, tiles, bands = plan.work, size(plan.tiles) // (1 + 2 * height), size(plan.bands) // 4
        blocks, stages, panel = -(-work.width // work.span), work.chunks * bands, first_worker * work.scratch
        items, totals, zeros = work.groups * blocks * work.shares, panel + work.sums, load(scratch, 0, 0)
        for item in range(items * first_worker // work.workers, items * last_worker // work.workers):
            column, share = item // work.shares, item % work.shares
            group, lane = column // blocks, column % blocks * work.span
            count, first = min(work.span, work.width - lane), stages * share // work.shares
            for stage in range(first, stages * (share + 1) // work.shares):
                image, band = stage // bands * work.chunk, stage % bands
                pixel, pixels, source_pixel, source_pixels = several(plan.bands, 4 * band, 4)
                start = _offset(plan.gradient, image, pixel, group * work.width + lane)
                strides = (pixels * plan.pitch, plan.pitch, 1)
                copy(scratch, panel, strides, gradient, start, plan.gradient, (work.chunk, pixels, count))

                reading = source
                start = _offset(plan.source, image, source_pixel, lane if depthwise else group * work.depth)
                if work.sums > work.packed:
                    sizes = (work.chunk, source_pixels, count if depthwise else work.depth)
                    copy(scratch, panel + work.packed, plan.read, source, start, plan.source, sizes)
                    reading, start = scratch, panel + work.packed

                for at in range(0, count, lanes):
                    for tile in range(tiles):
                        entry = tile * (1 + 2 * height)
                        rows = several(plan.tiles, entry + 1, height)
                        places = several(plan.tiles, entry + 1 + height, height)
                        sums, kind = tile_of(zeros, rows), band * plan.kinds + plan.tiles[entry]
                        for segment in range(plan.bounds[kind], plan.bounds[kind + 1]):
                            i, j, length = several(plan.segments, 3 * segment, 3)
                            i, j = i + start, j + panel + at
                            for _ in range(length):
                                sums = add_products(
                                    sums, reading, rows, i, load(scratch, j, lanes), depthwise
                                )
                                i, j = i + plan.steps[0], j + plan.steps[1]
                        if stage > first:  # Only now, so that rounding does not grow with every pixel.
                            sums = add_products(sums, scratch, places, totals + at, zeros + 1.0, 1)
                        store_tile(scratch, totals + at, places, sums, lanes)
            # Each share has a result of its own, so that the order of the sum does not depend on timing.
            end = (share * work.groups + group) * plan.result_step + lane * plan.result[2]
            strides = (work.depth * plan.pitch, plan.pitch, 1)
            copy(result, end, plan.result, scratch, totals, strides, (work.taps, work.depth, count))

    return loop


@inlined
def _offset(strides: Strides, image: int, pixel: int, channel: int) -> int:
    return image * strides[0] + pixel * strides[1] + channel * strides[2]


@inlined
def copy(
    target: Any, to: int, steps: Strides, source: Any, start: int, strides: Strides, sizes: Strides
) -> None:
    """Copy a block of three axes. On each side, one of them has a stride of 1."""
    (narrow_target, lanes), (narrow_source, _) = one_register(target), one_register(source)
    # Numba would compile it again for each constant among the strides.
    steps, strides = (
        (steps[0] + 0, steps[1] + 0, steps[2] + 0),
        (strides[0] + 0, strides[1] + 0, strides[2] + 0),
    )
    _copy_block(narrow_target, to, steps, narrow_source, start, strides, sizes, lanes)


@called
def _copy_block(
    target: Any,
    to: int,
    steps: Strides,
    source: Any,
    start: int,
    strides: Strides,
    sizes: Strides,
    lanes: int,
) -> None:
    x, y = _innermost(steps, sizes), _innermost(strides, sizes)
    turns = strides[x] != 1
    if not turns:
        y = 0 if x == 1 else 1
    z = 3 - x - y
    across, down, rows, columns = steps[y], strides[x if turns else y], sizes[x], sizes[y]
    for plane in range(sizes[z]):
        i, j = to + plane * steps[z], start + plane * strides[z]
        if turns:
            for row in range(0, rows, lanes):
                for column in range(0, columns, lanes):
                    counts = min(lanes, rows - row), min(lanes, columns - column)
                    transpose(
                        target,
                        i + column * across + row,
                        source,
                        j + row * down + column,
                        (down, across),
                        counts,
                    )
        else:
            for _ in range(columns):
                for row in range(0, rows, lanes):
                    prefetch(source, j + row + 8 * down)
                    store(target, i + row, load(source, j + row, rows - row), rows - row)
                i, j = i + across, j + down


@inlined
def _innermost(strides: Strides, sizes: Strides) -> int:
    """The longest axis with a stride of 1."""
    best, longest = 0, -1
    for axis in range(3):
        if strides[axis] == 1 and sizes[axis] > longest:
            best, longest = axis, sizes[axis]
    return best
