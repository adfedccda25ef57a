"""GPU kernels that Triton compiles: convolutions, fused batch norm, and attention's second derivative.

`convolution`, `norm` and `attention` choose tiles and lay out the launches, and `launch` makes them. Only
`jit` imports Triton, so reach that through `launch` alone.
"""

from functools import partial

from maml.kernels.kernel import Kernel
from maml.kernels.triton import attention, convolution, launch, norm

_kernel = partial(Kernel, "triton", "native", compiled=True, obstacle=launch.obstacle, needs_comparison=True)
KERNELS = (
    _kernel(
        convolution.convolve, launch.describe, convolution.takes, rule=convolution.rule, takes_pairs=True
    ),
    _kernel(
        norm.run,
        lambda shape: "Triton",
        norm.takes,
        rule=lambda shape, direction: "it needs far fewer launches than the plain form",
        # The race stops at the first derivative. For the second, ATen makes dozens of launches.
        head_start=1.5,
    ),
    _kernel(
        attention.run,
        launch.describe,
        attention.takes,
        rule=lambda shape, direction: "it takes two launches, and stores no scores",
        rounds_like="matmul",
    ),
)
