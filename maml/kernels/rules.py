"""The kernel that `auto` starts from, and keeps if it may not measure.

The oneDNN rules come from timings on x86 with AVX-512 (torch 2.14). None is measured for cuDNN.
"""

from math import prod

from maml.kernels import patches, vendor
from maml.kernels.pieces import count_positions
from maml.kernels.routes import PATCHES, VECTORISED, VENDOR, Kernel
from maml.kernels.shape import ConvShape, Direction, mirrored
from maml.kernels.vectorised import convolution

_FEW_CHANNELS = 4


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
    return VENDOR, "vendor library first"


def lasting_choice(shape: ConvShape, direction: Direction) -> tuple[Kernel, str]:
    """For a call that will recur and may not be measured, so that compiling is worth its time."""
    plain, plain_direction = mirrored(shape, direction)
    lanes = plain.weight[1] if plain_direction == "input_gradient" else plain.weight[0] // plain.groups
    depthwise = plain.weight[:2] == (plain.groups, 1)
    if convolution.suits(shape) and (depthwise or lanes >= 2 * _FEW_CHANNELS):
        return VECTORISED, "a training run, and channels that fill a vector"
    return first_choice(shape, direction)
