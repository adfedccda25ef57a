"""Intercepting PyTorch's calls, choosing a kernel for each, and reporting on it.

Read `policy`, `intercept` and `router`, in that order. `tuning` measures and `fallback` recovers.
`library_call` guards the user's model, and `audit` the graph.
"""
