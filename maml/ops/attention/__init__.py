"""Attention. Read `calls.py`, which sends a call to the kernels of `functions.py` or to `formula.py`."""
