"""From many tasks to one meta-gradient, within a memory budget.

Read `driver`, `unroll`, `problem` and `runners`, in that order. `schedule` and `memory` size the batches,
`gradient_sum` adds them up, and `estimators` has the alternatives to `unroll`.
"""
