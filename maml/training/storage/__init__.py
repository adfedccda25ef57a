"""A run's files.

`run_folder` names them, and `record` writes them all, through `checkpoint` and `board`.
"""
