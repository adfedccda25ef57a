"""The kernels that each route offers for a shape."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from maml.kernels import patches, triton, vectorised, vendor
from maml.kernels.kernel import Kernel
from maml.kernels.pieces import PieceKernel, count_positions, in_pieces
from maml.kernels.shape import AttentionShape, ConvShape, Shape

KERNEL_ROUTES = ("cudnn", "contiguous", "native")
# The one place where a back end is named.
_BACKENDS = (vectorised, triton)
#: By a kernel's name, what gives the version of a compiler on which its times and refusals depend.
COMPILER_VERSIONS = {"triton": triton.launch.version}


def _on_copies(name: str, *, channels_last: bool) -> Kernel:
    def describe(shape: ConvShape) -> str:
        return f"{vendor.library(shape._replace(channels_last=channels_last))} on a {name} copy"

    return Kernel(name, "contiguous", partial(vendor.on_copies, channels_last=channels_last), describe)


VENDOR = Kernel("vendor", "cudnn", vendor.as_given, vendor.library)
CHANNELS_FIRST = _on_copies("channels-first", channels_last=False)
CHANNELS_LAST = _on_copies("channels-last", channels_last=True)
PATCHES = Kernel(
    "patches", "native", patches.convolve, lambda shape: "patches times a matrix", rounds_like="matmul"
)
PLAIN = Kernel(
    "plain",
    "native",
    None,
    lambda shape: "ATen, in blocks" if isinstance(shape, AttentionShape) else "ATen, layer by layer",
    rounds_like="matmul",
)


def kernels_for(shape: Shape) -> list[Kernel]:
    """Every kernel that can serve the shape: by route, and within a route the likeliest first."""
    native = [kernel for backend in _BACKENDS for kernel in backend.KERNELS if kernel.takes(shape)]
    if not isinstance(shape, ConvShape):
        return [*native, PLAIN]
    copies = [CHANNELS_FIRST] if shape.rank == 1 else [CHANNELS_FIRST, CHANNELS_LAST]
    return [VENDOR, *(reversed(copies) if shape.channels_last else copies), *native, PATCHES]


def kernels_in_pieces(shape: Shape) -> Iterator[Kernel]:
    """A convolution's last resorts: ever smaller pieces, by batch and then by spatial tile."""
    if not isinstance(shape, ConvShape):
        return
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

    run = partial(in_pieces, piece, positions)
    return replace(whole, name=f"{whole.name} on {cut}", run=run, describe=describe)
