"""The choices that tests go through. `test_public_names.py` checks that none is missing."""

RECIPES = ("maml", "fomaml", "reptile", "anil", "boil", "meta_sgd")
RECIPES += ("meta_curvature", "maml_pp", "imaml", "protonet", "proto_maml")
WITH_PROTOTYPES = ("protonet", "proto_maml")
BATCH_NORM_MODES = ("transductive", "support", "running", "frozen")
PENALTY_KINDS = ("two_sided", "one_sided", "r1", "r2", "dragan")

# For tests of the trainer. Each algorithm's own numbers are tested in tests/meta and tests/generated.
# Between them: each estimator, rates per weight and per step, norms per step, and prototypes.
DISTINCT_RECIPES = ("reptile", "meta_sgd", "maml_pp", "imaml", "proto_maml")
