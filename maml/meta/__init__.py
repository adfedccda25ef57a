"""Meta-learning on an unmodified model.

Read `adapt` for one task, `backward` for many, and `meta_learner` for the named algorithms. `algorithm`
says what is computed, `engine` in which order, and `batching` how many tasks share a kernel call.
"""
