"""CPU kernels that Numba compiles: convolutions, and batch norm with its rectifier and pool.

`launch` compiles, caches and runs a loop. `convolution` and `norm` lay out the work, `conv_loops` and
`norm_loops` do it, and `vectors` gives those their instructions. Only the last three import Numba, so import
them only through `launch`.
"""
