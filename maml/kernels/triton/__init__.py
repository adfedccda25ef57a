"""GPU kernels that Triton compiles: convolutions, fused batch norm, and attention's second derivative.

`convolution`, `norm` and `attention` choose tiles and lay out the launches, and `launch` makes them. Only
`jit` imports Triton, so reach that through `launch` alone.
"""

from maml.kernels.kernel import Kernel
from maml.kernels.triton import attention, convolution, launch, norm

KERNELS = (
    Kernel(
        "triton",
        "native",
        convolution.convolve,
        convolution.describe,
        convolution.takes,
        compiled=True,
        obstacle=launch.obstacle,
        rule=convolution.rule,
        needs_comparison=True,
        takes_pairs=True,
    ),
    Kernel(
        "triton",
        "native",
        norm.run,
        lambda shape: "Triton",
        norm.takes,
        compiled=True,
        obstacle=launch.obstacle,
        rule=lambda shape, direction: "it needs far fewer launches than the plain form",
        # The race stops at the first derivative. For the second, ATen makes dozens of launches.
        head_start=1.5,
        needs_comparison=True,
    ),
    Kernel(
        "triton",
        "native",
        attention.run,
        attention.describe,
        attention.takes,
        compiled=True,
        obstacle=launch.obstacle,
        rule=lambda shape, direction: "it takes two launches, and stores no scores",
        rounds_like="matmul",
        needs_comparison=True,
    ),
)
