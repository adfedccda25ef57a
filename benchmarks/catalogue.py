"""Every workload, by name."""

from benchmarks import gradient_workloads, meta_workloads, small_workloads, transformer_workloads

_GROUPS = meta_workloads, gradient_workloads, transformer_workloads, small_workloads
WORKLOADS = {w.name: w for group in _GROUPS for w in group.WORKLOADS}
SCALED = {w.name: w for w in meta_workloads.SCALED}
LONG = {w.name: w for w in meta_workloads.LONG}
