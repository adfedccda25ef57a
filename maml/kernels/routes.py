"""The kernels that each route offers for a shape."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from maml.kernels import patches, vendor
from maml.kernels.shape import ConvShape, Direction


@dataclass(frozen=True)
class Kernel:
    """One way to compute any direction of a convolution. No autograd, no autocast, and never a view."""

    name: str
    route: str
    run: Callable[[ConvShape, Direction, Tensor, Tensor, Tensor | None], Tensor]
    describe: Callable[[ConvShape], str]


def _on_copies(name: str, *, channels_last: bool) -> Kernel:
    def describe(shape: ConvShape) -> str:
        return f"{vendor.library(shape._replace(channels_last=channels_last))} on a {name} copy"

    return Kernel(name, "contiguous", partial(vendor.on_copies, channels_last=channels_last), describe)


VENDOR = Kernel("vendor", "cudnn", vendor.as_given, vendor.library)
CHANNELS_FIRST = _on_copies("channels-first", channels_last=False)
CHANNELS_LAST = _on_copies("channels-last", channels_last=True)
PATCHES = Kernel("patches", "native", patches.convolve, lambda shape: "patches times a matrix")


def kernels_for(shape: ConvShape, direction: Direction) -> list[Kernel]:
    """Every kernel that can serve the call: by route, and within a route the likeliest first."""
    copies = [CHANNELS_FIRST] if shape.rank == 1 else [CHANNELS_FIRST, CHANNELS_LAST]
    return [VENDOR, *(reversed(copies) if shape.channels_last else copies), PATCHES]
