"""For tests of the trainer. Each algorithm's own numbers are tested in tests/meta and tests/generated."""

# Between them: each estimator, rates per weight and per step, norms per step, and prototypes.
DISTINCT_RECIPES = ("reptile", "meta_sgd", "maml_pp", "imaml", "proto_maml")
