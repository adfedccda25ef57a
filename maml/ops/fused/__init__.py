"""Operators on large tensors that keep only their inputs, with derivatives that Inductor can fuse.

Read `formula.py` first.
"""
