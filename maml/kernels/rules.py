"""The kernel that `auto` starts from, and keeps if it may not measure.

The oneDNN rules come from timings on x86 with AVX-512 (torch 2.14). A back end's own rules are in
its `Kernel`.
"""

from math import prod

from maml.kernels import patches, vendor
from maml.kernels.kernel import Kernel
from maml.kernels.pieces import count_positions
from maml.kernels.routes import PATCHES, PLAIN, VENDOR, kernels_for
from maml.kernels.shape import ConvShape, Direction, Shape, mirrored

_FEW_CHANNELS = 4


def first_choice(shape: Shape, direction: Direction) -> tuple[Kernel, str]:
    """A kernel that needs no compiler, and the rule that picked it."""
    if not isinstance(shape, ConvShape):
        return PLAIN, "plain form first"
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
    return VENDOR, "vendor library first"


def lasting_choice(shape: Shape, direction: Direction) -> tuple[Kernel, str]:
    """The kernel for a call that will recur and may not be measured, so that compiling is worth its time."""
    for kernel in kernels_for(shape):
        if rule := kernel.rule(shape, direction):
            return kernel, rule
    return first_choice(shape, direction)
