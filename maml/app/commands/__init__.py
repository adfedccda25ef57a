"""One module for each `maml COMMAND`, with a `main(arguments)` that `cli` calls.

Read `train` first. `evaluate` is the shortest of those that open a stored run.
"""
