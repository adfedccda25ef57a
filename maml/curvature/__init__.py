"""Products with a loss's Hessian, and what can be found from them.

Read `hvp`, then `hessian`. A `batched_loss` gives the `graphs` from which `products` multiplies. `lanczos`,
`hutchinson`, `density` and `systems` are the methods on top. The last uses `solver` or `minres`.
"""
