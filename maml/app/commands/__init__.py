"""One module for each `maml COMMAND`, with a `main(arguments)` that `cli` calls.

Read `train` first. All others but `doctor` can open a stored run, as `evaluate` shows.
"""
