"""Meta-learning on an unmodified model.

Read `adapt` for one task, `backward` for many, and `meta_learner` for the named algorithms. `algorithm`
says what is computed, and `engine` in which order and for how many tasks at once.
"""
