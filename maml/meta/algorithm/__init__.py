"""The mathematics of the MAML family, with no thought for batching or memory.

Read `inner_loop`, then `update_rules`. `recipes` combines the parts into named algorithms.
"""
