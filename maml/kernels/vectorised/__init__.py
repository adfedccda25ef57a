"""CPU kernels that Numba compiles: convolutions, and batch norm with its pool and rectifier.

`convolution` and `norm` are the way in. `direct`, `planes` and `winograd` lay out the three kinds of
convolution, and `launch` compiles, caches and runs a loop. Only `loops` imports Numba, so reach
that through `launch` alone.

- Direct takes up to 131,072 pixels an image, 256 filter positions and 131,072 weights a channel.
- Winograd takes channels-last 3x3 filters with stride 1 and 32 to 256 channels a group.
- Planes takes channels-first depthwise filters with stride 1, up to 16,384 pixels wide.
"""

from maml.kernels.kernel import Kernel
from maml.kernels.vectorised import convolution, launch, norm

KERNELS = (
    Kernel(
        "vectorised",
        "native",
        convolution.convolve,
        convolution.describe,
        convolution.takes,
        compiled=True,
        obstacle=launch.obstacle,
        rule=convolution.rule,
        # A race hides the page faults that the other kernels' results cause in a real step.
        head_start=1.11,
    ),
    Kernel(
        "vectorised",
        "native",
        norm.run,
        lambda shape: launch.description(),
        norm.takes,
        compiled=True,
        obstacle=launch.obstacle,
        rule=lambda shape, direction: "it follows the compiled convolutions",
        # The race stops at the first derivative. For the second, ATen makes some 40 calls and these make 3.
        head_start=1.5,
    ),
)
