"""The training loop, the jobs that it drives, and what a run writes."""
