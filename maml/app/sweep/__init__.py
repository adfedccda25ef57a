"""`maml train -m`: many runs through Hydra's launchers.

Read `planning` first. It makes the `jobs`, has `launchers` run them, and prints the `table`.
`retesting` is `maml evaluate -m`, which ends in the same table.
"""
