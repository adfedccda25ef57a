"""`maml.compile`: record a call as a flat list of operators, and replay that in its place.

Read `compiled` first: it decides whether a call is replayed or recorded. `trace` records a call in two ways
at once. The `recorder` lists its operators as a `program`. The `python_tracer` follows its Python code,
`python_state` keeps the values which that code reads, and `trust` lists the code and objects that can be
guarded. The `guard` checks tensors and Python values before each replay. `backends` gives the ladder of
ways to replay a program: as it is, by `inductor`, or as a `cuda_graph`, which may use several `streams`.
`signature` builds each, and compares it with the eager call before using it.
"""
