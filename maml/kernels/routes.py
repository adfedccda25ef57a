"""The kernels that each route offers for a shape."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from maml.kernels import patches, vendor
from maml.kernels.pieces import PieceKernel, count_positions, in_pieces
from maml.kernels.shape import ConvShape, Direction
from maml.kernels.vectorised import convolution, launch

KERNEL_ROUTES = ("cudnn", "contiguous", "native")


@dataclass(frozen=True)
class Kernel:
    """One way to compute any direction of a convolution. No autograd, no autocast, and never a view."""

    name: str
    route: str
    run: Callable[[ConvShape, Direction, Tensor, Tensor, Tensor | None], Tensor]
    describe: Callable[[ConvShape], str]
    #: Why it cannot take these operands here, if it cannot. Only a compiled kernel has to be asked.
    obstacle: Callable[..., str | None] | None = None


def _on_copies(name: str, *, channels_last: bool) -> Kernel:
    def describe(shape: ConvShape) -> str:
        return f"{vendor.library(shape._replace(channels_last=channels_last))} on a {name} copy"

    return Kernel(name, "contiguous", partial(vendor.on_copies, channels_last=channels_last), describe)


VENDOR = Kernel("vendor", "cudnn", vendor.as_given, vendor.library)
CHANNELS_FIRST = _on_copies("channels-first", channels_last=False)
CHANNELS_LAST = _on_copies("channels-last", channels_last=True)
PATCHES = Kernel("patches", "native", patches.convolve, lambda shape: "patches times a matrix")
VECTORISED = Kernel("vectorised", "native", convolution.convolve, convolution.describe, launch.obstacle)


def kernels_for(shape: ConvShape, direction: Direction) -> list[Kernel]:
    """Every kernel that can serve the call: by route, and within a route the likeliest first."""
    copies = [CHANNELS_FIRST] if shape.rank == 1 else [CHANNELS_FIRST, CHANNELS_LAST]
    native = [VECTORISED, PATCHES] if convolution.suits(shape) else [PATCHES]
    return [VENDOR, *(reversed(copies) if shape.channels_last else copies), *native]


def kernels_in_pieces(shape: ConvShape) -> Iterator[Kernel]:
    """The last resorts: ever smaller pieces, by batch and then by spatial tile."""
    samples = shape.input[0]
    pixels = count_positions(shape) // samples
    by_batch = [pixels * -(-samples // parts) for parts in (2, 8, samples)] if samples > 1 else []
    by_tile = [-(-pixels // parts) for parts in (2, 8, 64, 1024)] if pixels > 1 else []
    for positions in sorted({*by_batch, *by_tile}, reverse=True):
        cut = (
            f"{positions // pixels} of {samples} samples"
            if positions >= pixels
            else f"{positions}-pixel tiles"
        )
        yield _in_pieces(VENDOR, partial(vendor.as_given, bias=None), positions, cut)
        if positions < patches.positions_that_fit(shape):
            yield _in_pieces(PATCHES, patches.convolve_piece, positions, cut)


def _in_pieces(whole: Kernel, piece: PieceKernel, positions: int, cut: str) -> Kernel:
    def describe(shape: ConvShape) -> str:
        return f"{whole.describe(shape)} on {cut} at a time"

    return Kernel(f"{whole.name} on {cut}", whole.route, partial(in_pieces, piece, positions), describe)
