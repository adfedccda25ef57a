"""GPU kernels that Triton compiles: convolutions, and batch norm with its pool and rectifier.

`convolution` and `norm` choose tiles and lay out the launches, and `launch` makes them. Only `jit` imports
Triton, so reach that through `launch` alone.
"""

from maml.kernels.kernel import Kernel

KERNELS: tuple[Kernel, ...] = ()
