"""`maml.compile`: record a call as a flat list of operators, and replay that in its place.

Read `compiled` first: it decides whether a call is replayed or recorded. `trace` records a call in two ways
at once. The `recorder` lists its operators as a `program`. The `python_tracer` follows its Python code,
`python_state` keeps the values which that code reads, and `trust` lists the code and objects that can be
guarded. The `guard` checks tensors and Python values before each replay. `signature` hands the program to
one of the `backends`, such as a `cuda_graph`, and compares the result with the eager call before using it.
"""
