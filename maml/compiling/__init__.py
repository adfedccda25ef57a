"""`maml.compile`: record a call as a flat list of operators, and replay that in its place.

Read `compiled.py` first. `trace.py` holds one recorded call, made of a `program` (the operators, from the
`recorder`) and its `surroundings` (the Python state that it depends on). `backends.py` makes a program fast.
"""
