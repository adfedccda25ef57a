"""Changing a user's modules for the length of a call, safely against Ctrl-C and other threads.

Read `edits`, then `module_state`. `turns` keeps threads apart, and `held_weights` narrows the record for
checkpoints.
"""
