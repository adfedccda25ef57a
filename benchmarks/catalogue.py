"""Every workload, by name."""

from benchmarks import gradient_workloads, meta_workloads

WORKLOADS = {w.name: w for w in (*meta_workloads.WORKLOADS, *gradient_workloads.WORKLOADS)}
SCALED = {w.name: w for w in meta_workloads.SCALED}
