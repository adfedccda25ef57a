"""`maml.compile`: record a call as a flat list of operators, and replay that in its place.

Read `compiled.py` first: it decides whether a call is replayed or recorded. `trace.py` makes a recording of
two halves. The `recorder` lists the operators as a `program`. The `python_tracer` follows the Python code,
`python_state` keeps what that reads, and `trust` says what they understand. The `guard` checks both halves
before each replay. `signature.py` hands the program to one of the `backends`, such as a `cuda_graph`, and
compares that with the eager call before it is used.
"""
