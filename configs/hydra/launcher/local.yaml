# The way of hydra/launcher=slurm, with all jobs at once on this machine. Needs the extra `slurm`.
defaults:
  - submitit_local

submitit_folder: ${hydra.sweep.dir}/logs/%j
timeout_min: 10080
