"""Function modes under which a model runs on many tasks in each kernel call.

Read `folding` first. `lookahead` builds on it, and `vmap_faults` and `autocasting` fix what `vmap` gets
wrong. `branches` evaluates an `if` on a mask, and `input_gradients` a call of `autograd.grad`, both of which
`vmap` refuses.
"""
