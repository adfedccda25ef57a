"""CPU kernels that Numba compiles: convolutions, and batch norm with its pool and rectifier.

`convolution` and `norm` are the way in. `direct`, `planes` and `winograd` lay out the three kinds of
convolution, `launch` compiles, caches and runs a loop, and `buffers` gives it memory. Only `loops` imports
Numba, so reach that through `launch` alone.
"""
