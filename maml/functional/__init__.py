"""Calling an unmodified module with other weights, on batches of any structure.

Read `weights` first, then `objective` and `python_state`.
"""
