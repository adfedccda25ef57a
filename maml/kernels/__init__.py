"""The raw convolution kernels, without autograd.

Read `shape`, then `routes`. `vendor` and `patches` are the two general kernels, and `rules` picks the first
to try.
"""
