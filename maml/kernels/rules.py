"""The kernel that `auto` starts from, and keeps if it may not measure.

The oneDNN rules come from timings on x86 with AVX-512 (torch 2.14). None is measured for cuDNN.
"""

from math import prod

from maml.kernels import batch_last, gather, patches, vendor
from maml.kernels.pieces import count_positions
from maml.kernels.routes import BATCH_CHANNELS_LAST, BATCH_LAST, GATHER, PATCHES, VENDOR, Kernel
from maml.kernels.shape import ConvShape, Direction, mirrored

_FEW_CHANNELS = 4
_FEW_POSITIONS = 32
_SHORT_ROW = 4
_MANY_CHANNELS = 16


def first_choice(shape: ConvShape, direction: Direction) -> tuple[Kernel, str]:
    """A kernel, and the rule that picked it."""
    library = vendor.library(shape)
    large = count_positions(shape) // shape.input[0] > patches.positions_that_fit(shape)
    # ATen's own kernels unfold a whole sample at once, whatever its size.
    if large and library.startswith("ATen Slow"):
        return PATCHES, "no vendor kernel, and a large sample"
    if library != "oneDNN":
        return VENDOR, "vendor library first"

    plain, plain_direction = mirrored(shape, direction)
    # oneDNN pads channels to blocks of 8 or 16, and loses digits in a sum over millions of pixels.
    if large and max(shape.input[1], shape.output[1]) <= _FEW_CHANNELS:
        return PATCHES, "few channels, and a large sample"
    widens = plain.input[1] <= _FEW_CHANNELS and plain.output[1] >= 8 * _FEW_CHANNELS
    if plain_direction == "input_gradient" and widens and min(shape.stride) > 1:
        return PATCHES, "strided, into few channels"
    # On every call oneDNN also copies the whole filter to a layout of its own.
    if 4 * prod(patches.without_dead_taps(plain)[0].kernel) <= prod(shape.kernel):
        return PATCHES, "most taps meet only padding"
    if shape.groups > 1 and count_positions(shape) <= _FEW_POSITIONS and gather.suits(shape):
        return GATHER, "many filters on tiny images"
    short_rows = (
        plain.output[-1] <= _SHORT_ROW and plain.weight[1] >= _MANY_CHANNELS and prod(shape.kernel) > 1
    )
    # Without groups, threads would each sum a weight gradient of their own.
    if short_rows and batch_last.suits(shape) and (direction != "weight_gradient" or shape.groups > 1):
        return BATCH_CHANNELS_LAST if shape.channels_last else BATCH_LAST, "short rows of pixels"
    return VENDOR, "vendor library first"
