"""`maml.check`, and the check before a run's first step.

Read `check` first. `differences` judges second derivatives, `layers` finds those at fault, and `batching`
compares batched tasks with a plain loop.
"""
