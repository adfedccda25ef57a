"""Operators that differentiate to any order, which a policy puts in the place of PyTorch's.

Read `conv.functions` first, then `table`, which lists them all, and `substitution`.
"""
