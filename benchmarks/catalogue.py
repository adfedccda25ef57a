"""Every workload, by name."""

from benchmarks import gradient_workloads, meta_workloads, small_workloads

WORKLOADS = {
    w.name: w for group in (meta_workloads, gradient_workloads, small_workloads) for w in group.WORKLOADS
}
SCALED = {w.name: w for w in meta_workloads.SCALED}
LONG = {w.name: w for w in meta_workloads.LONG}
