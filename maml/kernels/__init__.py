"""The raw kernels, without autograd.

Read `shape` and `kernel`, then `routes`, which registers the back ends. `vendor` and `patches` are the two
general convolutions, and `rules` picks the first kernel to try.
"""
