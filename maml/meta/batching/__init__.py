"""Running a model on many tasks in each kernel call.

Read `runners`, then `folding`. `lookahead` builds on folding, and `vmap_faults` and `autocasting` fix what
`vmap` gets wrong. `branches` evaluates an `if` on a mask, which `vmap` refuses.
"""
